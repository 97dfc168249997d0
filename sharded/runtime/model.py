"""A wrapped model, as its parameters and its coordinator know it: their `Owner`, and its `Participant`.

A pickled model names `Model` and `Blueprint` here.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import Transfer
from sharded.comm.stopwatch import BETWEEN, OPTIMIZER
from sharded.comm.world import hash_of
from sharded.coordinator.participant import Statement
from sharded.errors import ShardedError
from sharded.layout import outermost_units
from sharded.runtime import buffers, describing, memory, nonfinite, out_of_memory, patches
from sharded.runtime.forward import Forward
from sharded.runtime.state import Blueprint, ModelState
from sharded.runtime.unit import BoundBatch, Unit
from sharded.runtime.wholes import ForwardRecord
from sharded.schedule import (
    ADVANCE_REDUCES,
    BACKWARDS,
    END_OF_EXCHANGE,
    EXCHANGES,
    GATHERS,
    REDUCES,
    Batch,
    Entry,
    Report,
    Request,
)
from sharded.tensor import Placement, Shard, Spec, Versions, pickling, shard_parameter
from sharded.tensor.adopting import FormerMemory, Geometry
from sharded.tensor.extensions import cut_for

_BATCHES_A_UNIT = 16
_COPIES = Counter[tuple[str, int]]()  # Made so far, by the unique_name and the write count of their original.


class Totals(NamedTuple):
    """Of all models on the process group."""

    meetings: int
    plan_misses: int
    wait_seconds: float
    operator_gathers: int
    bytes_within_nodes: int
    bytes_across_nodes: int


@dataclass
class Counts:
    baseline: Totals  # The model's `totals` when counting began.
    gathers: Counter[str] = field(default_factory=Counter)  # By unit.
    reduces: Counter[str] = field(default_factory=Counter)
    bytes_gathered: int = 0
    bytes_reduced: int = 0
    bytes_exchanged: int = 0


class Model(ModelState):
    """Its modules hold it, and it holds them weakly, so that deleting them frees everything at once."""

    problem: str | None = None  # Why an unpickled or unwrapped model cannot run.

    def __init__(
        self, blueprint: Blueprint, placement: Placement, id: int, unique_name: str, is_copy: bool = False
    ) -> None:
        super().__init__(placement, blueprint.options)
        self.unique_name = unique_name  # Like the id, but it also differs from job to job.
        self.forward = Forward.of(self.coordinator)
        self._patches = patches.hold_for(placement)
        if self.coordinator.home.stream is None:
            self.coordinator.home.move_to_current(placement.device)
        self._take_parameters(blueprint, id, is_copy)

    def _take_parameters(self, blueprint: Blueprint, id: int, is_copy: bool) -> None:
        options = self.options
        self.lay_out(blueprint, id, lambda: Versions(self, id, self.placement, options.timeout, options.static))
        self._batches: dict[Batch, BoundBatch] = {}
        self._outermost = outermost_units(blueprint.layouts)
        self.reset_counts()
        reference: weakref.ref[Any] = weakref.ref(self)
        hash(reference)  # Parameters may outlive the model, and a dead reference has a hash only if it had one before.
        for index, param in enumerate(self.params):
            param.alias_state.owner, param.alias_state.index = reference, index
            if param.gradient is not None:
                param.gradient.alias_state.gradient_of, param.gradient.alias_state.index = reference, index
        self._hook_handles = [
            _hook(param, functools.partial(_on_gradient, reference, index, is_shard))
            for is_shard, params in ((True, self.params), (False, self.ignored))
            for index, param in enumerate(params)
            if param.dtype.is_floating_point or param.dtype.is_complex
        ]
        self.versions.begin(is_copy)
        self.coordinator.models[id] = self
        if not is_copy:
            describing.log_layout(self)

    def _let_go_of_parameters(self) -> None:
        self.wholes.invalidate()
        for handle in self._hook_handles:
            handle.remove()
        for param in self.params:
            param.alias_state.owner = None
        del self.coordinator.models[self.id]

    def retire(self, problem: str) -> None:
        """End the model. Its parameters stay shards. All ranks do this together."""
        self.versions.before_retiring()
        self._let_go_of_parameters()
        self.versions.retire()
        self.problem = problem

    def change_parameters(self, blueprint: Blueprint) -> None:
        """Go on with other parameters and units. The new id makes the ranks forget their plans."""
        gradients, versions = self.gradients, self.versions
        self.aliases.lay_out(self.units)
        self._let_go_of_parameters()
        self.coordinator.wrapped += 1
        self._take_parameters(blueprint, self.coordinator.wrapped, is_copy=False)
        self.gradients.follow(gradients)
        self.versions.follow(versions)
        versions.retire()

    def has_changed(self) -> bool:
        """Whether its modules hold other parameters than it was laid out for."""
        root = self.tree.alive().get("")
        return root is not None and set(map(id, root.parameters())) != set(map(id, (*self.params, *self.ignored)))

    def watch_former_memory(self, former: Sequence[FormerMemory]) -> None:
        for param, reference, geometry in former:
            if (storage := reference()) is not None:
                self.aliases.add(param, storage, geometry)

    def reset_counts(self) -> None:
        self.counts = Counts(self.totals())

    def totals(self) -> Totals:
        group, by_operators = self.coordinator, self.placement.operator_gathers.total()
        return Totals(
            group.meetings, group.schedule.misses, group.wait_seconds, by_operators, *group.world.bytes_sent()
        )

    def units_to_pin(self) -> list[Unit]:
        """Those that may stay whole through a method that calls the model many times."""
        if not self.wholes.keeps_only_the_last:
            return self.wholes.units_that_fit()
        # These are whole throughout a call of the model, so keeping them from one call to the next adds to no peak.
        return [self.units[number] for number in self._outermost]

    def saved_weight(self, unit: Unit, at: int, exact: bool, record: ForwardRecord | None) -> Tensor:
        return self.forward.unpack(self, unit, at, exact, record)

    # What parameters ask of their `Owner`

    def is_running(self) -> bool:
        return self.forward.is_running()

    def resolves(self) -> bool:
        return self.forward.resolves()

    def has_shards_on_host(self) -> bool:
        return self.options.offload

    def gather_detached(self, index: int) -> Tensor:
        unit, at = self.places[index]
        (whole,) = self.forward.fetch(self, unit, 1 << at)
        return whole.to(self.params[index].local.device, copy=self.placement.size == 1)

    def gather_unit_detached(self, index: int) -> dict[int, Tensor]:
        """The wholes of that parameter's unit by their indices, in the shards' own types. They must not be edited."""
        unit = self.places[index][0]
        return dict(zip(unit.members, self.forward.fetch(self, unit, unit.everything), strict=True))

    def gather_for_operator(self, index: int, exact: bool = False) -> Tensor:
        return self.forward.gather_for_operator(self, index, exact)

    def saved_tensor_hooks(self) -> contextlib.AbstractContextManager[None]:
        return self.forward.saved_tensor_hooks(self)

    def before_step(self) -> None:
        self.progress.begin_step()
        self.coordinator.shortages.begin_step()
        if (stopwatch := self.coordinator.step_log.stopwatch) is not None:
            stopwatch.begin(OPTIMIZER)
        self.before_write(())

    def before_write(self, indices: Sequence[int]) -> None:
        self._wait_for_uploads()
        with self.coordinator.door.lock:
            self.wholes.invalidate()
            if self.node_cache is not None:
                self.node_cache.drop(indices)
            if self.float8_scales is not None:
                self.float8_scales.drop()
        if self.aliases:
            self.aliases.before_write([self.params[index] for index in indices])

    def after_write(self, is_end_of_step: bool = False) -> None:
        if not self.coordinator.door.is_stepping:
            self.aliases.refresh(have_met=is_end_of_step)
        if is_end_of_step:
            if (stopwatch := self.coordinator.step_log.stopwatch) is not None:
                stopwatch.begin(BETWEEN)
            if self.progress.end_step():
                self.coordinator.step_log.record(self)

    def after_conversion(self, index: int) -> None:
        self.aliases.forget_memory_of(self.params[index])
        self.places[index][0].work_out_types()
        self._batches.clear()
        self.note_alias(index)

    def note_alias(self, index: int) -> None:
        self.wholes.note_alias(self.params[index])
        if self.node_cache is not None:
            self.node_cache.note_alias(index)
        if self.float8_scales is not None:
            self.float8_scales.note_alias(index)
        self._wait_for_uploads()

    def note_whole(self, index: int, whole: Tensor) -> None:
        self.aliases.add(self.params[index], whole.untyped_storage(), Geometry.of(whole))

    def _wait_for_uploads(self) -> None:
        """Before offloaded rows may be edited, which an upload could still be reading."""
        if self.options.offload and self.placement.copy_stream is not None:
            self.placement.copy_stream.synchronize()

    def differentiate(self, inputs: Sequence[Tensor], run: Callable[[], Any]) -> list[Tensor | None]:
        return self.forward.backward.differentiate(self, inputs, run)

    # What the coordinator asks of a `Participant`

    @property
    def steps(self) -> int:
        return self.versions.steps

    @property
    def is_lone(self) -> bool:
        return self.versions.is_lone

    def is_in_use(self) -> bool:
        return self.forward.is_in_use()

    def statements(self, request: Request | None) -> list[Statement]:
        verb = "" if request is None else request.verb
        found = self.versions.statements(verb)
        if self.node_cache is not None:
            found.append(("node cache", self.id, *self.node_cache.statement()))
        if self.float8_scales is not None and self.float8_scales.before_meeting():
            found.append(("float8 scales", self.id))
        if verb not in BACKWARDS:
            return found
        if not self.coordinator.world.alone:
            found.append(("trainable", self.id, self.trainable()))
            if hooked := self.gradients.hooked():
                found.append(("hooks", self.id, hooked))
        if self.gradients.defers():
            found.append(("defer", self.id))
        return found

    def hear_every_meeting(self, merged: Report) -> None:
        if self.node_cache is not None:
            self.node_cache.hear(one[2:] for one in merged if one[:2] == ("node cache", self.id))
        if self.float8_scales is not None:
            self.float8_scales.after_meeting(("float8 scales", self.id) in merged)

    def hear(self, merged: Report, before_write: bool) -> None:
        self.versions.hear(merged, before_write)

    def start(self, batch: Batch) -> Transfer[Any] | None:
        if batch[0].entry.op == "buffers":
            buffers.broadcast(self, batch[0].entry)
            return None
        if (bound := self._batches.get(batch)) is None:
            if len(self._batches) > _BATCHES_A_UNIT * len(self.units):
                self._batches.clear()
            bound = self._batches[batch] = BoundBatch(batch, self.units, self.node_cache is not None)
        counts = self.counts.reduces if bound.op in REDUCES else self.counts.gathers
        for name in bound.names:
            counts[name] += 1
        if bound.op in REDUCES:
            self.counts.bytes_reduced += bound.sent_bytes
            return Transfer(self.gradients.start(bound), "reduce", bound.label)
        self.versions.note_gather()
        sizes = [bound.sent_bytes]
        transfer = Transfer(self.wholes.start(bound, sizes), "gather", bound.label)
        if self.options.offload and self.wholes.has_aliases():  # An edit through one comes without warning.
            self._wait_for_uploads()
        self.counts.bytes_gathered += sum(sizes)
        return transfer

    def read_alone(self, entry: Entry) -> list[Tensor]:
        unit, exact = self.units[entry.unit], entry.op == "fetch"
        positions = unit.positions(entry.mask)
        params, reader = [unit.params[at] for at in positions], self.coordinator.reader
        if self.is_lone or self.coordinator.world.alone or params[0].alias_state.copy is not None:
            wholes = [param.read_without_gather() for param in params]
        else:
            self.versions.before_reading_alone()
            wholes = reader.read(lambda: [param.as_fetched() for param in params], self.options.timeout, exact)
        types = [None if exact else unit.compute_types[at] for at in positions]
        return [whole.to(self.placement.device, dtype) for whole, dtype in zip(wholes, types, strict=True)]

    def begin_backward(self, merged: Report, capturing: bool) -> None:
        self.progress.has_new_gradients = True
        self.gradients.begin(merged, capturing)

    def finish_backward(self) -> Report:
        self.forward.backward.repeats.hand_in_all()
        report = self.gradients.finish()
        if self.nonfinite.is_on or self.nonfinite.is_finite:  # Checks under `no_sync` count after the context too.
            report |= self.nonfinite.finish(self.id)
        return report

    def end_pass(self, merged: Report) -> Callable[[], None] | None:
        self.wholes.edits.check(merged, self.id, self.params)
        if self.nonfinite.must_meet or (nonfinite.TOPIC, self.id) in merged:
            self.nonfinite.raise_if_any()
        deliver = self.gradients.end(merged)
        return None if deliver is None else functools.partial(self.forward.backward.run_as_afterwards, deliver)

    def require_reduced(self, params: list[Tensor]) -> None:
        self.gradients.require_reduced(params)

    def drop_gradients(self) -> None:
        self.forward.backward.repeats.sums.clear()
        self.gradients.drop()
        self.nonfinite.forget()

    def abandon_backward(self) -> None:
        self.forward.backward.abandon()

    def start_over(self) -> None:
        self.versions.start_over()
        if self.node_cache is not None:
            self.node_cache.start_over()
        if self.float8_scales is not None:
            self.float8_scales.drop()
        self._wait_for_uploads()  # The buffers of a gather that was given up may be used again.

    def measure(self) -> tuple[int, dict[str, int]]:
        slow_paths = {
            "lone_reads": self.coordinator.reader.reads,
            "operator_gathers": sum(list(self.placement.operator_gathers.values())),
            "plan_misses": self.coordinator.schedule.misses,
        }
        return self.progress.ended, slow_paths | self.progress.counts | memory.usage(self.placement.device)

    def explain_memory(self) -> str:
        return out_of_memory.explain(self.coordinator)

    def fits(self, entry: Entry) -> bool:
        if entry.op in (*EXCHANGES, END_OF_EXCHANGE, ADVANCE_REDUCES):
            return 0 <= entry.unit < len(self.units)
        if entry.op not in GATHERS + REDUCES or not 0 <= entry.unit < len(self.units):
            return entry.op == "buffers"
        unit = self.units[entry.unit]
        return 0 < entry.mask <= unit.everything and unit.entry(entry.op, entry.mask) == entry

    def name_of(self, entry: Entry) -> str:
        return "the buffers" if entry.op == "buffers" else self.units[entry.unit].name

    # Copies

    def __getstate__(self) -> Any:
        if self.problem is not None:
            raise ShardedError(self.problem)
        infos = [param.spec.info for param in self.params]
        return self.blueprint, pickling.origin_of(self.placement), self.unique_name, self.versions.writes, infos

    def __setstate__(self, state: Any) -> None:
        """A pickle holds whole parameters, which are cut here. Those of a copy, or of version 0.1, are shards."""
        blueprint, origin, unique_name, writes, *rest = state
        placement, is_whole = pickling.find_placement(origin), bool(rest) and not blueprint.parallel
        if isinstance(placement, str) and not is_whole:
            self.problem = pickling.explain_misplaced("This model", origin, placement)
            return
        placement = pickling.placement_here(origin) if isinstance(placement, str) else placement
        device = torch.device("cpu") if blueprint.options.offload else placement.device
        infos = rest[0] if rest else []
        for param, info in zip(blueprint.params, infos, strict=False):
            if not isinstance(param, Shard):
                cut = info.part.cut(placement.size) if info.part else cut_for(param, placement.size)
                spec = Spec(placement, cut, info)
                shard_parameter(param, spec.copy_rows(param, device), spec)
        # Copies pair up across ranks without a word: by their original, its weights at the time, and their order.
        if len(_COPIES) > 4096:
            del _COPIES[next(iter(_COPIES))]
        _COPIES[unique_name, writes] += 1
        unique_name = hash_of((unique_name, writes, _COPIES[unique_name, writes]))
        placement = blueprint.params[0].spec.placement if blueprint.params else placement
        Model.__init__(self, blueprint, placement, int(unique_name, 16), unique_name, is_copy=True)


def _hook(param: Tensor, hook: Callable[..., Any]) -> Any:
    """Only a tensor that requires gradients takes a hook, but it keeps it while frozen."""
    with torch_internals.without_torch_function():
        trainable, param.requires_grad = param.requires_grad, True
        handle = Tensor.register_hook(param, torch.utils.hooks.unserializable_hook(hook))  # type: ignore[no-untyped-call]
        param.requires_grad = trainable
    return handle


@torch_internals.never_compiled
def _on_gradient(reference: weakref.ref[Model], index: int, is_shard: bool, grad: Tensor | None) -> Tensor | None:
    """Catches a gradient that reaches a parameter by another way than through a gather's node."""
    if grad is None or (model := reference()) is None:
        return None
    backward = model.forward.backward
    if is_shard:
        return backward.receive_direct(model, index, grad)
    backward.receive_ignored(model, index, grad)
    return None
