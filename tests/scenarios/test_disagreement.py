"""Ranks that take different paths still get the plain result, with no flag from the user."""

import contextlib
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import sharded
from tests.scenarios.models import (
    IN,
    STEPS,
    WIDTH,
    Block,
    LanguageModel,
    Net,
    assert_released,
    batch,
    gradients,
    loss_of,
    next_token_loss,
    sgd,
    train,
    wrap,
)

pytestmark = pytest.mark.every_backend

IRREGULAR_STEPS = 6  # Enough for a plan to be learned, and then missed.


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 5)
        self.experts = nn.ModuleList(Block() for _ in range(5))  # No rank ever picks the last.

    def forward(self, x, chosen):
        gates = self.router(x).softmax(-1)
        return x + sum(gates[:, index, None] * self.experts[index](x) for index in chosen)


class MixtureNet(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Mixture(), Mixture()])

    def forward(self, x, routes):
        hidden = self.stem(x)
        for layer, chosen in zip(self.blocks, routes, strict=True):
            hidden = layer(hidden, chosen)
        return self.head(hidden)


@pytest.mark.parametrize("units", [[Mixture], [Block], [Mixture, Block]], ids=["inside", "own_units", "nested_units"])
@pytest.mark.parametrize("routing", ["random", "none_on_rank_zero", "one_each"])
def test_each_rank_may_route_to_other_experts_or_to_none(ranks, routing, units):
    def route(ctx):
        if routing == "random":
            return ctx.randint(2, 4).nonzero().flatten().tolist()
        return [] if routing == "none_on_rank_zero" and ctx.rank == 0 else [ctx.rank]

    def loop(ctx):
        model = ctx.wrap(MixtureNet(), units=units)
        train(ctx, model, loss=lambda: loss_of(model(batch(ctx), [route(ctx), route(ctx)])), steps=IRREGULAR_STEPS)
        assert all(parameter.grad is None for parameter in model.blocks[0].experts[-1].parameters())
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("called", ["inside_the_model", "from_the_loop"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_a_vision_tower_may_run_on_other_ranks_in_each_step(ranks, frozen, called):
    class VisionLanguage(Net):
        def __init__(self):
            super().__init__(depth=2)
            self.tower = Net(depth=2, outputs=IN).requires_grad_(not frozen)

        def forward(self, x, image=None):
            return super().forward(x if image is None else x + self.tower(image))

    def loop(ctx):
        model = wrap(ctx, VisionLanguage())
        ranks_with_image = iter([(), (0,), (1,), (0, 1, 2), (), (1, 2)])

        def loss():
            if ctx.rank not in next(ranks_with_image):
                return loss_of(model(batch(ctx)))
            if called == "inside_the_model":
                return loss_of(model(batch(ctx), batch(ctx)))
            return loss_of(model(model.tower(batch(ctx))))

        train(ctx, model, loss=loss, steps=IRREGULAR_STEPS)

    ranks.assert_same_as_plain(loop)


class AnyOrder(Net):
    def forward(self, x, order):
        hidden = self.stem(x)
        for index in order:
            hidden = self.blocks[index](hidden)
        return self.head(hidden)


ORDERS = {
    "layer_drop": lambda ctx: ctx.randint(3, 3).nonzero().flatten().tolist(),
    "reversed_on_odd_ranks": lambda ctx: [2, 1, 0] if ctx.rank % 2 else [0, 1, 2],
    "shuffled": lambda ctx: torch.randperm(3, generator=ctx.rng, device="cpu").tolist(),
    "repeated_by_rank": lambda ctx: [0, *[1] * (ctx.rank + 1), 2],
    "random_walk": lambda ctx: ctx.randint(3, int(ctx.randint(6, 1))).tolist(),
}


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("order", ORDERS)
def test_ranks_may_run_blocks_in_any_order_and_number(ranks, order, recompute):
    def loop(ctx):
        model = wrap(ctx, AnyOrder(), recompute=recompute)
        train(ctx, model, loss=lambda: loss_of(model(batch(ctx), ORDERS[order](ctx))), steps=IRREGULAR_STEPS)
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_ranks_may_disagree_while_they_accumulate(ranks):
    def loop(ctx):
        model = wrap(ctx, AnyOrder())

        def one_loss():
            return loss_of(model(batch(ctx), ORDERS["random_walk"](ctx)))

        def loss():
            for _ in range(ctx.rank):  # A backward under `no_sync` is only a read, so it needs no `join`.
                with model.no_sync():
                    ctx.backward(one_loss())
            return sum(one_loss() for _ in range(ctx.world - ctx.rank))

        train(ctx, model, loss=loss)

    ranks.assert_same_as_plain(loop)


def test_ranks_may_run_two_models_in_different_orders(ranks):
    def loop(ctx):
        models = [wrap(ctx, Net(depth=2, outputs=IN)) for _ in range(2)]
        first, second = models[:: -1 if ctx.rank % 2 else 1]
        optimizer = sgd([parameter for model in models for parameter in model.parameters()])
        train(ctx, first, optimizer, loss=lambda: loss_of(second(first(batch(ctx)))))

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("keep_gathered", [False, True], ids=["plainly", "inside_gathered"])
def test_ranks_may_generate_other_lengths_and_then_share_a_reward(ranks, keep_gathered):
    def loop(ctx):
        model = wrap(ctx, LanguageModel())
        optimizer = sgd(model)
        for step in range(STEPS):
            with sharded.gathered(model) if keep_gathered and not ctx.plain else contextlib.nullcontext():
                tokens = model.generate(ctx.randint(model.VOCABULARY, 1, 2), 2 * ((ctx.rank + step) % 3))
            reward = tokens.double().mean()
            ctx.record(tokens, ctx.all_reduce(model, reward), ctx.all_reduce(model, reward, "max"))
            train(ctx, model, optimizer, loss=lambda: next_token_loss(ctx, model), steps=1)

    ranks.assert_same_as_plain(loop)


def test_hugging_face_generate_needs_no_synced_gpus(ranks):
    def loop(ctx):
        from transformers import GPT2Config, GPT2LMHeadModel  # Slow, and only these ranks need it.

        config = GPT2Config(vocab_size=17, n_positions=16, n_embd=8, n_layer=2, n_head=2, eos_token_id=None)
        model = ctx.wrap(GPT2LMHeadModel(config))
        optimizer = sgd(model)
        for step in range(STEPS):
            length = 1 + 3 * ((ctx.rank + step) % 2)
            tokens = model.eval().generate(ctx.randint(17, 1, 2), max_new_tokens=length, do_sample=True)
            ctx.record(tokens, ctx.all_reduce(model, tokens.double().mean()))
            train(ctx, model.train(), optimizer, loss=lambda tokens=tokens: loss_of(model(tokens).logits), steps=1)

    ranks.assert_same_as_plain(loop, worlds=(2,))


def validate(ctx, model, folder):
    with torch.no_grad():
        outputs = [model.eval()(ctx.randint(model.VOCABULARY, 2, 3)) for _ in range(2)]
    model.train()
    return outputs


def sample(ctx, model, folder):
    return model.generate(ctx.randint(model.VOCABULARY, 1, 2), 3)


def log_norms(ctx, model, folder):
    return [ctx.full(parameter).norm() for parameter in list(model.parameters())[::4]]


def take_full_state_dict(ctx, model, folder):
    return model.state_dict() if ctx.plain else sharded.full_state_dict(model)


def export(ctx, model, folder):
    if ctx.plain:
        return dict(model.blocks.named_parameters(prefix="blocks"))
    sharded.export(folder / "model.safetensors", model)
    [file] = [path for path in folder.rglob("*.safetensors") if path.is_file()]
    return {name: value.clone() for name, value in load_file(file).items() if name.startswith("blocks.")}


@pytest.mark.parametrize("others", ["go_on", "wait_in_join"])
@pytest.mark.parametrize("when", ["before_the_step", "after_the_step"])
@pytest.mark.parametrize("chore", [validate, sample, log_norms, take_full_state_dict, export])
def test_rank_zero_alone_may_read_the_model(ranks, tmp_path, chore, when, others):
    def loop(ctx):
        model = wrap(ctx, LanguageModel())
        optimizer = sgd(model)

        def now(moment, step):
            if moment != when:
                return
            with model.join() if others == "wait_in_join" else contextlib.nullcontext():
                if ctx.rank == 0:
                    folder = tmp_path / f"{ctx.world}-{ctx.stage}-{step}"
                    folder.mkdir(exist_ok=True)
                    ctx.record(chore(ctx, model, folder))

        for step in range(STEPS):
            optimizer.zero_grad()
            ctx.backward(next_token_loss(ctx, model))
            now("before_the_step", step)
            optimizer.step()
            now("after_the_step", step)

    ranks.assert_same_as_plain(loop)


def test_the_last_rank_alone_may_validate_while_the_others_clip(ranks):
    def loop(ctx):
        model = wrap(ctx, LanguageModel())
        optimizer = sgd(model)
        for _ in range(STEPS):
            optimizer.zero_grad()
            ctx.backward(next_token_loss(ctx, model))
            if ctx.rank == ctx.world - 1:
                ctx.record(validate(ctx, model, None))
            ctx.record(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()

    ranks.assert_same_as_plain(loop)


def test_ranks_may_evaluate_other_numbers_of_batches_inside_join(ranks):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)
        for step in range(STEPS):
            train(ctx, model.train(), optimizer, steps=1)
            total = torch.zeros(())
            with model.join(), torch.no_grad():
                for _ in range(2 * ((ctx.rank + step) % 3)):
                    total += loss_of(model.eval()(batch(ctx)))
            ctx.record(total, ctx.all_reduce(model, total))

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("no_sync", [False, True], ids=["each_reduced", "no_sync_until_the_last"])
@pytest.mark.parametrize("fewest", [1, 0], ids=["at_least_one", "some_with_none"])
def test_ranks_may_take_other_numbers_of_micro_batches_inside_join(ranks, fewest, no_sync):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            count = fewest + (ctx.rank + step) % 3
            with model.join():
                for index in range(count):
                    with model.no_sync() if no_sync and index < count - 1 else contextlib.nullcontext():
                        ctx.backward(loss_of(model(batch(ctx))))
            ctx.record(gradients(model))
            optimizer.step()
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_a_slow_rank_changes_nothing(ranks):
    def loop(ctx):
        def dawdle(*_):
            time.sleep(0.1 * (ctx.rank == 1))

        model = wrap(ctx)
        optimizer = sgd(model)
        model.blocks[1].register_forward_pre_hook(dawdle)
        model.blocks[1].register_full_backward_hook(dawdle)
        optimizer.register_step_pre_hook(dawdle)
        train(ctx, model, optimizer)

    ranks.assert_same_as_plain(loop, worlds=(3,))
