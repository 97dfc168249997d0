"""Training that saves when it is told to stop, and resumes on any number of ranks. `slurm.sbatch` runs it.

    torchrun --standalone --nproc-per-node=2 examples/preemptible.py

After SIGUSR1 or SIGTERM to any rank, all finish their step, save, and exit with status 75.
"""

import argparse
import signal
import sys
import threading
from pathlib import Path

import torch
from corpus import draw_windows, read_text
from gpt import GPT, next_token_loss

import sharded

TRY_AGAIN = 75  # EX_TEMPFAIL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100, help="a lost node gives no warning")
    parser.add_argument("--out", type=Path, default=Path("runs/preemptible"))
    args = parser.parse_args()

    # The handler only takes note: a save needs all ranks, at the same step.
    told_to_stop = threading.Event()
    for number in signal.SIGUSR1, signal.SIGTERM:
        signal.signal(number, lambda *_: told_to_stop.set())

    job = sharded.init()
    torch.manual_seed(0)
    model = sharded.ShardedModule(GPT())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    done = 0
    if checkpoint := sharded.latest(args.out):
        done = sharded.load(checkpoint, model, optimizer).extra["step"]

    text = torch.tensor(list(read_text().encode()))
    for step in range(done + 1, args.steps + 1):
        windows = draw_windows(text, step, 2 * job.world_size, model.context + 1).chunk(job.world_size)[job.rank]
        loss = next_token_loss(model, windows.to(job.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0:
            print(f"step {step:4}  loss {loss.item():.4f}", flush=True)

        stopping = sharded.all_reduce(model, told_to_stop.is_set(), "any")
        if stopping or step % args.save_every == 0 or step == args.steps:
            sharded.save(args.out / f"step-{step}", model, optimizer, extra={"step": step}, keep=2)
        if stopping and step < args.steps:
            return TRY_AGAIN
    return 0


if __name__ == "__main__":
    sys.exit(main())
