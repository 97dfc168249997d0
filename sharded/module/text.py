"""The values of options as YAML, JSON and the command line give them: types by name, and files of options."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import yaml

MAX_FILE_BYTES = 2**20
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def as_dtype(value: Any) -> Any:
    """The type that "bfloat16", "bf16" or "torch.bfloat16" names. Anything else comes back, for the caller to judge."""
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_NAMES.get(name, name))
    return dtype if isinstance(dtype, torch.dtype) else value


def as_param_dtype(value: Any) -> Any:
    """A mapping from globs of parameters' names to types is the written form of a function."""
    return TypeByGlob(dict(value)) if isinstance(value, Mapping) else as_dtype(value)


@dataclass(frozen=True)
class TypeByGlob:
    """The first glob that matches a name gives its type. With none, the parameter keeps its own."""

    types: dict[str, Any]

    def __call__(self, name: str) -> Any:
        return next((as_dtype(kind) for glob, kind in self.types.items() if fnmatchcase(name, glob)), None)

    def __repr__(self) -> str:
        return repr(self.types)


def with_types(options: Mapping[str, Any]) -> dict[str, Any]:
    """For code that reads the types among the wrapper's options before it wraps."""
    readers = {"param_dtype": as_param_dtype, "reduce_dtype": as_dtype}
    return {name: readers[name](value) if name in readers else value for name, value in options.items()}


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Refuses a key that stands twice, of which YAML would keep the last in silence."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# JSON and YAML 1.2 read 5e8 as a number, and PyYAML does so only with a point and a sign.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def parse(text: str | bytes, source: str) -> Any:
    """A value in YAML, of which JSON is a part. `source` names it in an error."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ValueError(f"{source} is not valid YAML or JSON: {' '.join(str(error).split())}") from None


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a file of YAML or JSON."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, so it is no file of options. Pass one in YAML or JSON.")
    try:
        found = json.loads(data, object_pairs_hook=_without_repeats)  # JSON may be indented with tabs, unlike YAML.
    except (ValueError, RecursionError):
        found = parse(data, str(path))
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds no mapping of options. Write one a line, as in `param_dtype: bfloat16`.")
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("A key is given twice.")  # The reader of YAML then says which, and where.
    return found
