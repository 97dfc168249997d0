"""From the ranks' totals to the time of a step, and who is to blame for its waits.

Note [The link or a late rank]
    A gather also waits for the last rank to start it, so a rank cannot tell a slow link from a late rank. But in each
    step, the rank that waits least is the one that the others wait for, and nobody holds that one up. Its waits are
    what the traffic costs. Whatever the other ranks wait beyond that counts as waiting for other ranks.
"""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sharded.comm.stopwatch import PHASES
from sharded.coordinator.step_log import Totals

# The report's name for each kind of wait that the stopwatch has.
WAITS = {
    "gather": "gathers",
    "reduce": "reduces",
    "exchange": "exchanges",
    "transfer": "other_collectives",
    "offload": "offload",
    "ranks": "ranks",
}
_COLLECTIVES = ("gather", "reduce", "exchange", "transfer")
_UNITS_NAMED = 3


class Window(NamedTuple):
    """One rank's totals since the last report."""

    first: Totals
    recent: list[Totals]  # Those of the last steps, which may go back to before `first`.

    def added(self, field: str) -> Counter[Any]:
        return _difference(getattr(self.recent[-1], field), getattr(self.first, field))

    def by_step(self, field: str) -> dict[int, Counter[Any]]:
        """What each of the recent steps since the last report has added."""
        pairs = itertools.pairwise(totals for totals in self.recent if totals.step >= self.first.step)
        return {end.step: _difference(getattr(end, field), getattr(start, field)) for start, end in pairs}


class Times(NamedTuple):
    """All are seconds in one step, on average."""

    step: float
    phases: dict[str, float]
    least_phases: dict[str, float]  # Each on the rank where it is shortest.
    waits: dict[str, float]
    units: dict[str, float]
    agreeing: float  # Of the wait for other ranks, the part that even the slowest rank has.
    slowest_rank: int
    late: float  # How much longer that rank works than the median of the others,
    late_in: str  # and in which phase most of all.


def times_of(windows: Mapping[int, Window], steps: int) -> Times:
    seconds = {rank: _mean([window.added("seconds")], steps) for rank, window in windows.items()}
    mean, unhindered = _mean(seconds.values()), _unhindered_shares(windows)
    waits = {kind: mean[kind] for kind in WAITS}
    for kind in _COLLECTIVES:
        waits[kind] *= unhindered[kind]
        waits["ranks"] += mean[kind] - waits[kind]

    slowest = max(seconds, key=lambda rank: sum(seconds[rank][phase] for phase in PHASES))
    others = [one for rank, one in seconds.items() if rank != slowest] or [seconds[slowest]]
    excess = {phase: seconds[slowest][phase] - statistics.median(one[phase] for one in others) for phase in PHASES}
    units = _mean([windows[slowest].added("seconds_by_unit")], steps)
    return Times(
        step=sum(mean.values()),
        phases={phase: mean[phase] for phase in PHASES},
        least_phases={phase: min(one[phase] for one in seconds.values()) for phase in PHASES},
        waits={WAITS[kind]: float(waited) for kind, waited in waits.items()},
        units=dict(units.most_common(_UNITS_NAMED)),
        agreeing=mean["ranks"] * unhindered["ranks"],
        slowest_rank=slowest,
        late=max(0.0, sum(excess.values())),
        late_in=max(excess, key=excess.__getitem__),
    )


def _unhindered_shares(windows: Mapping[int, Window]) -> dict[str, float]:
    """For each kind of wait, the share that is left without late ranks. See Note [The link or a late rank]."""
    ranks = [window.by_step("seconds") for window in windows.values()]
    least, average = Counter[str](), Counter[str]()
    for step in set.intersection(*map(set, ranks)):
        seconds = [by_step[step] for by_step in ranks]
        least.update(min(seconds, key=lambda one: sum(one[kind] for kind in (*_COLLECTIVES, "ranks"))))
        average.update(_mean(seconds))
    return {kind: min(1.0, least[kind] / average[kind]) if average[kind] else 1.0 for kind in WAITS}


def _mean(counters: Iterable[Counter[Any]], steps: int = 1) -> Any:
    total, count = Counter[str](), 0
    for counter in counters:
        total.update(counter)
        count += 1
    return Counter({name: value / count / steps for name, value in total.items()})


def _difference(end: Mapping[str, Any], start: Mapping[str, Any]) -> Counter[Any]:
    return Counter({name: value - start.get(name, 0) for name, value in end.items()})
