"""Where a device's time goes.

Note [Time is read later]
    On a GPU the host runs ahead, so its clock says nothing about the device. Each change of activity therefore records
    an event on the home stream, and the time between two events is read once the device has passed both. The host never
    waits for that. A wait of the host counts only as far as the device ran dry meanwhile, which is what it costs.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from sharded.comm.streams import HomeStream

MODEL, OPTIMIZER, BETWEEN = PHASES = "model", "optimizer", "between"
_READ_EVERY = 1024  # Marks. This bounds the events of a loop that takes no optimizer steps.


class _Mark(NamedTuple):
    clock: float  # The host's, for a CPU.
    event: torch.Event | None
    activity: str  # From this mark to the next: a phase, or what is waited for.
    units: str
    on_reaching: Callable[[], None] | None


class Stopwatch:
    """Adds up the device's seconds by activity, from its making on. Any thread may call it."""

    def __init__(self, home: HomeStream) -> None:
        self.seconds = defaultdict[str, float](float)
        self.seconds_by_unit = defaultdict[str, float](float)  # Of waiting.
        self._home, self._phase, self._count = home, BETWEEN, 0
        self._marks = deque[_Mark]()  # The device has reached the first, and perhaps not yet the others.
        self._lock = threading.RLock()
        self._mark(BETWEEN)

    def begin(self, phase: str) -> None:
        """From now on, the time outside waits belongs to this one of `PHASES`."""
        self._phase = phase
        self._mark(phase)

    @contextlib.contextmanager
    def waiting(self, kind: str, units: str = "") -> Iterator[None]:
        self._mark(kind, units)
        try:
            yield
        finally:
            self._mark(self._phase)

    def when_reached(self, callback: Callable[[], None]) -> None:
        """A later `read` calls this, when the seconds cover exactly the work that has been issued by now."""
        with self._lock:
            self._mark(self._marks[-1].activity, self._marks[-1].units, callback)

    def read(self) -> None:
        """Add up what the device has finished. This does not wait."""
        marks = self._marks
        with self._lock, self._home.on_device():
            while len(marks) > 1 and _is_reached(marks[1]) and _is_reached(marks[0]):
                start, end = marks.popleft(), marks[0]
                seconds = _seconds_between(start, end)
                self.seconds[start.activity] += seconds
                if start.units:
                    self.seconds_by_unit[start.units] += seconds
                if end.on_reaching is not None:
                    end.on_reaching()

    def _mark(self, activity: str, units: str = "", on_reaching: Callable[[], None] | None = None) -> None:
        with self._lock:
            event = None
            if (stream := self._home.stream) is not None:
                with self._home.on_device():
                    event = torch.Event(stream.device, enable_timing=True)
                    event.record(stream)
            self._marks.append(_Mark(time.monotonic(), event, activity, units, on_reaching))
            self._count += 1
            if self._count % _READ_EVERY == 0:
                self.read()


def _is_reached(mark: _Mark) -> bool:
    return mark.event is None or mark.event.query()


def _seconds_between(start: _Mark, end: _Mark) -> float:
    if start.event is None or end.event is None:
        return end.clock - start.clock
    return max(0.0, start.event.elapsed_time(end.event) / 1000)
