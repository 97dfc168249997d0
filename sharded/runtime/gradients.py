"""From a rank's own whole gradients to averaged shards in `.grad`. Nothing else makes a reduced gradient."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sharded import torch_internals
from sharded.schedule import Ballot
from sharded.tensor import Shard, ShardedParameter

if TYPE_CHECKING:
    from sharded.runtime.model import Model
    from sharded.runtime.unit import Unit

# For loops that have turned `__torch_function__` off.
requires_grad: Callable[[Tensor], bool] = torch_internals.TensorBase.requires_grad.__get__
# In the place of a gradient's unreduced sum: its rows are reduced, but not yet averaged among the replicas.
PUT_OFF = torch.zeros((), device="meta")
# Models with an ignored parameter whose gradient may be this rank's own. Nothing on the parameter leads to them.
UNAVERAGED: weakref.WeakSet[Model] = weakref.WeakSet()


def intercept(model: Model) -> list[RemovableHandle]:
    """Hook every parameter, to catch gradients that reach it by another way than through a gather."""
    handles = []
    for hook, params in ((_stray_gradient, model.params), (_ignored_gradient, model.ignored)):
        for index, param in enumerate(params):
            if param.dtype.is_floating_point or param.dtype.is_complex:
                with torch_internals.without_torch_function():
                    # Only a tensor that requires gradients takes a hook, but it keeps it while frozen.
                    trainable, param.requires_grad = param.requires_grad, True
                    bound = torch.utils.hooks.unserializable_hook(functools.partial(hook, weakref.ref(model), index))
                    handles.append(Tensor.register_hook(param, bound))  # type: ignore[no-untyped-call]
                    param.requires_grad = trainable
    return handles


@torch_internals.left_alone
def _stray_gradient(reference: weakref.ref[Model], index: int, grad: Tensor | None) -> Tensor | None:
    if grad is None or (model := reference()) is None:
        return None
    model.engine.passes.backward.receive_stray(model, index, grad)
    param = model.params[index]
    if param.grad is None and not model.engine.passes.backward.is_capturing():
        param.grad = zeros_like(param)  # Autograd is about to add to it.
    return zeros_like(param)


@torch_internals.left_alone
def _ignored_gradient(reference: weakref.ref[Model], index: int, grad: Tensor | None) -> None:
    if grad is not None and (model := reference()) is not None:
        model.engine.passes.backward.receive_ignored(model, index, grad)


def zeros_like(param: ShardedParameter) -> Shard:
    return Shard(torch.zeros_like(param.local), param.spec)


# Under no_sync. The sum is kept on the gradient, so that `zero_grad` drops it either way.


def accumulate(model: Model, index: int, whole: Tensor, dtype: torch.dtype) -> None:
    param = model.params[index]
    if param.grad is None:
        param.grad = zeros_like(param)
    cell = param.grad.cell
    fresh = cell.unreduced is None or cell.unreduced is PUT_OFF
    cell.unreduced = whole.to(dtype, copy=True) if fresh else cell.unreduced.add_(whole)
    model.unreduced[index] = weakref.ref(cell)


def with_unreduced(model: Model, index: int, whole: Tensor | None) -> Tensor | None:
    """`whole` plus what `no_sync` has put aside for the parameter, which is taken out."""
    reference, grad = model.unreduced.pop(index, None), model.params[index].grad
    if reference is None or grad is None or id(grad.cell) != id(reference()):
        return whole
    total = grad.cell.unreduced
    grad.cell.unreduced = PUT_OFF if total is not None and index in model.put_off else None
    if total is None or total is PUT_OFF:
        # It was zeroed, but the other ranks must learn that this gradient is not None.
        return grad.local.new_zeros(()).expand(grad.spec.cut.shape) if whole is None else whole
    return total if whole is None else total.add_(whole)  # type: ignore[no-any-return]


def units_with_unreduced(model: Model) -> list[Unit]:
    numbers = {model.place[index][0].number for index in model.unreduced}
    return [model.units[number] for number in sorted(numbers, reverse=True)]


class Ledger:
    """The reduced gradients of one backward."""

    def __init__(self, capturing: bool) -> None:
        self.capturing = capturing  # For `torch.autograd.grad`, which leaves `.grad` alone.
        self.got: dict[int, int] = {}  # By model: the parameters that this rank had a gradient for, as bits.
        # Sums that wait for the close, which says whether any rank had a gradient, and runs the hooks.
        self.aside: dict[Model, dict[int, Tensor]] = {}
        # Models' ids and parameters whose `.grad` autograd adds zeros to, perhaps on another thread. Theirs wait too.
        self.strays: set[tuple[int, int]] = set()

    def record(self, model: Model, indices: Sequence[int]) -> None:
        self.got[model.id] = self.got.get(model.id, 0) | sum(1 << index for index in indices)

    def add(self, model: Model, indices: Sequence[int], reduced: Sequence[Tensor]) -> None:
        aside, params = self.aside.setdefault(model, {}), model.params
        replicated = len(model.placement.grid.replicas) > 1
        all_wait = replicated or self.capturing
        for index, rows in zip(indices, reduced, strict=True):
            param = params[index]
            # Replicas still have to sum these, which they do on the device and in the reduce's type.
            if (rows.dtype is not param.local.dtype or rows.is_cpu != param.local.is_cpu) and not replicated:
                rows = rows.to(param.device, param.dtype)
            if index in aside:
                aside[index].add_(rows)
            elif param.gradient is None or all_wait or any(param.gradient_hooks) or (model.id, index) in self.strays:
                aside[index] = rows
            else:
                param.gradient.local.add_(rows)

    def results(self, tally: Ballot) -> Iterator[tuple[ShardedParameter, Shard]]:
        """Each parameter that some rank had a gradient for, with what is yet to be added to it, after its hooks."""
        for model in sorted(self.aside, key=lambda model: model.id):
            got, aside = tally.get(("got", model.id), 0), self.aside[model]
            replicated = len(model.placement.grid.replicas) > 1
            for index in sorted(aside, reverse=True):
                param, rows = model.params[index], aside.pop(index)
                if got >> index & 1:
                    grad = Shard(rows.to(param.device, param.dtype) if replicated else rows, param.spec)
                    for hook in list(hooks.values()) if (hooks := param.gradient_hooks[0]) else ():
                        changed = hook(grad)
                        grad = grad if changed is None else param.as_shard(changed)
                    yield param, grad

    def deliver(self, tally: Ballot) -> None:
        for param, grad in self.results(tally):
            before, after = param.gradient_hooks
            if param.gradient is None:
                param.grad = grad.clone() if before else grad
            else:
                param.gradient.local.add_(grad.local)
            for hook in list(after.values()) if after else ():
                hook(param)
