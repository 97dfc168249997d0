"""A call's arguments as they were when it began.

A forward may add to a key-value cache, and its caller may go on to append to a list of features. A recomputation must
see neither, and must not add to the cache again. So it gets fresh containers that hold the original tensors.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import UserDict, UserList
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn


class _Slot:
    """Stands for a tensor in an outline."""

    def __init__(self, index: int) -> None:
        self.index = index


def take_tensors(arguments: Any) -> tuple[Any, list[torch.Tensor]]:
    """Split `arguments` into an outline, which shares no container with them, and their distinct tensors."""
    tensors: list[torch.Tensor] = []

    def take(tensor: torch.Tensor) -> _Slot:
        tensors.append(tensor)
        return _Slot(len(tensors) - 1)

    return _rebuild(arguments, torch.Tensor, take, {}), tensors


def put_tensors(outline: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """Make new arguments from what `take_tensors` returned."""
    return _rebuild(outline, _Slot, lambda slot: tensors[slot.index], {})


def _rebuild(value: Any, leaf: type, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """Copy the containers in `value`, and replace each `leaf`. What was one object stays one (`query is key`)."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in done:
        return done[id(value)]
    rebuild = functools.partial(_rebuild, leaf=leaf, replace=replace, done=done)

    if isinstance(value, leaf):
        result = done[id(value)] = replace(value)
    elif type(value) is tuple:
        result = tuple(map(rebuild, value))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        # Past the class's own constructor, which may check its fields (PackedSequence does).
        result = tuple.__new__(type(value), map(rebuild, value))
    elif type(value) is list:
        result = done[id(value)] = []
        result.extend(map(rebuild, value))
    elif _is_record(type(value)) and hasattr(value, "__dict__") and not isinstance(value, dict):
        result = done[id(value)] = copy.copy(value)
        vars(result).update({name: rebuild(item) for name, item in vars(value).items()})
    elif isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        result = done[id(value)] = copy.copy(value)
        for key, item in value.items():
            result[key] = rebuild(item)
    else:
        result = value
    return result


def _is_record(kind: type) -> bool:
    """Tell whether objects of this class are plain holders of data, which are safe to copy."""
    if issubclass(kind, nn.Module):
        return False
    if dataclasses.is_dataclass(kind) or issubclass(kind, (SimpleNamespace, UserDict, UserList)):
        return True
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)
