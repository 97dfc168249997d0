"""LoRA in float32 on a bfloat16 base. It exports the adapter, and the merged model.

torchrun --standalone --nproc-per-node=2 examples/train_lora.py
"""

import argparse
from pathlib import Path

import torch
from corpus import draw_windows, read_text
from peft import LoraConfig
from transformers import AutoTokenizer

import sharded
from sharded.integrations.peft import export
from sharded.integrations.transformers import from_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/lora"))
    args = parser.parse_args()

    job = sharded.init()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(read_text(), verbose=False).input_ids)
    model = from_pretrained(args.model, dtype=torch.bfloat16, adapter=LoraConfig(r=8, task_type="CAUSAL_LM")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    for step in range(1, args.steps + 1):
        rows = draw_windows(tokens, step, job.world_size, 32).chunk(job.world_size)[job.rank].to(job.device)
        loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = sharded.all_reduce(model, loss.item(), "mean")
        if job.rank == 0:
            print(f"step {step:3}  loss {mean:.4f}", flush=True)

    export(args.out / "adapter", model)
    export(args.out / "merged", model, merge=True)


if __name__ == "__main__":
    main()
