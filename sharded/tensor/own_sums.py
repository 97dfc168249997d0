"""Measuring a gradient that `no_sync` has left unreduced, for a script that was written for DDP.

There `.grad` is this rank's own until a backward averages, and scripts log its norm. Only numbers come out here. A
tensor could go on into the weights, as in sharpness-aware minimization, and those cannot differ between ranks.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sharded import trees
from sharded.coordinator.arrivals import all_arrive
from sharded.tensor.base import ActsAsWhole, ShardBase, ViewBase
from sharded.tensor.operators import Operator

_MEASURES = {"linalg_vector_norm", "_foreach_norm", "sum", "mean", "max", "min", "allclose", "equal"}


def measure(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result on this rank's own gradients, or `NotImplemented` if they must not be used so."""
    if operator.name not in _MEASURES or operator.written:
        return NotImplemented
    wholes = {id(operand): _whole(operand) for operand in trees.leaves((args, kwargs), ActsAsWhole)}
    if any(whole is None for whole in wholes.values()):
        return NotImplemented
    args, kwargs = trees.map_leaves((args, kwargs), ActsAsWhole, lambda operand, _: wholes[id(operand)])
    result = operator.func(*args, **kwargs)
    return NotImplemented if any(one.dim() for one in trees.leaves(result, Tensor)) else result


def _whole(operand: Any) -> Tensor | None:
    if isinstance(operand, ViewBase):
        whole = _whole(operand.source)
        return None if whole is None else operand.view_fn(whole)
    return operand.full_tensor() if operand.alias_state.unreduced is None else _own_gradient(operand)


def _own_gradient(shard: ShardBase) -> Tensor | None:
    """Its sum under `no_sync`, on top of what earlier backwards have averaged. That part takes all ranks."""
    state, coordinator = shard.alias_state, shard.spec.placement.coordinator
    model, total = None if state.gradient_of is None else state.gradient_of(), state.unreduced
    if model is None or not model.versions.shows_own_sums or total is None or total.is_meta:
        return None
    if total.shape != shard.shape:
        return None
    own = total.to(shard.local.device, shard.local.dtype)
    if not model.versions.holds_average(state.index):
        return own
    if not shard.shape or shard.spec.placement.size == 1:
        return own + shard.local
    if model.is_running() or not coordinator.door.is_open() or not all_arrive(coordinator, shard.spec.name):
        return None
    average: Tensor = coordinator.run(shard.spec.gather(shard.local))
    return own + average.to(own.device)
