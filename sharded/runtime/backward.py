"""A backward, as the library sees it: it begins at the first use of a weight, and ends before `backward()` returns."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.runtime import gradients, plain
from sharded.runtime.graph import Ticket
from sharded.runtime.threads import exclusive
from sharded.runtime.unit import Unit
from sharded.schedule import BACKWARDS, Wish
from sharded.tensor import ShardedParameter
from sharded.tensor.shard import ActsAsWhole

if TYPE_CHECKING:
    from sharded.runtime.model import Model
    from sharded.runtime.passes import Passes

MAX_FORWARDS_IN_KEY = 8


class _End:
    """Autograd calls this at the end of the backward. If the backward fails it only drops it, which tells as much."""

    def __init__(self, backward: Backward) -> None:
        self.backward: Backward | None = backward

    @torch_internals.left_alone
    def __call__(self) -> None:
        backward, self.backward = self.backward, None
        if backward is not None:
            backward.finish()

    def fail(self) -> None:
        if (backward := self.backward) is not None:
            with backward.lock:
                if self.backward is not None:
                    self.backward = None
                    backward.finish(failed=True)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            # The error that ended the backward is on its way to the user. A broken job says so at its next use.
            with contextlib.suppress(ShardedError):
                self.fail()


class Backward:
    def __init__(self, passes: Passes) -> None:
        self.passes, self.engine, self.lock = passes, passes.engine, passes.lock
        self.tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()  # Of every forward whose graph is alive.
        self._end: weakref.ref[_End] | None = None  # Set while a backward runs.
        self.involved: list[Ticket] = []  # Those that the running backward goes through.
        self._opened = False
        self._key: tuple[Any, ...] = ()
        self._syncing: Model | None = None  # One of the models that this backward is going to reduce for.
        self._captured: set[int] | None = None  # Ids of the parameters that `torch.autograd.grad` is asked about.

    def in_progress(self) -> bool:
        """Whether autograd is running this code."""
        return torch_internals.current_graph_task() != -1 and not self.engine.delivering

    def is_capturing(self) -> bool:
        return self._captured is not None

    def join(self, ticket: Ticket | None = None) -> None:
        """Note that the running backward touches the library. Nested ones are part of the outermost."""
        if self._end is None:
            end = _End(self)
            self._end = weakref.ref(end)
            torch_internals.after_backward(end)
            due = {one: found for one in self.tickets if (found := one.due())}
            self.involved, self._opened = [], False
            for one in due:
                self._involve(one)
            models = {model for found in due.values() for model in found}
            for model in list(self.engine.models.values()):
                model.forget_wholes_if_lent()
            self._syncing = min((model for model in models if model.syncing), key=lambda m: m.id, default=None)
            # Backwards share a plan when they go back through the same forwards, with the same weights to train.
            forwards = sorted((one.model.id, one.name, bool(one.kept)) for one in due)[:MAX_FORWARDS_IN_KEY]
            self._key = tuple(forwards), tuple(sorted(map(_situation, models)))
        if ticket is not None and ticket not in self.involved:
            self._involve(ticket)

    def _involve(self, ticket: Ticket) -> None:
        self.involved.append(ticket)
        ticket.looked_up.clear()

    def open(self, model: Model, reducing: bool = False) -> None:
        """Have a pass open for what the backward needs. Until it has something to reduce, it is a mere read."""
        current = self.engine.schedule.open
        if current is not None and (not reducing or current.kind.verb in BACKWARDS):
            return
        verb = "backward" if reducing or self._syncing else "local backward"
        self._opened |= verb == "backward"
        self.engine.open(Wish(verb, (model.id, *self._key)), model)

    def finish(self, failed: bool = False) -> None:
        self._end = None
        for ticket in self.involved:
            ticket.kept.clear()
        self.involved = []
        if not self.passes.frames:
            self.passes.release_loose()
        syncing, self._syncing = self._syncing, None
        if failed and syncing is not None and self._captured is None and not self._opened:
            self.open(syncing, reducing=True)  # The other ranks are in this backward, and must hear that it failed.
        current = self.engine.schedule.open
        if self._captured is None and current is not None and "backward" in current.kind.verb:
            self.engine.close(failed)

    @exclusive
    def abandon(self) -> None:
        """See that a backward that has failed is over, whether autograd has yet to drop its callback or is doing so."""
        if self._end is not None and not self.in_progress() and (end := self._end()) is not None:
            end.fail()

    @exclusive
    def receive(self, node: Any, grads: Sequence[Tensor | None]) -> None:
        """Take the whole gradients that have arrived at a gather's node."""
        model, unit, positions, _, ticket = node.job
        self.join(ticket)
        if ticket is not None:
            ticket.kept.pop(id(node), None)
        self.passes.release(unit)
        with torch_internals.without_torch_function():
            wanted = dict(zip(positions, grads, strict=True))
            everything = self._captured is None and torch_internals.executes_everything()
            if not everything or not all(map(gradients.requires_grad, unit.params)):
                leaves = zip(wanted.items(), node.next_functions, strict=True)
                wanted = {at: grad for (at, grad), (leaf, _) in leaves if self._is_wanted(unit.params[at], leaf)}
        self._hand_in(model, unit, wanted)

    @exclusive
    def receive_stray(self, model: Model, index: int, grad: Tensor) -> None:
        """Take a gradient that went straight to a shard, from an `autograd.Function` that was handed one."""
        unit, at = model.place[index]
        if isinstance(grad, ActsAsWhole):
            raise ShardedError(
                f"The gradient for {unit.params[at].spec.name} was computed from this rank's rows alone, so it cannot "
                "be averaged. Give the autograd.Function sharded.full(parameter) instead of the parameter."
            )
        self.join()
        self._hand_in(model, unit, {at: grad})
        if (ledger := self.engine.traffic.ledger) is not None:
            ledger.strays.add((model.id, index))

    @exclusive
    def receive_ignored(self, model: Model, index: int, grad: Tensor) -> None:
        """Autograd adds an ignored parameter's gradient to `.grad` itself. The close averages that."""
        param, name = model.ignored[index], list(model.blueprint.ignored)[index]
        if self._captured is not None:
            return
        before, after = torch_internals.hooks_of(param)
        if self.engine.size > 1:
            _check_dense(name, grad)
            if len(before) > 1 or after or not _accumulates(torch.autograd.graph.get_gradient_edge(param).node):
                raise ShardedError(
                    f"{name} is in ignore=, so its gradient is averaged only at the end of backward(): its hooks, or "
                    "torch.autograd.grad, would get one rank's own. Read `.grad` after backward(), or do not ignore it."
                )
        self.join()
        model.unaveraged |= 1 << index
        if model.syncing:
            self.open(model, reducing=True)
        else:
            gradients.UNAVERAGED.add(model)

    def _is_wanted(self, param: ShardedParameter, leaf: Any) -> bool:
        if self._captured is not None:
            return id(param) in self._captured
        try:
            return gradients.requires_grad(param) and torch_internals.will_execute(leaf)
        except RuntimeError:
            raise ShardedError(
                f"torch.autograd.grad was asked about {param.spec.name} in a way that hides the parameter, such as a "
                "GradientEdge. Pass the parameter itself."
            ) from None

    def _hand_in(self, model: Model, unit: Unit, grads: dict[int, Tensor | None]) -> None:
        if not grads:
            return
        if torch.is_grad_enabled():
            raise ShardedError(
                f"create_graph=True cannot give a differentiable gradient for {unit.params[min(grads)].spec.name}: a "
                "reduce is not part of the graph. Ask only for the gradients of inputs, as a gradient penalty does."
            )
        for at, grad in grads.items():
            if grad is None:
                continue
            if grad.is_sparse:
                _check_dense(unit.params[at].spec.name, grad)
            if torch_internals.is_bare_zeros(grad):
                grads[at] = grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            if model.blueprint.parallel and (spec := unit.params[at].spec).part and grad.shape != spec.cut.shape:
                grads[at] = spec.part.take(grad)  # It was used whole, outside the model.
        if model.syncing or self._captured is not None:
            self.open(model, reducing=True)
            self.engine.reduce(model, unit, grads)
            return
        with torch_internals.Offstage():
            for at, grad in grads.items():
                if grad is not None:
                    gradients.accumulate(model, unit.members[at], grad, model.item("reduce", unit.members[at]).dtype)

    def differentiate(self, model: Model, inputs: Sequence[Tensor], run: Callable[[], Any]) -> list[Tensor | None]:
        """Run `torch.autograd.grad` as a backward of its own, whose reduced gradients are returned."""
        asked = {id(tensor) for tensor in inputs}
        ignored = {id(param) for other in self.engine.models.values() for param in other.ignored}
        self.engine.open(Wish("autograd.grad", (model.id, len(asked))), model)
        outer, self._captured = self._captured, asked
        try:
            grads = list(run())
        except Exception:
            self._captured = outer
            self.engine.close(failed=True)
            raise
        self._captured = outer
        reduced = {id(param): grad for param, grad in self.engine.close()}
        for position, tensor in enumerate(inputs):
            if isinstance(tensor, ShardedParameter):
                grads[position] = reduced.get(id(tensor))
            elif id(tensor) in ignored:
                grads[position] = plain.average_if_any(model, grads[position], tensor)
        return grads


def _situation(model: Model) -> tuple[int, ...]:
    """What decides the reduces of a backward, apart from its graph."""
    owing = bool(model.unreduced), bool(model.put_off), model.unaveraged
    return model.id, model.syncing, model.syncing_replicas, *owing, model.trainable()


def _accumulates(leaf: Any) -> bool:
    try:
        return torch_internals.will_execute(leaf)
    except RuntimeError:
        return False


def _check_dense(name: str, grad: Tensor) -> None:
    if grad.is_sparse:
        raise ShardedError(f"{name} got a sparse gradient, which cannot be averaged. Pass sparse=False to its layer.")
