"""One rank's side of the protocol.

A method that may communicate is a generator, and yields effects for its caller to carry out. Whatever the ranks want,
all of them yield the same `Meet`s and `Start`s in the same order.

    no pass open:  wait_for(request) -> serve others' reads -> granted -> (a pass is open, if it was one)
    pass open:     need(key) any number of times -> close()

A rank that follows the plan needs none of that machinery between the opening and the close: `replay` moves a cursor.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from sharded.schedule.agreement import compare, held_by_all
from sharded.schedule.plans import GATHERS, Batch, Entry, Key, Plan
from sharded.schedule.reports import Report
from sharded.schedule.requests import BACKWARDS, ONE_OFF_READS, READS, Request, grant, requests_in

MAX_PLANS = 256


class Meet(NamedTuple):
    """Merge this report with every other rank's, and send the result back in."""

    report: Report
    request: Request | None  # What this rank came for, if no pass is open.


class Start(NamedTuple):
    """Issue these as one transfer. A reduce for which this rank has nothing gets zeros."""

    keys: Batch


class Drop(NamedTuple):
    """This rank has no use for a gather that it has started."""

    key: Key


class LeftPlan(Exception):
    """A pass departs from its settled plan, where there is no meeting to tell the others."""


Effect = Meet | Start | Drop
R = TypeVar("R")
Steps = Generator[Effect, Any, R]


@dataclass
class Pass:
    """One rank's progress through the open pass."""

    kind: Request
    plan: Plan
    settled: bool = False  # Runs without meetings.
    is_closing: bool = False  # This rank needs nothing more of it.
    position: int = 0  # The index of the next key in the plan.
    issued: int = 0  # How many of the plan's batches have been started.
    used: int = 0  # The plan's keys that this rank has needed, as bits.
    last: Key | None = None  # The key that this rank needed last.
    counts: dict[Entry, int] = field(default_factory=dict)  # How often this rank has needed each entry.
    # The keys that some rank needed outside the plan's order, each with the key that it had needed before.
    misses: list[tuple[Key, Key | None]] = field(default_factory=list)


class Schedule:
    def __init__(self, rank: int, size: int) -> None:
        self.own_bit, self.all_ranks = 1 << rank, (1 << size) - 1
        self.plans: OrderedDict[Request, Plan] = OrderedDict()
        # Kinds of pass that every rank has run exactly to plan under `static`, with the facts at their close.
        self.settled: dict[Request, Report] = {}
        self.open: Pass | None = None
        self.misses = 0
        self._common_models: set[int] = set()  # The models that all ranks held when a pass last opened.

    def wait_for(self, request: Request, static: bool = False) -> Steps[dict[Request, int]]:
        """Serve others until `request` is granted, and return what all ranks requested at that meeting.

        If it is a pass, that is now open. A rank that asks to "join" returns with a pass open when a backward needs
        it, and asks again after closing that.
        """
        if static and request in self.settled:
            yield from self._begin(request, self.plans[request], settled=True)
            return {request: self.own_bit}
        while True:
            merged = yield Meet({("request", *request): self.own_bit}, request)
            requests = requests_in(merged)
            granted = grant(requests)
            first = granted[0]
            if first.verb == "fetch":
                yield from self._fetch(granted, request, merged)
            elif first.verb in BACKWARDS:
                compare(merged, None, self.all_ranks)
                yield from self._begin(first, self._plan_for(first, merged))
                return requests
            elif first.verb in READS and first.verb not in ONE_OFF_READS:
                plan = self._plan_for(first, merged)
                # The key of a pass begins with the model that it was opened on.
                compare(merged, {first.key[0], *plan.models}, self.all_ranks)
                yield from self._begin(first, plan)
                if first != request:
                    yield from self.close({})
            elif first.verb == "announce":
                if request == Request("attend", first.key[0]):
                    return requests
            elif len(requests) == 1 and first.verb != "exit":
                compare(merged, None, self.all_ranks)
            if request in granted:
                return requests

    def key_for(self, entry: Entry) -> Key:
        """The key under which this rank's next need for `entry` will be started."""
        return Key(entry, self.open.counts.get(entry, 0) if self.open else 0)

    def replay(self, entry: Entry) -> tuple[Key, list[Batch]] | None:
        """If `entry` is next in the plan, move past it, and return its key with the batches that start now.

        Otherwise nothing changes, and the caller turns to `need`.
        """
        current = self.open
        if current is None or current.position == current.plan.length:
            return None
        plan, index = current.plan, current.position
        key = plan.keys[index]
        if key.entry != entry or key.nth != current.counts.get(entry, 0):
            return None
        batches = plan.batches[current.issued : plan.batches_due[index]]
        if batches:
            current.issued = plan.batches_due[index]
        current.counts[entry], current.position, current.last = key.nth + 1, index + 1, key
        current.used |= 1 << index
        return key, batches

    def need(self, key: Key) -> Steps[None]:
        """Advance until `key` has been started, or, for a reduce, until it waits only for the rest of its batch."""
        current = self._current()
        current.counts[key.entry] = key.nth + 1
        index = current.plan.position.get(key, -1)
        if current.settled and index != current.position:
            raise LeftPlan(key)
        if index >= current.position:
            yield from self._skip_to(index)
            yield from self._issue(current.plan.batches_due[index])
            current.position = index + 1
            current.used |= 1 << index
        else:
            yield from self._skip_to(len(current.plan.keys))
            yield from self._meet({("miss", key.plain(), current.last and current.last.plain()): self.own_bit}, key)
        current.last = key

    def take_back(self, key: Key) -> None:
        """The last need was in vain, so the next one for its entry is for the same key again."""
        self._current().counts[key.entry] = key.nth

    def close(self, facts: Report, static: bool = False) -> Steps[Report]:
        """Serve the rest of the pass, and return the union of all ranks' `facts`.

        `facts` is the caller's report on the pass, such as which parameters got a gradient.
        """
        current = self._current()
        plan, current.is_closing = current.plan, True
        if current.settled:
            if current.position < len(plan.keys) or facts != self.settled[current.kind]:
                raise LeftPlan(next(iter(plan.keys[current.position :]), None))
            self.open = None
            return facts
        yield from self._skip_to(len(plan.keys))
        # Under `static`, the "ran" statement holds the keys that this rank used and its facts. If the merged report has
        # only one such statement, all ranks ran alike.
        run = ("ran", current.used, tuple(sorted(facts.items()))) if static else ("ran",)
        report = {**facts, ("used",): current.used, run: self.own_bit}
        merged: Report | None = None
        while merged is None:
            merged = yield from self._meet(report, None)
        self.open = None
        self._remember(current.kind, plan.updated(merged[("used",)], current.misses, "backward" in current.kind.verb))
        alike = static and sum(statement[0] == "ran" for statement in merged) == 1
        if alike and not current.misses and current.used.bit_count() == len(plan.keys):
            self.settled[current.kind] = facts
        return merged

    def dump(self) -> list[Any]:
        """The plans, as lists of plain values."""
        return [[kind, [key.plain() for key in plan.keys], plan.idle_passes] for kind, plan in self.plans.items()]

    def load(self, plans: list[Any], fits: Callable[[Entry], bool]) -> None:
        """Adopt those plans from `dump` whose entries all satisfy `fits`. Every rank must load the same."""
        for kind, plain, idle in plans:
            keys = [Key.parse(key) for key in plain]
            if len(set(keys)) == len(keys) == len(idle) and all(fits(key.entry) for key in keys):
                self._remember(Request(*_tuples(kind)), Plan(keys, idle))

    def _current(self) -> Pass:
        assert self.open is not None
        return self.open

    def _plan_for(self, kind: Request, merged: Report) -> Plan:
        """The plan for this kind of pass. Plans that involve a model which some rank has deleted are dropped first."""
        held = held_by_all(merged, self.all_ranks)
        if held != self._common_models:
            self._common_models = held
            for gone in [one for one, plan in self.plans.items() if not {one.key[0], *plan.models} <= held]:
                del self.plans[gone]
                self.settled.pop(gone, None)
        return self.plans.get(kind) or Plan()

    def _begin(self, kind: Request, plan: Plan, settled: bool = False) -> Steps[None]:
        self.open = Pass(kind, plan, settled)
        yield from self._issue(plan.initial_batches)

    def _remember(self, kind: Request, plan: Plan) -> None:
        self.plans[kind] = plan
        self.plans.move_to_end(kind)
        self.settled.pop(kind, None)
        if len(self.plans) > MAX_PLANS:
            self.settled.pop(self.plans.popitem(last=False)[0], None)

    def _issue(self, count: int) -> Steps[None]:
        """Start the plan's batches in order, until `count` of them have been started."""
        current = self._current()
        while current.issued < count:
            current.issued += 1
            yield Start(current.plan.batches[current.issued - 1])

    def _skip_to(self, end: int) -> Steps[None]:
        """Advance to position `end` of the plan, serving the keys on the way for the ranks that need them."""
        current = self._current()
        for index in range(current.position, end):
            yield from self._issue(current.plan.batches_due[index])
            if current.plan.keys[index].entry.op in GATHERS:
                yield Drop(current.plan.keys[index])
        current.position = max(current.position, end)

    def _meet(self, report: Report, mine: Key | None) -> Steps[Report | None]:
        """Meet inside a pass, and serve each key that some rank needs outside the plan.

        If no rank needs one, all have come to the end of the pass, and the merged report is returned. Otherwise the
        result is None.
        """
        current = self._current()
        merged: Report = yield Meet(report, None)
        asked = sorted((s[1], s[2] or ()) for s in merged if s[0] == "miss")
        if not asked:
            return merged
        misses = [(Key.parse(key), Key.parse(after) if after else None) for key, after in asked]
        current.misses += misses
        keys = list(dict.fromkeys(key for key, _ in misses))
        self.misses += len(keys)
        compare(merged, {key.entry.model for key in keys}, self.all_ranks)
        yield from self._serve(keys, mine)
        return None

    def _fetch(self, granted: list[Request], request: Request, merged: Report) -> Steps[None]:
        keys = [Key(Entry(*one.key), 0) for one in granted]
        compare(merged, {key.entry.model for key in keys}, self.all_ranks)
        yield from self._serve(keys, keys[granted.index(request)] if request in granted else None)

    def _serve(self, keys: list[Key], mine: Key | None) -> Steps[None]:
        for key in keys:
            yield Start((key,))
            if key != mine and key.entry.op in GATHERS:
                yield Drop(key)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, (list, tuple)) else value
