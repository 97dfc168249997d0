"""Rule 1 for foreach and fused operators. Optimizers hand over hundreds of shards, so loops over them are left to C."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.tensor.operators import Operator, prepare
from sharded.tensor.placement import Spec
from sharded.tensor.shard import LOCAL, ActsAsWhole, Shard

_WITH_NUMBERS = {"_foreach_add_", "_foreach_mul_", "_foreach_div_"}
_SPEC, _KIND, _FORM = attrgetter("spec"), attrgetter("kind"), attrgetter("is_cpu", "dtype")


def on_lists(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if any(isinstance(value, ActsAsWhole) for value in (*args, *kwargs.values())):
        return NotImplemented
    result = on_like_lists(operator, args, kwargs)
    return _one_by_one(operator, args, kwargs) if result is NotImplemented else result


def on_like_lists(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """One call on all the local rows, if the tensors at each position are cut alike."""
    lists = {at: value for at, value in enumerate(args) if holds_tensors(value)}
    leads = next(iter(lists.values()))
    if (specs := _specs(leads)) is None:
        return NotImplemented
    local_args, shards = list(args), list[Shard]()
    for at, tensors in lists.items():
        if tensors is leads or _are_alike(_specs(tensors), specs):
            local_args[at] = list(map(LOCAL, tensors))
            shards += tensors
        elif not set(map(type, tensors)) <= {Tensor, torch_internals.FakeTensor} or any(map(Tensor.dim, tensors)):
            return NotImplemented
    targets: list[Shard] = []
    for at, _ in operator.written:
        targets += args[at] if at in lists and local_args[at] is not args[at] else ()
    prepare(operator, shards, targets)
    func, has_numbers = operator.func, operator.name in _WITH_NUMBERS and len(args) == 2 and not kwargs
    if has_numbers and (scalars := _as_tensors(args[1], local_args[0])):
        func, local_args[1] = getattr(torch, operator.name), scalars  # The form that was called may take only numbers.
    result = func(*local_args, **kwargs)
    return None if operator.written else list(map(Shard, result, specs))


def _as_tensors(numbers: Any, rows: list[Tensor]) -> list[Tensor] | None:
    """A number for each of `rows`, in their type. A CPU would convert it for each, which outlasts a small kernel."""
    numbers = numbers if isinstance(numbers, list) else [numbers] * len(rows)
    if set(map(type, numbers)) != {float} or 0.0 in numbers or set(map(_FORM, rows)) != {(True, torch.float32)}:
        return None  # Zeros of both signs would share a key, and narrower types compute with the number unrounded.
    tensors = {number: torch.tensor(number, dtype=torch.float32, device="cpu") for number in set(numbers)}
    return list(map(tensors.__getitem__, numbers))


def holds_tensors(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and bool(values) and isinstance(values[0], Tensor)


def _specs(tensors: list[Any]) -> list[Spec] | None:
    """How each tensor is cut, if all are shards."""
    try:
        return list(map(_SPEC, tensors))
    except AttributeError:
        return None


def _are_alike(specs: list[Spec] | None, others: list[Spec]) -> bool:
    return specs is not None and (specs == others or list(map(_KIND, specs)) == list(map(_KIND, others)))


def _one_by_one(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Lists that mix shards with other tensors: each position takes the rule that fits it."""
    length = len(next(filter(holds_tensors, args)))
    if length == 1:
        return NotImplemented
    results = []
    for index in range(length):
        one = [value[index : index + 1] if isinstance(value, list) else value for value in args]
        results.append(operator.func(*one, **kwargs))
    return None if results[0] is None else [result[0] for result in results]
