"""A unit that is called several times before one backward, as a head is on chunks of tokens."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sharded
from tests.scenarios.models import assert_released, sgd, train
from tests.support.memory import LiveBytes

pytestmark = pytest.mark.every_backend

REENTRANT = functools.partial(checkpoint, use_reentrant=True)
WAYS = {
    "directly": lambda function, x: function(x),
    "recomputed": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": REENTRANT,
    "nested": lambda function, x: REENTRANT(functools.partial(REENTRANT, function), x),
}


class Chunked(nn.Module):
    """`shared` runs `depth` times in a row. Then a small norm and the head take turns, on each chunk."""

    def __init__(self, width=12):
        super().__init__()
        self.stem, self.shared, self.last, self.head = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, x, way="directly", chunks=4, depth=1):
        x = self.stem(x)
        for _ in range(depth):
            x = WAYS[way](self.shared, x).tanh()
        return sum(WAYS[way](self.loss, chunk) for chunk in self.last(x).chunk(chunks))

    def loss(self, chunk):
        return self.head(self.norm(chunk)).sin().mean()


def wrapped(wrap=sharded.ShardedModule, width=12, **options):
    return wrap(Chunked(width), units=[nn.Linear, nn.LayerNorm], **options)


@pytest.mark.parametrize("way", WAYS)
def test_it_is_reduced_once_and_the_backward_does_not_gather_it_for_each_call(ranks, way):
    def program():
        model = wrapped()
        for _ in range(3):
            loss = model(torch.ones(8, 12), way, chunks=8, depth=5)
            before = sharded.stats(model)
            loss.backward()
        after = sharded.stats(model)
        assert after.plan_misses == before.plan_misses and after.whole_bytes == 0
        assert all(after.gathers_by_unit[name] - before.gathers_by_unit[name] <= 2 for name in ("head", "shared"))
        return after.reduces_by_unit

    # In the middle of a backward, a reentrant recomputation shows only at its second call that it repeats.
    expected = {"stem": 3, "shared": 6 if way in ("reentrant", "nested") else 3, "last": 3, "norm": 3, "head": 3}
    assert ranks.run(program) == [expected] * 2


def test_a_head_that_is_called_outside_the_model_is_reduced_once(ranks):
    def program():
        model = wrapped()
        chunks = model.stem(torch.ones(8, 12)).chunk(8)
        sum(model.head(chunk).sum() for chunk in chunks).backward()
        sum(nn.functional.linear(chunk.detach(), model.head.weight).sum() for chunk in chunks).backward()
        return sharded.stats(model).reduces_by_unit

    assert ranks.run(program) == [{"stem": 1, "head": 2}] * 2


@pytest.mark.parametrize("way", WAYS)
def test_ranks_may_call_it_different_numbers_of_times_in_any_kind_of_backward(ranks, way):
    def loop(ctx):
        model, calls = wrapped(ctx.wrap), iter(range(100))

        def loss():
            turn = next(calls) + ctx.rank
            return model(ctx.randn(6, 12), way, chunks=1 + turn % 3, depth=turn % 4)

        train(ctx, model, loss=loss, steps=4)
        with model.no_sync():
            ctx.backward(loss())
        twice = loss() + loss()
        ctx.backward(twice, retain_graph=True)
        ctx.backward(twice)
        if way in ("directly", "recomputed"):
            ctx.record(ctx.grad(loss(), [model.head.weight, model.stem.bias]))
            x = ctx.randn(6, 12).requires_grad_()
            (slope,) = torch.autograd.grad(model(x, way, depth=2), x, create_graph=True)
            ctx.backward(slope.square().sum())
        ctx.record([param.grad for param in model.parameters()])

    ranks.assert_same_as_plain(loop)


def test_its_hook_runs_once_and_a_backward_that_fails_between_two_calls_leaves_nothing(ranks):
    def loop(ctx):
        model, seen = wrapped(ctx.wrap), []
        chunks = model.stem(ctx.randn(6, 12)).chunk(3)
        outputs = [model.head(chunk) for chunk in chunks]
        outputs[0].register_hook(lambda grad: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            sum(output.sum() for output in outputs).backward()
        del chunks, outputs
        ctx.average_before_hooks(model.head.weight)
        model.head.weight.register_hook(lambda grad: seen.append(None) or grad.clamp(-0.05, 0.05))
        train(ctx, model, sgd(model), loss=lambda: model(ctx.randn(6, 12), chunks=3))
        assert_released(ctx, model)
        return len(seen)

    ranks.assert_same_as_plain(loop)


def test_narrow_gradients_are_summed_in_float32_and_sent_as_one_call_would_send_them(ranks):
    def program():
        sent = []
        for calls in 1, 300:  # In bfloat16, a sum of ones stops at 256.
            model = sharded.ShardedModule(nn.Linear(4, 4), param_dtype=torch.bfloat16)
            sum(model(torch.ones(4)).float().sum() for _ in range(calls)).backward()
            assert sharded.full(model.weight.grad).eq(calls).all()
            sent.append(sharded.stats(model).bytes_reduced)
        assert sent[0] == sent[1]

    ranks.run(program)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_sum_takes_the_place_of_the_reduce_in_flight(ranks, dtype):
    def peak(**repeats):
        model = wrapped(width=1024, param_dtype=dtype)
        for _ in range(2):
            loss = model(torch.ones(4, 1024), **repeats)
            with LiveBytes() as memory:
                loss.backward()
        return memory.peak

    def program():
        return peak(chunks=4, depth=4) / peak(chunks=1, depth=1)

    assert max(ranks.on("strict").run(program)) < 1.02
