"""The wrapper's options as flags, derived from its signature, and as the values of a file."""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

import torch

import sharded
from sharded.integrations import common
from sharded.layout import parse_bytes
from sharded.module import arguments, foreign, text
from sharded.module.wrapper import option_names
from sharded.runtime import Options

SWITCH_WORDS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_FOR_CHECKPOINTS = {
    "writers": ("int | str", "As in sharded.save, for a trainer's checkpoints."),
    "readers": ("int | str", "As in sharded.load, for a trainer's checkpoints."),
    "background": ("bool", "As in sharded.save, for a trainer's checkpoints."),
    "stock_files": ("bool", "A trainer saves its usual files, which open without this library. On by default."),
}


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    annotation: str
    about: str

    @property
    def spelling(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def is_switch(self) -> bool:
        return "bool" in self.annotation

    @property
    def is_selector(self) -> bool:
        return "Selector" in self.annotation

    @property
    def is_size(self) -> bool:
        return self.annotation == "int | str | None"

    def value_of(self, word: str) -> Any:
        """A word of the command line, as a file of options would hold it."""
        if word.lower() in SWITCH_WORDS and self.is_switch:
            return SWITCH_WORDS[word.lower()]
        if word.lower() in ("none", "null"):
            return None
        if word.startswith(("{", "[")):
            return text.parse(word, f"The value of {self.spelling}")
        if self.is_selector:
            return [item.strip() for item in word.split(",")]
        if re.search(r"\b(int|float)\b", self.annotation) and re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", word):
            return int(word) if word.isdecimal() else float(word)
        return word


def all_flags() -> dict[str, Flag]:
    described = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(sharded.ShardedModule) or "", re.MULTILINE)
    about = {name: " ".join(sentences.split()) for name, sentences in described}
    found = {name: Flag(name, str(one.annotation), about.get(name, "")) for name, one in option_names().items()}
    return found | {name: Flag(name, *rest) for name, rest in _FOR_CHECKPOINTS.items()}


def check(options: Mapping[str, Any], source: str) -> None:
    """Refuse what is wrong whatever the model is, before a script has spent minutes on loading one."""
    foreign.refuse_unknown(options, flags := all_flags(), source)
    typed = text.with_types(options)
    for name, value in typed.items():
        if flags[name].annotation == "bool" and not isinstance(value, bool):
            raise TypeError(f"{name}={value!r} is not a switch. Pass true or false.")
        if flags[name].is_size:
            typed[name] = parse_bytes(value, name)
    kinds = typed.get("param_dtype")
    for kind in kinds.types.values() if isinstance(kinds, text.TypeByGlob) else [kinds]:
        arguments.require_float("param_dtype", text.as_dtype(kind))
    arguments.require_float("reduce_dtype", typed.get("reduce_dtype"))
    Options(**{field.name: typed[field.name] for field in dataclasses.fields(Options) if field.name in typed})
    common.CheckpointOptions(typed)


def as_words(options: Mapping[str, Any]) -> str:
    """The flags that give these options, quoted for a shell."""
    flags, words = all_flags(), []
    for name, value in options.items():
        spelling = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            words.append(spelling if value else f"--no-{spelling[2:]}")
        elif flags[name].is_switch:
            words.append(f"{spelling}={shlex.quote(_as_word(value))}")
        else:
            words += [spelling, shlex.quote(_as_word(value))]
    return " ".join(words)


def _as_word(value: Any) -> str:
    if isinstance(value, text.TypeByGlob):
        return _as_word(value.types)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, list) and all(isinstance(item, str) and re.fullmatch(r"[^,\[{][^,]*", item) for item in value):
        return ",".join(value)
    if isinstance(value, (list, dict)):
        return json.dumps(value, default=str)
    return f"<{value.__name__}>" if inspect.isfunction(value) else str(value)
