"""A step of four micro-batches on two nodes of two CPU ranks, with a slow link between the nodes only.

    python -m benchmarks.nodes
    python -m benchmarks.nodes --megabits 1000 --systems sharded-3-cache fsdp2-node

The nodes are network namespaces, so this needs Linux, root, and the commands ip and tc. The model has Llama's shape,
float32 shards and bfloat16 compute. The bytes on the link are the kernel's own count of what the first node has sent.
"""

from __future__ import annotations

import statistics
import time
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks import launch, link, llama, report
from sharded.checking.llama import Shape, language_model

SYSTEMS = ("sharded-3-cache", "sharded-3", "fsdp2-node", "fsdp2-bf16")
RANKS_A_NODE, MICRO_BATCHES, TOKENS = 2, 4, 64
SAME_LOSS = 1e-2  # Relative, as bfloat16 allows.


def train(device: torch.device, system: str, width: int, steps: int) -> dict[str, Any]:
    """The first step is not measured."""
    torch.manual_seed(0)
    module = language_model(Shape(6, width, width // 4, 7 * width // 2, head=32, vocabulary=512))
    parameters = sum(param.numel() for param in module.parameters())
    model = llama.wrap(system, module, RANKS_A_NODE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    data = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(512, (MICRO_BATCHES, 1, TOKENS + 1), generator=data)

    def backward(ids: torch.Tensor) -> float:
        loss = F.cross_entropy(model(ids[:, :-1])[0].float(), ids[0, 1:])
        loss.backward()
        return loss.item()

    ends, sent, losses = [], [], []
    for _ in range(1 + steps):
        for ids in batches[:-1]:
            with llama.putting_off(model):
                backward(ids)
        losses.append(backward(batches[-1]))
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        ends.append(time.perf_counter())
        sent.append(psutil.net_io_counters(pernic=True)[link.INTERFACE].bytes_sent)
    crossing = (sent[-1] - sent[0]) / steps / parameters
    return {"seconds": (ends[-1] - ends[0]) / steps, "crossing": crossing, "losses": losses, "parameters": parameters}


def main(argv: list[str] | None = None) -> None:
    parser = report.make_parser(__doc__, rounds=3)
    parser.add_argument("--megabits", type=report.positive, default=400, help="a second, each way (default 400)")
    parser.add_argument("--width", type=report.positive, default=256, help="of the model, a multiple of 128")
    parser.add_argument("--steps", type=report.positive, default=2)
    parser.add_argument("--systems", nargs="+", choices=[*llama.SHARDED, *llama.FSDP2], default=SYSTEMS)
    args = parser.parse_args(argv)
    runs: dict[str, list[dict[str, Any]]] = {system: [] for system in args.systems}
    try:
        with link.slow(args.megabits) as both:
            nodes = [node for node in both for _ in range(RANKS_A_NODE)]
            for _, system in launch.interleave(args.systems, args.rounds):
                options = {"system": system, "width": args.width, "steps": args.steps}
                runs[system].append(launch.launch("benchmarks.nodes:train", len(nodes), "cpu", nodes=nodes, **options))
    except link.Unavailable as reason:
        raise SystemExit(f"This benchmark cannot run here: {reason}.") from None
    first = runs[args.systems[0]][0]
    for system, own in runs.items():
        if not torch.allclose(torch.tensor(own[0]["losses"]), torch.tensor(first["losses"]), rtol=SAME_LOSS):
            raise SystemExit(f"{system} has the losses {own[0]['losses']}, and {args.systems[0]} {first['losses']}.")
    times = {system: [run["seconds"] for run in own] for system, own in runs.items()}
    peers = [system for system in times if system in llama.FSDP2] or list(times)
    best = min(peers, key=lambda system: statistics.median(times[system]))
    rows = [
        {
            "system": system,
            "step, ms": report.show_spread(report.spread(own), digits=0),
            f"speed / {best}'s": report.show_spread(report.ratios(times[best], own), scale=1, digits=2),
            "bytes on the link a parameter": f"{runs[system][0]['crossing']:.1f}",
        }
        for system, own in times.items()
    ]
    about = f"{first['parameters'] / 1e6:.1f} million parameters; {MICRO_BATCHES} x {TOKENS} tokens a rank"
    print(f"{about}; {args.megabits} Mbit/s; {args.rounds} x {args.steps} steps\n\n{report.table(rows)}")
    report.write_json(args.json, nodes=runs)


if __name__ == "__main__":
    main()
