"""What ranks take from rank zero: weights when wrapping, and buffers by DDP's rule."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tests.scenarios.models import STEPS, WIDTH, Net, batch, loss_of, sgd, train, wrap

pytestmark = pytest.mark.every_backend


class RunningMean(nn.Module):
    """Its buffers feed its output; one is replaced in each forward, and one is not saved."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.randn(width))
        self.register_buffer("positives", torch.zeros((), dtype=torch.int64), persistent=False)
        self.register_buffer("absent", None)

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        self.positives += (x > 0).sum()
        return x - self.mean + self.positives / 1000


def net_with(layer):
    net = Net()
    net.blocks[0].norm = layer(WIDTH)
    net.blocks.append(layer(WIDTH))
    return net


@pytest.mark.parametrize("sync_buffers", [True, False], ids=["synced", "own"])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d, RunningMean])
def test_buffers_follow_the_rule_of_ddp(ranks, layer, sync_buffers):
    def loop(ctx):
        model = wrap(ctx, net_with(layer))
        optimizer = sgd(model)
        for _ in range(STEPS):
            train(ctx, model.train(), optimizer, steps=2)
            ctx.record(list(model.buffers()))
            for training in (False, True, False):
                with torch.no_grad():
                    ctx.record(model.train(training)(batch(ctx)), list(model.buffers()))

    ranks.assert_same_as_plain(loop, sync_buffers=sync_buffers)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_syncing_buffers_does_not_spoil_the_graph_of_an_earlier_forward(ranks, training):
    def loop(ctx):
        model = wrap(ctx, net_with(nn.BatchNorm1d)).train(training)
        train(ctx, model, loss=lambda: loss_of(model(batch(ctx)) * model(batch(ctx))))

    ranks.assert_same_as_plain(loop)


def start_from_own_seed(ctx, **options):
    torch.manual_seed(ctx.rank)
    net = net_with(RunningMean)
    net.blocks[1].requires_grad_(False)
    model = wrap(ctx, net, **options)

    torch.manual_seed(0)
    of_rank_zero = net_with(RunningMean)
    for ours, theirs in zip(model.parameters(), of_rank_zero.parameters(), strict=True):
        assert torch.equal(ctx.full(ours), theirs)
    train(ctx, model)


@pytest.mark.parametrize("ignore", [None, ["head"]], ids=["all_sharded", "some_ignored"])
def test_ranks_with_different_seeds_start_from_the_weights_of_rank_zero(ranks, ignore):
    ranks.assert_same_as_plain(start_from_own_seed, ignore=ignore)


@pytest.mark.parametrize("shape", [(2, 1), (2, 2)], ids=str)
def test_replicas_start_from_the_weights_of_rank_zero_too(ranks, shape):
    def loop(ctx):
        mesh = None if ctx.plain else init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        start_from_own_seed(ctx, mesh=mesh)

    ranks.assert_same_as_plain(loop, worlds=(shape[0] * shape[1],))


def test_wrapping_leaves_the_random_state_of_each_rank_alone(ranks):
    def loop(ctx):
        torch.manual_seed(ctx.rank)
        wrap(ctx)
        return torch.rand(3)

    ranks.assert_same_as_plain(loop)
