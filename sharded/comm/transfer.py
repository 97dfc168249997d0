"""Communication in flight.

Note [Only wait() orders]
    Every collective is asynchronous. On a GPU, `wait()` makes the compute stream wait and returns at once, so the host
    never stands still. Buffers are allocated on the compute stream and dropped after the wait, which lets the caching
    allocator reuse them in stream order: however far the host runs ahead, only the transfers in flight hold memory.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

from torch.profiler import record_function

from sharded.comm.stopwatch import Stopwatch
from sharded.torch_internals import is_profiling

R = TypeVar("R")
Wait = Callable[[float], object]  # Waits for something that has been started, for at most so many seconds.
# A transfer is written as a generator. It starts collectives, yields their waits, and goes on once those are over.
Stages = Generator[Sequence[Wait], None, R]


class CopyWait(functools.partial[object]):
    """A wait for a copy between the host and the device. `sharded.report` counts those as offload."""


class Transfer(Generic[R]):
    """A transfer in flight. Making one runs its first stage.

    Its buffers live in the generator, so nothing else can touch them while the collectives run.
    """

    result: R

    def __init__(self, stages: Stages[R], verb: str = "transfer", names: str = "") -> None:
        self._stages, self._verb, self._names, self.done = stages, verb, names, False
        self._waits: Sequence[Wait] = ()
        self._range = f"sharded.{verb}.wait({names})" if is_profiling() else None
        if self._range is None:
            self.resume()
        else:
            with record_function(f"sharded.{verb}({names})"):
                self.resume()

    def advance(self, timeout: float, resume: bool = True, stopwatch: Stopwatch | None = None) -> float:
        """Wait for this stage's collectives, and go on unless nobody wants the result. Returns the seconds waited."""
        if self._range is None:
            return self._advance(timeout, resume, stopwatch)
        with record_function(self._range):
            return self._advance(timeout, resume, stopwatch)

    def _advance(self, timeout: float, resume: bool, stopwatch: Stopwatch | None) -> float:
        waits, self._waits, start = self._waits, (), time.monotonic()
        # Each wait is dropped when it is over. It may hold its collective's buffers, and the next stage needs the room.
        while waits:
            if stopwatch is None:
                waits[0](timeout)
            else:
                with stopwatch.waiting("offload" if isinstance(waits[0], CopyWait) else self._verb, self._names):
                    waits[0](timeout)
            waits = waits[1:]
        waited = time.monotonic() - start
        if resume:
            self.resume()
        return waited

    def resume(self) -> None:
        """After the waits, run the next stage or come to the result."""
        try:
            self._waits = next(self._stages)
        except StopIteration as end:
            self.result, self.done = end.value, True


def only(waits: Sequence[Wait]) -> Stages[None]:
    """A transfer that only waits, for collectives that have been started already and work in place."""
    yield waits


def all_at_once(transfers: Sequence[Stages[R]]) -> Stages[list[R]]:
    """Several transfers of one stage each, as one."""
    started = [Transfer(stages) for stages in transfers]
    yield [functools.partial(transfer.advance, resume=False) for transfer in started]
    for transfer in started:
        transfer.resume()
    return [transfer.result for transfer in started]
