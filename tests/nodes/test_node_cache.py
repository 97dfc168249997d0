"""`node_cache=`, on two nodes of two ranks."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from sharded.runtime import model_of
from tests.device.test_host_waits import WIDTH, network, waits_in_a_steady_step
from tests.experts import models as experts
from tests.nodes.test_reduces import on_nodes
from tests.scenarios.models import Block, Net, batch, loss_of, sgd, train, wrap

ROOMY = "1MiB"


@pytest.fixture
def backend():
    return "sim-nodes"


@pytest.fixture
def same_as_plain(ranks):
    def check(loop, **options):
        ranks.assert_same_as_plain(loop, worlds=[4], stages=[3], **{"node_cache": ROOMY} | options)

    return check


def putting_off(ctx, model):
    return model.no_sync(**{} if ctx.plain else {"replicas_only": True})


def accumulate(ctx, model, loss, micro_batches=3, steps=2):
    optimizer = sgd(model)
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step == 0)
        for left in reversed(range(micro_batches)):
            with putting_off(ctx, model) if left else contextlib.nullcontext():
                ctx.backward(loss(left))
        ctx.record(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()


def test_traffic_across_nodes_falls_with_the_room_and_the_cache_keeps_to_it(ranks):
    def crossing(room, frozen=0):
        """Bytes a parameter in a step of four micro-batches, counted as whole buffers."""
        module = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(16)))
        module[:frozen].requires_grad_(False)
        model = sharded.ShardedModule(module, units=[nn.Linear], param_dtype=torch.bfloat16, node_cache=room)
        optimizer, cache = sgd(model[frozen:]), model_of(module).node_cache
        for _ in range(2):
            before = sharded.stats(model).bytes_across_nodes
            for left in reversed(range(4)):
                with model.no_sync(replicas_only=True) if left else contextlib.nullcontext():
                    model(torch.ones(2, 32)).sum().backward()
                assert cache is None or cache.nbytes <= room
            optimizer.step()
            optimizer.zero_grad()
        return (sharded.stats(model).bytes_across_nodes - before) / (16 * 32 * 32)

    def program():
        weights = 16 * 32 * 32  # Half of each, in two bytes.
        return [crossing(weights * part // 2) for part in (0, 1, 2, 4, 6)], crossing(3 * weights, frozen=12)

    gather, reduce = 2 * 3 / 4 / 2, 2 / 2 / 2  # A ring of four has two links across. Half of a rank's half is sent.
    for (none, half, weights, more, roomy), lora in ranks.run(program, world=4):
        assert none >= 4 * (1.75 * gather + reduce)
        assert half == pytest.approx((none + weights) / 2, rel=0.05)
        assert (weights, more, roomy) == (gather + 4 * reduce, gather + 2.5 * reduce, gather + reduce)
        assert lora == (gather + reduce) / 4


@pytest.mark.parametrize(
    "options",
    [{}, {"node_cache": 1500}, {"node_cache": 4500}, {"offload": True}, {"recompute": True, "static": True}],
    ids=str,
)
def test_accumulation_gives_the_plain_result_when_ranks_skip_blocks(same_as_plain, options):
    def loop(ctx):
        module = Net()
        module.scale, module.unused = nn.Parameter(torch.tensor(0.7)), nn.Linear(2, 2)
        module.forward = lambda x, used: module.head(module.blocks[:used](module.stem(x))) * module.scale
        model = wrap(ctx, module)
        # The last block is reached only by rank 3, and not in the last micro-batch.
        accumulate(ctx, model, lambda left: loss_of(model(batch(ctx), 1 + (ctx.rank + left) // 2 * bool(left))))

    same_as_plain(loop, **options)


def test_sums_that_wait_are_dropped_by_zero_grad_and_mix_with_those_of_no_sync(same_as_plain):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)

        def backward(context):
            with context:
                ctx.backward(loss_of(model(batch(ctx))))

        for set_to_none in True, False:
            backward(putting_off(ctx, model))
            if not ctx.plain:
                with pytest.raises(sharded.ShardedError, match="still unreduced"):
                    optimizer.step()
            optimizer.zero_grad(set_to_none)
            backward(model.no_sync())
            backward(putting_off(ctx, model))
            ctx.record(ctx.grad(loss_of(model(batch(ctx))), model.head.parameters()))
            backward(model.no_sync())
            backward(contextlib.nullcontext())
            optimizer.step()

    same_as_plain(loop)


@pytest.mark.parametrize(("replicas_only", "shard_size"), [(True, None), (True, 2), (False, None)])
def test_sums_that_a_failed_backward_has_lost_are_refused_until_zero_grad(same_as_plain, replicas_only, shard_size):
    def fail(grad):
        raise ValueError("planted")

    def loop(ctx):
        model = wrap(ctx, shard_size=shard_size)
        optimizer = sgd(model)
        for set_to_none in True, False:
            with model.no_sync(**{} if ctx.plain else {"replicas_only": replicas_only}):
                ctx.backward(loss_of(model(batch(ctx))))
            hook = model.stem.register_forward_hook(lambda module, inputs, output: output.register_hook(fail) and None)
            with hook, pytest.raises(ValueError, match="planted"):
                loss_of(model(batch(ctx))).backward()
            for context in putting_off(ctx, model), model.no_sync(), contextlib.nullcontext():
                with context:
                    ctx.backward(loss_of(model(batch(ctx))))
            if not ctx.plain:
                with pytest.raises(sharded.ShardedError, match=r"incomplete, so optimizer\.step"):
                    optimizer.step()
            optimizer.zero_grad(set_to_none)
            train(ctx, model, optimizer, steps=1)

    same_as_plain(loop)


def test_a_hook_on_one_rank_sees_each_backwards_average(ranks):
    def program():
        model, seen = sharded.ShardedModule(nn.Linear(2, 4, bias=False), node_cache=ROOMY), []
        if dist.get_rank() == 0:
            model.weight.register_hook(lambda grad: seen.append(grad.to_local().sum().item()))
        for context in model.no_sync(replicas_only=True), contextlib.nullcontext():
            with context:
                model(torch.full((1, 2), 1.0 + dist.get_rank())).sum().backward()
        return seen

    assert ranks.run(program, world=4)[0] == [5.0, 5.0]


def through_to_local(ctx, model):
    (model.stem.weight.data if ctx.plain else model.stem.weight.to_local()).mul_(1.5)


def on_rank_zeros_rows(ctx, model):
    if ctx.plain:
        model.stem.weight.data.view(-1)[:7].zero_()
    elif ctx.rank == 0:
        model.stem.weight.to_local().zero_()


def by_assignment(ctx, model):
    model.stem.weight.data = torch.arange(28.0).view(7, 4) / 30


def by_conversion(ctx, model):
    model.half().double()


EDITS = [
    lambda ctx, model: model.stem.weight.mul_(0.5),
    lambda ctx, model: nn.init.constant_(model.head.bias.data, 0.25),
    lambda ctx, model: model.stem.weight.__setitem__(3, 1.0),
    lambda ctx, model: model.load_state_dict({name: 0.9 * one for name, one in model.state_dict().items()}),
    through_to_local,
    on_rank_zeros_rows,
    by_assignment,
    by_conversion,
]


def test_no_edit_of_a_frozen_weight_leaves_it_stale(same_as_plain):
    def loop(ctx):
        model, inputs = wrap(ctx).requires_grad_(False).eval(), batch(ctx)
        for edit in EDITS:
            ctx.record(model(inputs))
            edit(ctx, model)
        kept = model.head.weight.data if ctx.plain else model.head.weight.to_local()
        for _ in range(3):
            ctx.record(model(inputs))
            kept.add_(0.1)
        del kept
        ctx.record(model(inputs), model(inputs))
        before = 0 if ctx.plain else sharded.stats(model).bytes_across_nodes
        ctx.record(model(inputs))
        assert ctx.plain or sharded.stats(model).bytes_across_nodes == before, "All is cached again."

    same_as_plain(loop)


class Shrinking(Block):
    def forward(self, x):
        self.norm.weight.data.mul_(0.9)
        return super().forward(x)


def test_an_edit_in_a_forward_reaches_the_next_use(same_as_plain):
    def loop(ctx):
        shrinking = Shrinking()
        model = wrap(ctx, nn.Sequential(shrinking, Block(), Block(), Block(), shrinking)).eval()
        with torch.no_grad():
            ctx.record([model(ctx.randn(2, 7)) for _ in range(3)])

    same_as_plain(loop)


def test_a_load_and_a_copy_have_their_own_weights(ranks, tmp_path):
    def program():
        model, inputs = sharded.ShardedModule(Net(dropout=0), node_cache=ROOMY), torch.ones(2, 4)
        sharded.save(tmp_path / "start", model)
        first, twin = model(inputs), copy.deepcopy(model)
        assert twin(inputs).equal(first)
        first.sum().backward()
        sgd(model).step()
        assert not model(inputs).equal(first) and twin(inputs).equal(first)
        sharded.load(tmp_path / "start", model)
        with sharded.offloaded(model):
            assert all(one.is_cpu for one in model_of(model.module).node_cache.tensors())
        assert model(inputs).equal(first)

    ranks.run(program, world=4)


def test_rank_zero_validates_alone_whether_the_others_wait_for_it_or_not(same_as_plain):
    def loop(ctx):
        model = wrap(ctx, Net(dropout=0))
        optimizer = sgd(model)
        for others_are_away in False, True, False:
            train(ctx, model, optimizer, steps=1)
            if ctx.rank == 0:
                with torch.no_grad():
                    ctx.record(model(torch.ones(2, 4)), model(torch.zeros(2, 4)))
            if others_are_away:
                dist.barrier()

    same_as_plain(loop)


@pytest.mark.parametrize(("nodes", "options"), [("aabb", {}), ("abcd", {"shard_size": 2})], ids=str)
def test_the_sums_of_experts_wait_with_the_others_when_one_micro_batch_has_gathered_them(same_as_plain, nodes, options):
    def loop(ctx):
        def loss(left):
            return model(ctx.randn(3, experts.WIDTH), layers=(0,) if (left, ctx.rank) == (2, 1) else (0, 1))

        with on_nodes(nodes) as group:
            model = ctx.wrap(experts.Mixture(4, 2), experts=[experts.Experts], process_group=group, **options)
        accumulate(ctx, model, loss)

    same_as_plain(loop)


def test_the_host_never_waits(ranks):
    def program():
        model = sharded.ShardedModule(network(), param_dtype=torch.bfloat16, node_cache=ROOMY)
        return waits_in_a_steady_step(model, torch.ones(4, WIDTH), lambda: model.no_sync(replicas_only=True))

    assert ranks.run(program, world=4) == [[]] * 4
