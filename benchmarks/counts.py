"""What sharding adds to a step on the path that NCCL takes, beside FSDP2. These counts repeat exactly.

    python -m benchmarks.counts
    python -m benchmarks.counts --worlds 8 --models 1024x4 --systems sharded-3 sharded-2
    python -m benchmarks.counts --worlds 32 --models 1024x8 --micro-batches 1 4 --systems sharded-3-cache fsdp2-node

One process plays rank zero of a fake process group, on hosts of eight ranks, and runs Llama blocks on one token with
float32 shards, bfloat16 compute and float32 sums. Each figure is what the passes of one step take above the plain
model's. Calls are of Python and C functions, as a profiler sees them. A kernel is an operator that is no view and no
allocation. Collectives are counted at the size of their whole buffers. So are the bytes across nodes: a ring over all
ranks leaves a node once, and of the groups with one rank in each node there are eight.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import fakes, llama, report
from sharded import trees
from sharded.checking.llama import Shape, blocks

SYSTEMS = (*llama.SHARDED, *llama.FSDP2)
NODE = 8  # Ranks.
WARMUP = 3  # Steps. The first has no plan yet.
_FREE = ("_unsafe_view", "set_", "resize_", "_lazy_clone")  # These only change what a tensor points to.


@dataclasses.dataclass
class Tally:
    calls: int = 0
    kernels: int = 0
    written: int = 0
    collectives: int = 0
    sent: int = 0
    across: int = 0


class Kernels(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        # No value matters here, and a CPU may take minutes over a product in bfloat16.
        result = args[0].new_zeros(len(args[0]), args[1].shape[1]) if name == "mm" else func(*args, **kwargs)
        if not (func.is_view or "empty" in name or name in _FREE or func.namespace == "profiler"):
            in_place = name.endswith("_") or name == "all_gather_copy_in"  # That one returns more than it writes.
            self.tally.kernels += 1
            self.tally.written += _bytes(kwargs.get("out", args[0] if in_place else result))
        return result


def _bytes(tree: Any) -> int:
    return sum(getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in trees.leaves(tree, Tensor))


def count(system: str, world_size: int, shape: Shape, micro_batches: int = 1) -> Tally:
    """Of one step of a system, or of "plain"."""
    tally, sending = Tally(), Tally()

    def note(ranks: list[int], size: int) -> None:
        sending.collectives += 1
        sending.sent += size
        here = sum(rank < NODE for rank in ranks)
        if here < len(ranks):
            sending.across += size * NODE // here

    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(min(NODE, world_size))), fakes.group(world_size) as listeners:
        module = blocks(shape)
        model = module.to(llama.COMPUTE) if system == "plain" else llama.wrap(system, module)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=False)
        for step in range(WARMUP + 1):
            listeners[:] = [note] * (step == WARMUP)
            with Kernels(tally if step == WARMUP else Tally()):
                _passes(model, shape, micro_batches)
            optimizer.step()
            optimizer.zero_grad()
        listeners.clear()
        events: list[str] = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            _passes(model, shape, micro_batches)
        finally:
            sys.setprofile(None)
        del model, module, optimizer
    calls = events.count("call") + events.count("c_call")
    return dataclasses.replace(
        tally, calls=calls, collectives=sending.collectives, sent=sending.sent, across=sending.across
    )


def _passes(model: nn.Module, shape: Shape, micro_batches: int) -> None:
    inputs = torch.ones(1, 1, shape.width, dtype=llama.COMPUTE)
    for _ in range(micro_batches - 1):
        with llama.putting_off(model):
            model(inputs).sum().backward()
    model(inputs).sum().backward()


def added(
    systems: Iterable[str], world_size: int, width: int, layers: int, micro_batches: int = 1
) -> dict[str, dict[str, float]]:
    """For each system: calls, kernels and collectives for each block, and bytes of each kind for each parameter."""
    shape = Shape(layers, width, width // 4, 7 * width // 2, head=8)
    with torch.device("meta"):
        parameters = sum(param.numel() for param in blocks(shape).parameters())
    per = dict.fromkeys(["calls", "kernels", "collectives"], layers)
    per |= dict.fromkeys(["written", "sent", "across"], parameters)
    plain = vars(count("plain", world_size, shape, micro_batches))
    counted = {system: vars(count(system, world_size, shape, micro_batches)) for system in systems}
    return {system: {key: (own[key] - plain[key]) / per[key] for key in per} for system, own in counted.items()}


def _size(text: str) -> tuple[int, int]:
    width, _, layers = text.partition("x")
    if report.positive(width) % 32:
        raise argparse.ArgumentTypeError(f"needs a width that 32 divides, not {width}")
    return int(width), report.positive(layers)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worlds", nargs="+", type=report.positive, default=[8, 64, 512], metavar="W")
    parser.add_argument("--models", nargs="+", type=_size, default=[(512, 16), (2048, 8)], metavar="WIDTHxLAYERS")
    parser.add_argument("--micro-batches", nargs="+", type=report.positive, default=[1], metavar="N")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["sharded-3", "fsdp2"])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures to this file")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Gathers leave their outputs unfilled, and denormal numbers are slow.
    rows = [
        {"W": world_size, "blocks": f"{layers} x {width}", "micro-batches": micro_batches, "system": system, **figures}
        for world_size in args.worlds
        for width, layers in args.models
        for micro_batches in args.micro_batches
        for system, figures in added(args.systems, world_size, width, layers, micro_batches).items()
    ]
    columns = {
        "calls a block": "{calls:.0f}",
        "kernels a block": "{kernels:.1f}",
        "collectives a block": "{collectives:.1f}",
        "bytes written a parameter": "{written:.2f}",
        "bytes sent a parameter": "{sent:.2f}",
        "bytes across nodes a parameter": "{across:.2f}",
    }
    labels = ["W", "blocks", "system"]
    if args.micro_batches != [1]:  # The plain model then adds up whole gradients, so kernels no longer compare with it.
        labels.insert(2, "micro-batches")
        columns = dict(list(columns.items())[-2:])
    formats = {name: f"{{{name}}}" for name in labels} | columns
    print(report.table([{title: form.format(**row) for title, form in formats.items()} for row in rows]))
    report.write_json(args.json, counts=rows)


if __name__ == "__main__":
    main()
