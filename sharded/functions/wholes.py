"""Getting whole weights. One rank may call any of these alone: the others serve its gathers when they next meet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sharded.coordinator import RankZeroWork
from sharded.errors import ShardedError
from sharded.functions.lookup import coordinators_of, plain_module
from sharded.layout import Selector, select_names
from sharded.tensor import ActsAsWhole, MisplacedShard, ShardedParameter
from sharded.tensor.packed import inner_tensors, is_composite, is_part


def full(tensor: Tensor) -> Tensor:
    """The whole value of a shard, as a plain tensor; any other tensor as it is.

    For a parameter this is differentiable. One rank may call it alone, also for a gradient or optimizer state.

    Example:
        weight = sharded.full(next(model.parameters()))
    """
    if isinstance(tensor, (ActsAsWhole, MisplacedShard)) or hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()  # type: ignore[no-any-return]
    is_of_shards = is_composite(tensor) and any(isinstance(one, ActsAsWhole) for one in inner_tensors(tensor).values())
    return _of_parts(tensor, full) if is_of_shards else tensor


def _of_parts(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A quantized weight, with each of its tensors changed."""
    parts, context = {name: change(one) for name, one in inner_tensors(tensor).items()}, tensor.__tensor_flatten__()[1]
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


@contextlib.contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Keep the weights of a wrapped model, or of a part of one, whole: calls in this context gather nothing.

    Parameters are still shards, and an edit to one is seen by the next call.

    Example:
        with sharded.gathered(model), torch.no_grad():
            losses = [model(batch).loss for batch in batches]
    """
    params = [p for p in plain_module(module, "gathered").parameters() if isinstance(p, ShardedParameter)]
    units: dict[Any, dict[int, Any]] = {}
    for param in params:
        if (state := param.owner()) is not None:
            unit = state.places[param.alias_state.index][0]  # type: ignore[attr-defined]
            units.setdefault(state, {})[unit.number] = unit
    with contextlib.ExitStack() as stack:
        for state, own in units.items():
            stack.enter_context(state.wholes.pinning(list(own.values())))
            state.wholes.invalidate_if_aliased()
            for unit in own.values():
                state.forward.whole(state, unit)
        yield


def iter_full(
    model: nn.Module, *, dtype: torch.dtype | None = None, only: Selector | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Each name of the model's `state_dict` with its whole tensor, on the device, gathered one at a time.

    The tensors are yours to keep. `dtype` casts the floating-point ones. `only` is a selector or "trainable".

    Example:
        for name, weight in sharded.iter_full(model, only="trainable"):
            print(name, weight.std())
    """
    entries = _entries(model, dtype, only, "iter_full")

    def wholes(kept_alive: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """The argument keeps the model alive for as long as the iterator.

        Shards refer to their model weakly, and the ranks' garbage collectors would free it at different points.
        """
        for name, value in entries.items():
            if isinstance(value, Tensor):
                yield name, _whole(value, dtype, None)

    return wholes(model)


def full_state_dict(
    model: nn.Module, *, dtype: torch.dtype | None = None, only: Selector | None = None
) -> dict[str, Any]:
    """The plain model's `state_dict` on rank zero, in host memory, and an empty dict on the other ranks.

    Example:
        state = sharded.full_state_dict(model, dtype=torch.bfloat16)
        if job.rank == 0:
            torch.save(state, "weights.pt")
    """
    entries = _entries(model, dtype, only, "full_state_dict")

    def collect() -> dict[str, Any]:
        wholes: dict[int, Any] = {}  # Tied weights stay one tensor.
        for value in entries.values():
            if id(value) not in wholes:
                wholes[id(value)] = _whole(value, dtype, "cpu") if isinstance(value, Tensor) else value
        return {name: wholes[id(value)] for name, value in entries.items()}

    name, coordinator = "sharded.full_state_dict", next(iter(coordinators_of(model)), None)
    return RankZeroWork(coordinator, name, ShardedError, name).run(collect) or {}


def _entries(model: nn.Module, dtype: torch.dtype | None, only: Selector | None, function: str) -> dict[str, Any]:
    module = plain_module(model, function)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} is not a type. Pass one such as torch.bfloat16, or None.")
    entries = module.state_dict(keep_vars=True)
    if only is None:
        return entries
    names = select_names(module, only)
    return {name: value for name, value in entries.items() if name in names}


def _whole(tensor: Tensor, dtype: torch.dtype | None, device: str | None) -> Tensor:
    if is_composite(tensor):
        return _of_parts(tensor, lambda part: _whole(part, None, device))
    dtype = None if is_part(tensor) else dtype
    with torch.no_grad():
        whole = full(tensor).detach()
        if device is None and isinstance(tensor, ShardedParameter):
            whole = whole.to(tensor.placement.device)
        # A copy: a gathered buffer may be padded.
        return whole.to(device, dtype if whole.is_floating_point() else None, copy=True)
