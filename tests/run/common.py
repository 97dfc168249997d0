"""Running a piece of a script on the pool's ranks, with and without the stand-ins."""

import contextlib
import gc

import torch
import torch.distributed as dist
from torch import nn

import sharded
from sharded import trees
from sharded.integrations.stand_ins import command, installing
from tests.integrations.launched import as_under_torchrun


@contextlib.contextmanager
def under_run(*flags):
    """As inside `sharded run FLAGS script.py`. Code in it must look its classes up anew, as a script's imports do."""
    with as_under_torchrun():
        session = command.start_session(command.parse([*map(str, flags), __file__]))
        with installing.standing_in(session):
            yield session
    gc.collect()


def whole(result):
    return trees.map_leaves(result, torch.Tensor, lambda tensor, _: sharded.full(tensor).detach().cpu().clone())


def assert_same_under_run(script, *flags, tolerance=1e-10):
    """On a rank. `script()` returns tensors, of which some must be shards under `run`."""
    torch.manual_seed(0)
    with as_under_torchrun():
        expected = whole(script())
    torch.manual_seed(0)
    with under_run(*flags):
        result = script()
        assert trees.leaves(result, sharded.Shard), "Nothing was sharded."
        found = whole(result)
        dist.barrier()  # One rank may have more to read than the other.
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def network(norm=False):
    layers = [nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Tanh(), nn.Linear(6, 4)]
    return nn.Sequential(*layers).double()


def batches(count):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return [torch.randn(3, 4, generator=generator, dtype=torch.float64) for _ in range(count)]


def device_ids():
    device = torch.get_default_device()
    return None if device.type == "cpu" else [torch.accelerator.current_device_index()]
