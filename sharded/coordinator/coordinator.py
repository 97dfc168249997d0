"""Carries out the schedule for all wrapped models on one process group, so that their collectives keep one order."""

from __future__ import annotations

import contextlib
import logging
import marshal
import socket
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from sharded.comm import Answer, HomeStream, PeerFailure, PeerTimeout, Stages, Transfer, World, record_on
from sharded.coordinator import shortages
from sharded.coordinator.alone import Absences, Copies, Giver, Reader
from sharded.coordinator.door import Door
from sharded.coordinator.in_flight import InFlight
from sharded.coordinator.meetings import Meetings, Withdrawn
from sharded.coordinator.monitor import Monitor
from sharded.coordinator.participant import Participant
from sharded.coordinator.rescue import Rescue
from sharded.coordinator.step_log import StepLog
from sharded.errors import DesyncError, ShardedError
from sharded.isolation import Isolated
from sharded.schedule import (
    ADVANCE_REDUCES,
    BACKWARDS,
    COMPARISON,
    END_OF_EXCHANGE,
    EXCHANGES,
    GATHERS,
    NON_RANK_TOPICS,
    OPTIONAL,
    REDUCES,
    Batch,
    Disagreement,
    Drop,
    Entry,
    Key,
    LeftPlan,
    Meet,
    Plan,
    Report,
    Request,
    Schedule,
    Start,
    Steps,
    name_ranks,
    ranks_in,
)
from sharded.torch_internals import is_profiling

DEFAULT_TIMEOUT = 540.0  # Less than NCCL's own, so that the library's error comes first.
_PART_OF_A_READ = ("fetch", "announce", "attend", *OPTIONAL)
_WRITES = ("write", "step")
_log = logging.getLogger("sharded")
R = TypeVar("R")


class Coordinator:
    def __init__(self, world: World) -> None:
        self.world, self.rank, self.size = world, world.rank, world.size
        self.schedule = Schedule(self.rank, self.size)
        self.models: weakref.WeakValueDictionary[int, Participant] = weakref.WeakValueDictionary()
        self._meetings = Meetings(world)
        self.home = HomeStream()
        self.door = Door()
        self.monitor = Monitor(world, self.schedule, self._meetings, self.models, self.home, self.door)
        self.rescue = Rescue(world, self.monitor, self.door)
        self._absences = Absences(world, self._meetings, self.monitor, self.home)
        self.copies = Copies()
        self.giver = Giver(world, self.copies, weakref.ref(self))
        self.reader = Reader(world, self.monitor, self.door, self.giver)
        self.in_flight = InFlight(self._advance_at_home)
        self.step_log = StepLog(self.home, self.models)
        self.shortages = shortages.Shortages(world)
        self.wrapped = 0  # Models so far.
        self.optimizers = Counter[str]()  # Those so far, by their class and their parameters.
        self.timeout = DEFAULT_TIMEOUT  # Of the model that was last used.
        self.timeout_override: float | None = None
        self.broken: str | None = None  # Why the job cannot go on.
        self.meetings, self.wait_seconds = 0, 0.0
        self._serving: list[Participant] = []  # Kept alive, since this rank has told the others that it has them.
        self._merged: Report = {}  # Of the last meeting.
        self._notes: Report = {}
        self.exchanges = 0  # The number begun so far, by which all ranks name the same one.
        self._wanted_exchange: tuple[Key, Any] | None = None  # The one that this rank waits for, and its subject.
        self._at_exchange: Report = {}  # What the ranks have said there.
        self._static = False  # Whether the open pass was promised to be the same on all ranks.

    # Passes

    @property
    def open_verb(self) -> str:
        """The kind of pass that is open, or an empty string."""
        return "" if self.schedule.open is None else self.schedule.open.kind.verb

    @property
    def is_settled(self) -> bool:
        """Whether a pass is open that runs without meetings."""
        return self.schedule.open is not None and self.schedule.open.settled

    def open(self, request: Request, timeout: float, static: bool) -> None:
        """Open a pass. A read may be left without one, if the other ranks are away. Its gathers then ask again."""
        if not self.door.is_open():
            return
        self.close()
        self.timeout, self._static = timeout, static
        self._merged = self._own_report(request) if static else {}  # A settled pass opens without a meeting.
        self.wait_for(request, static)
        self._on_open()

    def _on_open(self) -> None:
        if self.open_verb in BACKWARDS:
            for model in self._sorted_models():
                model.begin_backward(self._merged, capturing=self.open_verb != "backward")

    def gather(self, entry: Entry, timeout: float) -> list[Tensor]:
        """The wholes of an entry: in the open pass, or else as a read of its own."""
        model, wholes = self.models[entry.model], None
        if self.door.is_open() and not model.is_lone:
            self.timeout = timeout
            wholes = self._guarded(self._gather, entry)
        if wholes is None:
            with Isolated():
                return model.read_alone(entry)
        if (stream := self.home.current()) is not None and stream != self.home.stream:
            record_on(stream, wholes)
        return wholes

    def _gather(self, entry: Entry) -> list[Tensor] | None:
        if self.schedule.open is not None:
            return self.in_flight.take(self._need(entry))
        return self.in_flight.take(Key(entry, 0)) if self._wait_for(Request("fetch", tuple(entry)), False) else None

    def need(self, entry: Entry) -> None:
        """Move through the open pass up to `entry`, and start what is due by then."""
        self._guarded(self._need, entry)

    def _need(self, entry: Entry) -> Key:
        if (replayed := self.schedule.replay(entry)) is None:
            self._drive(self.schedule.need(key := self.schedule.key_for(entry)))
            return key
        for batch in replayed[1]:
            self._start(batch)
        return replayed[0]

    def all_need(self, entry: Entry, subject: int = 0) -> bool:
        """Move up to an exchange, and return whether all ranks are there for it, with the same `subject`.

        If so, all start its collectives at once, which puts them in the same place among the plan's.
        """
        return len(self._come_to_exchange(self.schedule.key_for(entry), subject)) == 1

    def meet_at(self, entry: Entry, subject: Any, group: int) -> dict[Any, int]:
        """Move up to an exchange among the ranks of `group`, and wait until each is there or is known not to come.

        Returns all ranks that are there, by their subjects. Ranks are bits here.
        """
        key = self.schedule.key_for(entry)
        while True:
            merged = self._come_to_exchange(key, subject)
            # A rank that only serves this meeting may be on its way to a gather outside the plan, and come after that.
            if not group & merged.get(("exchange", None), 0) & ~merged.get(("not coming",), 0):
                return {one[1]: ranks for one, ranks in merged.items() if one[0] == "exchange" and one[1] is not None}
            self.schedule.take_back(key)

    def _come_to_exchange(self, key: Key, subject: Any) -> Report:
        self._wanted_exchange, self._at_exchange = (key, subject), {}
        try:
            self.need(key.entry)
        finally:
            self._wanted_exchange = None
        return self._at_exchange

    def add_reduce(self, stages: Stages[None]) -> None:
        """The later stages of a reduce, right after an exchange. They move on like those of the plan's."""
        self._guarded(self._add_reduce, stages)

    def _add_reduce(self, stages: Stages[None]) -> None:
        with self.home.entered():
            transfer = Transfer(stages, "reduce")
        if not transfer.done:
            self.in_flight.add_reduce(transfer)

    def note(self, statement: tuple[Any, ...]) -> None:
        """Say something at the open pass's closing meeting, if it has one."""
        if self.schedule.open is not None and not self.is_settled:
            self._notes[statement] = self.schedule.own_bit

    def close(self, failed: bool = False) -> None:
        """Serve the rest of the open pass, if any, and end it."""
        if self.broken is None:  # In a forked child, the lock may be held by a thread that is not there.
            with self.door.lock:
                self._refuse_reentry()
        for model in list(self.models.values()):
            model.abandon_backward()
        if self.schedule.open is None:
            return
        models, report, self._notes = self._sorted_models(), self._notes, {}
        static = self._static and not report  # A pass with notes to compare cannot do without its meetings.
        if self.open_verb in BACKWARDS and failed:
            report["failed",] = self.schedule.own_bit
            self._drop_gradients()  # At once: the user may have zeroed `.grad` by now.
        elif self.open_verb in BACKWARDS:
            for model in models:
                report |= model.finish_backward()
        merged = self._guarded(self._close, report, static)
        try:
            if not failed and (ranks := merged.get(("failed",))):
                problem = (
                    f"The backward raised on {name_ranks(ranks_in(ranks))}, so these gradients are incomplete. "
                    "See the error there. To go on, catch it on every rank and call zero_grad()."
                )
                raise DesyncError(self.shortages.before(problem))
            callbacks = [model.end_pass(merged) for model in models]
        except BaseException:
            self._drop_gradients()
            raise
        for callback in filter(None, callbacks):
            callback()

    def _close(self, report: Report, static: bool) -> Report:
        closing = self.schedule.open
        merged = self._drive(self.schedule.close(report, static))
        self.in_flight.finish()
        if closing is not None and (plan := self.schedule.plans[closing.kind]) is not closing.plan:
            self._log_plan(closing.kind, plan, len(closing.misses))
        return merged

    def _log_plan(self, kind: Request, plan: Plan, misses: int) -> None:
        if _log.isEnabledFor(logging.DEBUG):
            entries = [key.entry for key in plan.keys if key.entry.op in GATHERS + REDUCES]
            order = ", ".join(
                f"{entry.op} {self.models[entry.model].name_of(entry)}"
                for entry in entries
                if entry.model in self.models
            )
            _log.debug(
                "sharded: rank %d has a new plan for the %s of model %d, after %d unforeseen transfers: %s",
                self.rank, kind.verb, kind.key[0], misses, order,
            )  # fmt: skip

    def dump_plans(self) -> Any:
        return self.schedule.dump()

    def load_plans(self, data: Any) -> None:
        self.schedule.load(data, lambda entry: entry.model in self.models and self.models[entry.model].fits(entry))

    # Between passes

    def wait_for(self, request: Request, static: bool = False) -> dict[Request, int]:
        """Serve other ranks until `request` is granted. Returns what all asked for at that meeting.

        The result is empty if this rank has stopped waiting for absent ranks. It does that only for a read.
        """
        return self._guarded(self._wait_for, request, static)

    def _wait_for(self, request: Request, static: bool) -> dict[Request, int]:
        if self._absences.last is not None and self._absences.still_away(request):
            return {}
        try:
            requests = self._drive(self.schedule.wait_for(request, static))
        except Withdrawn:
            return {}
        if not self.world.alone and not self.is_settled:
            for model in self._sorted_models():
                model.hear(self._merged, before_write=request.verb in _WRITES)
            if len(requests) == 1 and request.verb not in _WRITES:
                self.copies.hear(self._merged)
        if request.verb in BACKWARDS or (len(requests) == 1 and request.verb not in _PART_OF_A_READ):
            self.giver.move_on()
        return requests

    def together(self, verb: str, key: Any = "", *, static: bool = False) -> bool:
        """Wait until every rank asks for the same, serving reads meanwhile. False only if the request was optional."""
        if not self.door.is_open():
            if verb in OPTIONAL:
                return False
            self._let_this_thread_train(verb)
        self.close()
        if self.size == 1 or (static and self.schedule.settled):
            return True
        is_granted = len(self.wait_for(Request(verb, key))) == 1
        if verb in _WRITES and not self.world.alone:
            self._make_lone_copies_whole()
        return is_granted

    def _let_this_thread_train(self, verb: str) -> None:
        is_busy = self.monitor.inside or self.door.is_stepping
        if is_busy or any(model.is_in_use() for model in list(self.models.values())):
            raise ShardedError(
                f"This thread {Request(verb).describe()}, which all ranks must do together, while another thread is "
                "training. Make this call in the thread of the training loop."
            )
        self.door.take_over()

    def _make_lone_copies_whole(self) -> None:
        """See Note [A copy that only some ranks have]."""
        if (lone := self.copies.find_lone(self._merged, self.exchange)) is None:
            self.copies.drop_freed()
            return
        for copy in lone:
            self.reader.keep_whole(copy, self.timeout)
        self.wait_for(Request("copies"))  # The other ranks serve those reads here.
        self.copies.drop_freed()

    def is_held_by_all(self, model: int) -> bool:
        """Whether every rank has this model. The others need not ask too."""
        self.close()
        if self.wait_for(Request(COMPARISON, (0, "has", model))):
            return self._merged.get(("holds", model), 0) | self._merged.get(("deleted", model), 0) == self.everyone
        return self.reader.is_on_all_ranks(model)

    @property
    def everyone(self) -> int:
        """All ranks, as bits."""
        return self.schedule.all_ranks

    @property
    def meetings_held(self) -> int:
        """How many meetings have been completed. All ranks that were at the last have the same count."""
        return self._meetings.turn[0]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is small and made of plain types. All ranks must have come to this call."""
        merged = self._guarded(self.meet, {("value", marshal.dumps(value, 2)): self.schedule.own_bit})
        values: list[Any] = [None] * self.size
        for (_, data), ranks in merged.items():
            decoded = marshal.loads(data)
            for rank in ranks_in(ranks):
                values[rank] = decoded
        return values

    def combine(self, value: R, operator: Callable[[list[R]], R]) -> R:
        """What `operator`, such as `sum`, makes of all ranks' values. Unlike `exchange`, its cost grows as log W."""
        if self.world.alone:
            return operator([value] * self.size)
        self.meetings += 1
        with self._waiting_for_ranks():
            result: R = self._guarded(self._meetings.combine, value, operator, self.timeout_override or self.timeout)
        return result

    def run(self, stages: Stages[R], verb: str = "transfer", names: str = "") -> R:
        """Carry a transfer through, outside any plan. All its ranks must have come to this call."""
        # It may nest, since the plan's broadcast of buffers comes here.
        result: R = self._guarded(self._run, stages, verb, names, may_nest=True)
        return result

    def _run(self, stages: Stages[R], verb: str, names: str) -> R:
        transfer: Transfer[R] = Transfer(stages, verb, names)
        while not transfer.done:
            self._advance(transfer, True)
        return transfer.result

    def join(self, timeout: float) -> None:
        """Serve the other ranks, their backwards too, until all have come here."""
        self.close()
        outer, self.timeout_override = self.timeout_override, timeout
        try:
            while len(self.wait_for(Request("join"))) > 1:
                self._static = False
                self._on_open()
                self.close()
        finally:
            self.timeout_override = outer

    # The effects of the schedule

    def _drive(self, steps: Steps[R]) -> R:
        reply = None
        while True:
            try:
                effect = steps.send(reply)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            reply = None
            if type(effect) is Start:
                self._start(effect.keys)
            elif type(effect) is Drop:
                self.in_flight.drop(effect.key)
            elif type(effect) is Meet:
                reply = self._meet_for(effect)

    def _meet_for(self, effect: Meet) -> Report:
        self.monitor.request, report = effect.request, effect.report | self._own_report(effect.request)
        while True:
            self._merged = self.meet(report, effect.request)
            for model in self._serving:
                model.hear_every_meeting(self._merged)
            if effect.request is None or self.world.alone:
                return self._merged
            self.giver.hear(self._merged)
            unserved = self._absences.unserved(self._merged, self.meet)
            if not unserved:
                return self._merged
            if unserved & self.schedule.own_bit:
                raise Withdrawn

    def _start(self, batch: Batch) -> None:
        entry = batch[0].entry
        if entry.op in EXCHANGES:
            return self._meet_for_exchange(batch[0])
        if entry.op == END_OF_EXCHANGE:
            return None
        if entry.op == ADVANCE_REDUCES:
            return self.in_flight.advance_reduces()
        if entry.op in REDUCES:
            self.in_flight.advance_reduces()
        with self.home.entered():
            transfer = self.models[entry.model].start(batch)
        if transfer is None:
            return
        if entry.op in REDUCES:
            self.in_flight.add_reduce(transfer)
        else:
            self.in_flight.add_gather(batch, transfer)

    def _meet_for_exchange(self, key: Key) -> None:
        self.exchanges += 1
        wanted = self._wanted_exchange
        subject = wanted[1] if wanted is not None and wanted[0] == key else None
        report: Report = {("exchange", subject): self.schedule.own_bit}
        if subject is None and (current := self.schedule.open) is not None:
            waits_at_another = wanted is not None and wanted[0].entry.op == key.entry.op
            if current.is_closing or waits_at_another:
                report["not coming",] = self.schedule.own_bit
        merged = report if self.is_settled else self.meet(report)
        if subject is not None:
            self._at_exchange = merged

    def _advance(self, transfer: Transfer[Any], resume: bool) -> None:
        self.wait_seconds += transfer.advance(self.timeout_override or self.timeout, resume, self.step_log.stopwatch)

    def _advance_at_home(self, transfer: Transfer[Any], resume: bool) -> None:
        with self.home.entered():
            self._advance(transfer, resume)

    def meet(self, report: Report, request: Request | None = None) -> Report:
        """The union of all ranks' reports."""
        self.meetings += 1
        if self.world.simulated:
            return {key: bits if key[0] in NON_RANK_TOPICS else self.schedule.all_ranks for key, bits in report.items()}
        start, timeout = time.monotonic(), self.timeout_override or self.timeout
        if not self.world.connected:
            self.world.connect(self._meetings.peers, timeout, *_service_callbacks(weakref.ref(self)))
        idle = self.monitor.on_idle
        if request is not None and not self.world.alone:
            idle = idle or self._absences.watcher(request, timeout)
            statements = self._absences.statements() + self.giver.statements()
            statements += self.copies.statements(before_write=request.verb in _WRITES)
            report = report | dict.fromkeys(statements, self.schedule.own_bit)
        try:
            if self.step_log.stopwatch is None and not is_profiling():
                return self._meetings.meet(report, timeout, idle)
            with self._waiting_for_ranks():
                return self._meetings.meet(report, timeout, idle)
        finally:
            self.wait_seconds += time.monotonic() - start

    @contextlib.contextmanager
    def _waiting_for_ranks(self) -> Iterator[None]:
        """Shows the wait in torch's profiler and in `sharded.report`, if they are on."""
        with contextlib.ExitStack() as stack:
            if is_profiling():
                stack.enter_context(record_function("sharded.wait_for_ranks"))
            if self.step_log.stopwatch is not None and not self.world.alone:
                stack.enter_context(self.step_log.stopwatch.waiting("ranks"))
            yield

    def answer(self, topic: str, *arguments: Any) -> Answer:
        """On the service thread: the few things that another rank may ask."""
        if topic == "status":
            return tuple(self.monitor.status()), ()
        if topic == "stay away":
            return self._meetings.stay_away(*arguments), ()
        if topic == "steps":
            return (socket.gethostname(), self.step_log.answer(*arguments)), ()
        if topic == shortages.TOPIC:
            self.shortages.hear(*arguments)
            return None, ()
        return self.giver.answer(topic, *arguments)

    def _own_report(self, request: Request | None) -> Report:
        self._serving = self._sorted_models()
        return {one: self.schedule.own_bit for model in self._serving for one in model.statements(request)}

    def _sorted_models(self) -> list[Participant]:
        return [model for _, model in sorted(self.models.items()) if not model.is_lone]

    # Faults

    def _guarded(self, communicate: Callable[..., R], *args: Any, may_nest: bool = False) -> R:
        """All communication runs through here: one thread at a time, and with faults shared among the ranks."""
        if self.broken is not None:
            raise DesyncError(self.broken)
        with self.door.lock:
            if not may_nest:
                self._refuse_reentry()
            return self._failing_together(communicate, *args)

    def _refuse_reentry(self) -> None:
        """The caller holds the lock, so if this rank is communicating, something has interrupted this very thread."""
        if self.monitor.inside:
            raise ShardedError(
                "A signal handler has called into the library while this rank was communicating. Set a flag in the "
                "handler, and act on it between steps on all ranks, as examples/preemptible.py does."
            )

    def _failing_together(self, communicate: Callable[..., R], *args: Any) -> R:
        """Turn whatever interrupts `communicate` into an error on every rank."""
        self.monitor.enter()
        try:
            with Isolated():
                result = None if self.rescue.reason else communicate(*args)
            if self.rescue.reason:
                raise PeerFailure(self.rescue.reason)
            return result  # type: ignore[return-value]
        except Disagreement as disagreement:
            self._start_over()
            raise DesyncError(self.shortages.before(str(disagreement))) from None
        except (PeerTimeout, PeerFailure, LeftPlan) as fault:
            reason = self.monitor.explain(fault, self.timeout_override or self.timeout)
            raise DesyncError(self.abort(reason)) from fault.__cause__
        except BaseException as error:
            self.note_if_out_of_memory(error)
            if self.rescue.reason:
                raise DesyncError(self.abort(self.rescue.reason)) from error
            if self.world.alone:  # No other rank is waiting, so a loop that catches the error can go on.
                self.in_flight.forget()
                self._start_over()
            else:
                self.abort(f"rank {self.rank} raised {error!r} while it was communicating. Restart the job.")
            raise
        finally:
            self.monitor.leave(self.timeout)
            if self.schedule.open is None:
                self._serving = []

    def note_if_out_of_memory(self, error: BaseException | None) -> None:
        """Add the split of the memory to such an error, once, and tell the other ranks.

        It stays the same error with one argument, since libraries that retry with a smaller batch look at that.
        """
        if not isinstance(error, torch.OutOfMemoryError) or vars(error).get("is_explained"):
            return
        vars(error)["is_explained"] = True
        self.shortages.tell_all()
        for model in list(self.models.values())[:1]:
            error.args = (f"{error}\n\n{model.explain_memory()}",)

    def _start_over(self) -> None:
        """All ranks have heard of the disagreement at the same point, so they can go on: to load a checkpoint, say."""
        self.schedule.open, self._notes = None, {}
        self._drop_gradients()
        self._guarded(self.in_flight.finish, may_nest=True)
        for model in list(self.models.values()):
            model.start_over()

    def _drop_gradients(self) -> None:
        for model in list(self.models.values()):
            model.drop_gradients()

    def abort(self, reason: str, orderly: bool = False) -> str:
        """Leave the job, and make the other ranks raise `reason` instead of waiting for this one."""
        reason = self.shortages.before(reason)
        if self.broken is None:
            self.broken, self.schedule.open = reason, None
            self.world.close(reason, orderly)
            self.in_flight.forget()
            self._drop_gradients()
        return reason


def _service_callbacks(reference: weakref.ref[Coordinator]) -> tuple[Callable[[Any], Answer], Callable[[], None]]:
    """For the service thread, which must not keep the coordinator alive."""

    def answer(question: Any) -> Answer:
        return (None, ()) if (coordinator := reference()) is None else coordinator.answer(*question)

    def tick() -> None:
        if (coordinator := reference()) is not None:
            coordinator.rescue.look()
            coordinator.monitor.warn_if_stuck()
            coordinator.giver.drop_unwanted(coordinator.timeout)

    return answer, tick
