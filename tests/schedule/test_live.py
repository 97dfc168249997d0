"""Plans and meetings on real ranks."""

import random

import pytest

import sharded
from tests.scenarios.models import Net, batch, loss_of, sgd, train, wrap
from tests.support.context import Context


class Skipping(Net):
    def forward(self, x, order=None):
        x = self.stem(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return self.head(x)


def growth(model, name, work):
    before = getattr(sharded.stats(model), name)
    work()
    return getattr(sharded.stats(model), name) - before


@pytest.mark.every_backend
def test_static_training_with_validation_and_accumulation_gives_the_plain_result(ranks):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)
        for _ in range(5):
            optimizer.zero_grad()
            with model.no_sync():
                ctx.backward(loss_of(model(batch(ctx))))
            ctx.backward(loss_of(model(batch(ctx))))
            optimizer.step()
            ctx.record(model.eval()(batch(ctx)))
            model.train()

    ranks.assert_same_as_plain(loop, static=True)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("static", "meetings"), [(True, 0), (False, 5)])
def test_a_settled_step_has_five_meetings_and_none_if_static(ranks, stage, static, meetings):
    def program():
        ctx = Context(stage)
        model = wrap(ctx, static=static)
        optimizer = sgd(model)
        train(ctx, model, optimizer)
        return growth(model, "meetings", lambda: train(ctx, model, optimizer, steps=4))

    assert ranks.run(program) == [4 * meetings] * 2


@pytest.mark.parametrize("order", [[0, 2], [0, 1], [1, 0, 2], [0, 1, 2, 0]], ids=["skips", "stops", "swaps", "repeats"])
def test_a_static_rank_that_leaves_the_plan_raises_in_that_forward_and_the_others_learn_why(ranks, order):
    def program():
        ctx = Context(3)
        model = wrap(ctx, Skipping(), static=True)
        train(ctx, model)
        if ctx.rank == 1:
            model(batch(ctx), order)
        else:
            train(ctx, model)

    for outcome in ranks.run_throwaway(program):
        assert isinstance(outcome.error, sharded.DesyncError), outcome
        assert "rank 1 has left the plan" in str(outcome.error) and "static=True" in str(outcome.error)


def test_under_layer_drop_misses_cease(ranks):
    def program():
        ctx = Context(3)
        model, rng = wrap(ctx, Skipping(depth=8)), random.Random(ctx.rank)

        def run(steps):
            train(ctx, model, loss=lambda: loss_of(model(batch(ctx), sorted(rng.sample(range(8), 6)))), steps=steps)

        return growth(model, "plan_misses", lambda: run(12)), growth(model, "plan_misses", lambda: run(12))

    for early, late in ranks.run(program):
        assert early > 0 and late == 0
