"""Step time and peak memory a rank, for sharded and its peers, in one run.

    python -m benchmarks.step                                  # the main workload
    python -m benchmarks.step all --json runs/step.json
    python -m benchmarks.step deep --systems sharded-3 fsdp2 --rounds 5
    torchrun --nproc-per-node=8 -m benchmarks.step             # on torchrun's ranks, and on GPUs if there are any

In each round, each system gets fresh processes, warms up, and is timed for a few steps of fused AdamW. A figure is the
median over the rounds of each round's median, with the lowest and highest round in brackets. Overhead is the time
above the floor: the same compute with no communication, and the optimizer on 1/W. The run fails if losses differ.

fsdp2-keep is FSDP2 with reshard_after_forward=False. ddp-zero is DDP with ZeroRedundancyOptimizer. fairscale is
ShardedDataParallel with OSS. sharded-3-gathered generates inside sharded.gathered.
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import sys
from typing import Any

from benchmarks import report
from benchmarks.launch import interleave, is_reporter, launch, under_torchrun
from benchmarks.workloads import SYSTEMS, WORKLOADS, Workload

Runs = dict[str, list[dict[str, Any]]]  # for each system, what `measure` returned in each round


def main(argv: list[str] | None = None) -> None:
    args, workloads = parse_arguments(argv)
    results: dict[str, Any] = {}
    for name, workload in workloads.items():
        runs = run(workload, args.rounds, args.device)
        results[name] = {
            "workload": dataclasses.asdict(workload),
            "systems": summarize(workload, runs),
            "loss_mismatches": loss_mismatches(workload, runs),
            "runs": runs,
        }
        if is_reporter():
            print(f"\n{name}: {describe(workload, runs)}\n\n{render(results[name]['systems'])}\n", flush=True)
            report.write_json(args.json, workloads=results)

    mismatches = [f"{name}: {line}" for name, result in results.items() for line in result["loss_mismatches"]]
    if mismatches:
        sys.exit("\n".join(["These systems did not do the same work, so their times do not compare:", *mismatches]))


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, dict[str, Workload]]:
    parser = report.make_parser(__doc__, rounds=2)
    parser.add_argument("workloads", nargs="*", default=["gpt"], help=f"all, or some of: {' '.join(WORKLOADS)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, metavar="NAME", help=f"some of: {' '.join(SYSTEMS)}")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--tiny", action="store_true", help="tiny models, only to see that the benchmark runs")
    sizes = ("ranks", "warmup", "steps", "layers", "width", "rows", "length")
    for size in sizes:
        parser.add_argument(f"--{size}", type=report.positive, metavar="N", help="in place of the workload's own")
    args = parser.parse_args(argv)
    if args.ranks and under_torchrun():
        parser.error("Under torchrun the ranks are torchrun's. Leave --ranks out.")

    changes: dict[str, Any] = {size: getattr(args, size) for size in sizes if getattr(args, size)}
    if args.systems:
        changes["systems"] = tuple(dict.fromkeys(args.systems))
    workloads = {}
    for name in WORKLOADS if args.workloads == ["all"] else args.workloads:
        if name not in WORKLOADS:
            parser.error(f"There is no workload {name}. Pass all, or some of: {' '.join(WORKLOADS)}.")
        workload = dataclasses.replace(WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name], **changes)
        if unfit := [system for system in workload.systems if not workload.can_run(system)]:
            parser.error(f"{' and '.join(unfit)} cannot run the workload {name}. Choose other --systems.")
        if args.layers or args.width:
            if workload.pretrained:
                parser.error(f"The workload {name} has a pretrained model. Leave --layers and --width out.")
            about = f"{workload.about}, resized to {workload.layers} x {workload.width}"
            workload = dataclasses.replace(workload, about=about)
        workloads[name] = workload
    return args, workloads


def run(workload: Workload, rounds: int, device: str) -> Runs:
    runs: Runs = {system: [] for system in workload.systems}
    for index, system in interleave(workload.systems, rounds):
        arguments = {"workload": dataclasses.asdict(workload), "system": system, "count_tensors": index == 0}
        runs[system].append(launch("benchmarks.measure:measure", workload.ranks, device, **arguments))
        if is_reporter():
            milliseconds = 1e3 * statistics.median(runs[system][-1]["seconds"])
            print(f"round {index + 1}/{rounds}  {system:18} {milliseconds:9.1f} ms", file=sys.stderr, flush=True)
    return runs


def loss_mismatches(workload: Workload, runs: Runs) -> list[str]:
    """Hold every run's losses against one system's. The floor averages no gradients, so only its first one counts."""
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
    for system, rounds in runs.items():
        seconds = report.spread([statistics.median(result["seconds"]) for result in rounds])
        peaks = {
            name: statistics.median(result["peaks"][name] for result in rounds if name in result["peaks"])
            for name in rounds[0]["peaks"]
        }
        tokens = workload.tokens_a_rank * rounds[0]["ranks"]
        figures[system] = {"seconds": seconds, "tokens_per_second": tokens / seconds["median"], **peaks}

    for figure in figures.values():
        if "floor" in figures:
            figure["overhead_seconds"] = figure["seconds"]["median"] - figures["floor"]["seconds"]["median"]
        if "fsdp2" in figures:
            figure["speed_over_fsdp2"] = figures["fsdp2"]["seconds"]["median"] / figure["seconds"]["median"]
    return figures


def describe(workload: Workload, runs: Runs) -> str:
    rounds = next(iter(runs.values()))
    where = f"{rounds[0]['ranks']} ranks on {rounds[0]['device']}"
    return f"{workload.about}; {workload.tokens_a_rank} tokens a rank; {where}; {len(rounds)} x {workload.steps} steps"


_COLUMNS = {
    "seconds": ("step, ms", report.show_spread),
    "overhead_seconds": ("overhead, ms", lambda seconds: f"{seconds * 1e3:.1f}"),
    "speed_over_fsdp2": ("speed / FSDP2's", "{:.2f}".format),
    "tokens_per_second": ("tokens/s", "{:.0f}".format),
    "resident_bytes": ("peak resident, MiB", lambda size: f"{size / 2**20:.0f}"),
    "tensor_bytes": ("peak tensors, MiB", lambda size: f"{size / 2**20:.1f}"),
    "device_bytes": ("peak device, MiB", lambda size: f"{size / 2**20:.0f}"),
}


def render(figures: dict[str, dict[str, Any]]) -> str:
    return report.table(
        [
            {"system": system} | {title: show(figure[key]) for key, (title, show) in _COLUMNS.items() if key in figure}
            for system, figure in figures.items()
        ]
    )


if __name__ == "__main__":
    main()
