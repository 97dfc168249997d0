"""Runs the benchmarks one after the other, and writes docs/performance.md from their output.

    python -m benchmarks.page               # everything: about half an hour on two cores
    python -m benchmarks.page gpt host      # these again, and the others as they last came out

The outputs are kept in runs/performance. A section that has never been run is left out.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import subprocess
import sys
from typing import NamedTuple

from benchmarks import report
from benchmarks.launch import ROOT, TIMEOUT_SECONDS, launch
from benchmarks.workloads import WORKLOADS

KEPT, DOCS = ROOT / "runs" / "performance", ROOT / "docs"


class Section(NamedTuple):
    title: str
    command: str  # After `python -m benchmarks.`
    about: str = ""


SECTIONS = {
    "gpt": Section(
        "A training step",
        "step gpt --rounds 3",
        "![Step time against memory](time-and-memory.svg)\n\n![One step at stage 3](timeline.svg)\n\n"
        "The blue lanes are inside the top one. With one core a rank, the kernel's copying of messages also takes its "
        "time out of that lane.",
    ),
    "deep": Section(
        "Many small layers", "step deep --rounds 3 --systems floor sharded-3 sharded-2 fsdp2 ddp fairscale-buckets"
    ),
    "workloads": Section("Other workloads", "step lora micro-batches recompute generate four-ranks --rounds 1"),
    "bfloat16": Section("Mixed precision", "step bfloat16 --rounds 1 --warmup 1 --steps 1"),
    "meetings": Section("Meetings, and ranks that disagree", "meetings --rounds 2 --steps 5"),
    "host": Section("Host time and growth", "host --rounds 3"),
    "optimizer": Section("The optimizer on many small parameters", "optimizer --rounds 1"),
    "muon": Section("Muon", "muon --rounds 2"),
    "checkpoint": Section("Checkpoints", "checkpoint --megabytes 100 1000 --rounds 1"),
}

INTRODUCTION = """# Performance

`python -m benchmarks.page` writes this page. It was measured on {cores} cores of an {processor} with torch {torch} and
Python {python}: ranks on gloo over loopback, one thread each, default options. **These are CPU figures.** A GPU
overlaps communication with compute, which a single core cannot, so expect other ratios there.

Compare figures only within a table. Each is a median over interleaved rounds in fresh processes, with the lowest and
highest round in brackets, and a run fails unless all systems reach the same losses. *Floor* is the same compute with no
communication, and the optimizer on 1/W; *overhead* is the time above it. `fsdp2-keep` is FSDP2 without resharding after
the forward. [benchmarks/README.md](../benchmarks/README.md) has the workloads and the columns.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=f"some of: {' '.join(SECTIONS)}")
    names = parser.parse_args().sections
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"There is no section {unknown[0]}. Pass some of: {' '.join(SECTIONS)}.")
    KEPT.mkdir(parents=True, exist_ok=True)
    for name in names:
        run(name)
        if name == "gpt":
            draw()
        write_page()


def run(name: str) -> None:
    module, *options = SECTIONS[name].command.split()
    command = [sys.executable, "-m", f"benchmarks.{module}", *options, "--json", str(KEPT / f"{name}.json")]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT_SECONDS, check=True)
    (KEPT / f"{name}.md").write_text(done.stdout.strip().replace("\n\n\n", "\n\n"))
    print(done.stdout, flush=True)


def draw() -> None:
    # Imported late, because a child's peak resident memory starts from its parent's.
    from benchmarks import plots

    results = json.loads((KEPT / "gpt.json").read_text())
    plots.time_against_memory(results["workloads"]["gpt"]["systems"], DOCS / "time-and-memory.svg")
    events = launch("benchmarks.plots:record_step", 2, "auto", workload=dataclasses.asdict(WORKLOADS["gpt"]))
    plots.timeline(events, DOCS / "timeline.svg")


def write_page() -> None:
    parts = [INTRODUCTION.format(**report.machine())]
    for name, section in SECTIONS.items():
        if (output := KEPT / f"{name}.md").exists():
            body = [
                f"## {section.title}",
                f"`python -m benchmarks.{section.command}`",
                output.read_text(),
                section.about,
            ]
            parts.append("\n\n".join(filter(None, body)) + "\n")
    (DOCS / "performance.md").write_text("\n".join(parts))


if __name__ == "__main__":
    main()
