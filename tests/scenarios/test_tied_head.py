"""A head that is tied to the embedding: a forward gathers its weight first, and uses it last."""

import pytest

import sharded
from tests.scenarios.models import Block, LanguageModel, assert_released, fixed_tokens, next_token_loss, train, wrap

pytestmark = pytest.mark.every_backend


class Deeper(LanguageModel):
    def __init__(self, frozen=False):
        super().__init__()
        self.blocks.extend(Block() for _ in range(4))
        self.embed.requires_grad_(not frozen)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_gathered_once_a_step_and_released_early_in_the_backward(ranks, frozen):
    def program():
        model, held = sharded.ShardedModule(Deeper(frozen), units=[Block]), []

        def note_what_is_held(block, args, output):
            output.register_hook(lambda grad: held.append(sharded.stats(model).whole_bytes))

        model.blocks[1].register_forward_hook(note_what_is_held)
        for _ in range(3):
            model(fixed_tokens()).sum().backward()
        block = sharded.summary(model).units[-1].whole_bytes
        stats = sharded.stats(model)
        assert stats.gathers_by_unit["root"] == stats.gathers_by_unit["blocks.5"] == 3
        assert len(held) == 3 and all(size in (0, block, 2 * block) for size in held)
        assert stats.whole_bytes == 0

    ranks.run(program)


def test_it_goes_with_the_graph_of_a_forward_that_has_no_backward(ranks):
    def program():
        model = sharded.ShardedModule(Deeper(), units=[Block])
        sizes = {unit.name: unit.whole_bytes for unit in sharded.summary(model).units}
        output = model(fixed_tokens())
        assert sharded.stats(model).whole_bytes == sizes["root"] + sizes["blocks.5"]
        del output
        assert sharded.stats(model).whole_bytes == 0

    ranks.run(program)


@pytest.mark.parametrize("frozen", [False, True])
def test_forwards_may_share_it_and_ranks_may_run_different_numbers_of_them(ranks, frozen):
    def loop(ctx):
        model = wrap(ctx, Deeper(frozen))
        train(ctx, model, loss=lambda: sum(next_token_loss(ctx, model) for _ in range(1 + ctx.rank)))
        loss = next_token_loss(ctx, model)
        ctx.backward(loss, retain_graph=True)
        ctx.backward(loss)
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_a_forward_after_a_step_sees_the_new_weight_while_an_older_graph_is_alive(ranks):
    def loop(ctx):
        model, older = wrap(ctx, Deeper()), []

        def loss():
            older.append(next_token_loss(ctx, model))
            return next_token_loss(ctx, model)

        train(ctx, model, loss=loss)
        ctx.record(older)

    ranks.assert_same_as_plain(loop)
