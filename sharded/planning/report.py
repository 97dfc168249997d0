"""A forecast as figures, as a table and as a plot."""

from __future__ import annotations

import importlib
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from sharded.layout import format_bytes, scale_of
from sharded.planning.simulation import Forecast
from sharded.planning.timeline import KINDS


class Host(NamedTuple):
    memory: int
    ranks: int
    is_assumed: bool  # To be like this machine.


def figures(forecast: Forecast, capacity: int | None = None, host: Host | None = None) -> dict[str, Any]:
    """The forecast as plain data for `table` or for JSON, with sizes in bytes."""
    device = _memory(forecast.device)
    found: dict[str, Any] = {"parameters": forecast.parameters, "units": forecast.units, "device": device}
    found["all_to_all"] = forecast.all_to_all
    if forecast.host:
        found["host"] = _memory(forecast.host)
    if capacity is not None:
        found |= {"capacity": capacity, "fits": device["peak"] + forecast.all_to_all <= capacity}
    if forecast.host and host is not None:
        needed = forecast.host_peak * host.ranks
        found["hosts"] = host._asdict() | {"needed": needed, "fits": needed <= host.memory}
        if capacity is not None:
            found["fits"] &= needed <= host.memory
    if any("experts" in name for name in forecast.moved):
        found["assumes"] = "Tokens are routed evenly. A rank with popular experts needs more memory for activations."
    return found | {"moved": forecast.moved, "sent": forecast.sent, "checkpoint": forecast.checkpoint}


def _memory(samples: list[tuple[str, dict[str, int]]]) -> dict[str, Any]:
    phase, at_peak = max(samples, key=lambda sample: sum(sample[1].values()))
    most = {kind: max(sizes[kind] for _, sizes in samples) for kind in KINDS}
    return {"peak": sum(at_peak.values()), "phase": phase, "at_peak": at_peak, "most": most}


def table(found: dict[str, Any]) -> str:
    lines = [f"{found['parameters']:,} parameters in {found['units']} units"]
    for place, title in (("device", "memory a rank"), ("host", "offloaded a rank")):
        if memory := found.get(place):
            lines += ["", _row(title, "at the peak", "at most")]
            kinds = [kind for kind in KINDS if memory["most"][kind]]
            lines += [_row(f"  {kind}", _size(memory["at_peak"][kind]), _size(memory["most"][kind])) for kind in kinds]
            lines.append(_row(f"  peak, in {memory['phase']}", _size(memory["peak"])))
        if place == "device" and found["all_to_all"]:
            lines.append(_row("  NCCL's all-to-all", _size(found["all_to_all"])))
    lines += ["", "moved a rank each step"]
    lines += [_row(f"  {name}", _size(size)) for name, size in found["moved"].items()]
    if found["sent"]["across nodes"]:
        lines += ["", "of that, sent", *(_row(f"  {name}", _size(size)) for name, size in found["sent"].items())]
    lines += ["", _row("a checkpoint", _size(found["checkpoint"]))]
    verdicts = [found["assumes"]] if "assumes" in found else []
    if hosts := found.get("hosts"):
        has = "this machine has (see --host-memory)" if hosts["is_assumed"] else "it has"
        verdict = "That fits in" if hosts["fits"] else "That does not fit in"
        needs = f"A host of {hosts['ranks']} ranks needs {_size(hosts['needed'])}."
        verdicts.append(f"{needs} {verdict} the {_size(hosts['memory'])} {has}.")
    on_device = found["device"]["peak"] + found["all_to_all"]
    if "fits" in found and (found["fits"] or on_device > found["capacity"]):
        gap = _size(abs(found["capacity"] - on_device))
        verdict = "The tensors fit in {}, with {} to spare." if found["fits"] else "It does not fit in {}: {} too much."
        verdicts.append(verdict.format(_size(found["capacity"]), gap))
    return "\n".join([*lines, *[""] * bool(verdicts), *verdicts])


def advice(found: dict[str, Any]) -> str:
    lines = [""]
    if best := found["best"]:
        lines += [f"With the least recomputation and traffic, at a peak of {_size(best['peak'])}:", *_to_paste(best)]
    else:
        lines.append("No options make this batch fit.")
    if across := found.get("across"):
        lines += [
            f"With the least traffic between nodes, {_size(across['across'])} a rank each step:",
            *_to_paste(across),
        ]
    if largest := found["largest"]:
        lines.append(f"The largest batch that fits is {largest['batch']}, at a peak of {_size(largest['peak'])}:")
        lines += _to_paste(largest)
    else:
        lines.append(f"Not even one sample fits. Try {' or '.join(found['remedies'])}.")
    if longest := found.get("longest"):
        lines.append(
            f"The longest sample that fits with the options as given has {longest['tokens']:,} tokens, at a peak of "
            f"{_size(longest['peak'])}."
        )
    return "\n".join(lines)


def _to_paste(answer: dict[str, Any]) -> list[str]:
    return [f"  {answer['line']}", f"  {answer['run']}"]


def new_figure() -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure(figsize=(10, 5), layout="constrained")
    except ImportError as error:
        raise ValueError("--plot needs matplotlib. Install it, or use --json.") from error


def plot(figure: Any, forecast: Forecast, path: Path, capacity: int | None = None) -> None:
    """Memory over the step, stacked by kind."""
    samples, axes = forecast.device, figure.subplots()
    measure, scale = scale_of(_memory(samples)["peak"])
    series = [[sizes[kind] / scale for _, sizes in samples] for kind in KINDS]
    axes.stackplot(range(len(samples)), series, labels=KINDS, step="post", linewidth=0)
    starts = [next(run) for _, run in itertools.groupby(range(len(samples)), key=lambda at: samples[at][0])]
    axes.set_xticks(starts, [samples[at][0] for at in starts], rotation=45, horizontalalignment="right")
    axes.grid(axis="x")
    if capacity is not None:
        axes.axhline(capacity / scale, color="black", linestyle="--", label="capacity")
    axes.set(xlabel="allocations and releases in one step", ylabel=f"{measure} on a rank", xlim=(0, len(samples)))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    figure.savefig(path)


def _row(name: str, *cells: str) -> str:
    return f"{name:<22}" + "".join(f"{cell:>13}" for cell in cells)


def _size(size: int) -> str:
    return format_bytes(size, digits=2)
