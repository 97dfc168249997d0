"""Stage 2 against fairscale and stage 3 against DDP, through a run that changes modes and what is frozen."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sharded
from tests.scenarios.models import IN, WIDTH, Block, Net, loss_of
from tests.support.context import differences

ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}  # With this eps, a gradient of the wrong scale shows.
FROZEN_IN_EACH_PHASE = [(), ("stem", "blocks.0"), ("blocks.1.mlp.0", "head.bias"), ()]


def with_sharded(stage):
    def set_up(module):
        return sharded.ShardedModule(module, stage=stage, units=[Block]), torch.optim.AdamW(
            module.parameters(), **ADAMW
        )

    return set_up


def with_fairscale(module):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(module.parameters(), torch.optim.AdamW, **ADAMW)
    return ShardedDataParallel(module, optimizer, reduce_buffer_size=0), optimizer


def with_ddp(module):
    # Without the search for unused parameters, DDP cannot do with a layer that is frozen after wrapping.
    return DistributedDataParallel(module, find_unused_parameters=True), torch.optim.AdamW(module.parameters(), **ADAMW)


def run(set_up):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(dist.get_rank())  # All must start from rank zero's weights.
    module = Net()
    module.blocks.insert(2, nn.BatchNorm1d(WIDTH))
    model, optimizer = set_up(module)
    losses = []
    for frozen in FROZEN_IN_EACH_PHASE:
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(not name.startswith(frozen))
        model.train()
        for _ in range(3):
            module.zero_grad()
            losses.append(loss_of(model(torch.randn(5, IN))))
            losses[-1].backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses.append(loss_of(model(torch.randn(5, IN))))
    weights = {name: sharded.full(parameter).detach().clone() for name, parameter in module.named_parameters()}
    return {"losses": [loss.item() for loss in losses], "weights": weights, "buffers": dict(module.named_buffers())}


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize(("stage", "peer"), [(2, with_fairscale), (3, with_ddp)], ids=["fairscale", "ddp"])
def test_training_validating_and_freezing_give_the_peers_losses_weights_and_buffers(ranks, stage, peer, world):
    ours, theirs = (ranks.run(run, set_up, world=world) for set_up in (with_sharded(stage), peer))
    assert differences(ours, theirs, 1e-10) == []
