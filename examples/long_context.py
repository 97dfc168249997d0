"""Long context with a model of your own: all ranks are given one sequence, and each computes a part of its tokens.

The model takes part by calling its attention through `sharded.split_attention`. Its inputs and its output all have the
shape [batch, tokens], so positions and shifted targets are made outside it, and so is the mean of the losses.

torchrun --standalone --nproc-per-node=2 examples/long_context.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sharded


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = sharded.split_attention(F.scaled_dot_product_attention, query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """The loss of each token."""
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))
        return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


def main() -> None:
    from corpus import draw_windows, read_text

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=2048)
    args, job = parser.parse_args(), sharded.init()
    torch.manual_seed(0)
    module = LanguageModel(4, 128, 8, args.context)
    model = sharded.ShardedModule(module, context_parallel=job.world_size, recompute=True)
    optimizer, text = torch.optim.AdamW(model.parameters(), lr=3e-3), torch.tensor(list(read_text().encode()))
    positions = torch.arange(args.context, device=job.device)[None]
    for step in range(args.steps):
        tokens = draw_windows(text, step, 1, args.context + 1).to(job.device)  # The same on every rank.
        loss = model(tokens[:, :-1], positions, tokens[:, 1:]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0:
            print(f"step {step}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
