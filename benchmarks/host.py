"""Host time that sharding adds to each unit, and how costs grow with the model, beside FSDP2.

    python -m benchmarks.host

One process plays rank zero of torch's fake process group, which sends nothing, on units too small for their arithmetic
to matter. Added time is the time of a forward or a backward above the plain model's, over the number of units.

The stock fake group cuts each collective's tensor into W pieces, and at W = 1024 that takes longer than either system
does. So here its gathers and reduces return at once, for both systems. --stock-group leaves them as they are.
"""

from __future__ import annotations

import gc
import statistics
import time
import tracemalloc
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sharded
from benchmarks import fakes, report
from benchmarks.launch import interleave

SYSTEMS = ("plain", "sharded", "fsdp2")
ROWS, WIDTH = 1024, 4
WARMUP = 3

Round = dict[str, dict[str, float]]  # For each system, the seconds of a forward and of a backward.


class Unit(nn.Module):
    """Four parameters with a row for each of up to 1024 ranks, so that no system has to pad."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, ROWS)
        self.gain = nn.Parameter(torch.ones(ROWS))
        self.down = nn.Parameter(torch.randn(ROWS, WIDTH) / ROWS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + (F.relu(self.up(x)) * self.gain) @ self.down


def main(argv: list[str] | None = None) -> None:
    parser = report.make_parser(__doc__, rounds=5)
    parser.add_argument("--worlds", nargs="+", type=report.positive, default=[8, 1024], metavar="W")
    parser.add_argument("--layers", type=report.positive, default=32, help="units; growth is to ten times as many")
    parser.add_argument("--steps", type=report.positive, default=10, help="timed steps in a round")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--stock-group", action="store_true", help="count the fake group's own work too")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Gathers leave their outputs unfilled, and denormal numbers are slow.
    device = torch.device(args.device)

    # The sizes take turns too, or a slow spell of the machine would look like growth with W.
    taken: dict[int, list[Round]] = {world_size: [] for world_size in args.worlds}
    for index, world_size in interleave(args.worlds, args.rounds):
        with fakes.group(world_size, args.stock_group):
            taken[world_size].append(time_round(index, args.layers, args.steps, device))
    added = [row for world_size, rounds in taken.items() for row in added_time(world_size, rounds, args.layers)]
    print(f"Host time added to each of {args.layers} units\n\n{report.table(list(map(show_added, added)))}\n")

    with fakes.group(args.worlds[0], args.stock_group):
        grown = growth(args.layers, args.rounds, args.steps, device)
    print(f"Ten times the layers, at W = {args.worlds[0]}\n\n{report.table(list(map(show_growth, grown)))}")
    settings = {"layers": args.layers, "device": args.device, "stock_group": args.stock_group}
    report.write_json(args.json, **settings, added=added, growth=grown)


def build(layers: int, device: torch.device) -> nn.Sequential:
    return nn.Sequential(*(Unit() for _ in range(layers))).to(device)


def wrap(system: str, module: nn.Sequential, device: torch.device) -> nn.Module:
    if system == "sharded":
        return sharded.ShardedModule(module, units=[Unit], device=device)
    if system == "fsdp2":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for each in (*module, module):
            fully_shard(each, mesh=mesh)
    return module


def time_passes(model: nn.Module, steps: int, device: torch.device) -> dict[str, float]:
    """The median host seconds of a forward and of a backward, in a loop that changes the weights as training does."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=False)
    x = torch.ones(1, WIDTH, device=device)
    forwards, backwards = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        start = time.perf_counter()
        loss = model(x).sum()
        middle = time.perf_counter()
        loss.backward()
        backwards.append(time.perf_counter() - middle)
        forwards.append(middle - start)
        optimizer.step()
    return {"forward": statistics.median(forwards), "backward": statistics.median(backwards)}


def time_round(index: int, layers: int, steps: int, device: torch.device) -> Round:
    models = {system: wrap(system, build(layers, device), device) for system in SYSTEMS}
    for model in models.values():
        time_passes(model, WARMUP, device)
    first = index % len(SYSTEMS)
    return {system: time_passes(models[system], steps, device) for system in (*SYSTEMS[first:], *SYSTEMS[:first])}


def added_time(world_size: int, rounds: list[Round], layers: int) -> list[dict[str, Any]]:
    def added(system: str, *phases: str) -> list[float]:
        return [sum(times[system][phase] - times["plain"][phase] for phase in phases) / layers for times in rounds]

    both = {system: added(system, "forward", "backward") for system in SYSTEMS}
    return [
        {
            "system": system,
            "world_size": world_size,
            "forward_seconds": report.spread(added(system, "forward")),
            "backward_seconds": report.spread(added(system, "backward")),
            "share_of_fsdp2": statistics.median(both[system]) / statistics.median(both["fsdp2"]),
            "share_by_round": report.ratios(both[system], both["fsdp2"]),
        }
        for system in SYSTEMS[1:]
    ]


def growth(layers: int, rounds: int, steps: int, device: torch.device) -> list[dict[str, Any]]:
    cases = [(system, count) for system in SYSTEMS for count in (layers, 10 * layers)]
    for system in SYSTEMS:
        costs(system, 2, steps, device)  # What happens once in a process is not the model's cost.
    samples: dict[tuple[str, int], list[dict[str, float]]] = {case: [] for case in cases}
    for _, case in interleave(cases, rounds):
        samples[case].append(costs(*case, steps, device))

    def medians(system: str, count: int) -> dict[str, float]:
        taken = samples[system, count]
        figures = {name: statistics.median(sample[name] for sample in taken) for name in taken[0]}
        return figures | {"bookkeeping_bytes": bookkeeping_bytes(system, count, device)}

    return [{"system": name, "small": medians(name, layers), "large": medians(name, 10 * layers)} for name in SYSTEMS]


def costs(system: str, layers: int, steps: int, device: torch.device) -> dict[str, float]:
    module = build(layers, device)
    gc.collect()
    start = time.perf_counter()
    model = wrap(system, module, device)
    wrap_seconds = time.perf_counter() - start
    time_passes(model, WARMUP, device)
    return {"wrap_seconds": wrap_seconds, "step_seconds": sum(time_passes(model, steps, device).values())}


def bookkeeping_bytes(system: str, layers: int, device: torch.device) -> int:
    """The Python objects that wrapping and a few steps leave alive. Tensors' data is not among them."""
    module = build(layers, device)
    tracemalloc.start()
    try:
        model = wrap(system, module, device)
        time_passes(model, WARMUP, device)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def show_added(row: dict[str, Any]) -> dict[str, str]:
    return {
        "system": row["system"],
        "W": str(row["world_size"]),
        "forward, us": report.show_spread(row["forward_seconds"], 1e6, 0),
        "backward, us": report.show_spread(row["backward_seconds"], 1e6, 0),
        "both / FSDP2's": f"{row['share_of_fsdp2']:.2f}",
        "by round": report.show_range(row["share_by_round"]),
    }


def show_growth(row: dict[str, Any]) -> dict[str, str]:
    def change(name: str, scale: float) -> str:
        small, large = row["small"][name], row["large"][name]
        return f"{small * scale:.1f} to {large * scale:.1f} (x{large / small:.1f})"

    wrapped = row["system"] != "plain"
    return {
        "system": row["system"],
        "wrapping, ms": change("wrap_seconds", 1e3) if wrapped else "",
        "forward and backward, ms": change("step_seconds", 1e3),
        "bookkeeping, KiB": change("bookkeeping_bytes", 1 / 1024) if wrapped else "",
    }


if __name__ == "__main__":
    main()
