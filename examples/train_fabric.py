"""Train a small GPT with Lightning Fabric, and save it.

python examples/train_fabric.py --devices 2
"""

import argparse

import lightning as pl
import torch
from corpus import draw_windows, read_text
from gpt import GPT, next_token_loss

from sharded.integrations.lightning import ShardedStrategy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="runs/fabric")
    args = parser.parse_args()

    fabric = pl.Fabric(strategy=ShardedStrategy(stage=3), devices=args.devices)
    fabric.launch()
    model = GPT()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-3))

    text = torch.tensor(list(read_text().encode()))
    for step in range(1, args.steps + 1):
        windows = draw_windows(text, step, 4 * fabric.world_size, 65).chunk(fabric.world_size)[fabric.global_rank]
        loss = next_token_loss(model, fabric.to_device(windows))
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        fabric.print(f"step {step:3}  loss {loss.item():.4f}")
    fabric.save(args.out, {"model": model, "optimizer": optimizer, "step": args.steps})


if __name__ == "__main__":
    main()
