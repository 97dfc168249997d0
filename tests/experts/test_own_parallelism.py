"""The user's own collectives, between the library's."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from tests import simulator

pytestmark = pytest.mark.every_backend
CLOSE = {"rtol": 0, "atol": 1e-10}


@contextlib.contextmanager
def issued():
    """What this rank issues on all the simulator's groups, in order. Groups are numbered by their first use."""
    log, groups = [], {}
    with simulator.watch() as seen:
        yield log
    for line in seen.collectives:
        what, _, group = line.partition(" in group ")
        log.append((groups.setdefault(group, len(groups)), what))


def train(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        loss(torch.Generator().manual_seed(step))
        optimizer.step()
        optimizer.zero_grad()
    return {name: sharded.full(one).detach() for name, one in model.named_parameters()}


def assert_one_order(backend, logs, groups):
    assert all(log == logs[0] for log in logs)
    assert backend != "sim" or len({group for group, _ in logs[0]}) == groups


class Exchange(torch.autograd.Function):
    """Entry i of dimension 0 goes to rank i, and the entry from rank i takes its place."""

    @staticmethod
    def forward(ctx, parts, group):
        ctx.group, arrived = group, parts.new_empty(parts.shape)
        dist.all_to_all_single(arrived, parts.contiguous(), group=group)
        return arrived

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, ctx.group), None


class Attending(nn.Module):
    """Takes [positions, 2 heads, width]. With a `group`, each of its two ranks has half of the positions."""

    def __init__(self, group):
        super().__init__()
        self.group, self.qkv = group, nn.Linear(4, 12)

    def forward(self, x):
        qkv = self.qkv(x).transpose(0, 1)
        if self.group is not None:
            qkv = Exchange.apply(qkv, self.group).flatten(0, 1)[None]
        mixed = nn.functional.scaled_dot_product_attention(*qkv.chunk(3, -1), is_causal=True)
        if self.group is not None:
            mixed = Exchange.apply(mixed[0].unflatten(0, (2, -1)), self.group)
        return x + mixed.transpose(0, 1)


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"stage": 2}])
def test_attention_that_exchanges_heads_for_positions(ranks, backend, options):
    def run(is_split):
        torch.set_default_dtype(torch.float64)
        group = dist.new_group() if is_split else None
        model = nn.Sequential(*(Attending(group) for _ in range(3)))
        model = sharded.ShardedModule(model, units=[Attending], **options) if is_split else model

        def loss(generator):
            x = torch.randn(6, 2, 4, generator=generator)
            model(x.chunk(2)[dist.get_rank()] if is_split else x).square().mean().backward()

        with issued() as log:
            return train(model, loss), log

    (expected, _), results = ranks.run(run, False)[0], ranks.run(run, True)
    torch.testing.assert_close([weights for weights, _ in results], [expected] * 2, **CLOSE)
    assert_one_order(backend, [log for _, log in results], groups=2)


class Routed(nn.Module):
    """Even rows go to one expert and odd rows to the other. With a `group`, each of its two ranks has one of them."""

    def __init__(self, group):
        super().__init__()
        self.group, self.inner = group, nn.Linear(4, 4)
        experts = {str(index): nn.Linear(4, 4) for index in range(2)}
        self.experts = nn.ModuleDict({k: v for k, v in experts.items() if not group or int(k) == group.rank()})

    def forward(self, rows):
        by_expert = self.inner(rows).tanh().unflatten(0, (-1, 2)).transpose(0, 1)
        if self.group is None:
            results = torch.stack([self.experts[str(index)](by_expert[index]) for index in range(2)])
        else:
            results = self.experts[str(self.group.rank())](Exchange.apply(by_expert, self.group))
            results = Exchange.apply(results, self.group)
        return rows + results.transpose(0, 1).flatten(0, 1)


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_experts_that_the_user_has_split_are_sharded_over_their_own_ranks(ranks, backend, world):
    def run(is_split):
        torch.set_default_dtype(torch.float64)
        pair = dist.new_subgroups(2)[0] if is_split else None
        model = nn.Sequential(*(Routed(pair) for _ in range(3)))
        if is_split:
            alike, _ = dist.new_subgroups_by_enumeration([list(range(first, world, 2)) for first in range(2)])
            for block in model:
                for expert in block.experts.values():
                    sharded.ShardedModule(expert, process_group=alike)
            model = sharded.ShardedModule(model)

        def loss(generator):
            rows = torch.randn(4 * world, 4, generator=generator)
            model(rows.chunk(world)[dist.get_rank()] if is_split else rows).square().mean().backward()
            for name, parameter in model.named_parameters():
                if is_split and "experts" in name:
                    parameter.grad.div_(2)  # It is a sum over the pair's rows.

        with issued() as log:
            return train(model, loss), log

    (expected, _), results = ranks.run(run, False, world=1)[0], ranks.run(run, True, world=world)
    for weights, _ in results:
        assert len(weights) == 12
        torch.testing.assert_close(weights, {name: expected[name] for name in weights}, **CLOSE)
    assert_one_order(backend, [log for _, log in results], groups=2 + (world > 2))


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "each"), [("Schedule1F1B", 1), ("ScheduleInterleaved1F1B", 2)])
def test_pipelines_with_each_stage_sharded_over_its_own_group(ranks, backend, schedule, each):
    def build():
        torch.set_default_dtype(torch.float64)
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in range(2 * each)))

    def data(generator):
        return torch.randn(2, 16, 4, generator=generator)

    def plain():
        model = build()
        return train(
            model, lambda generator: nn.functional.mse_loss(model((xy := data(generator))[0]), xy[1]).backward()
        )

    def piped():
        from torch.distributed import pipelining

        place, copy = divmod(dist.get_rank(), 2)
        line = [dist.new_group([one, one + 2]) for one in range(2)][copy]
        group, parts = dist.new_subgroups(2)[0], build()
        own = nn.ModuleDict({str(at): parts[at] for at in range(place, 2 * each, 2)})
        stages = [
            pipelining.PipelineStage(
                sharded.ShardedModule(part, process_group=group), int(at), 2 * each, torch.empty(0).device, group=line
            )
            for at, part in own.items()
        ]
        runner = getattr(pipelining, schedule)(stages if each > 1 else stages[0], 4, nn.functional.mse_loss)

        def loss(generator):
            inputs, targets = data(generator).chunk(2, dim=1)[copy]
            runner.step(target=targets) if place else runner.step(inputs)

        with issued() as log:
            return train(own, loss), log

    (expected,), results = ranks.run(plain, world=1), ranks.run(piped, world=4)
    for weights, _ in results:
        assert len(weights) == 4 * each
        torch.testing.assert_close(weights, {name: expected[name] for name in weights}, **CLOSE)
    for pair in results[:2], results[2:]:
        assert_one_order(backend, [log for _, log in pair], groups=1)
