"""Fine-tune a pretrained Hugging Face language model on Python's own documentation.

    torchrun --standalone --nproc-per-node=2 examples/finetune_hf.py            # train, and export to runs/
    torchrun --standalone --nproc-per-node=2 examples/finetune_hf.py --compare  # and hold it against one plain process
    python examples/finetune_hf.py --plain                                      # that process alone, with no sharding

It needs transformers, and downloads the model on the first run.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from corpus import draw_windows, read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharded

TOLERANCE = 1e-4


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(read_text(), verbose=False).input_ids)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train(args.dropout)
    args.out.mkdir(parents=True, exist_ok=True)

    if args.plain:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        losses = train(model.to(device), tokens.to(device), args, rank=0, world_size=1)
        (args.out / "plain-losses.json").write_text(json.dumps(losses))
        return

    job = sharded.init()
    if args.batch % job.world_size:
        sys.exit(f"--batch {args.batch} does not divide among {job.world_size} ranks. Pass a multiple.")
    model = sharded.ShardedModule(model, stage=args.stage, recompute=args.recompute)
    losses = train(model, tokens.to(job.device), args, job.rank, job.world_size)
    sharded.export(args.out / "export", model)

    if job.rank == 0:
        print(f"Exported {args.out / 'export'}, which from_pretrained opens.", flush=True)
        if args.compare:
            compare_with_plain(losses, args)


def train(
    model: torch.nn.Module, tokens: torch.Tensor, args: argparse.Namespace, rank: int, world_size: int
) -> list[float]:
    """The same loop for the plain model and the sharded one. Returns each step's loss on the global batch."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    losses = []
    for step in range(1, args.steps + 1):
        rows = draw_windows(tokens, step, args.batch, args.length).chunk(world_size)[rank]
        loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach() if args.plain else sharded.all_reduce(model, loss.detach())
        losses.append(float(total) / world_size)
        if rank == 0:
            print(f"step {step:3}  loss {losses[-1]:.6f}", flush=True)
    return losses


def compare_with_plain(losses: list[float], args: argparse.Namespace) -> None:
    print("\nThe same global batches in one plain process:", flush=True)
    subprocess.run([sys.executable, *sys.argv, "--plain"], check=True)
    plain = json.loads((args.out / "plain-losses.json").read_text())
    difference = (torch.tensor(losses, dtype=torch.float64) - torch.tensor(plain, dtype=torch.float64)).abs().max()
    print(f"\nLargest difference in loss over {len(losses)} steps: {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--stage", type=int, choices=(2, 3), default=3)
    parser.add_argument("--recompute", action="store_true", help="recompute activations")
    parser.add_argument("--dropout", action="store_true", help="turn the model's dropout on")
    parser.add_argument("--plain", action="store_true", help="one process, with no sharding")
    parser.add_argument("--compare", action="store_true", help=f"fail unless a plain run agrees to {TOLERANCE}")
    parser.add_argument("--out", type=Path, default=Path("runs/finetune_hf"))
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2.")
    if args.compare and args.dropout:
        parser.error("--compare needs dropout off, since each rank draws other masks than one process does.")
    return args


if __name__ == "__main__":
    main()
