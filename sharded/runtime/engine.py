"""Carries out the schedule for all wrapped models on one process group, so that they keep one order."""

from __future__ import annotations

import contextlib
import marshal
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from sharded import errors, torch_internals
from sharded.comm import Fault, Grid, Late, Transfer, World
from sharded.errors import DesyncError, ShardedError
from sharded.runtime import closing, edits, gradients, plain
from sharded.runtime.gradients import Ledger
from sharded.runtime.options import DEFAULT_TIMEOUT
from sharded.runtime.passes import Passes
from sharded.runtime.traffic import Traffic
from sharded.runtime.unit import Unit
from sharded.runtime.watch import Watch
from sharded.schedule import (
    BACKWARDS,
    GATHERS,
    REDUCES,
    Ballot,
    Disagreement,
    Drop,
    Entry,
    Key,
    LeftPlan,
    Meet,
    Schedule,
    Start,
    Steps,
    Wish,
    merge,
    partners,
    ranks_in,
)
from sharded.tensor import Placement, Shard, ShardedParameter

if TYPE_CHECKING:
    from sharded.runtime.model import Model

R = TypeVar("R")


class Engine:
    def __init__(self, world: World) -> None:
        self.world, self.rank, self.size = world, world.rank, world.size
        self.schedule = Schedule(self.rank, self.size)
        self.traffic, self.passes, self.watch = Traffic(self), Passes(self), Watch(self)
        self.models: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
        self.wrapped = 0  # Models so far.
        self.timeout = DEFAULT_TIMEOUT  # Of the model that was last used.
        self.patience: float | None = None  # Overrides that.
        self.broken: str | None = None  # Why the job cannot go on.
        self.delivering = False
        self.meetings, self.wait_seconds = 0, 0.0
        self._partners = [] if world.alone else partners(self.rank, self.size)
        self._placements: dict[tuple[torch.device, Grid], Placement] = {}
        self._held: dict[int, Model] = {}  # Models that this rank has told the others it can serve.
        self._facts: Ballot = {}
        self._static = False  # Whether the open pass was promised to be the same on all ranks.

    def placement(self, device: torch.device, grid: Grid | None = None) -> Placement:
        grid = grid or Grid.flat(self.rank, self.size)
        if (device, grid) not in self._placements:
            self._placements[device, grid] = Placement(self, device, grid)
        return self._placements[device, grid]

    def totals(self, placement: Placement) -> tuple[int, int, float, int]:
        """Meetings, plan misses, seconds of waiting, and gathers by operators, so far."""
        return self.meetings, self.schedule.misses, self.wait_seconds, placement.operator_gathers.total()

    # Passes

    def open(self, wish: Wish, model: Model) -> None:
        self.close()
        self.timeout, self._static = model.options.timeout, model.options.static
        self._run(self.schedule.wait_for(wish, self._static))
        self._on_open()

    def _on_open(self) -> None:
        assert self.schedule.open is not None
        if self.schedule.open.kind.verb in BACKWARDS:
            self.traffic.ledger = Ledger(capturing=self.schedule.open.kind.verb != "backward")

    def is_settled(self) -> bool:
        return self.schedule.open is not None and self.schedule.open.settled

    def need(self, entry: Entry) -> None:
        self._run(self.schedule.need(self.schedule.key_for(entry)))

    def gather(self, model: Model, entry: Entry) -> list[Tensor]:
        """In the open pass, or else as a read of its own."""
        key = self.schedule.key_for(entry)
        self.timeout = model.options.timeout
        if self.traffic.is_ready(key) and self.schedule.step_to(key):  # As for all but the first unit of a batch.
            return self.traffic.take(key)
        steps = self.schedule.need(key) if self.schedule.open else self.schedule.wait_for(Wish("fetch", tuple(entry)))
        with self._guarded():
            self._drive(steps)
            return self.traffic.take(key)

    def reduce(self, model: Model, unit: Unit, grads: dict[int, Tensor | None]) -> None:
        """Hand in whole gradients, by position in the unit. A backward must be open."""
        ledger = self.traffic.ledger
        assert ledger is not None
        if model.unreduced and not ledger.capturing:
            with self._guarded():
                grads = {at: gradients.with_unreduced(model, unit.members[at], grad) for at, grad in grads.items()}
        ledger.record(model, [unit.members[at] for at, grad in grads.items() if grad is not None])
        key = self.schedule.key_for(model.reduce_entry(unit, grads))
        self.traffic.offers[key] = grads
        del grads
        if not self.schedule.step_to(key):
            self._run(self.schedule.need(key))

    def note(self, statement: tuple[Any, ...]) -> None:
        """Say something at the open pass's closing meeting, if it has one."""
        if self.schedule.open is not None and not self.is_settled():
            self._facts[statement] = self.schedule.me

    def close(self, failed: bool = False) -> list[tuple[ShardedParameter, Shard]]:
        """Close the open pass, if any. Gradients go to `.grad`, or for `torch.autograd.grad` are returned."""
        self.passes.backward.abandon()
        if self.schedule.open is None:
            return []
        ledger = self.traffic.ledger
        if failed:
            self.traffic.ledger = None  # The user may have zeroed the gradients by now.
            self.traffic.offers.clear()
        facts, self._facts = self._facts, {}
        # A pass that has edits to compare cannot do without its meetings.
        static = self._static and not facts
        if ledger is not None:
            facts |= {("failed",): self.schedule.me} if failed else closing.hand_in_the_rest(self, ledger)
        with self._guarded():
            tally = self._drive(self.schedule.close(facts, static))
            self.traffic.finish_reduces()
            self.traffic.ledger, models = None, dict(self.models)
        if not self.world.alone and facts is not tally:
            edits.check_edits(tally, models, self.schedule.everyone)
        if ledger is None or failed:
            return []
        outer, self.delivering = self.delivering, True
        try:
            with torch.no_grad():
                return closing.deliver(ledger, tally, models)
        finally:
            self.delivering = outer

    # Things that ranks do between passes

    def together(self, verb: str, key: Any = "", *, static: bool = False) -> bool:
        """Wait until every rank asks for the same, serving reads meanwhile. False only for a declined optional wish."""
        self.close()
        if self.size == 1 or (static and self.schedule.settled):
            return True
        return len(self._run(self.schedule.wait_for(Wish(verb, key)))) == 1

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is small and made of plain types. Call it after `together`."""
        with self._guarded():
            tally = self.meet({("value", marshal.dumps(value, 2)): self.schedule.me})
        values: list[Any] = [None] * self.size
        for (_, data), ranks in tally.items():
            decoded = marshal.loads(data)
            for rank in ranks_in(ranks):
                values[rank] = decoded
        return values

    def join(self, timeout: float) -> None:
        """Serve the other ranks, their backwards too, until all have come here."""
        self.close()
        outer, self.patience = self.patience, timeout
        try:
            while len(self._run(self.schedule.wait_for(Wish("join")))) > 1:
                self._static = False
                self._on_open()
                self.close()
        finally:
            self.patience = outer

    def on_rank_zero(self, key: str, work: Callable[[], R]) -> R | None:
        """Run `work` on rank zero, which may be the only caller. Other callers serve it, and raise if it does."""
        self.close()
        if self.rank:
            wishes = self._run(self.schedule.wait_for(Wish("attend", key)))
            if failure := next(wish.key[1] for wish in wishes if wish.verb == "announce"):
                raise getattr(errors, failure[0], ShardedError)(failure[1])
            return None
        try:
            result = work()
        except Exception as error:
            own = isinstance(error, ShardedError)
            self._announce(key, (type(error).__name__, str(error) if own else f"{key} raised on rank zero: {error!r}"))
            raise
        self._announce(key, ())
        return result

    def keep_alive(self) -> None:
        """Tell the ranks that wait for this one that it is still at work."""
        self._announce("", ())

    def _announce(self, key: str, failure: tuple[str, ...]) -> None:
        # The work is done. If the others are gone, the next call that needs them will say so.
        with contextlib.suppress(DesyncError):
            self.close()
            self._run(self.schedule.wait_for(Wish("announce", (key, failure))))

    def host_group(self, name: str) -> Any:
        return self.world.host_group(name, self.timeout)

    def dump_plans(self) -> Any:
        return self.schedule.dump()

    def load_plans(self, data: Any) -> None:
        self.schedule.load(data, self._fits)

    def _fits(self, entry: Entry) -> bool:
        model = self.models.get(entry.model)
        if model is None or entry.op == "buffers":
            return model is not None
        unit = model.units[entry.unit] if 0 <= entry.unit < len(model.units) else None
        known = entry.op in GATHERS + REDUCES and unit is not None and 0 < entry.mask <= unit.everything
        return known and unit is not None and model.entry(entry.op, unit, entry.mask) == entry

    # Effects

    def meet(self, ballot: Ballot) -> Ballot:
        """The union of all ranks' ballots."""
        self.meetings += 1
        if self.world.simulated:
            return {key: self.schedule.everyone if _is_ranks(key) else bits for key, bits in ballot.items()}
        start, timeout = time.monotonic(), self.patience or self.timeout
        if not self.world.connected:
            peers = {peer for pair in self._partners for peer in pair}
            self.world.connect(peers, timeout, *self.watch.callbacks())
        channel = self.world.channel
        for to, source in self._partners:
            channel.send(to, ballot)
            merge(ballot, channel.receive(source, start + timeout, self.watch.idle))
        self.wait_seconds += time.monotonic() - start
        return ballot

    def wait(self, transfer: Transfer) -> None:
        start = time.monotonic()
        with contextlib.nullcontext() if self.watch.inside else self._guarded():
            transfer.wait(self.patience or self.timeout)
        self.wait_seconds += time.monotonic() - start

    def _run(self, steps: Steps[R]) -> R:
        with self._guarded():
            return self._drive(steps)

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
                self.traffic.drop(effect.key)
            elif type(effect) is Meet:
                reply = self.meet(self._with_models(effect))

    def _start(self, keys: tuple[Key, ...]) -> None:
        entry = keys[0].entry
        if entry.op == "buffers":
            plain.sync_buffers(self.models[entry.model], entry.unit)
        else:
            self.traffic.start(self.models[entry.model], keys)

    def _with_models(self, meeting: Meet) -> Ballot:
        ballot, me = dict(meeting.ballot), self.schedule.me
        self.watch.wish = meeting.wish
        self._held = dict(self.models)
        for model in self._held.values():
            ballot["model", model.id, model.writes, model.steps] = me
            if meeting.wish is not None and meeting.wish.verb in BACKWARDS and not self.world.alone:
                ballot["trainable", model.id, model.trainable()] = me
        return ballot

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Around all communication: turns whatever interrupts it into an error on every rank."""
        if self.broken is not None:
            raise DesyncError(self.broken)
        self.watch.enter()
        try:
            with torch_internals.Offstage():
                yield
        except Disagreement as disagreement:
            self._start_over()
            raise DesyncError(str(disagreement)) from None
        except (Late, Fault, LeftPlan) as fault:
            raise DesyncError(self.abort(self.watch.explain(fault))) from fault.__cause__
        except BaseException as error:
            if self.world.alone:  # Nobody is out of step, so a loop that catches running out of memory can go on.
                self.traffic.forget()
                self._start_over()
            else:
                self.abort(f"rank {self.rank} raised {error!r} while it was communicating. Restart the job.")
            raise
        finally:
            self.watch.leave()
            if self.schedule.open is None:
                self._held = {}

    def _start_over(self) -> None:
        """All ranks have heard of the disagreement at the same point, so they can go on: to load a checkpoint, say."""
        self.schedule.open, self._facts = None, {}
        self.traffic.settle()
        for model in self.models.values():
            model.writes = model.steps = 0
            model.was_read = True

    def abort(self, reason: str, orderly: bool = False) -> str:
        """Leave the job, and make the other ranks raise `reason` instead of waiting for this one."""
        if self.broken is None:
            self.broken, self.schedule.open = reason, None
            self.world.close(reason, orderly)
            self.traffic.forget()
        return reason


def _is_ranks(statement: tuple[Any, ...]) -> bool:
    return statement[0] not in ("used", *closing.ABOUT_PARAMETERS)
