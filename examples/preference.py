"""Online preference training (DPO) of a small GPT, which learns to prefer lowercase letters to other bytes.

    torchrun --standalone --nproc-per-node=2 examples/preference.py

Each rank samples answers of its own lengths from the sharded policy, with no padding and no `synced_gpus`. A frozen,
sharded reference scores them too. After each step, fresh weights go to a plain bfloat16 copy on rank zero, which
stands for an inference server.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from corpus import draw_windows, read_text
from gpt import GPT
from torch import Tensor, nn

import sharded

PROMPT_LENGTH = 8
LONGEST_ANSWER = 12
FIRST_PRINTABLE = 32  # An answer ends at the first byte below this.
BETA = 0.1


def train(steps: int, prompts_a_step: int) -> tuple[list[float], nn.Module]:
    """Returns each step's loss, and the server's model, which only rank zero keeps fresh."""
    job = sharded.init()
    torch.manual_seed(0)
    start = GPT(layers=2, width=32)
    server = copy.deepcopy(start).to(job.device, torch.bfloat16)
    reference = sharded.ShardedModule(copy.deepcopy(start).requires_grad_(False))
    policy = sharded.ShardedModule(start, stage=2)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)

    text, losses = torch.tensor(list(read_text().encode())), []
    for step in range(1, steps + 1):
        prompts = draw_windows(text, step, prompts_a_step, PROMPT_LENGTH).to(job.device)
        pairs = []
        with sharded.gathered(policy):
            for index in range(job.rank, prompts_a_step, job.world_size):
                generator = torch.Generator().manual_seed(step * prompts_a_step + index)
                pairs.append(sorted((answer(policy, prompts[index], generator) for _ in range(2)), key=reward))

        # Each pair counts by its tokens. Gradients are averaged over ranks, so the divisor is the ranks' mean count.
        counts = [len(worse) + len(better) - 2 * PROMPT_LENGTH for worse, better in pairs]
        mean_count = sharded.all_reduce(policy, sum(counts), "mean")
        terms = [count * preference_loss(policy, reference, *pair) for count, pair in zip(counts, pairs, strict=True)]
        loss = torch.stack(terms).sum() / mean_count
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        if job.rank == 0:
            for name, weight in sharded.iter_full(policy, dtype=torch.bfloat16):
                server.get_parameter(name).data.copy_(weight)
        losses.append(sharded.all_reduce(policy, loss.item(), "mean"))
        letters = sharded.all_reduce(policy, sum(reward(tokens) for pair in pairs for tokens in pair))
        if job.rank == 0:
            share = letters / (mean_count * job.world_size)
            sample = bytes(server.generate(prompts[:1], LONGEST_ANSWER)[0, PROMPT_LENGTH:].tolist())
            print(
                f"step {step:3}  loss {losses[-1]:.4f}  lowercase {share:4.0%}  the server says {sample!r}", flush=True
            )
    return losses, server


@torch.no_grad()
def answer(policy: nn.Module, prompt: Tensor, generator: torch.Generator) -> Tensor:
    tokens = prompt
    for _ in range(LONGEST_ANSWER):
        token = torch.multinomial(policy(tokens[None])[0, -1].softmax(-1).cpu(), 1, generator=generator)
        tokens = torch.cat([tokens, token.to(tokens.device)])
        if token < FIRST_PRINTABLE:
            break
    return tokens


def reward(tokens: Tensor) -> int:
    return sum(ord("a") <= token <= ord("z") for token in tokens[PROMPT_LENGTH:].tolist())


def preference_loss(policy: nn.Module, reference: nn.Module, worse: Tensor, better: Tensor) -> Tensor:
    gains = [log_likelihood(policy, tokens) - log_likelihood(reference, tokens) for tokens in (worse, better)]
    return -F.logsigmoid(BETA * (gains[1] - gains[0]))


def log_likelihood(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[None, :-1])[0, PROMPT_LENGTH - 1 :]
    return -F.cross_entropy(logits, tokens[PROMPT_LENGTH:], reduction="sum")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--prompts", type=int, default=8, help="prompts in a step, over all ranks")
    args = parser.parse_args()
    if args.prompts < sharded.init().world_size:
        parser.error("--prompts must be at least the number of ranks.")
    train(args.steps, args.prompts)
