"""A character model under DDP, in the manner of nanoGPT. It knows nothing of `sharded`.

torchrun --nproc-per-node=2 benchmarks/scripts/language.py --out FOLDER [--steps 6] [--resume]
"""

import argparse
import math
import os

import torch
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

WIDTH, LENGTH, VOCABULARY, MICRO_STEPS = 32, 16, 64, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        heads = [part.unflatten(2, (4, -1)).transpose(1, 2) for part in self.qkv(self.norm_1(x)).chunk(3, dim=2)]
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm_2(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens, targets):
        logits = self.head(self.blocks(self.tokens(tokens) + self.places.weight[: tokens.size(1)]))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch(seed):
    starts = torch.randint(VOCABULARY, (4, 1), generator=torch.Generator().manual_seed(seed), device="cpu")
    text = (starts + 3 * torch.arange(LENGTH + 1, device="cpu")).remainder(VOCABULARY).to(device)
    return text[:, :-1], text[:, 1:]


parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()

rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
on_gpu = torch.accelerator.is_available()
device = torch.device(torch.accelerator.current_accelerator().type, local_rank) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.accelerator.set_device_index(local_rank)
init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(rank)

model, first_step, path = Model().to(device), 0, os.path.join(args.out, "checkpoint.pt")
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6)
if args.resume:
    saved = torch.load(path, map_location=device)
    model.load_state_dict({name.removeprefix("_orig_mod."): value for name, value in saved["model"].items()})
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
if args.compile:
    model = torch.compile(model, backend="aot_eager")
model = DDP(model, device_ids=[local_rank] if on_gpu else None)
raw_model = model.module

for step in range(first_step, args.steps):
    torch.manual_seed(1000 * step + rank)
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * (1 + math.cos(step / 10))
    for micro_step in range(MICRO_STEPS):
        model.require_backward_grad_sync = micro_step == MICRO_STEPS - 1
        loss = model(*batch(100 * step + 10 * micro_step + rank)) / MICRO_STEPS
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    if rank == 0 and step % 3 == 2:
        model.eval()
        with torch.no_grad():
            print(f"step {step}: validation loss {model(*batch(7)).item():.4f}")
        model.train()
        os.makedirs(args.out, exist_ok=True)
        torch.save({"model": raw_model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, path)

destroy_process_group()
