"""Step time against memory, for the performance page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#0b6bcb", "#777777"
matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "sharded", "font.size": 9}


def time_against_memory(systems: dict[str, dict[str, Any]], path: Path, on_cpus: str = "resident_bytes") -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    memory = "device_bytes" if "device_bytes" in next(iter(systems.values())) else on_cpus
    for name, figures in systems.items():
        seconds, color = figures["seconds"], OURS if name.startswith("sharded") else THEIRS
        point = figures[memory] / 2**20, seconds["median"] * 1e3
        spread = [[point[1] - seconds["low"] * 1e3], [seconds["high"] * 1e3 - point[1]]]
        axes.errorbar(*point, yerr=spread, fmt="o", color=color)
        # Ours are at the lean edge, where there is room on the left.
        side, shift = ("right", (-5, 0)) if color == OURS else ("left", (5, 0))
        axes.annotate(name, point, xytext=shift, textcoords="offset points", color=color, ha=side, va="center")
    axes.set(xlabel=f"peak {memory.removesuffix('_bytes')} memory a rank, MiB", ylabel="step, ms")
    axes.margins(0.2)
    figure.savefig(path, metadata={"Date": None})
