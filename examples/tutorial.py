"""Fine-tune a Hugging Face language model on a text file, resume if it was stopped, and export the result.

    torchrun --standalone --nproc-per-node=8 examples/tutorial.py --model Qwen/Qwen3-8B --text data.txt --steps 200

docs/tutorial.md walks through this script. It needs no other file, so copy it as the start of your own.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import sharded
from sharded.integrations.transformers import from_pretrained


def main() -> None:
    args = parse_arguments()
    job = sharded.init()
    if args.batch % job.world_size:
        sys.exit(f"--batch {args.batch} does not divide among {job.world_size} ranks. Pass a multiple.")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    count = len(tokens) // args.seq_len
    if count < args.batch:
        sys.exit(f"{args.text} has {len(tokens)} tokens, too few for one step. Lower --seq-len or --batch.")
    samples = tokens[: count * args.seq_len].view(count, args.seq_len)

    # The files stream into float32 shards, and the model computes in bfloat16. No rank holds the whole model.
    model = from_pretrained(args.model, param_dtype=torch.bfloat16, recompute=True)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)

    done = 0
    if checkpoint := sharded.latest(args.out / "checkpoints"):
        extra = sharded.load(checkpoint, model, optimizer).extra
        warmup.load_state_dict(extra["warmup"])
        done = extra["step"]
        if job.rank == 0:
            print(f"Resumed from {checkpoint}", flush=True)

    for step in range(done + 1, args.steps + 1):
        mine = batch_of(step, samples, args.batch).chunk(job.world_size)[job.rank].to(job.device)
        total = torch.zeros((), device=job.device)
        for sample in mine.split(1):  # Gradients add up in their shards, so this needs no no_sync().
            loss = model(input_ids=sample, labels=sample, use_cache=False).loss / len(mine)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()

        mean = sharded.all_reduce(model, total, "mean")
        if job.rank == 0:
            print(f"step {step:4}  loss {mean.item():.4f}", flush=True)
        if step % args.save_every == 0 or step == args.steps:
            extra = {"step": step, "warmup": warmup.state_dict()}
            sharded.save(args.out / f"checkpoints/step-{step}", model, optimizer, extra, keep=2)

    sharded.export(args.out / "model", model, dtype=torch.bfloat16)
    if job.rank == 0:
        tokenizer.save_pretrained(args.out / "model")
        print(f"Exported {args.out / 'model'}", flush=True)


def batch_of(step: int, samples: torch.Tensor, size: int) -> torch.Tensor:
    """The samples of all ranks in a step. They depend on the step alone, so a run resumes on any number of ranks."""
    epoch, index = divmod(step - 1, len(samples) // size)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
    return samples[order[index * size : (index + 1) * size]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a causal language model's name or folder")
    parser.add_argument("--text", type=Path, required=True, help="a text file in UTF-8 to train on")
    parser.add_argument("--steps", type=int, required=True, help="the step to stop at, counted from the first run")
    parser.add_argument("--batch", type=int, default=16, help="samples in a step, over all ranks")
    parser.add_argument("--seq-len", type=int, default=4096, help="tokens in a sample")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--save-every", type=int, default=100, help="steps between two checkpoints")
    parser.add_argument("--out", type=Path, default=Path("runs/tutorial"))
    args = parser.parse_args()
    if min(args.steps, args.batch, args.save_every, args.seq_len - 1) < 1:
        parser.error("--steps, --batch and --save-every must be at least 1, and --seq-len at least 2.")
    if not args.text.is_file():
        parser.error(f"--text {args.text} is not a file.")
    return args


if __name__ == "__main__":
    main()
