"""Runs the benchmarks one after the other, and writes docs/performance.md from their output.

    python -m benchmarks.page                        # every section
    python -m benchmarks.page gpt deep --rounds 5    # these again, and the others as they stand on the page
    python -m benchmarks.page --gpu                  # docs/performance-gpu.md, on one GPU

The largest sections need about 15 GB. A section whose benchmark fails, or runs short of memory, stays as it stands.
All figures of each run are kept in runs/performance.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.launch import ROOT
from benchmarks.sections import CPU, GPU, Page

KEPT, DOCS = ROOT / "runs" / "performance", ROOT / "docs"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"some of: {' '.join(CPU.sections)}")
    parser.add_argument("--rounds", type=report.positive, metavar="N", help="in place of each section's own")
    parser.add_argument("--gpu", action="store_true", help=f"the GPU's page, which has: {' '.join(GPU.sections)}")
    args = parser.parse_intermixed_args(argv)
    page, machine = GPU if args.gpu else CPU, report.machine()
    if unknown := [name for name in args.sections if name not in page.sections]:
        parser.error(f"There is no section {unknown[0]}. Pass some of: {' '.join(page.sections)}.")
    if args.gpu:
        if (gpu := report.gpu_name()) is None:
            parser.error("nvidia-smi finds no GPU here. Leave --gpu out.")
        machine["gpu"] = gpu
    failed = []
    for name in args.sections or page.sections:
        section = page.sections[name]
        command = f"benchmarks.{section.command}" + f" --rounds {args.rounds or section.rounds}" * bool(section.rounds)
        if (output := run(command, KEPT / f"{'gpu-' if args.gpu else ''}{name}.json")) is None:
            failed.append(name)
            continue
        method = f"`python -m {command}`\non {page.machine.format(**machine)}."
        write_section(page, section.title, "\n\n".join([method, output, section.about]))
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


def write_section(page: Page, title: str, body: str) -> None:
    """Put one section on the page. The others that `page` lists stay as they are."""
    path = DOCS / page.file
    _, *pieces = re.split(r"^## (.*)\n", path.read_text() if path.exists() else "", flags=re.MULTILINE)
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    bodies[title] = body
    order = [section.title for section in page.sections.values()]
    sections = [f"## {heading}\n\n{bodies[heading].strip()}\n" for heading in order if heading in bodies]
    path.write_text("\n".join([page.introduction, *sections]))


if __name__ == "__main__":
    main()
