"""Faults that random programs have found, each reduced to a plain loop."""

import pytest

from tests.properties.models import FailInBackward, Planted
from tests.scenarios.models import WIDTH, Net, batch, loss_of, sgd, train, wrap


class Breakable(Net):
    def forward(self, x, fail_before=None):
        x = self.stem(x)
        for index, block in enumerate([*self.blocks, self.head]):
            x = block(FailInBackward.apply(x) if index == fail_before else x)
        return x


def test_a_backward_that_raises_before_its_first_reduce_on_one_rank_and_after_it_on_another_is_forgotten(ranks):
    def loop(ctx):
        model = wrap(ctx, Breakable())
        with pytest.raises(Planted):
            loss_of(model(batch(ctx), fail_before=3 if ctx.rank else 0)).backward()
        train(ctx, model)

    ranks.assert_same_as_plain(loop, worlds=[2])


def test_an_edit_may_follow_a_step_without_gradients_and_a_forward_that_only_one_rank_had_to_gather_for(ranks):
    def loop(ctx):
        model = wrap(ctx)
        kept = model.blocks[0](ctx.randn(2, WIDTH))  # At stage 2, its graph keeps that block whole.
        sgd(model).step()
        ctx.record(kept, model.blocks[ctx.rank](ctx.randn(2, WIDTH)))
        model.head.bias.data.mul_(0.5)
        train(ctx, model)

    ranks.assert_same_as_plain(loop, worlds=[2])
