"""Trains a small GPT on real text twice: sharded with param_dtype=bfloat16, and under DDP with autocast.

It fails if the two losses, each averaged over ten steps, are ever more than 1% apart.
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sharded
from benchmarks import launch, report
from examples.corpus import draw_windows, read_text
from examples.gpt import GPT, next_token_loss

ROWS, LENGTH, WINDOW, LIMIT = 4, 32, 10, 0.01


def train(device: torch.device, steps: int, is_sharded: bool) -> list[float]:
    torch.manual_seed(0)
    module = GPT(layers=2, width=64, context=LENGTH).to(device)
    model = sharded.ShardedModule(module, param_dtype=torch.bfloat16) if is_sharded else DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    tokens, size = torch.tensor(list(read_text().encode())), dist.get_world_size()
    losses = torch.zeros(steps, device=device)
    for step in range(steps):
        windows = draw_windows(tokens, step, ROWS * size, LENGTH + 1).chunk(size)[dist.get_rank()]
        with torch.autocast(device.type, torch.bfloat16, enabled=not is_sharded):
            loss = next_token_loss(model, windows.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach() / size
    dist.all_reduce(losses)
    return losses.tolist()


def train_both(device: torch.device, steps: int) -> list[list[float]]:
    return [train(device, steps, is_sharded) for is_sharded in (True, False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=report.positive, default=200)
    steps = parser.parse_args().steps
    ours, plain = map(torch.tensor, launch.launch("benchmarks.precision:train_both", 2, "auto", steps=steps))
    pairs = zip(ours.split(WINDOW), plain.split(WINDOW), strict=True)
    gap = torch.stack([one.mean() / other.mean() - 1 for one, other in pairs]).abs().max()
    print(f"loss over {steps} steps: {ours[0]:.4f} to {ours[-WINDOW:].mean():.4f} sharded,", end=" ")
    print(f"{plain[0]:.4f} to {plain[-WINDOW:].mean():.4f} under autocast")
    print(f"largest gap: {gap:.3%} over {WINDOW} steps, {(ours / plain - 1).abs().max():.3%} at a single step")
    if not gap <= LIMIT:
        raise SystemExit(f"The losses are more than {LIMIT:.0%} apart.")


if __name__ == "__main__":
    main()
