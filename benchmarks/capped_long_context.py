"""The longest sample that four CPU ranks train on under a cap on their memory, beside FSDP2 with recomputation.

The model is a Llama with the proportions of Llama 3 8B, but a 64th of its width and a quarter of its layers. After a
step on a short sample, each rank caps itself by Linux's RLIMIT_DATA at what it then holds plus `--room`. Every length
is tried on fresh ranks.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import sharded
from benchmarks import report

RANKS, CHUNK_TOKENS, SHORT = 4, 128, 32
SIZES = {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 2004, "num_hidden_layers": 8}
OUT_OF_MEMORY = "can't allocate memory", "MemoryError", "bad_alloc"


def build(system: str) -> nn.Module:
    torch.manual_seed(0)
    module = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, use_cache=False, **SIZES)).train()
    if system == "sharded":
        return sharded.ShardedModule(
            module, device="cpu", recompute=True, context_parallel=RANKS, chunk_tokens=CHUNK_TOKENS
        )
    module.activation_checkpointing_enable()
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for unit in (*module.model.layers, module.model.embed_tokens, module.lm_head, module):
        fully_shard(unit, mesh=mesh)
    return module


def run_rank(rank: int, system: str, length: int, steps: int, room: int, folder: str) -> None:
    """All ranks of both systems are given the same sample, so their losses are to be equal."""
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", RANKS), rank=rank, world_size=RANKS)
    model = build(system)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(length: int) -> float:
        tokens = torch.randint(SIZES["vocab_size"], (1, length), generator=torch.Generator().manual_seed(length))
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step(SHORT)
    _, unlimited = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, unlimited))
    try:
        losses = [step(length) for _ in range(steps)]
    except (RuntimeError, MemoryError) as error:
        resource.setrlimit(resource.RLIMIT_DATA, (unlimited, unlimited))
        if any(words in repr(error) for words in OUT_OF_MEMORY):
            Path(folder, "out of memory").touch()
        raise
    Path(folder, f"{rank}.json").write_text(json.dumps(losses))
    dist.barrier()


def train(system: str, length: int, room: int, steps: int = 1) -> list[float] | None:
    """The losses, or None if a rank has run out of memory."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = system, length, steps, room, folder
        try:
            torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="forkserver")
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException):
            if not Path(folder, "out of memory").exists():
                raise
        losses = json.loads(path.read_text()) if (path := Path(folder, "0.json")).exists() else None
    print(f"{system} on {length:,} tokens: {losses or 'out of memory'}", flush=True)
    return losses


def longest(fits: Callable[[int], object], first: int, precision: float) -> tuple[int, int]:
    """The longest length that was seen to fit, and the shortest that was not."""
    fitting, failing, length = 0, 0, first
    while not failing or failing - fitting > max(precision * fitting, 1):
        fitting, failing = (length, failing) if fits(length) else (fitting, length)
        length = (fitting + failing) // 2 if failing else fitting * 3 // 2
    return fitting, failing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--room", type=report.positive, default=24, metavar="MIB", help="(default 24)")
    room = parser.parse_args().room * 2**20
    if sys.platform != "linux":
        raise SystemExit("Only Linux enforces this cap.")
    # With a low threshold, the C library gives a freed tensor's memory back at once, so that the cap counts live ones.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="16384", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    multiprocessing.set_forkserver_preload(["sharded", "torch.distributed.fsdp", LlamaForCausalLM.__module__])

    theirs = longest(functools.partial(train, "fsdp2", room=room), room // (16 * SIZES["vocab_size"]), 0.05)
    if not theirs[0]:
        raise SystemExit("No sample fits under FSDP2. Pass a larger --room.")
    ours = longest(functools.partial(train, "sharded", room=room), 8 * theirs[1], 0.25)
    losses = [train(system, theirs[0], 2 * room, steps=3) for system in ("fsdp2", "sharded")]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    for system, (fitting, failing) in ("FSDP2", theirs), ("sharded", ours):
        print(f"{system} trains on {fitting:,} tokens, and not on {failing:,}.")
    print(f"That is {ours[0] / theirs[0]:.1f} times as many, and the losses are equal.")


if __name__ == "__main__":
    main()
