"""How much each way of summing bfloat16 gradients over many ranks adds to their error.

    python -m benchmarks.rounding

One process computes each rank's gradient of a small GPT on that rank's own text, in bfloat16 and in float64. It then
averages the bfloat16 ones with the arithmetic of each reduce. An error is the norm of the difference over the norm of
the reference. One reference is the float64 model's gradient, which is what training is after. The other is the exact
mean of the bfloat16 gradients, which leaves only the reduce's own rounding.
"""

from __future__ import annotations

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import report
from examples.corpus import draw_windows, read_text
from examples.gpt import GPT, next_token_loss

RANKS_A_NODE, LENGTH, TRAINED_STEPS = 8, 32, 100


def in_float32(gradients: Tensor) -> Tensor:
    return sum(gradients.float()) / len(gradients)


def in_two_stages(gradients: Tensor, ranks_a_node: int = RANKS_A_NODE) -> Tensor:
    """As `sharded` does it. A test holds the library's result against this."""
    node_means = gradients.unflatten(0, (-1, ranks_a_node)).float().mean(1).bfloat16()
    return node_means.float().mean(0)


def in_a_bfloat16_ring(gradients: Tensor) -> Tensor:
    """Each rank adds its share to the sum that it receives, and rounds that."""
    return sum(gradients / len(gradients))


WAYS = {"float32 reduce-scatter": in_float32, "sharded": in_two_stages, "bfloat16 reduce-scatter": in_a_bfloat16_ring}


def _trained_model(tokens: Tensor) -> nn.Module:
    """An untrained model's gradients are much alike on all ranks, which a real job's are not."""
    torch.manual_seed(0)
    model = GPT(layers=2, width=64, context=LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(TRAINED_STEPS):
        next_token_loss(model, draw_windows(tokens, step, 8, LENGTH + 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.bfloat16()


def _gradients(model: nn.Module, windows: Tensor) -> Tensor:
    """A row for each rank."""
    by_rank = (torch.autograd.grad(next_token_loss(model, one[None]), list(model.parameters())) for one in windows)
    return torch.stack([torch.cat([grad.flatten() for grad in grads]) for grads in by_rank])


def errors(node_counts: list[int]) -> list[dict[str, object]]:
    tokens = torch.tensor(list(read_text().encode()))
    model, windows = (
        _trained_model(tokens),
        draw_windows(tokens, TRAINED_STEPS, max(node_counts) * RANKS_A_NODE, LENGTH + 1),
    )
    narrow, wide = _gradients(model, windows), _gradients(copy.deepcopy(model).double(), windows)
    rows: list[dict[str, object]] = []
    for nodes in node_counts:
        ranks = nodes * RANKS_A_NODE
        references = {"the float64 model's": wide[:ranks].mean(0), "the exact mean": narrow[:ranks].double().mean(0)}
        for name, exact in references.items():
            found = {way: float((mean(narrow[:ranks]) - exact).norm() / exact.norm()) for way, mean in WAYS.items()}
            rows.append({"nodes": nodes, "against": name, **found})
    return sorted(rows, key=lambda row: str(row["against"]), reverse=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", nargs="+", type=report.positive, default=[2, 8, 64], metavar="N")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all figures to this file")
    args = parser.parse_args(argv)
    rows = errors(args.nodes)
    print(report.table([{key: f"{one:.2e}" if key in WAYS else str(one) for key, one in row.items()} for row in rows]))
    report.write_json(args.json, rounding=rows)


if __name__ == "__main__":
    main()
