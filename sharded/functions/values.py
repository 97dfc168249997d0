"""The user's own values and work, across ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded.coordinator import RankZeroWork, collectives
from sharded.errors import ShardedError
from sharded.functions.lookup import state_of

V = TypeVar("V", Tensor, bool, int, float)

_OPS = {"sum": "SUM", "mean": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN", "any": "MAX", "all": "MIN"}


def all_reduce(model: nn.Module, value: V, op: str = "sum") -> Any:
    """Combine a number or a tensor over the model's ranks: by "sum", "mean", "max", "min", "any" or "all".

    Unlike `torch.distributed.all_reduce`, this goes on sending weights to ranks that are still running the model.
    It returns a new value of the same kind, outside autograd.

    Example:
        mean_loss = sharded.all_reduce(model, model(batch).loss, "mean")
    """
    state = state_of(model, "all_reduce")
    if op not in _OPS:
        raise ValueError(f"op={op!r} is unknown. Pass one of {', '.join(map(repr, _OPS))}.")
    if not isinstance(value, (Tensor, bool, int, float)):
        raise TypeError(f"sharded.all_reduce takes a number or a tensor, not a {type(value).__name__}.")
    coordinator = state.coordinator
    coordinator.timeout = state.options.timeout
    if not isinstance(value, Tensor):
        # Numbers travel with the meeting, so that one rank's 0 and another's 0.5 need not have the same type.
        coordinator.together("sharded.all_reduce", f"the {op} of a number")
        number = next(kind for kind in (bool, int, float) if isinstance(value, kind))(value)
        operator: Any = {"max": max, "min": min, "any": any, "all": all}.get(op, sum)
        result = coordinator.combine(number, operator)
        return result / coordinator.size if op in ("mean", "avg") else result
    total = value.detach()
    total = (total.full_tensor() if hasattr(total, "full_tensor") else total).clone()
    if op in ("any", "all"):
        total = total.bool()
    kind = total.dtype
    coordinator.together("sharded.all_reduce", f"the {op} of {list(total.shape)} {kind}", static=state.options.static)
    total = total.long() if kind is torch.bool else total
    if kind is torch.float16 and op in ("mean", "avg"):
        total = total.float()  # The sum could overflow where the mean does not.
    collectives.all_reduce(coordinator, state.placement.device, [total], getattr(dist.ReduceOp, _OPS[op]))
    if op in ("mean", "avg"):
        mean = total / coordinator.size
        return mean.to(kind) if kind is torch.float16 else mean
    return total if op == "sum" else total.to(kind)


def data_ranks(model: nn.Module) -> tuple[int, int]:
    """Which batch this rank takes, and of how many. Give the two to a sampler in the place of rank and world size.

    They differ from those where ranks share a batch: under `context_parallel=`, and with tensor parallelism.

    Example:
        rank, size = sharded.data_ranks(model)
        sampler = DistributedSampler(dataset, num_replicas=size, rank=rank)
    """
    state = state_of(model, "data_ranks")
    coordinator, grid, group = state.coordinator, state.placement.grid, state.options.context_parallel
    if not state.blueprint.parallel:
        return coordinator.rank // group, max(coordinator.size // group, 1)
    holders = len(grid.holders)
    return grid.replicas.index(coordinator.rank) * holders + state.placement.rank, len(grid.replicas) * holders


def on_rank_zero(model: nn.Module, task: str, error: type[ShardedError], work: Callable[[], None]) -> None:
    """Rank zero does `work`, which may read the model. All ranks return once it is done, or raise `error`."""
    coordinator = state_of(model, "on_rank_zero").coordinator
    RankZeroWork(coordinator, "a write by rank zero", error, task).run(work)
