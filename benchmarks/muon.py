"""The time of a Muon step on a transformer's matrices: `torch.optim.Muon` on shards, and `sharded.optim.Muon`.

    python -m benchmarks.muon

Each layer has four matrices: 3w x w, w x w, 4w x w and w x 4w. The run fails unless both give the same weights.
"""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from typing import Any

import torch
from torch import nn

import sharded
from benchmarks import report
from benchmarks.launch import is_reporter, launch
from benchmarks.measure import timed

OPTIMIZERS = {"torch.optim.Muon": torch.optim.Muon, "sharded.optim.Muon": sharded.optim.Muon}


def measure(device: torch.device, layers: int, width: int, rounds: int) -> dict[str, Any]:
    """One rank's part. In each round, each optimizer takes one step on its own copy of the model."""
    warnings.simplefilter("ignore", sharded.optim.OptimizerWarning)
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    models, optimizers = {}, {}
    for name, kind in OPTIMIZERS.items():
        torch.manual_seed(0)
        models[name] = sharded.ShardedModule(nn.ParameterList(map(torch.randn, shapes)), device=device)
        optimizers[name] = kind(models[name].parameters())
        for parameter in models[name].parameters():
            parameter.grad = parameter.detach().sin()

    results: dict[str, Any] = {name: {"seconds": [], "cpu_seconds": []} for name in OPTIMIZERS}
    for _ in range(1 + rounds):
        for name, optimizer in optimizers.items():
            start = time.process_time()
            results[name]["seconds"].append(timed(optimizer.step, device))
            results[name]["cpu_seconds"].append(sharded.all_reduce(models[name], time.process_time() - start, "max"))
    for result in results.values():
        result.update({key: values[1:] for key, values in result.items()})  # The first step warms up.
    pairs = zip(*map(sharded.iter_full, models.values()), strict=True)
    return {"results": results, "difference": max(float((one - other).abs().max()) for (_, one), (_, other) in pairs)}


def main(argv: list[str] | None = None) -> None:
    parser = report.make_parser(__doc__, rounds=5)
    parser.add_argument("--layers", type=report.positive, default=2)
    parser.add_argument("--width", type=report.positive, default=128)
    parser.add_argument("--ranks", type=report.positive, default=2)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    args = parser.parse_args(argv)
    sizes = {"layers": args.layers, "width": args.width, "rounds": args.rounds}
    outcome = launch("benchmarks.muon:measure", args.ranks, args.device, **sizes)
    rows = [
        {
            "optimizer": name,
            "step, ms": report.show_spread(report.spread(result["seconds"])),
            "CPU time of the busiest rank, ms": f"{statistics.median(result['cpu_seconds']) * 1e3:.1f}",
        }
        for name, result in outcome["results"].items()
    ]
    if is_reporter():
        print(f"{report.table(rows)}\n\nLargest difference in a weight: {outcome['difference']:.1e}")
        report.write_json(args.json, **sizes, **outcome)
    if outcome["difference"]:
        sys.exit("The two optimizers give different weights.")


if __name__ == "__main__":
    main()
