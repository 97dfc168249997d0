"""Runs the benchmarks one after the other, and writes docs/performance.md from their output.

    python -m benchmarks.page                        # every section
    python -m benchmarks.page gpt host --rounds 5    # these again, and the others as they stand on the page

The largest keeps five systems alive at once, in about 20 GB. A section whose benchmark fails also stays as it stands.
All figures of each run are kept in runs/performance.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.launch import ROOT, launch
from benchmarks.workloads import WORKLOADS

KEPT, DOCS = ROOT / "runs" / "performance", ROOT / "docs"


class Section(NamedTuple):
    title: str
    command: str  # After `python -m benchmarks.`
    rounds: int
    about: str = ""


HIDDEN = (
    "*Bare* is the time to send the bytes of that system's step over the same link with no compute, and *hidden* is "
    "1 - overhead / bare, or 0. *Blocked* is the time that rank zero waited for other ranks in a step."
)
MUON = "The median step for the 8 matrices of two layers of width 128, on two ranks. It is almost all arithmetic."
# At the workload's own size, such a processor takes most of a minute a step.
FEW_TOKENS = " --rows 1 --length 16" if report.lacks_bfloat16() else ""

SECTIONS = {
    "gpt": Section(
        "A training step",
        "step gpt --steps 10 --together 5 --systems floor sharded-3 sharded-3-sockets fsdp2 deepspeed-3 "
        "sharded-2 fsdp2-keep ddp ddp-zero fairscale deepspeed-2",
        3,
        "![Step time against memory](time-and-memory.svg)\n\n![One step at stage 3](timeline.svg)\n\n"
        "The blue lanes are inside the top one. They include the copying of messages.",
    ),
    "deep": Section(
        "Many small layers",
        "step deep --together 9 --systems floor sharded-3 sharded-3-sockets sharded-2 fsdp2 ddp fairscale-buckets "
        "deepspeed-2 deepspeed-3",
        5,
    ),
    "lora": Section("LoRA", "step lora --together 3", 3),
    "micro-batches": Section("Micro-batches", "step micro-batches --together 3", 2),
    "bfloat16": Section("Mixed precision", f"step bfloat16 --together 3{FEW_TOKENS}", 3),
    "recompute": Section("Recomputation", "step recompute --together 3", 2),
    "generate": Section(
        "Generation",
        "step generate --together 3 --systems floor sharded-3 fsdp2 sharded-2 sharded-3-gathered fsdp2-keep",
        2,
    ),
    "four-ranks": Section("Four ranks", "step four-ranks", 2, HIDDEN),
    "delayed": Section("A link with delay", "step delayed", 2, HIDDEN),
    "meetings": Section("Meetings, and ranks that disagree", "meetings --steps 5", 2),
    "host": Section("Host time and growth", "host", 9),
    "optimizer": Section("The optimizer on many small parameters", "optimizer", 9),
    "muon": Section("Muon", "muon", 2, MUON),
    "checkpoint": Section("Checkpoints", "checkpoint --megabytes 100 1000", 3),
}

INTRODUCTION = """# Performance

`python -m benchmarks.page` writes this page. It was measured on {cores} cores of an {processor},
with torch {torch} and Python {python}: ranks on gloo, on one host unless a section says otherwise, one thread each,
default options. **These are CPU figures.** A GPU overlaps communication with compute, which a single core cannot, so
expect other ratios there.

On one host `sharded` sends through shared memory, and its peers over gloo's loopback sockets. `sharded-3-sockets` uses
those sockets too, and is the better guide to several hosts.

Compare figures only within a table. Each is a median over interleaved rounds in fresh processes, with the lowest and
highest round in brackets, and a run fails unless all systems reach the same losses. With `--together N`, each N systems
take turns at every step. *Floor* is the same compute with no communication, and the optimizer on 1/W; *overhead* is the
time above it. `fsdp2-keep` is FSDP2 without resharding after the forward.
[benchmarks/README.md](../benchmarks/README.md) has the workloads and the columns.
"""


def main(argv: list[str] | None = None) -> None:
    known = " ".join(SECTIONS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=f"some of: {known}")
    parser.add_argument("--rounds", type=report.positive, metavar="N", help="in place of each section's own")
    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"There is no section {unknown[0]}. Pass some of: {known}.")
    failed = []
    for name in args.sections:
        section = SECTIONS[name]
        command = f"benchmarks.{section.command} --rounds {args.rounds or section.rounds}"
        if (output := run(command, KEPT / f"{name}.json")) is None:
            failed.append(name)
            continue
        write_section(section.title, "\n\n".join([f"`python -m {command}`", output, section.about]))
        if name == "gpt":
            draw()
    if failed:
        sys.exit(f"These sections failed, and stay as they were: {' '.join(failed)}.")


def run(command: str, figures: Path) -> str | None:
    """What the benchmark printed, or None if it failed."""
    words = [sys.executable, "-m", *command.split(), "--json", figures]
    done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    return None if done.returncode else done.stdout.strip().replace("\n\n\n", "\n\n")


def draw() -> None:
    # Imported late, because a child's peak resident memory starts from its parent's.
    from benchmarks import plots

    results = json.loads((KEPT / "gpt.json").read_text())
    plots.time_against_memory(results["workloads"]["gpt"]["systems"], DOCS / "time-and-memory.svg")
    events = launch("benchmarks.plots:record_step", 2, "auto", workload=dataclasses.asdict(WORKLOADS["gpt"]))
    plots.timeline(events, DOCS / "timeline.svg")


def write_section(title: str, body: str) -> None:
    """Put one section on the page. The others stay, and those that `SECTIONS` does not list come last."""
    page, machine = DOCS / "performance.md", report.machine()
    introduction, *pieces = re.split(r"^## (.*)\n", page.read_text() if page.exists() else "", flags=re.MULTILINE)
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    if bodies and not all(str(fact) in introduction for fact in machine.values()):
        print("The page's other sections are from another machine or version. Run them again too.", file=sys.stderr)
    bodies[title] = body
    order = dict.fromkeys([*(section.title for section in SECTIONS.values()), *bodies])
    sections = [f"## {heading}\n\n{bodies[heading].strip()}\n" for heading in order if heading in bodies]
    page.write_text("\n".join([INTRODUCTION.format(**machine), *sections]))


if __name__ == "__main__":
    main()
