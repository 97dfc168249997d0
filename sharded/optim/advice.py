"""Warns once about an optimizer that is right on shards, but gathers at every step or keeps whole state."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sharded.tensor import Shard

# The first step may gather just to set up its state. After the second, watching costs one lookup.
_STEPS_WATCHED = 2


class OptimizerWarning(UserWarning):
    """An optimizer gives the plain result, but loses some of what sharding saves."""


@dataclass
class _Watch:
    steps: int = 0
    before: Counter[str] = field(default_factory=Counter)
    always: Counter[str] | None = None  # The gathers that every step has made, by operator.


_WATCHES: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    watch = _WATCHES.setdefault(optimizer, _Watch())
    if watch.steps < _STEPS_WATCHED:
        watch.before = _gathers(_shards(optimizer))


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    watch = _WATCHES.get(optimizer)
    if watch is None or watch.steps >= _STEPS_WATCHED:
        return
    shards = _shards(optimizer)
    made = _gathers(shards) - watch.before
    watch.always = made if watch.always is None else watch.always & made
    watch.steps += 1
    if watch.steps == _STEPS_WATCHED and (advice := _advice(optimizer, shards, watch.always)):
        warnings.warn(advice, OptimizerWarning, stacklevel=3)


def _shards(optimizer: Optimizer) -> list[Shard]:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if isinstance(param, Shard) and param.placement.size > 1]


def _gathers(shards: list[Shard]) -> Counter[str]:
    return sum((placement.operator_gathers for placement in {shard.placement for shard in shards}), Counter())


def _advice(optimizer: Optimizer, shards: list[Shard], gathers: Counter[str]) -> str | None:
    faults = []
    if gathers:
        operators = ", ".join(f"{name} ({count})" for name, count in gathers.most_common(3))
        faults.append(f"gathers whole tensors at every step, for {operators}")
    if whole := _whole_state(optimizer, shards):
        faults.append(f"keeps {whole} whole on every rank")
    if not faults:
        return None
    name = type(optimizer).__name__
    cure = "An elementwise optimizer such as AdamW works on each rank's own rows."
    if name == "Muon":
        cure = "sharded.optim.Muon gives the same result, and does each matrix on one rank."
    return f"{name} {', and '.join(faults)}. The result is right, but costs time or memory. {cure}"


def _whole_state(optimizer: Optimizer, shards: list[Shard]) -> str | None:
    for shard in shards:
        for key, value in optimizer.state.get(shard, {}).items():
            # Factors, such as a mean for each row, are too small to matter. For a vector they are the whole.
            smallest = shard.numel() + (shard.dim() < 2 or 1 in shard.shape)
            if isinstance(value, Tensor) and not isinstance(value, Shard) and value.numel() >= smallest:
                return f"the state {key!r} of {shard.spec.name}"
    return None


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
