"""Step time and peak memory a rank, for sharded and its peers, in one run.

    python -m benchmarks.step                                  # the main workload
    python -m benchmarks.step all --json runs/step.json
    python -m benchmarks.step deep --systems sharded-3 fsdp2 --rounds 5
    python -m benchmarks.step --fake-ranks 8                   # on one GPU, as the first of eight
    torchrun --nproc-per-node=8 -m benchmarks.step             # on torchrun's ranks, and on GPUs if there are any

In each round, each system gets fresh processes, warms up, and is timed for a few steps of fused AdamW. A figure is the
median over the rounds of each round's median, with the lowest and highest round in brackets. Overhead is the time
above the floor: the same compute with no communication, and the optimizer on 1/W. The run fails if losses differ.

fsdp2-keep is FSDP2 with reshard_after_forward=False. ddp-zero is DDP with ZeroRedundancyOptimizer. fairscale is
ShardedDataParallel with OSS. sharded-3-gathered generates inside sharded.gathered. sharded-experts has
experts=True, and transformers-ep is transformers' own expert parallelism. deepspeed-2 and deepspeed-3 are DeepSpeed's
ZeRO stages, and are left out unless it is installed.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import statistics
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from benchmarks import report
from benchmarks.figures import Runs, describe, loss_mismatches, render, summarize
from benchmarks.launch import interleave, is_reporter, launch_together, under_torchrun
from benchmarks.workloads import DEEPSPEED, SYSTEMS, WORKLOADS, Workload

SIZES = ("ranks", "warmup", "steps", "layers", "width", "rows", "length")


def main(argv: list[str] | None = None) -> None:
    args, workloads = parse_arguments(argv)
    results: dict[str, Any] = {}
    for name, workload in workloads.items():
        results[name] = compare(workload, args.rounds, args.device)
        say(f"\n{name}: {describe(workload, results[name]['runs'])}\n\n{render(results[name])}\n")
        if is_reporter():
            report.write_json(args.json, workloads=results)

    mismatches = [f"{name}: {line}" for name, result in results.items() for line in result["loss_mismatches"]]
    if mismatches:
        sys.exit("\n".join(["These systems did not do the same work, so their times do not compare:", *mismatches]))


def say(text: str) -> None:
    if is_reporter():
        print(text, flush=True)


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, dict[str, Workload]]:
    parser = report.make_parser(__doc__, rounds=2)
    parser.add_argument("workloads", nargs="*", default=["gpt"], help=f"all, or some of: {' '.join(WORKLOADS)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, metavar="NAME", help=f"some of: {' '.join(SYSTEMS)}")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--tiny", action="store_true", help="tiny models, only to see that the benchmark runs")
    parser.add_argument(
        "--count-tensors",
        action=argparse.BooleanOptionalAction,
        help="find the peak of live tensors in one more, slow step (default: in gpt and deep)",
    )
    parser.add_argument(
        "--together",
        type=report.positive,
        metavar="N",
        help="keep N systems alive at a time, taking turns at each step: steadier ratios, for N times the memory",
    )
    parser.add_argument(
        "--fake-ranks",
        type=report.positive,
        metavar="W",
        help="one process plays the first of W ranks, and each collective is one copy: the cost of copies and launches",
    )
    parser.add_argument("--untrained", action="store_true", help="random weights in place of a download")
    for size in SIZES:
        parser.add_argument(f"--{size}", type=report.positive, metavar="N", help="in place of the workload's own")
    args = parser.parse_args(argv)
    if args.ranks and under_torchrun():
        parser.error("Under torchrun the ranks are torchrun's. Leave --ranks out.")
    if args.fake_ranks and (args.ranks or under_torchrun()):
        parser.error("--fake-ranks runs in one process. Leave --ranks out, and start it with plain python.")
    names = list(WORKLOADS) if args.workloads == ["all"] else args.workloads
    workloads = {name: workload_for(name, args, parser.error) for name in names}

    asked = {system for workload in workloads.values() for system in workload.systems}
    if (absent := sorted(asked & set(DEEPSPEED))) and not importlib.util.find_spec("deepspeed"):
        if asked == set(absent):
            parser.error("DeepSpeed is not installed. benchmarks/README.md says how to install it.")
        say(f"Left out, since DeepSpeed is not installed: {', '.join(absent)}.")
        for name, workload in workloads.items():
            systems = tuple(system for system in workload.systems if system not in absent)
            workloads[name] = dataclasses.replace(workload, systems=systems)
    return args, workloads


def workload_for(name: str, args: argparse.Namespace, refuse: Callable[[str], NoReturn]) -> Workload:
    """The workload of that name, as the command line changes it."""
    if name not in WORKLOADS:
        refuse(f"There is no workload {name}. Pass all, or some of: {' '.join(WORKLOADS)}.")
    workload = WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name]
    changes: dict[str, Any] = {size: getattr(args, size) for size in (*SIZES, "together") if getattr(args, size)}
    if args.count_tensors is not None:
        changes["count_tensors"] = args.count_tensors
    if args.fake_ranks:
        changes |= {"fake_ranks": args.fake_ranks, "ranks": 1}
    if args.untrained and workload.pretrained:
        changes |= {"pretrained": None, "about": f"{workload.about}, with random weights"}
    workload = dataclasses.replace(workload, **changes)

    systems = tuple(dict.fromkeys(args.systems or filter(workload.can_run, workload.systems)))
    if unfit := [system for system in systems if not workload.can_run(system)]:
        where = " on fake ranks" if args.fake_ranks else ""
        refuse(f"{' and '.join(unfit)} cannot run the workload {name}{where}. Choose other --systems.")
    changes = {"systems": systems}
    if args.layers or args.width:
        if workload.pretrained:
            refuse(f"The workload {name} has a pretrained model. Leave --layers and --width out.")
        changes["about"] = f"{workload.about}, resized to {workload.layers} x {workload.width}"
    return dataclasses.replace(workload, **changes)


def compare(workload: Workload, rounds: int, device: str) -> dict[str, Any]:
    runs = run(workload, rounds, device)
    return {
        "workload": dataclasses.asdict(workload),
        "systems": summarize(workload, runs),
        "loss_mismatches": loss_mismatches(workload, runs),
        "runs": runs,
    }


def run(workload: Workload, rounds: int, device: str) -> Runs:
    runs: Runs = {system: [] for system in workload.systems}
    size = workload.together
    groups = [workload.systems[start : start + size] for start in range(0, len(workload.systems), size)]
    for index, group in interleave(groups, rounds):
        shared = {"workload": dataclasses.asdict(workload), "count_tensors": workload.count_tensors and index == 0}
        calls = [shared | {"system": system} for system in group]
        results = launch_together("benchmarks.measure:measure", workload.ranks, device, calls)
        for system, result in zip(group, results, strict=True):
            runs[system].append(result)
            if is_reporter():
                milliseconds = 1e3 * statistics.median(result["seconds"])
                print(f"round {index + 1}/{rounds}  {system:18} {milliseconds:9.1f} ms", file=sys.stderr, flush=True)
    return runs


if __name__ == "__main__":
    main()
