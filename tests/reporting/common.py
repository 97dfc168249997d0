"""A small language model, and a loop in which a test can plant a delay."""

import time

import torch
import torch.distributed as dist
from torch import nn

import sharded

VOCABULARY, WIDTH, BLOCKS = 16, 32, 2
BATCH, LENGTH = 2, 8


def network():
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


class Loop:
    def __init__(self, module=None, make_optimizer=torch.optim.AdamW, **options):
        self.model = sharded.ShardedModule(module or network(), units=options.pop("units", list("0123")), **options)
        self.tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))
        torch.set_default_device(None)  # Otherwise an optimizer would count its steps on the device.
        self.optimizer, self.rank = make_optimizer(self.model.parameters()), dist.get_rank()

    def backward(self):
        self.model(self.tokens).square().mean().backward()

    def steps(self, count, before=lambda: None):
        for _ in range(count):
            before()
            self.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def warm_up(self):
        """Returns a delay that stands out from a step's own time, however loaded the machine is."""
        self.steps(2)
        start = time.monotonic()
        self.steps(1)
        delay = sharded.all_reduce(self.model, max(0.1, 4 * (time.monotonic() - start)), "max")
        sharded.report(self.model)
        return delay
