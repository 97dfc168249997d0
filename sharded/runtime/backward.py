"""A backward, as the library sees it: it begins at the first use of a weight, and ends before `backward()` returns.

Note [Threads]
    Autograd has a thread for each device. Python handles signals only on the main one, so Ctrl-C could not end a
    meeting there. `backward()` and `torch.autograd.grad` therefore stay on the calling thread while a sharded model's
    graph is alive. Code that starts the engine in another way still uses those threads, which may even end a backward
    that has failed. So each way in from autograd or from a module's hook takes the one lock of its process group.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm.stopwatch import BETWEEN, MODEL
from sharded.coordinator import Coordinator, collectives
from sharded.errors import ShardedError
from sharded.isolation import Isolated
from sharded.runtime.gradients import ensure_gradient, zeros_like
from sharded.runtime.memory import unreduced_sums
from sharded.runtime.node import OUTDATED_GRAPH, Gathered
from sharded.runtime.repeats import Repeats
from sharded.runtime.state import ModelState
from sharded.runtime.unit import Unit, requires_grad
from sharded.runtime.wholes import ForwardRecord
from sharded.schedule import BACKWARDS, Request
from sharded.tensor import Shard, ShardedParameter, ShardView

MAX_FORWARDS_IN_KEY = 8
_SHARDS = Shard, ShardView, ShardedParameter
_ALL: weakref.WeakSet[Backward] = weakref.WeakSet()


def any_graph_is_alive() -> bool:
    """Of a forward of any sharded model."""
    return any(backward.records for backward in _ALL)


def note_out_of_memory(error: BaseException) -> None:
    """A backward has raised it, perhaps before it came to the first weight."""
    for backward in list(_ALL):
        if backward.records:
            backward.note_out_of_memory(error)


class _Running(threading.local):
    """While a thread is in `backward()`, it holds that one's callbacks.

    Autograd drops them before its error reaches Python. A failed backward would then be over, on all ranks, before
    this one could look at its memory and tell the others why it has failed.
    """

    callbacks: tuple[_EndCallback, ...] | None = None


RUNNING = _Running()


class _EndCallback:
    """Autograd calls this at the end of a backward. If the backward fails, autograd drops it without a call."""

    def __init__(self, backward: Backward) -> None:
        self.backward, self.is_due = backward, True

    @torch_internals.never_compiled
    def __call__(self, failed: bool = False) -> None:
        if not self.is_due:
            return
        with self.backward.lock:
            if self.is_due:  # Unless another thread has ended the backward meanwhile.
                self.is_due = False
                self.backward.finish(failed)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            # The error that ended the backward is on its way to the user. A broken job says so at its next use.
            with contextlib.suppress(ShardedError, torch.OutOfMemoryError):
                self(failed=True)


class Backward:
    def __init__(self, coordinator: Coordinator, calls: Sequence[object]) -> None:
        self.lock, self._coordinator, self._calls = coordinator.door.lock, coordinator, calls
        self.models = cast("Mapping[int, ModelState]", coordinator.models)
        self.records: weakref.WeakSet[ForwardRecord] = weakref.WeakSet()  # Of every forward whose graph is alive.
        self.repeats = Repeats()
        self._delivering = False
        self._end: weakref.ref[_EndCallback] | None = None  # Set while a backward runs.
        self._involved: list[ForwardRecord] = []  # Those that the running backward goes through.
        self._key: tuple[Any, ...] = ()
        self._reducing: ModelState | None = None  # A model that it is going to reduce for.
        self._opened = False  # Whether it has opened a pass that reduces.
        self._asked: set[int] | None = None  # Ids of the parameters that `torch.autograd.grad` is asked about.
        _ALL.add(self)

    def in_progress(self) -> bool:
        return torch_internals.in_backward() and not self._delivering

    @property
    def has_begun(self) -> bool:
        """Whether a backward is under way, on any thread."""
        return self._end is not None

    def join(self, record: ForwardRecord | None = None) -> None:
        """Note that the running backward touches the library. Nested ones are part of the outermost."""
        if self._end is None:
            self._begin()
        if record is not None and not record.in_backward:
            record.in_backward = True
            self._involved.append(record)

    def _begin(self) -> None:
        end = _EndCallback(self)
        self._end, self._opened = weakref.ref(end), False
        torch_internals.after_backward(end)
        if RUNNING.callbacks is not None:
            RUNNING.callbacks += (end,)
        if (stopwatch := self._coordinator.step_log.stopwatch) is not None:
            stopwatch.begin(MODEL)
        gathers: list[Gathered] = []
        for record in list(self.records):
            record.nodes = [reference for reference in record.nodes if reference() is not None]
            nodes = [node for reference in record.nodes if (node := reference()) is not None]
            if due := [node.gathered for node in filter(torch_internals.will_execute, nodes)]:
                gathers += due
                self.join(record)
        self.repeats.begin(gathers)
        for model in list(self.models.values()):
            model.wholes.invalidate_if_aliased()
            if model.nonfinite.is_finite and not _holds_unreduced_gradients(model):
                model.nonfinite.forget()  # What was checked under `no_sync` has been zeroed since.
        in_order = sorted({gathered.model for gathered in gathers}, key=lambda model: model.id)
        self._reducing = next((model for model in in_order if model.gradients.syncing), None)
        # Backwards share a plan when they go back through the same forwards, with the same weights to train.
        forwards = sorted((record.model, record.name, bool(record.kept)) for record in self._involved)
        situations = [(model.id, *model.gradients.situation(), model.trainable()) for model in in_order]
        self._key = tuple(forwards[:MAX_FORWARDS_IN_KEY]), tuple(situations)

    def open(self, model: ModelState, reducing: bool = False) -> None:
        """Open a pass for the running backward. One that will reduce nothing is a read, which a rank may do alone."""
        current = self._coordinator.schedule.open
        if model.versions.is_lone:
            return
        if current is None or (reducing and current.kind.verb not in BACKWARDS):
            verb = "backward" if reducing or self._reducing else "local backward"
            self._opened |= verb == "backward"
            self._coordinator.open(Request(verb, (model.id, *self._key)), model.options.timeout, model.options.static)

    def start_prefetching(self, model: ModelState) -> None:
        """Open the pass at the first weight, even if that is still whole, so that the next gather hides behind it."""
        if self._reducing is not None and model.options.stage == 3:
            self.open(model)

    def finish(self, failed: bool) -> None:
        involved, reducing = self._involved, self._reducing
        self._end, self._involved, self._reducing = None, [], None
        self.repeats.begin([])  # It would keep the records alive.
        for record in involved:
            record.kept, record.in_backward = {}, False
        if not self._calls:
            for model in list(self.models.values()):
                model.wholes.empty_window()
        if not self._calls and (stopwatch := self._coordinator.step_log.stopwatch) is not None:
            stopwatch.begin(BETWEEN)
        if self._asked is not None:
            return
        if failed and reducing is not None and not self._opened:
            self.open(reducing, reducing=True)  # The other ranks are in this backward, and must hear that it failed.
        if "backward" in self._coordinator.open_verb:
            self._coordinator.close(failed)

    def note_out_of_memory(self, error: BaseException) -> None:
        self._coordinator.note_if_out_of_memory(error)

    def abandon(self) -> None:
        """End a backward that has failed. Autograd may not have dropped its callback yet, or may be doing so now."""
        with self.lock:
            if self._end is not None and not self.in_progress() and (end := self._end()) is not None:
                end(failed=True)

    def run_as_afterwards(self, work: Callable[[], None]) -> None:
        """Run the user's hooks on parameters. That is inside autograd's last callback, but they must see shards."""
        outer, self._delivering = self._delivering, True
        try:
            with torch.no_grad():
                work()
        finally:
            self._delivering = outer

    # The three ways by which a gradient arrives

    def receive(self, node: Any, grads: list[Tensor | None]) -> None:
        """At a gather's node."""
        gathered, unit = node.gathered, node.gathered.unit
        if unit.model != gathered.model.id:
            raise ShardedError(OUTDATED_GRAPH)
        with self.lock:
            self.join(gathered.record)
            wholes, is_expected = gathered.model.wholes, self.repeats.expects_more(gathered)
            whole = wholes.find(unit) if is_expected else None
            if gathered.record is not None:
                gathered.record.kept.pop((unit, id(node)), None)
            wholes.release(unit)
            if whole is not None:  # The backward of its next call needs it too.
                wholes.recent[unit] = whole
            with torch_internals.without_torch_function():
                wanted = self.wanted([unit.params[at] for at in gathered.positions], node)
            wanted_grads = {at: grads[place] for place, at in enumerate(gathered.positions) if wanted[place]}
            grads.clear()
            self.hand_in(gathered.model, unit, wanted_grads, is_expected)

    def receive_direct(self, model: ModelState, index: int, grad: Tensor) -> Tensor:
        """At a shard itself, from an `autograd.Function` that was handed one. Returns what autograd is left with."""
        (unit, at), param = model.places[index], model.params[index]
        with self.lock:
            self.join()
            self.hand_in(model, unit, {at: grad})
            model.gradients.note_direct(index)
            if self._asked is None:
                ensure_gradient(param)  # Autograd is about to add to it.
        return zeros_like(param)

    def receive_ignored(self, model: ModelState, index: int, grad: Tensor) -> None:
        """At a parameter that every rank holds whole."""
        name, param = list(model.blueprint.ignored.items())[index]
        if self._asked is not None:
            return
        before, after = torch_internals.hooks_of(param)
        if self._coordinator.size > 1:
            _require_dense(name, grad)
            if len(before) > 1 or after or not _accumulates(torch.autograd.graph.get_gradient_edge(param).node):
                raise ShardedError(
                    f"{name} is in ignore=, so its gradient is averaged only at the end of backward(): its hooks, or "
                    "torch.autograd.grad, would get one rank's own. Read `.grad` after backward(), or do not ignore it."
                )
        with self.lock:
            self.join()
            if model.nonfinite.is_on:
                model.nonfinite.check({name: grad})
            model.gradients.note_ignored(index)
            if model.gradients.syncing:
                self.open(model, reducing=True)

    def wanted(self, params: list[ShardedParameter], node: Any) -> list[bool]:
        """For each of a node's parameters, whether the running backward computes its gradient."""
        if self._asked is not None:
            return [id(param) in self._asked for param in params]
        are_wanted = list(map(requires_grad, params))
        for at, (leaf, _) in enumerate(node.next_functions):
            try:
                are_wanted[at] &= torch_internals.will_execute(leaf)
            except RuntimeError:
                raise ShardedError(
                    f"torch.autograd.grad was asked about {params[at].spec.name} in a way that hides the parameter, "
                    "such as a GradientEdge. Pass the parameter itself. With torch's pipeline schedules, choose one "
                    "that does not split the backward, such as Schedule1F1B."
                ) from None
        return are_wanted

    def hand_in(
        self, model: ModelState, unit: Unit, grads: dict[int, Tensor | None], is_expected: bool = False
    ) -> None:
        """`is_expected` says that the unit is about to get more gradients."""
        if not grads:
            return
        if model.versions.is_lone:
            raise ShardedError(
                f"This backward reaches {unit.params[min(grads)].spec.name} of a copy that only some ranks have made, "
                "so its gradient cannot be averaged. Copy the model on every rank, or freeze the copy."
            )
        if torch.is_grad_enabled():
            raise ShardedError(
                f"create_graph=True cannot give a differentiable gradient for {unit.params[min(grads)].spec.name}: a "
                "reduce is not part of the graph. Ask only for the gradients of inputs, as a gradient penalty does."
            )
        _make_plain(unit, grads)
        if model.nonfinite.is_on:
            model.nonfinite.check({unit.params[at].spec.name: grad for at, grad in grads.items()})
        with self._coordinator.home.entered(grads.values()):
            if self.reduces(model):
                self.open(model, reducing=True)
                if self.repeats.sums:
                    self.repeats.turn_to(model, unit)
                if is_expected or unit in self.repeats.sums:
                    self.repeats.add(model, unit, grads, is_expected)
                else:
                    model.gradients.hand_in(unit, grads)
            else:
                with Isolated():
                    model.gradients.accumulate(unit, grads)

    def reduces(self, model: ModelState) -> bool:
        return model.gradients.syncing or self._asked is not None

    def differentiate(self, model: ModelState, inputs: Sequence[Tensor], run: Callable[[], Any]) -> list[Tensor | None]:
        """Run `torch.autograd.grad` as a backward of its own, whose averaged gradients are returned."""
        coordinator, asked, options = self._coordinator, set(map(id, inputs)), model.options
        coordinator.open(Request("autograd.grad", (model.id, len(asked))), options.timeout, options.static)
        outer, self._asked = self._asked, asked
        try:
            grads = list(run())
        except Exception:
            self._asked = outer
            coordinator.close(failed=True)
            raise
        self._asked = outer
        coordinator.close()
        models = list(self.models.values())
        captured = {key: grad for one in models for key, grad in one.gradients.take_captured().items()}
        ignored = {id(param) for one in models for param in one.ignored}
        for at, tensor in enumerate(inputs):
            if isinstance(tensor, ShardedParameter):
                grads[at] = captured.get(id(tensor))
            elif id(tensor) in ignored and coordinator.combine(grads[at] is not None, any):
                grads[at] = torch.zeros_like(tensor) if grads[at] is None else grads[at].clone()
                collectives.average(coordinator, model.placement.device, [grads[at]])
        return grads


def _holds_unreduced_gradients(model: ModelState) -> bool:
    return bool(unreduced_sums(model)) or any(param.grad is not None for param in model.ignored)


def _accumulates(leaf: Any) -> bool:
    try:
        return torch_internals.will_execute(leaf)
    except RuntimeError:
        return False


def _make_plain(unit: Unit, grads: dict[int, Tensor | None]) -> None:
    """Make each gradient a dense tensor of the shape that is reduced."""
    for at, grad in grads.items():
        spec = unit.params[at].spec
        if type(grad) in _SHARDS:  # A custom function has computed it from a shard, such as a copy of the weight.
            grads[at] = grad = grad.full_tensor()  # type: ignore[union-attr]
        if grad is not None and grad.is_sparse:
            _require_dense(spec.name, grad)
        if grad is not None and spec.part is not None and grad.shape != spec.cut.shape:
            grads[at] = spec.part.take(grad)  # It was used whole, outside the model.


def _require_dense(name: str, grad: Tensor) -> None:
    if grad.is_sparse:
        raise ShardedError(f"{name} got a sparse gradient, which cannot be averaged. Pass sparse=False to its layer.")
