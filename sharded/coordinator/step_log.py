"""A rank's totals at the end of each recent step, which `sharded.report` asks every rank for.

The service thread gives the answer, so one rank can report alone. Nothing is measured until some rank has asked.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

from sharded.comm import HomeStream, Stopwatch
from sharded.coordinator.participant import Participant

KEPT_STEPS = 32
NOT_YET, NO_MODEL = "not yet", "no model"


class Totals(NamedTuple):
    """Of one rank, from when it began to measure until the end of a step. Those of two steps are subtracted."""

    step: int
    seconds: dict[str, float]  # See `Stopwatch`.
    seconds_by_unit: dict[str, float]
    counts: dict[str, int]  # See `Participant.measure`.


class StepLog:
    def __init__(self, home: HomeStream, models: weakref.WeakValueDictionary[int, Participant]) -> None:
        self._home, self._models = home, models
        self.stopwatch: Stopwatch | None = None  # It runs for as long as a model lives that has been asked about.
        self._living: set[str] = set()
        # By a model's unique name. They outlast it, since rank zero may report after the other ranks have returned.
        self._totals: dict[str, tuple[Stopwatch, deque[Totals]]] = {}
        self._lock = threading.RLock()  # The service thread may begin to measure while a step ends.

    def record(self, model: Participant) -> None:
        """The model's step has ended."""
        if model.unique_name not in self._totals:
            return
        stopwatch, kept = self._totals[model.unique_name]
        seconds, by_unit = stopwatch.seconds, stopwatch.seconds_by_unit
        with self._lock:
            step, counts = model.measure()
            stopwatch.when_reached(lambda: kept.append(Totals(step, dict(seconds), dict(by_unit), counts)))
        stopwatch.read()

    def answer(self, name: str, step: int) -> Any:
        """A model's recent totals up to that step, as plain values, or why there are none. Any thread may call this."""
        with self._lock:
            if name not in self._totals and not self._begin(name):
                return NO_MODEL
        stopwatch, recent = self._totals[name]
        stopwatch.read()
        kept = list(recent)
        if not kept or kept[-1].step < step:
            return NOT_YET
        kept = [totals for totals in kept if totals.step <= step]
        # The units' seconds are most of the bytes, and only the last ones are used.
        return [tuple(totals if totals is kept[-1] else totals._replace(seconds_by_unit={})) for totals in kept]

    def _begin(self, name: str) -> bool:
        for reference in self._models.valuerefs():  # The trainer may change the dict meanwhile.
            if (model := reference()) is not None and model.unique_name == name:
                self._living.add(name)
                weakref.finalize(model, self._end, name).atexit = False
                self.stopwatch = stopwatch = self.stopwatch or Stopwatch(self._home)
                self._totals[name] = stopwatch, deque(maxlen=KEPT_STEPS + 1)
                self.record(model)
                return True
        return False

    def _end(self, name: str) -> None:
        self._living.discard(name)
        if not self._living:
            self.stopwatch = None
