"""The share of a step in which a GPU waits, on a modelled clock, beside FSDP2's best setting. This is no timing.

    python -m benchmarks.waiting
    python -m benchmarks.waiting --models 8B --tokens 2048 --links 100 --all

One process plays rank zero on nodes of eight ranks, and runs each library on Llama's shapes with fake tensors. The
clock of benchmarks/clock.py then plays what was issued. Two shallow models are run, and their times are extended in a
straight line to the real number of blocks. These figures repeat exactly.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import sharded
from benchmarks import clock, fakes, llama, report
from benchmarks.clock import NODE, Hardware, Task, Times
from sharded import torch_internals
from sharded.checking.llama import Block, Shape, language_model

DEPTHS = 4, 7


class Setting(NamedTuple):
    """Of FSDP2. All of these keep the model's state sharded over all ranks, and no rank holds the model whole."""

    sums: torch.dtype = torch.bfloat16
    reshard_after_forward: bool | int = True
    ends: bool = True  # Whether the embedding and the head are units of their own.
    tuned: bool = False  # Two gathers and two reduces in flight, the reduces on a group of their own. Needs torch 2.13.


FSDP2 = {
    "fsdp2": Setting(torch.float32, ends=False),
    "fsdp2-bf16": Setting(),
    "fsdp2-node": Setting(reshard_after_forward=NODE),
    "fsdp2-node-tuned": Setting(reshard_after_forward=NODE, tuned=True),
}
# The bytes of `node_cache` in a node for each parameter: none, bfloat16 weights, and those with float32 sums.
SHARDED = {"sharded": 0, "cache-weights": 2, "cache-all": 6}


def _fsdp2(module: Any, setting: Setting) -> nn.Module:
    policy = MixedPrecisionPolicy(param_dtype=llama.COMPUTE, reduce_dtype=setting.sums)
    units = [one for one in module if isinstance(one, (Block, nn.Embedding, nn.Linear) if setting.ends else Block)]
    with torch_internals.without_fake_tensors():
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in units:
            # The backward begins with the last unit, so that stays whole.
            reshard = unit is not units[-1] and setting.reshard_after_forward
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        fully_shard(module, mesh=mesh, mp_policy=policy)
        if setting.ends:
            module[0].set_unshard_in_backward(False)  # An embedding's backward needs no weight.
        if setting.tuned:
            module.set_separate_reduce_scatter_group()
            module.set_reduce_scatter_max_input_buffers(2)
            for at, unit in enumerate(units):
                unit.set_modules_to_forward_prefetch(units[at + 1 : at + 3])
                unit.set_modules_to_backward_prefetch(units[1:at][::-1][:2])
    return module.to_empty(device="cpu")


def _sharded(module: nn.Module, cached_bytes: int) -> nn.Module:
    room = cached_bytes * sum(param.numel() for param in module.parameters()) // NODE
    return sharded.ShardedModule(
        module.to_empty(device="cpu"), param_dtype=llama.COMPUTE, device="cpu", node_cache=room or None
    )


def record(system: str, world_size: int, shape: Shape, loads: Iterable[tuple[int, int]]) -> list[list[Task]]:
    """For each number of tokens and of micro-batches: the tasks of a steady step's forwards and backwards."""
    recorder, found = clock.Recorder(), []
    with torch.device("meta"):
        module = language_model(shape)
    for block in module[1:-2]:
        sharded.recompute(block)
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(NODE)),
        fakes.group(world_size, stock=True),
        recorder.installed(),
        torch_internals.fake_tensors(),
    ):
        model = _fsdp2(module, FSDP2[system]) if system in FSDP2 else _sharded(module, SHARDED[system])
        optimizer = torch.optim.SGD(model.parameters(), foreach=False)
        learnt: set[int] = set()
        for tokens, micro_batches in loads:
            # A first step has no prefetch. `sharded` learns the order of each kind of backward apart.
            if not learnt or (system in SHARDED and micro_batches not in learnt):
                _passes(model, tokens, min(micro_batches, 3))
                learnt.add(micro_batches)
            if system in SHARDED:
                optimizer.step()  # It empties the cache.
            optimizer.zero_grad()
            recorder.take()
            with recorder:
                _passes(model, tokens, micro_batches)
            found.append(recorder.take())
        del model, module, optimizer
    return found


def _passes(model: Any, tokens: int, micro_batches: int) -> None:
    for left in reversed(range(micro_batches)):
        with llama.putting_off(model) if left else contextlib.nullcontext():
            ids = torch.zeros(1, tokens, dtype=torch.int64)
            F.cross_entropy(model(ids)[0].float(), ids[0]).backward()


def modelled(
    system: str,
    world_size: int,
    shape: Shape,
    loads: Sequence[tuple[int, int]],
    machines: Sequence[Hardware],
    depths: tuple[int, int] = DEPTHS,
) -> list[Times]:
    """For each load, on each machine."""
    shallow, deeper = (
        [
            clock.play(tasks, hardware)
            for tasks in record(system, world_size, shape._replace(layers=depth), loads)
            for hardware in machines
        ]
        for depth in depths
    )
    factor = (shape.layers - depths[0]) / (depths[1] - depths[0])
    return [
        Times(*(few + factor * (more - few) for few, more in zip(*pair, strict=True)))
        for pair in zip(shallow, deeper, strict=True)
    ]


def _share(times: Times) -> float:
    return times.waiting / times.step


def _shown(times: Times) -> str:
    return f"{100 * _share(times):.1f}% of {times.step:.2f} s"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    numbers: dict[str, Any] = {"nargs": "+", "type": report.positive}
    parser.add_argument("--models", nargs="+", choices=llama.SHAPES, default=["8B", "70B"])
    parser.add_argument("--nodes", type=report.positive, default=8)
    parser.add_argument("--tokens", **numbers, default=[2048, 8192], help="in each micro-batch of a rank")
    parser.add_argument("--micro-batches", **numbers, default=[1, 4])
    parser.add_argument("--links", **numbers, default=[400, 25], metavar="GBIT", help="of each GPU, to other nodes")
    parser.add_argument("--systems", nargs="+", choices=[*SHARDED, *FSDP2], default=[*SHARDED, *FSDP2])
    parser.add_argument("--all", action="store_true", help="show each setting of FSDP2, and not only the best")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures to this file")
    args = parser.parse_args(argv)
    if args.nodes < 2:
        parser.error("This compares traffic between nodes. Pass --nodes 2 or more.")
    loads = list(itertools.product(args.tokens, args.micro_batches))
    machines = [Hardware(network=gigabits * 1e9 / 8) for gigabits in args.links]
    rows, shown = [], []
    for name in args.models:
        found = {one: modelled(one, NODE * args.nodes, llama.SHAPES[name], loads, machines) for one in args.systems}
        for at, (load, link) in enumerate(itertools.product(loads, args.links)):
            case = dict(zip(("model", "tokens", "micro-batches", "Gbit/s"), (name, *load, link), strict=True))
            times = {system: own[at] for system, own in found.items()}
            rows.append(case | {system: own._asdict() for system, own in times.items()})
            cells = {system: _shown(own) for system, own in times.items() if args.all or system in SHARDED}
            if peers := sorted(FSDP2.keys() & times.keys()):
                best = min(peers, key=lambda system: _share(times[system]))
                cells |= {"FSDP2's best": _shown(times[best]), "its setting": best}
            shown.append({key: str(value) for key, value in case.items()} | cells)
    print(report.table(shown))
    report.write_json(args.json, waiting=rows)


if __name__ == "__main__":
    main()
