"""The bytes that a rank receives in a step of a mixture of experts, beside FSDP2. These counts repeat exactly.

    python -m benchmarks.experts

The model has the shape of Mixtral 8x7B, on fake tensors, with float32 shards and sums and bfloat16 compute. Tokens are
taken to be routed evenly.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import sharded
from benchmarks import fakes, llama, report
from sharded import torch_internals

SYSTEMS = ("sharded-experts", "sharded-3", "fsdp2")


def moved(system: str, world_size: int, tokens: int, config: transformers.MixtralConfig) -> int:
    wholes: list[int] = []

    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(min(8, world_size))), fakes.group(world_size) as listeners:
        mesh = dist.init_device_mesh("cpu", (world_size,))
        with torch_internals.fake_tensors():
            model = transformers.MixtralForCausalLM(config)
            if system == "fsdp2":
                for unit in [*model.model.layers, model]:
                    fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(llama.COMPUTE, torch.float32))
            else:
                sharded.ShardedModule(model, experts=system == "sharded-experts", param_dtype=llama.COMPUTE)
            listeners.append(lambda ranks, size: wholes.append(size))
            ids = torch.zeros(1, tokens, dtype=torch.int64)
            model(ids, labels=ids, use_cache=False).loss.backward()
            if system == "fsdp2":
                return sum(wholes) * (world_size - 1) // world_size
            stats = sharded.stats(model)  # Fake tensors never reach its collectives.
            return (stats.bytes_gathered + stats.bytes_reduced) * (world_size - 1) // world_size + stats.bytes_exchanged


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--world-size", type=report.positive, default=8, metavar="W")
    parser.add_argument("--tokens", type=report.positive, default=4096, help="on each rank")
    parser.add_argument("--layers", type=report.positive, default=32)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures to this file")
    args = parser.parse_args(argv)
    config = transformers.MixtralConfig(num_hidden_layers=args.layers)  # Its other defaults are 8x7B's.
    counts = {system: moved(system, args.world_size, args.tokens, config) for system in SYSTEMS}
    rows = [
        {"system": system, "received a rank, GiB": f"{size / 2**30:.1f}", "/ FSDP2's": f"{size / counts['fsdp2']:.3f}"}
        for system, size in counts.items()
    ]
    print(report.table(rows))
    report.write_json(args.json, moved=counts)


if __name__ == "__main__":
    main()
