"""A pickled shard holds one rank's rows, and records whose. Neither pickling nor unpickling communicates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.layout import Cut, Part
from sharded.tensor.parameter import ShardedParameter
from sharded.tensor.placement import Placement, Spec, Traits
from sharded.tensor.shard import Shard

# A rank, the ranks of its world in the default group, its grid, and the device.
Home = tuple[int, tuple[int, ...], Any, str]


class Homes:
    """Set by the runtime: the placement in this process for a home, or what this process is instead."""

    find: Callable[[Home], Placement | str]


def home_of(placement: Placement) -> Home:
    world = placement.referee.world
    return world.rank, world.ranks, tuple(placement.grid), str(placement.device)


def explain_stray(what: str, home: Home, here: str) -> str:
    return (
        f"{what} was pickled by rank {home[0]} of {len(home[1])} and holds only that rank's rows, but {here}. "
        "Use sharded.save and sharded.load, or sharded.full_state_dict, which work on any rank and world size."
    )


class Stray(Tensor):
    """A shard that was unpickled where it does not belong. Any use raises."""

    problem: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__hash__", "size", "dim", "numel", "is_floating_point"):
            with torch_internals.without_torch_function():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise ShardedError(next(t.problem for t in torch_internals.leaves((args, kwargs)) if isinstance(t, Stray)))

    def to_local(self) -> Tensor:
        raise ShardedError(self.problem)

    full_tensor = to_local

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Stray({self.problem})"


def reduce(shard: Shard) -> Any:
    shard.require_reduced("pickle")
    local, spec = shard.local, shard.spec
    if local.untyped_storage().nbytes() > local.numel() * local.element_size():
        local = local.clone()  # A view would bring all of its pack along.
    layout = spec.cut.shape, spec.cut.channels_last, spec.name, spec.static, spec.part and astuple(spec.part)
    if isinstance(shard, ShardedParameter):
        return rebuild, (local.detach(), layout, home_of(spec.placement), shard.requires_grad, shard.user_attributes())
    return rebuild, (local.detach(), layout, home_of(spec.placement), None, {})


def rebuild(local: Tensor, layout: Any, home: Home, requires_grad: bool | None, attributes: dict[str, Any]) -> Tensor:
    shape, channels_last, name, static, part = layout
    cut = Cut(tuple(shape), len(home[2][0]), channels_last)
    placement = Homes.find(home)
    if isinstance(placement, str):
        stray = torch_internals.make_wrapper(Stray, cut.shape, cut.strides, local)
        stray.problem = explain_stray(f"A shard of {name}", home, placement)
        return stray
    if local.is_cpu and local.is_shared():
        local = local.clone()  # It came through multiprocessing, and a copy must leave the original alone.
    spec = Spec(placement, cut, Traits(name, static, part and Part(*part)))
    shard = Shard(local, spec) if requires_grad is None else ShardedParameter(local, spec, requires_grad)
    vars(shard).update(attributes)
    return shard


torch.serialization.add_safe_globals([rebuild])
