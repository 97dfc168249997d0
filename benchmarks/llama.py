"""Llama's shapes, and the ways in which the benchmarks that count wrap them."""

from __future__ import annotations

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import sharded
from sharded import torch_internals
from sharded.checking.llama import Block, Shape

COMPUTE = torch.bfloat16


SHAPES = {"8B": Shape(32, 4096, 1024, 14_336), "70B": Shape(80, 8192, 1024, 28_672)}


# The options of each way. All have float32 shards and bfloat16 compute.
SHARDED = {
    "sharded-3": {},
    "sharded-2": {"stage": 2},
    "sharded-3-float32": {"reduce_dtype": torch.float32},
    "sharded-3-cache": {"node_cache": "1TiB"},  # It takes only what it needs.
}
FSDP2 = {
    "fsdp2": "float32 sums",
    "fsdp2-ends": "the same, and units for the embedding and the head, which is leaner than leaving them to the root",
    "fsdp2-bf16": "bfloat16 sums, which is its default",
    "fsdp2-node": "bfloat16 sums, and a copy of the weights in each node from forward to backward",
}


def wrap(system: str, module: nn.Sequential, ranks_a_node: int = 8) -> nn.Module:
    """Under FSDP2 each block is a unit."""
    if system in SHARDED:
        return sharded.ShardedModule(module, param_dtype=COMPUTE, device="cpu", **SHARDED[system])
    kinds = (Block, nn.Embedding, nn.Linear) if system == "fsdp2-ends" else (Block,)
    policy = MixedPrecisionPolicy(COMPUTE, None if system in ("fsdp2-bf16", "fsdp2-node") else torch.float32)
    with torch_internals.without_fake_tensors():
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    kept_by = ranks_a_node if system == "fsdp2-node" else None
    for unit in [*(child for child in module if isinstance(child, kinds)), module]:
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=kept_by)
    return module


def putting_off(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For all but a step's last micro-batch. No system holds whole gradients in it."""
    return model.no_sync(replicas_only=True) if isinstance(model, sharded.ShardedModule) else contextlib.nullcontext()
