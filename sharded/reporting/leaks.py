"""Memory that grows from step to step.

What a rank holds at the end of a step also rises and falls with the size of its last batch, by far more than a slow
leak adds. So growth counts only if it is steady beyond chance. It is looked for on two scales: in the recent steps, and
in the lowest value that each report has seen.
"""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from sharded.coordinator.step_log import KEPT_STEPS
from sharded.reporting.times import Window

_FEWEST_POINTS = 5
_STANDARD_ERRORS = 12  # Of the slope. Chance exceeds that on under one rank in a thousand, even with the fewest points.
Point = tuple[int, int]  # A step, and the bytes in use at its end.


class Leaks:
    def __init__(self) -> None:
        self._lows = defaultdict[int, deque[Point]](lambda: deque(maxlen=KEPT_STEPS))  # By rank, one for each report.

    def find(self, windows: Mapping[int, Window]) -> dict[str, int]:
        """The fields of a report. Call it once for each."""
        found = []
        for rank, window in windows.items():
            # The first totals may be from the middle of a step, or from before the optimizer had its state.
            recent = [(totals.step, totals.counts["allocated"]) for totals in window.recent[1:]]
            if new := [size for step, size in recent if step > window.first.step]:
                self._lows[rank].append((recent[-1][0], min(new)))
            found.append((steady_growth(recent) or steady_growth(self._lows[rank]), rank))
        growth, rank = max(found, default=(0, 0))
        return {"memory_growth": growth, "growing_rank": rank} if growth else {}


def steady_growth(points: Sequence[Point]) -> int:
    """Bytes in each step, or zero. One jump, as when an optimizer makes its state, is not steady."""
    if len(points) < _FEWEST_POINTS:
        return 0
    steps, sizes = zip(*points, strict=True)
    slope = statistics.linear_regression(steps, sizes).slope
    if slope < 1:
        return 0
    explained = statistics.correlation(steps, sizes) ** 2
    return round(slope) if explained * (len(points) - 2) > _STANDARD_ERRORS**2 * (1 - explained) else 0
