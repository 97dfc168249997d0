"""Casting floating-point inputs to the type that a module computes in."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sharded import torch_internals


class CastInputs:
    """A forward pre-hook."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @torch_internals.left_alone
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._cast(args), self._cast(kwargs)

    def _cast(self, value: Any) -> Any:
        """A container with nothing to cast stays the same object, since a forward may add to it."""
        if isinstance(value, Tensor):
            return value.to(self.dtype) if value.is_floating_point() else value
        if isinstance(value, (list, tuple)):
            items = [self._cast(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, dict):
            fields = value
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        else:
            return value
        changed = {key: new for key, old in fields.items() if (new := self._cast(old)) is not old}
        if not changed:
            return value
        if type(value) is dict:
            return {**value, **changed}
        duplicate = copy.copy(value)
        for key, new in changed.items():
            if isinstance(duplicate, dict):
                duplicate[key] = new
            else:
                object.__setattr__(duplicate, key, new)
        return duplicate


def cast_inputs(root: nn.Module, types: Mapping[int, torch.dtype]) -> None:
    """Cast at the root, and at each layer, whose type may differ from its neighbour's. `types` is by parameter id."""
    for module in root.modules():
        if module is root or _is_layer(module):
            sizes = Counter[torch.dtype]()
            for param in module.parameters():
                if id(param) in types:
                    sizes[types[id(param)]] += param.numel()
            if sizes:
                torch_internals.add_input_hook(module, CastInputs(sizes.most_common(1)[0][0]))


def _is_layer(module: nn.Module) -> bool:
    """Whether it computes with its weights itself. Two kinds do although they have children."""
    childless = next(module.children(), None) is None
    return childless or isinstance(module, nn.MultiheadAttention) or parametrize.is_parametrized(module)
