"""Norms and sums (rule 2 in `rules.py`): reduce the local rows, then combine the ranks' results in one collective."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.tensor.base import ActsAsWhole, ShardBase, ViewBase, require_all_reduced
from sharded.tensor.joint_reads import OwnParts, all_gather, stack_looking_ahead, stack_parts
from sharded.tensor.operators import Operator
from sharded.tensor.versions import writing

_GROUP = attrgetter("spec.placement", "local.is_cpu", "local.dtype")


def _argument(args: Any, kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _parts(what: str, shards: Sequence[ShardBase], own_part: Callable[[], Tensor]) -> Tensor | None:
    """Every rank's part, stacked. None if not all ranks ask for this reduction, which then runs on wholes."""
    require_all_reduced(shards, what)
    return stack_parts(what, shards, own_part)


def _parts_of_each(what: str, shards: Sequence[ShardBase], own_parts: OwnParts) -> Tensor | None:
    """The same, with a column for each shard."""
    require_all_reduced(shards, what)
    if len(shards) == 1:
        return stack_looking_ahead(what, shards[0], own_parts)
    return stack_parts(what, shards, lambda: own_parts(shards))


def _own_squares(shards: Sequence[ShardBase]) -> Tensor:
    return torch.stack([_counted_rows(shard).square().sum() for shard in shards])


def _in_type(what: str, dtype: torch.dtype | None) -> str:
    return what if dtype is None else f"{what} in {dtype}"


def _counted_rows(shard: ShardBase) -> Tensor:
    """This rank's rows, or an empty tensor if it must add nothing to a total."""
    return shard.local if shard.spec.counts_in_totals else shard.local[None][:0]


def norms(shards: Sequence[ShardBase], order: float, dtype: torch.dtype | None) -> Any:
    """Of each shard, with one collective. They must share a placement and a device, and a type unless one is given."""
    result = (dtype or shards[0].local.dtype).to_real()
    # A part in half precision would be rounded twice.
    working = dtype or (torch.float32 if result.itemsize < 4 else None)

    def own_norms(some: Sequence[ShardBase]) -> Tensor:
        # Stands in for rows that this rank must not count. It leaves a norm of this order unchanged.
        neutral = shards[0].local.new_full((1,), math.inf if order < 0 else 0.0)
        rows = [shard.local if shard.spec.counts_in_totals else neutral for shard in some]
        return torch.stack(torch_internals.foreach_norm(rows, order, working))

    if (stacked := _parts_of_each(_in_type(f"a {float(order)}-norm", dtype), shards, own_norms)) is None:
        return [torch.linalg.vector_norm(shard.read_alone(), order, dtype=dtype) for shard in shards]
    totals = stacked.sum(0) if order == 0 else torch.linalg.vector_norm(stacked, order, dim=0)
    return list(map(Tensor.detach, totals.to(result).unbind()))  # As views of one tensor they could not be edited.


def _foreach_norm(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    order, dtype = _argument(args, kwargs, 1, "ord", 2), _argument(args, kwargs, 2, "dtype")
    if all(map(isinstance, args[0], repeat(ShardBase))) and len(set(map(_GROUP, args[0]))) == 1:
        return norms(args[0], order, dtype)
    results: list[Any] = [None] * len(args[0])
    groups: dict[Any, list[int]] = {}
    for index, tensor in enumerate(args[0]):
        if isinstance(tensor, ShardBase):
            groups.setdefault(_GROUP(tensor), []).append(index)
        else:
            results[index] = torch.linalg.vector_norm(tensor, order, dtype=dtype)
    for indices in groups.values():
        found = norms([args[0][index] for index in indices], order, dtype)
        for index, norm in zip(indices, found, strict=True):
            results[index] = norm
    return results


def _is_total(operator: Operator, args: Any, kwargs: dict[str, Any], dim_position: int) -> bool:
    """Whether all of a shard is reduced to one number."""
    dims = _argument(args, kwargs, dim_position, "dim")
    keepdim = _argument(args, kwargs, dim_position + 1, "keepdim")
    return isinstance(args[0], ShardBase) and dims in (None, []) and not keepdim and not operator.written


def _vector_norm(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _is_total(operator, args, kwargs, 2):
        return NotImplemented
    order = _argument(args, kwargs, 1, "ord")
    if order in (None, 2) and not kwargs.get("dtype") and args[0].dtype in (torch.float32, torch.float64):
        # A norm of norms is rounded twice, so that sixteen ones would give 3.9999998.
        squares = _parts_of_each("a 2-norm", args[:1], _own_squares)
        return torch.linalg.vector_norm(args[0].read_alone()) if squares is None else squares.sum().sqrt()
    return norms([args[0]], 2 if order is None else order, kwargs.get("dtype"))[0].clone()


def _total_rule(reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    """The rule for a reduction such as `sum`, whose total is the same reduction of the ranks' partial results."""

    def rule(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _is_total(operator, args, kwargs, 1):
            return NotImplemented
        dtype = kwargs.get("dtype")
        options = {} if dtype is None else {"dtype": dtype}
        parts = _parts(_in_type(operator.name, dtype), args[:1], lambda: reduce(_counted_rows(args[0]), **options))
        return NotImplemented if parts is None else reduce(parts)

    return rule


def _sum(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    result = kwargs.get("dtype") or args[0].dtype
    if result not in (torch.float16, torch.bfloat16):
        return _total_rule(torch.sum)(operator, args, kwargs)
    # A part in half precision would be rounded twice, and could overflow where the sum does not.
    total = _total_rule(torch.sum)(operator, args, {**kwargs, "dtype": torch.float32})
    return total if total is NotImplemented else total.to(result)


def _mean(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if (kwargs.get("dtype") or args[0].dtype) not in (torch.float32, torch.float64):
        return NotImplemented  # In half precision the sum could overflow where the mean does not.
    total = _total_rule(torch.sum)(operator, args, kwargs)
    return total if total is NotImplemented else total / args[0].numel()


def _overflow_check(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """GradScaler's check: an overflow in one rank's rows must make all ranks skip the step."""
    grads, found, scale = args
    if any(isinstance(grad, ViewBase) for grad in grads) or isinstance(found, ActsAsWhole):
        return NotImplemented
    shards = [grad for grad in grads if isinstance(grad, ShardBase)]
    if shards and (stream := shards[0].offload_stream) is not None:
        stream.wait_for_downloads([found, scale])
    require_all_reduced(shards, "GradScaler")
    with writing(shards):
        operator.func([grad.local if isinstance(grad, ShardBase) else grad for grad in grads], found, scale)
    for shard in {shard.spec.placement: shard for shard in shards}.values():
        shard.spec.placement.coordinator.together("GradScaler's check for overflow", static=shard.spec.static)
        found.copy_(all_gather(found, shard).amax(0))
    return None


RULES: dict[str, Callable[..., Any]] = {
    "_foreach_norm": _foreach_norm,
    "linalg_vector_norm": _vector_norm,
    "sum": _sum,
    "mean": _mean,
    "any": _total_rule(torch.any),
    "all": _total_rule(torch.all),
    "_amp_foreach_non_finite_check_and_unscale_": _overflow_check,
}
