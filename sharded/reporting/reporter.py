"""The steps since the last call, as a `Report`."""

from __future__ import annotations

import dataclasses
import statistics
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sharded.coordinator.step_log import Totals
from sharded.functions import data_ranks
from sharded.functions.lookup import state_of
from sharded.reporting import flops
from sharded.reporting.advice import advise
from sharded.reporting.collecting import collect, ranks_of
from sharded.reporting.figures import SLOW_PATHS, Report
from sharded.reporting.leaks import Leaks
from sharded.reporting.times import Window, times_of
from sharded.runtime import Model, memory

_REPORTERS: weakref.WeakKeyDictionary[Model, Reporter] = weakref.WeakKeyDictionary()


def report(model: nn.Module, optimizer: Optimizer | None = None, *, peak_flops: float | None = None) -> Report:
    """Where the time of the optimizer steps since the last call went, and what this rank's memory holds.

    The first call begins the measurement on all ranks, and covers no steps. Any rank may call this alone, and rank zero
    usually does. It waits until every rank's device has finished the last step.

    Example:
        if job.rank == 0 and step % 100 == 0:
            print(sharded.report(model, optimizer))

    Args:
        optimizer: Its state counts in the memory. Optimizers that have stepped count even if they are not passed.
        peak_flops: What one device can do in a second, such as `989e12`. Common data-center GPUs are known.
    """
    return _REPORTERS.setdefault(state_of(model, "report"), Reporter()).report(model, optimizer, peak_flops)


class Reporter:
    """Remembers where its last report ended. A trainer has one of its own, which leaves the user's calls alone."""

    def __init__(self) -> None:
        self._name, self._step = "", 0
        self._last: dict[int, Totals] = {}
        self._leaks = Leaks()

    def report(self, module: nn.Module, optimizer: Optimizer | None = None, peak_flops: float | None = None) -> Report:
        model = state_of(module, "report")
        _check(optimizer, peak_flops)
        step, is_first = model.progress.ended, self._name != model.unique_name
        answers, last = collect(model, step), {} if is_first else self._last
        windows = {rank: Window(last[rank], answer.totals) for rank, answer in answers.items() if rank in last}
        steps = 0 if is_first else step - self._step
        if is_first:
            self._leaks = Leaks()
        self._name, self._step = model.unique_name, step
        self._last = {rank: answer.totals[-1] for rank, answer in answers.items()}

        found: dict[str, Any] = {"steps": steps, "rank": model.coordinator.rank, "world_size": model.coordinator.size}
        found["memory"] = memory.split(model, optimizer)
        found["silent_ranks"] = tuple(rank for rank in ranks_of(model) if rank not in (windows if steps else answers))
        if self._last and model.placement.device_type != "cpu":
            found["peak_memory"], fullest = max((one.counts["peak"], -rank) for rank, one in self._last.items())
            found["fullest_rank"] = -fullest
        recurring, times = set[str](), None
        if steps and windows:
            recurring, times = _recurring(windows), times_of(windows, steps)
            added = [window.added("counts") for window in windows.values()]
            found |= self._leaks.find(windows) | _speed(module, added, times.step * steps, peak_flops)
            found |= {
                "memory_after_forward": model.progress.take_fullest(),
                "step_seconds": times.step,
                "phases": times.phases,
                "waits": times.waits,
                "slowest_units": times.units,
                "slowest_rank": times.slowest_rank,
                "slowest_host": answers[times.slowest_rank].host,
                "late_seconds": times.late,
                "late_in": times.late_in,
                "slow_paths": {name: max(counts[name] for counts in added) for name in SLOW_PATHS},
            }
        figures = Report(**found)
        return dataclasses.replace(figures, advice=advise(figures, model, recurring, times))


def _check(optimizer: object, peak_flops: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"sharded.report takes an optimizer or None, not a {type(optimizer).__name__}.")
    is_number = isinstance(peak_flops, (int, float)) and not isinstance(peak_flops, bool)
    if peak_flops is not None and not (is_number and peak_flops > 0):  # type: ignore[operator]
        raise ValueError(f"peak_flops={peak_flops!r} will not do. Pass one device's FLOPs a second, such as 989e12.")


def _recurring(windows: Mapping[int, Window]) -> set[str]:
    """The slow paths that most steps took on some rank. A model's first step is left out: nothing is foreseen in it."""
    found = set()
    for window in windows.values():
        steps = [counts for step, counts in window.by_step("counts").items() if step > 1]
        found |= {name for name in SLOW_PATHS if 2 * sum(counts[name] > 0 for counts in steps) > len(steps)}
    return found


def _speed(module: nn.Module, added: list[Any], seconds: float, peak: float | None) -> dict[str, float | None]:
    model, (_, batches) = state_of(module, "report"), data_ranks(module)  # Some ranks may be given the same batch.
    tokens, pairs = (statistics.fmean(counts[name] for counts in added) * batches for name in ("tokens", "token_pairs"))
    if not tokens or not seconds:
        return {}
    found: dict[str, float | None] = {"tokens_per_second": tokens / seconds}
    root = model.tree.alive().get("")
    if root is None or any(counts["other_inputs"] for counts in added):
        return found
    if total := flops.of_training(root, tokens, pairs):
        rate, peak = total / seconds / model.coordinator.size, peak or flops.peak_of(model.placement.device)
        found |= {"flops_per_second": rate, "mfu": rate / peak if peak else None}
    return found
