"""What `sharded.report` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sharded.layout import format_bytes
from sharded.runtime import memory
from sharded.schedule import name_ranks

PLACES = {"model": "inside the model", "optimizer": "in the optimizer", "between": "between steps"}
WAITS = {
    "gathers": "gathers",
    "reduces": "reduces",
    "exchanges": "token exchanges",
    "other_collectives": "other collectives",
    "offload": "offload",
    "ranks": "other ranks",
}
SLOW_PATHS = {
    "lone_reads": "reads by one rank alone",
    "operator_gathers": "gathers by operators",
    "plan_misses": "unforeseen gathers and reduces",
    "allocator_retries": "retries of the allocator",
}
_ALWAYS_SHOWN = ("gathers", "reduces", "ranks")


@dataclass(frozen=True, repr=False, eq=False)
class Report(Mapping[str, Any]):
    """It prints as a table, and `dict(report)` has the same values as its attributes.

    Times are seconds in one step, averaged over the steps and the ranks. What cannot be known is None, or empty.

    Example:
        report = sharded.report(model, optimizer)
        print(report.step_seconds, report.slowest_rank, report.scalars())
    """

    steps: int
    rank: int  # The one that has called, and whose memory is shown.
    world_size: int
    memory: dict[str, int]  # Bytes by kind, at the call.
    memory_after_forward: dict[str, int] | None = None  # After the training forward that left the most in use.
    peak_memory: int | None = None  # The most that any rank's allocator has had in use,
    fullest_rank: int | None = None  # and on which.
    memory_growth: int = 0  # The bytes that each step steadily adds, on the rank where that is most,
    growing_rank: int | None = None  # and which that is.
    step_seconds: float | None = None
    phases: dict[str, float] = field(default_factory=dict)  # The time outside waits, by the keys of `PLACES`.
    waits: dict[str, float] = field(default_factory=dict)  # By the keys of `WAITS`.
    slowest_units: dict[str, float] = field(default_factory=dict)  # Those that were waited for longest.
    slowest_rank: int | None = None
    slowest_host: str | None = None
    late_seconds: float | None = None  # How much longer it works than the median of the other ranks,
    late_in: str | None = None  # and where most of all: a key of `PLACES`.
    tokens_per_second: float | None = None  # Of the whole job.
    flops_per_second: float | None = None  # Of one rank,
    mfu: float | None = None  # and as a share of its device's peak.
    slow_paths: dict[str, int] = field(default_factory=dict)  # Counts in all the steps, by the keys of `SLOW_PATHS`.
    silent_ranks: tuple[int, ...] = ()  # Those that gave no figures.
    advice: str = ""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def as_dict(self) -> dict[str, Any]:
        """A copy as plain data, for JSON."""
        return dataclasses.asdict(self)

    def scalars(self) -> dict[str, float]:
        """The main figures as one flat dict of numbers, for TensorBoard or W&B. Waits are shares of the step."""
        if not self.step_seconds:
            return {}
        names = "step_seconds", "tokens_per_second", "mfu", "slowest_rank", "late_seconds"
        found = {name: self[name] for name in names}
        found |= {f"wait_{kind}": seconds / self.step_seconds for kind, seconds in self.waits.items()}
        found["between_steps"] = self.phases["between"] / self.step_seconds
        found["peak_memory_gib"] = self.peak_memory and self.peak_memory / 2**30
        found["outside_memory_gib"] = self.memory["outside"] / 2**30
        return {f"sharded/{name}": float(value) for name, value in found.items() if value is not None}

    def __repr__(self) -> str:
        lines = [*self._times(), *self._memory()]
        if self.silent_ranks:
            lines.append(f"no figures from {name_ranks(list(self.silent_ranks))}")
        return "\n".join([*lines, self.advice])

    def _times(self) -> list[str]:
        if not (step := self.step_seconds):
            return []
        title = f"{self.steps} step{'s' * (self.steps != 1)} on {self.world_size} rank{'s' * (self.world_size != 1)}"
        parts = {PLACES[phase]: seconds for phase, seconds in self.phases.items()}
        parts |= {f"waiting for {WAITS[kind]}": one for kind, one in self.waits.items() if one or kind in _ALWAYS_SHOWN}
        lines = [_row(title, format_seconds(step), "a step")]
        lines += [_row(f"  {name}", format_seconds(one), f"{one / step:.0%}") for name, one in parts.items()]
        if self.world_size > 1 and self.slowest_units:
            units = "; ".join(f"{name} {format_seconds(one)}" for name, one in self.slowest_units.items())
            lines.append(f"longest waits: {units}")
        if self.world_size > 1 and self.late_in is not None:
            late = f"{format_seconds(self.late_seconds or 0)} late, most of it {PLACES[self.late_in]}"
            lines.append(f"slowest: rank {self.slowest_rank} on {self.slowest_host}, {late}")
        if self.tokens_per_second is not None:
            speed = [f"{self.tokens_per_second:,.0f} tokens a second"]
            if self.flops_per_second is not None:
                speed.append(f"{self.flops_per_second / 1e12:.3g} TFLOP/s a rank")
            if self.mfu is not None:
                speed.append(f"{self.mfu:.0%} of the device's peak")
            lines.append(", ".join(speed))
        if slow := [f"{SLOW_PATHS[name]} {count:,}" for name, count in self.slow_paths.items() if count]:
            lines.append(f"the slow way: {'; '.join(slow)}")
        return lines

    def _memory(self) -> list[str]:
        columns = {"now": self.memory}
        if self.memory_after_forward is not None:
            columns["after forward"] = self.memory_after_forward
        lines = [_row(f"memory of rank {self.rank}", *columns)]
        lines += [_row(f"  {label}", *sizes) for label, *sizes in memory.rows(*columns.values())]
        if self.peak_memory is not None:
            lines.append(_row(f"peak, on rank {self.fullest_rank}", format_bytes(self.peak_memory)))
        return lines


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _row(name: str, *cells: str) -> str:
    return f"{name:<32}" + "".join(f"{cell:>15}" for cell in cells)
