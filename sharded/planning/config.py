"""`sharded plan --config`."""

from __future__ import annotations

import argparse
from typing import Any

from sharded.integrations.stand_ins import flags
from sharded.integrations.stand_ins.settings import files
from sharded.layout import parse_bytes
from sharded.module import text
from sharded.module.wrapper import option_names


class FromFile(argparse.Action):
    """Sets the options that no earlier flag has. Those without a flag here, such as `timeout`, only join the advice."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, path: Any, spelling: str | None = None) -> None:
        try:
            options = _options_in(path)
        except (TypeError, ValueError, OSError) as error:
            raise argparse.ArgumentError(self, str(error)) from None
        for name, value in options.items():
            if not hasattr(namespace, name):
                namespace.unsimulated = namespace.unsimulated | {name: value}
            elif getattr(namespace, name) == parser.get_default(name):
                setattr(namespace, name, value)


def _options_in(path: str) -> dict[str, Any]:
    options, translation = files.read(path)
    if translation is not None:
        options = translation.options_under(translation.environment.get("ACCELERATE_MIXED_PRECISION"))
    options = {name: value for name, value in text.with_types(options).items() if name in option_names()}
    if options.pop("process_group", None) is not None:
        raise ValueError(f"{path} has process_group. Leave it out, and pass the size of one group as --world-size.")
    if (mesh := options.pop("mesh", None)) is not None:
        options["shard_size"] = dict(mesh).get("shard", 1)
    for name, value in options.items():
        if flags.all_flags()[name].is_size:
            options[name] = parse_bytes(value, name)
        elif name == "recompute" and isinstance(value, list):
            options[name] = tuple(value)  # The search keeps its results by their options.
    return options
