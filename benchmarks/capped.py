"""Under a cap on each rank's memory at which DDP fails, four ranks train twice that much state, and three resume it.

The cap is Linux's RLIMIT_DATA. It counts all of a process's private writable memory: Python's and torch's own too.
The run needs four times the cap in free memory, and one and a half times the cap on disk.
"""

from __future__ import annotations

import argparse
import math
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import sharded
from benchmarks import launch, report
from benchmarks.memory import peak_resident_bytes
from examples.corpus import draw_windows, read_text
from examples.gpt import GPT, next_token_loss

WIDTH, ROWS, LENGTH = 768, 12, 8  # The rows divide among three ranks, and among four.
STATE_BYTES = 16  # For each parameter: itself, its gradient and AdamW's two averages, in float32.
SAVED_AT, STEPS = 2, 4


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> list[float]:
    tokens, size, losses = torch.tensor(list(read_text().encode())), dist.get_world_size(), []
    for step in steps:
        loss = next_token_loss(model, draw_windows(tokens, step, ROWS, LENGTH + 1).chunk(size)[dist.get_rank()])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / size)
    return losses


def run_rank(device: torch.device, role: str, cap: int, layers: int, folder: str) -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    torch.manual_seed(0)
    with torch.device(device if role == "ddp" else "meta"):
        module = GPT(layers, WIDTH, context=LENGTH)
    if role == "ddp":
        model: nn.Module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    else:
        model = sharded.ShardedModule(module, device=device, init=folder if role == "resume" else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if role == "resume":
        sharded.load(folder, model, optimizer)
    else:
        train(model, optimizer, range(SAVED_AT))
    if role == "train":
        sharded.save(folder, model, optimizer)
    losses = train(model, optimizer, range(SAVED_AT, STEPS))
    peak = torch.tensor(peak_resident_bytes())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"losses": losses, "peak": peak.item(), "parameters": sum(param.numel() for param in model.parameters())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=report.positive, default=2048, metavar="MIB", help="(default 2048)")
    cap = parser.parse_args().cap * 2**20
    if sys.platform != "linux":
        raise SystemExit("Only Linux enforces this cap.")
    layers = math.ceil(2 * cap / (STATE_BYTES * 12 * WIDTH**2))

    with tempfile.TemporaryDirectory() as parent:

        def run(role: str, ranks: int) -> Any:
            folder = str(Path(parent, "saved"))
            return launch.launch(
                "benchmarks.capped:run_rank", ranks, "cpu", role=role, cap=cap, layers=layers, folder=folder
            )

        try:
            run("ddp", 4)
        except SystemExit as failure:
            if not any(words in str(failure) for words in ("can't allocate memory", "MemoryError", "bad_alloc")):
                raise
            print(f"DDP on 4 ranks: out of memory under a cap of {cap / 2**30:.2f} GiB", flush=True)
        else:
            raise SystemExit("DDP fits under this cap, so it cannot have been enforced.")
        results = {}
        for role, ranks in ("train", 4), ("resume", 3):
            result = results[role] = run(role, ranks)
            print(
                f"{role} on {ranks} ranks: {result['parameters']:,} parameters, "
                f"{result['parameters'] * STATE_BYTES / 2**30:.2f} GiB of state, "
                f"peak resident {result['peak'] / 2**30:.2f} GiB, losses after the save {result['losses']}",
                flush=True,
            )
    torch.testing.assert_close(results["resume"]["losses"], results["train"]["losses"], rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
