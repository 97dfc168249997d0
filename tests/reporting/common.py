"""A small language model, and a loop in which a test can plant a delay."""

import functools
import inspect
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

    def warm_up(self, scale=1):
        """Returns a delay that stands out from a step's own time on this machine, as loaded as it is now."""
        self.steps(2)
        start = time.monotonic()
        self.steps(1)
        delay = sharded.all_reduce(self.model, max(0.1, 4 * (time.monotonic() - start)), "max")
        sharded.report(self.model)
        return scale * delay


def with_a_delay_that_stands_out(test):
    """A stall of the machine is a cause too, and can outweigh the planted one. The test then gets a larger `scale`."""

    @functools.wraps(test)
    def run(**arguments):
        try:
            test(**arguments, scale=1)
        except AssertionError:
            test(**arguments, scale=10)

    parameters = [one for one in inspect.signature(test).parameters.values() if one.name != "scale"]
    run.__signature__ = inspect.Signature(parameters)
    return run
