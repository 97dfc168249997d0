"""Faults that random programs have found, each reduced to a plain loop."""

import pytest

from tests.properties.models import FailInBackward, Planted
from tests.scenarios.models import Net, batch, loss_of, train, wrap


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
