"""The time of clipping and an AdamW step on many small parameters, as shards and as FSDP2's DTensors.

    python -m benchmarks.optimizer

Each parameter has 16 x 16 numbers on each of two real ranks, so the time is that of dispatch and not of arithmetic.
"plain" is the same work on ordinary tensors of that size, with no communication. "First" is the first step of a fresh
process, and "changed" is the first step in which one parameter has no gradient. The systems take turns at each step.
"""

from __future__ import annotations

import statistics
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sharded
from benchmarks import report, turns
from benchmarks.launch import interleave, is_reporter, launch_together
from benchmarks.measure import timed

SYSTEMS = ("plain", "sharded", "dtensor")
KINDS = ("foreach", "fused")
SIDE = 16
PHASES = {"step": "AdamW", "clip": "clipping", "first": "both, first", "changed": "both, changed"}


class ManySmall(nn.Module):
    def __init__(self, count: int, rows: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(rows, SIDE) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (torch.stack(list(self.weights)) @ x).square().mean()


def main(argv: list[str] | None = None) -> None:
    parser = report.make_parser(__doc__, rounds=3)
    parser.add_argument("--parameters", type=report.positive, default=600)
    parser.add_argument("--steps", type=report.positive, default=30, help="timed steps in a round")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    args = parser.parse_args(argv)
    if args.parameters < 2:
        parser.error("--parameters must be at least 2, since one of them loses its gradient.")

    runs: dict[tuple[str, str], list[dict[str, Any]]] = {(kind, system): [] for kind in KINDS for system in SYSTEMS}
    for index, kind in interleave(KINDS, args.rounds):
        calls = [{"system": system, "kind": kind, "count": args.parameters, "steps": args.steps} for system in SYSTEMS]
        results = launch_together("benchmarks.optimizer:measure", 2, args.device, calls)
        for system, result in zip(SYSTEMS, results, strict=True):
            runs[kind, system].append(result)
        if is_reporter():
            print(f"round {index + 1}/{args.rounds}  {kind}", file=sys.stderr, flush=True)

    rows = summarize(runs)
    if is_reporter():
        print(f"\n{args.parameters} parameters\n\n{report.table(list(map(show, rows)))}")
        report.write_json(args.json, parameters=args.parameters, results=rows)
    for kind in KINDS:
        ours, theirs = (torch.tensor(runs[kind, system][0]["losses"]) for system in ("sharded", "dtensor"))
        if not torch.allclose(ours, theirs, rtol=1e-5):
            sys.exit(f"With {kind}, the losses differ: sharded gave {ours.tolist()}, dtensor gave {theirs.tolist()}.")


def measure(device: torch.device, system: str, kind: str, count: int, steps: int) -> dict[str, Any]:
    """One rank's part in one round."""
    torch.manual_seed(0)
    model = ManySmall(count, SIDE if system == "plain" else SIDE * dist.get_world_size()).to(device)
    if system == "sharded":
        model = sharded.ShardedModule(model, device=device)
    elif system == "dtensor":
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, **{kind: True})
    x = torch.randn(SIDE, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    losses = []

    def train(*, drop_a_gradient: bool = False) -> tuple[float, float]:
        turns.next_turn()
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        losses.append(loss.item())
        if drop_a_gradient:
            parameters[-1].grad = None
        return timed(lambda: nn.utils.clip_grad_norm_(parameters, 1.0), device), timed(optimizer.step, device)

    first = sum(train())
    clips, updates = zip(*(train() for _ in range(steps)), strict=True)
    changed = sum(train(drop_a_gradient=True))
    steady = {"clip": statistics.median(clips), "step": statistics.median(updates)}
    return steady | {"first": first, "changed": changed, "losses": losses}


def summarize(runs: dict[tuple[str, str], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    both = {case: [result["step"] + result["clip"] for result in rounds] for case, rounds in runs.items()}
    return [
        {
            "kind": kind,
            "system": system,
            "share_of_dtensor": statistics.median(both[kind, system]) / statistics.median(both[kind, "dtensor"]),
            "share_by_round": report.ratios(both[kind, system], both[kind, "dtensor"]),
        }
        | {f"{phase}_seconds": report.spread([result[phase] for result in rounds]) for phase in PHASES}
        for (kind, system), rounds in runs.items()
    ]


def show(row: dict[str, Any]) -> dict[str, str]:
    times = {f"{title}, ms": report.show_spread(row[f"{phase}_seconds"]) for phase, title in PHASES.items()}
    shares = {
        "both / DTensor's": f"{row['share_of_dtensor']:.2f}",
        "by round": report.show_range(row["share_by_round"]),
    }
    return {"kind": row["kind"], "system": row["system"], **times, **shares}


if __name__ == "__main__":
    main()
