"""From what `benchmarks.step` has measured to its figures and tables."""

from __future__ import annotations

import statistics
from typing import Any

from benchmarks import report
from benchmarks.workloads import Workload

Runs = dict[str, list[dict[str, Any]]]  # for each system, what `measure` returned in each round


def loss_mismatches(workload: Workload, runs: Runs) -> list[str]:
    """Hold every run's losses against one system's. The floor averages no gradients, so only its first one counts."""
    if workload.fake_ranks:  # The floor's weights are not one rank's rows over and over.
        runs = {system: rounds for system, rounds in runs.items() if system != "floor"} or runs
    reference = next((system for system in runs if system != "floor"), "floor")
    expected = runs[reference][0]["losses"]
    lines = []
    for system, rounds in runs.items():
        count = 1 if system == "floor" and not workload.new_tokens else len(expected)
        for result in rounds:
            pairs = zip(result["losses"][:count], expected[:count], strict=True)
            if not all(abs(loss - other) <= workload.tolerance for loss, other in pairs):
                lines.append(f"{system} gave {result['losses'][:count]}, but {reference} gave {expected[:count]}")
    return lines


def summarize(workload: Workload, runs: Runs) -> dict[str, dict[str, Any]]:
    figures: dict[str, dict[str, Any]] = {}
    by_round = {system: [statistics.median(result["seconds"]) for result in rounds] for system, rounds in runs.items()}
    for system, rounds in runs.items():
        seconds = report.spread(by_round[system])
        peaks = {
            name: statistics.median(result["peaks"][name] for result in rounds if name in result["peaks"])
            for name in rounds[0]["peaks"]
        }
        tokens = workload.tokens_a_rank * (1 if workload.fake_ranks else rounds[0]["ranks"])
        figure = figures[system] = {"seconds": seconds, "tokens_per_second": tokens / seconds["median"], **peaks}
        figure["fastest_seconds"] = min(min(result["seconds"]) for result in rounds)
        if bound := rounds[0].get("bound"):
            peak = peaks.get("tensor_bytes") or peaks["device_bytes"]
            figure |= {"bound": bound, "peak_over_bound": peak / sum(bound.values())}

    medians = {system: figure["seconds"]["median"] for system, figure in figures.items()}
    for system, figure in figures.items():
        if "fsdp2" in medians:
            figure["speed_over_fsdp2"] = medians["fsdp2"] / medians[system]
            figure["speed_by_round"] = report.ratios(by_round["fsdp2"], by_round[system])
        if "floor" not in medians:
            continue
        overhead = figure["overhead_seconds"] = medians[system] - medians["floor"]
        if medians.get("fsdp2", 0) > medians["floor"]:
            figure["overhead_over_fsdp2"] = overhead / (medians["fsdp2"] - medians["floor"])
    return figures


def describe(workload: Workload, runs: Runs) -> str:
    rounds = next(iter(runs.values()))
    ranks = "1 rank" if rounds[0]["ranks"] == 1 else f"{rounds[0]['ranks']} ranks"
    where = f"{f'one of {workload.fake_ranks} fake ranks' if workload.fake_ranks else ranks} on {rounds[0]['device']}"
    return f"{workload.about}; {workload.tokens_a_rank} tokens a rank; {where}; {len(rounds)} x {workload.steps} steps"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


def _mebibytes(size: float, digits: int = 1) -> str:
    return f"{size / 2**20:.{digits}f}"


_COLUMNS = {
    "seconds": ("step, ms", report.show_spread),
    "fastest_seconds": ("fastest, ms", _milliseconds),
    "overhead_seconds": ("overhead, ms", _milliseconds),
    "overhead_over_fsdp2": ("overhead / FSDP2's", "{:.2f}".format),
    "speed_over_fsdp2": ("speed / FSDP2's", "{:.2f}".format),
    "speed_by_round": ("by round", report.show_range),
    "tokens_per_second": ("tokens/s", "{:.0f}".format),
    "resident_bytes": ("peak resident, MiB", lambda size: _mebibytes(size, 0)),
    "tensor_bytes": ("peak tensors, MiB", _mebibytes),
    "device_bytes": ("peak device, MiB", lambda size: _mebibytes(size, 0)),
}


def render(result: dict[str, Any]) -> str:
    figures = result["systems"]
    parts = [_table(figures)]
    if bound := figures.get("sharded-3", {}).get("bound"):
        parts.append(
            f"The peak of sharded-3 is {figures['sharded-3']['peak_over_bound']:.2f} times the bound of "
            f"{_mebibytes(sum(bound.values()))} MiB: state/W {_mebibytes(bound['state'])} + activations "
            f"{_mebibytes(bound['activations'])} + two units and their gradients {_mebibytes(bound['units'])}."
        )
    return "\n\n".join(parts)


def _table(figures: dict[str, dict[str, Any]]) -> str:
    """With the columns for which some system has a figure."""
    used = {key: column for key, column in _COLUMNS.items() if any(key in figure for figure in figures.values())}
    return report.table(
        [
            {"system": system}
            | {title: show(figure[key]) if key in figure else "" for key, (title, show) in used.items()}
            for system, figure in figures.items()
        ]
    )
