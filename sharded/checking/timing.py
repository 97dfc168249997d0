"""The time and memory of a training step, under this library and under FSDP2."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import sharded
from sharded.checking.llama import Block, Shape, language_model

ROUNDS, WARMUP = 2, 3
MICRO_BATCHES_ACROSS_NODES = 4


class Workload(NamedTuple):
    shape: Shape
    tokens: int  # For each rank and micro-batch.
    compute: torch.dtype
    steps: int
    micro_batches: int = 1


Wrap = Callable[[nn.Sequential, Workload, sharded.Job], nn.Module]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int | None  # Of tensors on the accelerator.
    loss: float


def workload_for(device: torch.device) -> Workload:
    if device.type == "cpu":
        return Workload(Shape(4, 256, 128, 704, head=64, vocabulary=2048), 128, torch.float32, 3)
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    compute = torch.bfloat16 if has_bfloat16 else torch.float32
    return Workload(Shape(8, 2048, 512, 5632, vocabulary=32_000), 2048, compute, 10)


def _sharded(module: nn.Sequential, work: Workload, job: sharded.Job, **options: Any) -> nn.Module:
    return sharded.ShardedModule(module, device=job.device, param_dtype=work.compute, **options)


def _fsdp2(module: nn.Sequential, work: Workload, job: sharded.Job, kept_by: int | None = None) -> nn.Module:
    """With `kept_by`, it has its least traffic for fully sharded state, and sums in the compute type."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # It is slow to import.

    mesh = dist.init_device_mesh(job.device.type, (job.world_size,))
    policy = MixedPrecisionPolicy(param_dtype=work.compute, reduce_dtype=None if kept_by else torch.float32)
    keeping = {} if kept_by is None else {"reshard_after_forward": kept_by if kept_by > 1 else False}
    for unit in [*(child for child in module if isinstance(child, Block)), module]:
        fully_shard(unit, mesh=mesh, mp_policy=policy, **keeping)  # type: ignore[call-overload]
    return module


# All have float32 shards, and a unit for each block.
SYSTEMS: dict[str, Wrap] = {"sharded": _sharded, "FSDP2": _fsdp2}


def systems_across_nodes(ranks_a_node: int | None) -> dict[str, Wrap]:
    """`ranks_a_node` is None if the nodes differ in size, or their ranks do not follow each other."""
    systems = {"default options": _sharded, "node_cache": functools.partial(_sharded, node_cache="1TiB")}
    if ranks_a_node is not None:
        systems[f"shard_size={ranks_a_node}"] = functools.partial(_sharded, shard_size=ranks_a_node)
        systems["FSDP2, a copy in each node"] = functools.partial(_fsdp2, kept_by=ranks_a_node)
    return systems  # type: ignore[return-value]


def time_all(systems: dict[str, Wrap], work: Workload, job: sharded.Job) -> dict[str, Timing]:
    """The systems take turns, and each is given its better round."""
    rounds = [{name: _time(wrap, work, job) for name, wrap in systems.items()} for _ in range(ROUNDS)]
    return {name: min((one[name] for one in rounds), key=lambda timing: timing.seconds) for name in systems}


def _time(wrap: Wrap, work: Workload, job: sharded.Job) -> Timing:
    gc.collect()  # The last model.
    is_cpu = job.device.type == "cpu"
    torch.manual_seed(0)
    with job.device:
        model = wrap(language_model(work.shape), work, job)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    data = torch.Generator().manual_seed(job.rank)
    tokens = torch.randint(work.shape.vocabulary, (1, work.tokens + 1), generator=data).to(job.device)
    if not is_cpu:
        torch.accelerator.reset_peak_memory_stats()
    ends = []
    for _ in range(WARMUP + work.steps):
        optimizer.zero_grad()
        for left in reversed(range(work.micro_batches)):
            puts_off = left and isinstance(model, sharded.ShardedModule)
            with model.no_sync(replicas_only=True) if puts_off else contextlib.nullcontext():  # type: ignore[operator]
                loss = F.cross_entropy(model(tokens[:, :-1])[0].float(), tokens[0, 1:])
                loss.backward()
        optimizer.step()
        if not is_cpu:
            torch.accelerator.synchronize()
        ends.append(time.perf_counter())
    seconds = statistics.median(end - start for start, end in zip(ends[WARMUP - 1 :], ends[WARMUP:], strict=False))
    peak = 0 if is_cpu else torch.accelerator.max_memory_allocated()
    worst = torch.tensor([seconds, peak, loss.item()], dtype=torch.float64, device=job.device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return Timing(float(worst[0]), None if is_cpu else int(worst[1]), float(worst[2]))
