"""What the benchmarks' command lines and outputs share."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def make_parser(description: str, *, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=rounds, help=f"interleaved rounds (default {rounds})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures to this file")
    return parser


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def show_spread(figure: dict[str, float], scale: float = 1e3, digits: int = 1) -> str:
    median, low, high = (f"{figure[key] * scale:.{digits}f}" for key in ("median", "low", "high"))
    return f"{median} ({low}-{high})"


def ratios(values: Sequence[float], others: Sequence[float]) -> dict[str, float]:
    """The spread of the ratio within each round, which says how far to trust the ratio of the medians."""
    return spread([value / other for value, other in zip(values, others, strict=True)])


def show_range(figure: dict[str, float]) -> str:
    return f"{figure['low']:.2f}-{figure['high']:.2f}"


def table(rows: Sequence[dict[str, str]]) -> str:
    """A Markdown table that also reads well in a terminal."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _about_processor(*fields: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(fields)), "")


def lacks_bfloat16() -> bool:
    """Whether the processor is known to have no instructions for it, as x86 or Arm list them."""
    flags = _about_processor("flags", "Features")
    return bool(flags) and "bf16" not in flags


def gpu_name() -> str | None:
    """Asked of nvidia-smi, since a process that has imported torch hands its peak memory down to its children."""
    try:
        names = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return next(iter(names.splitlines()), None)


def machine() -> dict[str, Any]:
    name = _about_processor("model name") or platform.machine()
    return {
        "processor": name + (" without bfloat16 instructions" if lacks_bfloat16() else ""),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "python": platform.python_version(),
        "torch": importlib.metadata.version("torch"),
    }


def write_json(path: Path | None, **results: Any) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")
