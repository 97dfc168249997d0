"""Calls into the wrapped models of one process group, and what their parameters resolve to meanwhile.

A pass opens only when something must be gathered, so a model that is held whole runs without a meeting.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm.stopwatch import BETWEEN, MODEL
from sharded.coordinator import Coordinator
from sharded.errors import ShardedError
from sharded.runtime import buffers, memory, node, saved
from sharded.runtime.activations import Activations
from sharded.runtime.backward import Backward
from sharded.runtime.binding import new_binding
from sharded.runtime.state import ModelState
from sharded.runtime.unit import Unit, Whole
from sharded.runtime.wholes import Binding, ForwardRecord
from sharded.schedule import Request
from sharded.torch_internals import in_backward, in_func_transform, outside_func_transforms

MAX_PASSES_IN_KEY = 8
_PAUSE = 0.001
_OUTSIDE = "."  # In the place of a module's name, for uses of parameters outside any call.
_BY_COORDINATOR: weakref.WeakValueDictionary[int, Forward] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class Call:
    """A running call of one of a model's modules."""

    module: nn.Module
    model: ModelState
    thread: int
    units: list[Unit]  # Those that it has bound.
    contexts: list[Any]  # Those that it has entered.


@dataclass
class Outermost:
    """An outermost call. Those of one `verb` and `key` share a plan."""

    model: ModelState
    verb: str
    key: tuple[Any, ...]
    differentiable: bool
    record: ForwardRecord
    passes: int = 0  # Opened for it. There are several if it holds a backward or a write.


class Forward:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._door = coordinator, coordinator.door
        self.calls: list[Call] = []
        self.backward = Backward(coordinator, self.calls)
        self._lock = self.backward.lock  # See Note [Threads].
        self._outermost: Outermost | None = None

    @classmethod
    def of(cls, coordinator: Coordinator) -> Forward:
        return _BY_COORDINATOR.get(id(coordinator)) or _BY_COORDINATOR.setdefault(id(coordinator), cls(coordinator))

    @property
    def record(self) -> ForwardRecord | None:
        return None if self._outermost is None else self._outermost.record

    def is_in_use(self) -> bool:
        """Whether any thread is in a forward or a backward."""
        return bool(self.calls) or self.backward.has_begun

    def is_running(self) -> bool:
        """Whether the calling thread is."""
        return self._is_in_a_call() or self.backward.in_progress()

    def resolves(self) -> bool:
        return self._is_in_a_call() or (torch.is_grad_enabled() and self.backward.in_progress())

    def _is_in_a_call(self) -> bool:
        innermost = self.calls[-1:]  # Another thread may be changing the list.
        return bool(innermost) and (innermost[0].thread == threading.get_ident() or in_backward())

    # Calls

    def take_turn(self, model: ModelState, module: nn.Module, name: str) -> None:
        """Take the lock, for a call of the module of that name. See Note [The coordinator has one door].

        A thread other than the trainer waits until the trainer is between two passes. It then becomes the trainer if it
        trains. Otherwise it reads alone, and `enter` keeps the lock for it until its call ends.
        """
        self._lock.acquire()
        if self._door.is_open() or self._is_in_a_call():
            return
        deadline = time.monotonic() + model.options.timeout
        while self.is_in_use() or self._door.is_stepping:
            # The running call may be waiting for a submodule's. It does not wait for a whole model's.
            is_part_of_the_call = bool(name) and bool(self.calls) and self.calls[0].module is not module
            self._lock.release()
            if is_part_of_the_call or time.monotonic() > deadline:
                raise ShardedError(
                    f"This thread calls {name or 'the model'} while another thread is running the model. Call it from "
                    "one thread at a time, or make the parts that run on several threads one unit, with units=."
                )
            time.sleep(_PAUSE)
            self._lock.acquire()
        if torch.is_grad_enabled() and module.training:
            self._door.take_over()

    def end_turn(self) -> None:
        self._lock.release()

    def enter(self, model: ModelState, module: nn.Module, name: str, numbers: Sequence[int]) -> None:
        """A call of the module of that `name` begins, which gathers the units with these numbers."""
        recomputing, call = self.backward.in_progress(), Call(module, model, threading.get_ident(), [], [])
        if recomputing:
            self.backward.join()
        elif model.offloaded:
            raise ShardedError("The model cannot run inside sharded.offloaded(). Call it after that context has ended.")
        elif not self.calls or not name:
            self._catch_up(model)
        self.calls.append(call)
        if not self._door.is_open():
            call.contexts += _entered([self._lock])
        if self.calls[0] is call and not recomputing:
            self._begin(model, module, name)
        units = [model.units[number] for number in numbers]
        if self._outermost is not None and not recomputing and torch.is_grad_enabled():
            record, budget = self._outermost.record, model.options.activation_budget
            if budget is not None and record.activations is None:
                record.activations = Activations(budget, model.warned, self._coordinator)
            call.contexts += _entered(saved.contexts_for(model, record, units))
        for unit in units:
            model.wholes.begin_call(self._bind(model, unit))
            call.units.append(unit)

    def _catch_up(self, model: ModelState) -> None:
        """With what has happened to the model since its last call."""
        self.backward.abandon()
        model.versions.find_out_who_has_it()
        if model.versions.is_lone:
            model.keep_whole_on_host()
        model.wholes.invalidate_if_aliased()
        if model.aliases and not model.wholes.held():
            model.aliases.require_unedited()
            model.aliases.refresh(have_met=True)

    def share_with_current_stream(self) -> None:
        """A part of a running unit is called, perhaps on another stream than the unit was."""
        if self._coordinator.home.current() == self._coordinator.home.stream:
            return
        with self._lock:
            for call in self.calls:
                for binding in call.model.wholes.bindings.values():
                    binding.whole.share_with_current_stream()

    def leave(self, module: nn.Module) -> None:
        if not self._is_in_a_call():  # This thread's call has raised before it began.
            return
        for depth in reversed(range(len(self.calls))):
            if self.calls[depth].module is module:
                self.unwind(depth)
                return

    def unwind(self, depth: int) -> None:
        """End the calls from `depth` on. There are several after a KeyboardInterrupt, which hooks do not see."""
        with self._lock:
            try:
                while self.calls[depth:]:
                    call = self.calls.pop()
                    for context in reversed(call.contexts):
                        context.__exit__(None, None, None)
                    for unit in call.units:
                        call.model.wholes.end_call(unit)
            finally:
                if not self.calls and self._outermost is not None:
                    self._end(self._outermost)

    def _begin(self, model: ModelState, module: nn.Module, name: str) -> None:
        differentiable = torch.is_grad_enabled()
        if self._door.is_open():
            self._coordinator.home.move_to_current(model.placement.device)
        if (stopwatch := self._coordinator.step_log.stopwatch) is not None:
            stopwatch.begin(MODEL)
        verb = "forward" if differentiable and module.training else "evaluate"
        entry, record = buffers.entry_if_due(model, name, differentiable), ForwardRecord(model.id, name)
        self._outermost = Outermost(model, verb, (name, differentiable, entry is not None), differentiable, record)
        self.backward.records.add(record)
        if entry is not None:
            self.open(model)
            if self._coordinator.schedule.open is not None:  # A rank that reads alone keeps its own buffers.
                self._coordinator.need(entry)

    def _end(self, outermost: Outermost) -> None:
        self._outermost = None
        try:
            if outermost.differentiable:
                outermost.record.finish()
            for model in list(self.backward.models.values()):
                model.wholes.empty_window()
        finally:
            if self._coordinator.schedule.open is not None:
                self._coordinator.close()
        if (stopwatch := self._coordinator.step_log.stopwatch) is not None:
            stopwatch.begin(BETWEEN)
            if outermost.differentiable:
                memory.note_if_fullest(outermost.model)

    # Getting weights

    def resolve(self, model: ModelState, index: int) -> Tensor:
        """A parameter's whole, for code that runs inside a pass."""
        if in_func_transform():
            with outside_func_transforms():
                return self.resolve(model, index)
        unit, at = model.places[index]
        with self._lock:
            binding = self._bind(model, unit)
            if not binding.calls:
                model.wholes.recent[unit] = binding.whole
            return binding.attributes[at]

    def gather_for_operator(self, model: ModelState, index: int, exact: bool) -> Tensor:
        """A parameter's whole for an operator: what it resolves to in a pass, or else fetched on its own."""
        if in_func_transform():
            with outside_func_transforms():
                return self.gather_for_operator(model, index, exact)
        if self.is_running() and not exact:
            return self.resolve(model, index)
        unit, at = model.places[index]
        wholes = {at: self.fetch(model, unit, 1 << at)[0]}
        if exact and model.placement.size == 1:
            wholes[at] = wholes[at].clone()  # It goes to the user, who may edit it.
        elif not exact and self._door.is_open():
            saved.mark(model, unit, wholes, exact=True)
        if torch.is_grad_enabled():
            with self._lock:
                record = self.record if self._is_in_a_call() and self.record else self._outside_record(model)
                self.backward.records.add(record)
                node.connect(node.Gathered(model, unit, [], True, record, self.backward.receive), wholes)
        return wholes[at]

    @contextlib.contextmanager
    def saved_tensor_hooks(self, model: ModelState) -> Iterator[None]:
        """Around one operator on a parameter. Inside a pass its hooks are there already."""
        outside = torch.is_grad_enabled() and not self.is_running()
        contexts = _entered(saved.contexts_for(model, None)) if outside else []
        try:
            yield
        finally:
            for context in contexts:
                context.__exit__(None, None, None)

    def fetch(self, model: ModelState, unit: Unit, mask: int) -> list[Tensor]:
        """Some of a unit's wholes, in their shards' own types."""
        model.versions.find_out_who_has_it()
        if not self._door.is_open():
            return self._coordinator.gather(unit.entry("fetch", mask), model.options.timeout)
        with self._lock:
            self.open(model)
            return self._coordinator.gather(unit.entry("fetch", mask), model.options.timeout)

    def unpack(self, model: ModelState, unit: Unit, at: int, exact: bool, record: ForwardRecord | None) -> Tensor:
        with self._lock:
            if is_backward := self.backward.in_progress():
                self.backward.join(record)
                if self.backward.repeats.sums:
                    self.backward.repeats.turn_to(model, unit)
                if self._coordinator.schedule.open is None:
                    self.backward.start_prefetching(model)
            if exact:
                return self.fetch(model, unit, 1 << at)[0]
            whole = self.whole(model, unit)
            if is_backward or self.calls:
                model.wholes.recent[unit] = whole
            if is_backward and record is not None and model.wholes.keeps_only_the_last:
                # Stop keeping this unit for the backward. Otherwise a tied head stays until the embedding's turn.
                record.kept.pop((unit, None), None)
            return whole.tensors[at]

    def whole(self, model: ModelState, unit: Unit) -> Whole:
        if (whole := model.wholes.find(unit)) is not None:
            whole.share_with_current_stream()
            return whole
        if self._outermost is not None:
            self._outermost.record.last_bound = None
        model.versions.find_out_who_has_it()
        models = list(self.backward.models.values()) if len(self.backward.models) > 1 else [model]
        for one in models:
            one.wholes.move_window()
        self.open(model)
        return model.wholes.gather(unit)

    def open(self, model: ModelState) -> None:
        """Open the pass that the running code belongs to. Outside any, a gather is a read of its own."""
        if model.versions.is_lone or not self._door.is_open():
            return
        if self.backward.in_progress():
            self.backward.join()
            self.backward.open(model)
        elif (outermost := self._outermost) is None:
            self.backward.abandon()
        elif self._coordinator.schedule.open is None:
            model, number = outermost.model, min(outermost.passes, MAX_PASSES_IN_KEY)
            # A forward that finds some weights whole needs fewer gathers, and so has a plan of its own.
            request = Request(outermost.verb, (model.id, *outermost.key, bool(model.wholes.held()), number))
            self._coordinator.open(request, model.options.timeout, model.options.static)
            if self._coordinator.schedule.open is not None:
                outermost.passes += 1

    def _bind(self, model: ModelState, unit: Unit) -> Binding:
        binding = model.wholes.bindings.get(unit)
        if binding is not None and (binding.differentiable or not torch.is_grad_enabled()):
            binding.whole.share_with_current_stream()
            return binding
        if self.backward.in_progress():
            self.backward.join()
            if self.backward.repeats.sums:
                self.backward.repeats.turn_to(model, unit)
        binding = new_binding(model, self.whole(model, unit), self.record, self.backward.receive)
        if self._outermost is not None and self._outermost.differentiable:
            model.wholes.keep(self._outermost.record, binding.key, binding.whole)
        model.wholes.bind(binding)
        return binding

    def _outside_record(self, model: ModelState) -> ForwardRecord:
        """One for all uses of a model's parameters outside its calls."""
        records = (record for record in self.backward.records if (record.model, record.name) == (model.id, _OUTSIDE))
        return next(records, None) or ForwardRecord(model.id, _OUTSIDE)


def _entered(contexts: list[Any]) -> list[Any]:
    try:
        for context in contexts:
            context.__enter__()
    except RuntimeError:  # Saved-tensor hooks are turned off, as they are under `torch.func`.
        return []
    return contexts
