"""Which units are whole, and what their parameters resolve to, as calls into a model begin and end.

A pass opens only when something must be gathered, so a model that is held whole runs without a meeting.

A whole lives for as long as one of these holds it:

    a running call of its unit   until the call returns
    the window                   until it goes unused from one gather to the next, or the pass ends
    a forward's ticket           until its backward, as `keeping` decides
    `gathered`                   until the context ends
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.runtime import edits, graph, keeping, saved
from sharded.runtime.backward import Backward
from sharded.runtime.binding import Binding
from sharded.runtime.graph import Ticket
from sharded.runtime.threads import exclusive
from sharded.runtime.unit import Source, Unit, Whole, mark_source
from sharded.schedule import Entry, Wish

if TYPE_CHECKING:
    from sharded.runtime.attach import Table
    from sharded.runtime.engine import Engine
    from sharded.runtime.model import Model

MAX_SEGMENTS = 8
LOOSE = "."  # No module has this name.


@dataclass(slots=True)
class Frame:
    """A running call of one of the model's modules."""

    module: nn.Module
    units: list[Unit] = field(default_factory=list)
    contexts: list[Any] = field(default_factory=list)


class Kind(NamedTuple):
    """Forwards of one kind share a plan."""

    verb: str
    name: str  # Of the module that is called.
    differentiable: bool
    buffers: bool  # Whether they are broadcast first.


@dataclass
class Forward:
    """An outermost call."""

    model: Model
    kind: Kind
    ticket: Ticket
    segments: int = 0  # Passes opened for it. There are several if it holds a backward or a write.
    muted: list[nn.Module] = field(default_factory=list)


class Passes:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.lock = engine, threading.RLock()
        self.frames: list[Frame] = []
        self.forward: Forward | None = None
        self.backward = Backward(self)
        self._recent: dict[Unit, Whole] = {}  # The window: used since the last gather,
        self._older: dict[Unit, Whole] = {}  # and before it.

    def is_running(self) -> bool:
        return bool(self.frames) or self.backward.in_progress()

    def resolves(self) -> bool:
        """Whether `module.weight` is the whole now: in a forward or a recomputation, but not in a backward hook."""
        return bool(self.frames) or (torch.is_grad_enabled() and self.backward.in_progress())

    # Calls

    @exclusive
    def enter(self, module: nn.Module, table: Table) -> None:
        if self.frames and not table.units:
            self.frames.append(Frame(module))
            return
        model, outermost = table.model, not self.frames
        recomputing = self.backward.in_progress()
        if recomputing:
            self.backward.join()
        elif model.offloaded:
            raise ShardedError("The model cannot run inside sharded.offloaded(). Call it after that context has ended.")
        elif outermost or not table.name:
            self.backward.abandon()
            model.tree.refresh(model)
            model.forget_wholes_if_lent()
        frame = Frame(module)
        self.frames.append(frame)
        if outermost and not recomputing:
            self._begin(model, module, table.name)
        if self.forward is not None and not recomputing and torch.is_grad_enabled():
            self._push_savers(frame, table, self.forward.ticket)
        for number in table.units:
            unit = model.units[number]
            binding = self._bind(model, unit, module)
            binding.frames += 1
            frame.units.append(unit)
            binding.install()

    def leave(self, module: nn.Module) -> None:
        frames = self.frames
        if frames and frames[-1].module is module:
            self.unwind(len(frames) - 1)
        elif depths := [depth for depth, frame in enumerate(frames) if frame.module is module]:
            self.unwind(depths[-1])

    @exclusive
    def unwind(self, depth: int) -> None:
        """End the calls from `depth` on. There are several after a KeyboardInterrupt, which hooks do not see."""
        try:
            while len(self.frames) > depth:
                frame = self.frames.pop()
                while frame.contexts:
                    frame.contexts.pop().__exit__(None, None, None)
                for unit in frame.units:
                    if (binding := unit.binding) is not None and binding.frames:
                        binding.frames -= 1
                        if not binding.frames:
                            self._older[unit] = binding.whole
                            self._unbind(unit)
        finally:
            if not self.frames and self.forward is not None:
                self._end(self.forward)

    def _begin(self, model: Model, module: nn.Module, name: str) -> None:
        differentiable = torch.is_grad_enabled()
        # As in DDP: before each forward with autograd on, and before the first one after that.
        buffers = (differentiable or model.buffers_due) and model.options.sync_buffers and name in model.tree.buffered
        buffers = buffers and self.engine.size > 1
        model.buffers_due = differentiable or (model.buffers_due and bool(name))
        verb = "forward" if differentiable and module.training else "evaluate"
        self.forward = Forward(model, Kind(verb, name, differentiable, buffers), Ticket(model, name))
        self.backward.tickets.add(self.forward.ticket)
        if not name and not torch_internals.compile_in_use():  # Compiled code may guard on the hooks.
            self.forward.muted = model.tree.mute_parts()
        if buffers:
            self._open(model)
            self.engine.need(Entry("buffers", model.id, list(model.tree.modules).index(name), 0, 0))

    def _end(self, forward: Forward) -> None:
        self.forward = None
        if forward.model.problem is None:  # Or else it was unwrapped meanwhile.
            forward.model.tree.unmute(forward.muted)
        try:
            if forward.kind.differentiable:
                keeping.keep_last_used(forward.ticket)
            self.release_loose()
        finally:
            if self.engine.schedule.open is not None:
                self.engine.close()

    def _push_savers(self, frame: Frame, table: Table, ticket: Ticket) -> None:
        model = table.model
        contexts: list[Any] = [hooks] if (hooks := saved.saver(ticket)) is not None else []
        if torch.is_autocast_enabled(model.placement.device_type) and not torch_internals.compile_in_use():
            frozen = any(not param.requires_grad for number in table.units for param in model.units[number].params)
            if frozen and (contexts or saved.is_saving()):
                contexts.append(saved.CastWatcher())  # type: ignore[no-untyped-call]
        for context in contexts:
            context.__enter__()
            frame.contexts.append(context)

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """For one operator on a parameter outside any call."""
        hooks = saved.saver(None) if torch.is_grad_enabled() and not self.is_running() else None
        return hooks or contextlib.nullcontext()

    # Getting weights

    @exclusive
    def resolve(self, model: Model, index: int) -> Tensor:
        unit, at = model.place[index]
        binding = self._bind(model, unit)
        if not binding.frames:
            self._recent[unit] = binding.whole
        return binding.tensors[at]

    @exclusive
    def use(self, model: Model, index: int, exact: bool) -> Tensor:
        """A parameter's whole for an operator: what it resolves to in a pass, or else fetched on its own."""
        if self.is_running() and not exact:
            return self.resolve(model, index)
        unit, at = model.place[index]
        wholes = {at: self.fetch(model, index)}
        if exact and model.placement.size == 1:
            wholes[at] = wholes[at].clone()  # It goes to the user, who may edit it.
        if not exact:
            version = torch_internals.version_of(wholes[at])
            mark_source(wholes[at], Source(weakref.ref(model), index, True, model.stamp, version))
        if torch.is_grad_enabled():
            ticket = self.forward.ticket if self.forward else self._loose_ticket(model)
            self.backward.tickets.add(ticket)
            graph.connect(model, unit, wholes, True, ticket)
        return wholes[at]

    def _loose_ticket(self, model: Model) -> Ticket:
        """One ticket for all uses of a model's parameters outside its calls."""
        return next((t for t in self.backward.tickets if t.model is model and t.name == LOOSE), Ticket(model, LOOSE))

    @exclusive
    def fetch(self, model: Model, index: int) -> Tensor:
        unit, at = model.place[index]
        self._open(model)
        return self.engine.gather(model, model.entry("fetch", unit, 1 << at))[0]

    def unpack(self, model: Model, index: int, exact: bool, ticket: Ticket | None) -> Tensor:
        """The whole of a weight that a forward has saved."""
        unit, at = model.place[index]
        whole = self._recent.get(unit)
        # For all but the first of a unit's weights there is nothing to change, and so nothing to lock.
        if whole is not None and not exact and ticket in self.backward.involved and (tensors := whole.tensors):
            return tensors[at]
        return self._unpack(model, index, exact, ticket)

    @exclusive
    def _unpack(self, model: Model, index: int, exact: bool, ticket: Ticket | None) -> Tensor:
        if in_backward := self.backward.in_progress():
            self.backward.join(ticket)
        if exact:
            return self.fetch(model, index)
        unit, at = model.place[index]
        whole = self.whole(model, unit)
        if in_backward or self.frames:
            self._recent[unit] = whole
        if in_backward and ticket is not None and keeping.keeps_only_the_last(model):
            ticket.kept.pop(id(unit), None)  # The window takes over, or a tied head would stay to the very end.
        return whole.tensors[at]

    def whole(self, model: Model, unit: Unit) -> Whole:
        whole = unit.whole()
        if whole is None:
            if self.forward is not None:
                self.forward.ticket.latest = None
            self._age_window()
            self._open(model)
            whole = Whole(model, unit, self.engine.gather(model, model.entry("gather", unit)))
            unit.kept, model.has_wholes = weakref.ref(whole), True
        if unit.pins:
            unit.pinned = whole
        return whole

    def _open(self, model: Model) -> None:
        """Open the pass that the running code belongs to. Outside any, a gather is a read of its own."""
        if self.backward.in_progress():
            self.backward.join()
            self.backward.open(model)
        elif self.forward is None:
            self.backward.abandon()
        elif self.engine.schedule.open is None:
            model, (verb, *kind) = self.forward.model, self.forward.kind
            # A forward that finds some weights whole needs fewer gathers, and so has a plan of its own.
            warm = model.has_wholes and any(unit.whole() for unit in model.units)
            self.engine.open(Wish(verb, (model.id, *kind, warm, min(self.forward.segments, MAX_SEGMENTS))), model)
            self.forward.segments += 1

    def _bind(self, model: Model, unit: Unit, caller: nn.Module | None = None) -> Binding:
        before, forward = unit.binding, self.forward
        if before is not None and (before.differentiable or not torch.is_grad_enabled()):
            return before
        if self.backward.in_progress():
            self.backward.join()
        binding = Binding(model, unit, self.whole(model, unit), forward.ticket if forward else None)
        if forward is not None and forward.kind.differentiable:
            keeping.keep(forward.ticket, binding, caller, self.backward.tickets)
        self._unbind(unit)
        binding.frames, unit.binding = before.frames if before else 0, binding
        return binding

    # Releasing them

    def _unbind(self, unit: Unit) -> None:
        binding, unit.binding = unit.binding, None
        if binding is not None:
            binding.uninstall()
            edits.write_back(unit, binding)

    def release(self, unit: Unit) -> None:
        """Let go of a unit, unless it is running."""
        self._recent.pop(unit, None)
        self._older.pop(unit, None)
        if unit.binding is not None and not unit.binding.frames:
            self._unbind(unit)

    def release_loose(self) -> None:
        for unit in [*self._recent, *self._older]:
            self.release(unit)

    def _age_window(self) -> None:
        for unit in [unit for unit in self._older if unit not in self._recent]:
            self.release(unit)
        self._older, self._recent = self._recent, {}

    def unbind_all(self, model: Model) -> None:
        """Before a write. Running calls gather again when they next look a weight up."""
        for unit in model.units:
            self._unbind(unit)
