"""Under `sharded run`, `torch.save` of a model itself writes the plain model, as it did before."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import nn

import sharded
from sharded import torch_internals
from sharded.module.unwrapping import remove_hooks
from sharded.recompute import undo_recompute
from sharded.runtime import attach

_PICKLE_MODULE = 2  # Its position among the arguments of `torch.save`.


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, sharded.ShardedModule):
            return operator.getitem, ([thing.module], 0)
        if not isinstance(thing, nn.Module) or attach.table_of(thing) is None:
            return NotImplemented
        plain = object.__new__(type(thing))
        vars(plain).update(vars(thing))
        for name, value in vars(thing).items():  # Its hooks are in these, and the model itself must keep them.
            if isinstance(value, dict) and value is not torch_internals.parameter_table(thing):
                vars(plain)[name] = value.copy()
        undo_recompute(plain)
        remove_hooks(plain)
        return plain.__reduce_ex__(2)


def saving_plain_models(stock: Callable[..., None]) -> Callable[..., None]:
    module = SimpleNamespace(**vars(pickle) | {"Pickler": _Pickler})

    @functools.wraps(stock)
    def save(*args: Any, **kwargs: Any) -> None:
        if len(args) <= _PICKLE_MODULE and kwargs.get("pickle_module", pickle) is pickle:
            kwargs["pickle_module"] = module
        stock(*args, **kwargs)

    return save
