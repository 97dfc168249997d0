"""Warns once about an optimizer that gives correct results on shards, but gathers each step or keeps whole state."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharded import optional
from sharded.errors import ShardedError
from sharded.tensor.shard import Shard

# Two steps are watched, since the first may gather just to set up its state. Later steps cost only a lookup.
_STEPS_WATCHED = 2
_TORCHAO_EIGHT_BIT = "Adam8bit", "AdamW8bit"
_TORCHAO_COMPILED = *_TORCHAO_EIGHT_BIT, "Adam4bit", "AdamW4bit", "AdamFp8", "AdamWFp8", "_AdamW"


class OptimizerWarning(UserWarning):
    """An optimizer gives the plain result, but loses some of what sharding saves.

    Example:
        warnings.filterwarnings("ignore", category=sharded.optim.OptimizerWarning)
    """


@dataclass
class _GatherHistory:
    """The gathers that one optimizer's first steps have caused, counted by operator."""

    watched: int = 0
    before: Counter[str] = field(default_factory=Counter)  # The running totals as the current step began.
    in_every_step: Counter[str] | None = None  # The gathers that all steps so far have in common.


_HISTORIES: weakref.WeakKeyDictionary[Optimizer, _GatherHistory] = weakref.WeakKeyDictionary()


def before_step(optimizer: Optimizer) -> None:
    history = _HISTORIES.setdefault(optimizer, _GatherHistory())
    if history.watched < _STEPS_WATCHED:
        _refuse_compiled_step(optimizer)
        _refuse_second_partition(optimizer)
        history.before = _gathers(_shards(optimizer))


def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    history = _HISTORIES.get(optimizer)
    if history is None or history.watched >= _STEPS_WATCHED:
        return
    shards = _shards(optimizer)
    made = _gathers(shards) - history.before
    history.in_every_step = made if history.in_every_step is None else history.in_every_step & made
    history.watched += 1
    if history.watched == _STEPS_WATCHED and (advice := _advice(optimizer, shards, history.in_every_step)):
        warnings.warn(advice, OptimizerWarning, stacklevel=4)


def _refuse_compiled_step(optimizer: Optimizer) -> None:
    """torchao's low-bit Adams compile their update as one graph, and the compiler's own error names no cure."""
    is_torchao = optional.is_subclass(type(optimizer), "torchao.optim", *_TORCHAO_COMPILED)
    if not is_torchao or getattr(optimizer, "runs_on_rows", False):
        return
    if _shards(optimizer, ranks=1) and torch.compile(_is_compiled, backend="eager")():
        raise ShardedError(
            f"{type(optimizer).__name__} compiles its step, and the compiler cannot trace a shard. Use "
            "sharded.optim.elementwise(AdamW8bit). Or call step() under torch.compiler.set_stance('force_eager'), "
            "which gives the plain result but keeps the quantized state whole on every rank."
        )


def _refuse_second_partition(optimizer: Optimizer) -> None:
    """These give each parameter to one rank, which would then update only its own rows of it."""
    for module, name in ("torch.distributed.optim", "ZeroRedundancyOptimizer"), ("fairscale.optim", "OSS"):
        wraps_another = getattr(optimizer, "optim", optimizer) is not optimizer  # Not so under `sharded run`.
        if optional.is_subclass(type(optimizer), module, name) and wraps_another and _shards(optimizer):
            raise ShardedError(
                f"{name} cannot step a sharded model, whose optimizer state is sharded already. Use the optimizer that "
                "it wraps, as in torch.optim.AdamW(model.parameters())."
            )


def _is_compiled() -> bool:
    return torch.compiler.is_compiling()


def _shards(optimizer: Optimizer, ranks: int = 2) -> list[Shard]:
    """The optimizer's parameters that are sharded over at least so many ranks."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if isinstance(param, Shard) and param.placement.size >= ranks]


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
    if _has_own_kernels(type(optimizer)):
        cure = f"Unless it needs whole tensors, sharded.optim.elementwise({name}) runs on each rank's own rows."
    if isinstance(optimizer, torch.optim.Muon):
        cure = "sharded.optim.Muon gives the same result, and does each matrix on one rank."
    return f"{name} {', and '.join(faults)}. The result is right, but costs time or memory. {cure}"


def _has_own_kernels(kind: type) -> bool:
    is_bitsandbytes = optional.is_subclass(kind, "bitsandbytes.optim.optimizer", "Optimizer8bit")
    return is_bitsandbytes or optional.is_subclass(kind, "torchao.optim", *_TORCHAO_EIGHT_BIT)


def _whole_state(optimizer: Optimizer, shards: list[Shard]) -> str | None:
    for shard in shards:
        for key, value in optimizer.state.get(shard, {}).items():
            # Factored state, such as Adafactor's mean for each row, is too small to matter. For a vector it is as large
            # as the parameter, so there only larger state counts.
            smallest = shard.numel() + (shard.dim() < 2 or 1 in shard.shape)
            if isinstance(value, Tensor) and not isinstance(value, Shard) and value.numel() >= smallest:
                return f"the state {key!r} of {shard.spec.name}"
    return None
