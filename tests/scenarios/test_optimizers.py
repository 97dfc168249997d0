"""Stock optimizers, clipping, autocast and the gradient scaler work on shards as on whole tensors."""

import inspect
import math

import pytest
import torch
from torch import nn

import sharded
from tests.scenarios.models import FLOAT32_TOLERANCE, STEPS, Net, batch, gradients, loss_of, sgd, train, wrap
from tests.support.memory import LiveBytes
from tests.support.worker import GPU_BACKENDS

pytestmark = pytest.mark.every_backend

# The options that switch on the optional paths of each optimizer.
OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
}


def every_dense_optimizer():
    for name, kind in sorted(vars(torch.optim).items()):
        is_optimizer = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
        if not is_optimizer or name in ("Optimizer", "SparseAdam", "LBFGS"):
            continue
        accepted = inspect.signature(kind).parameters
        options = {"lr": 0.01, **OPTIONS.get(name, {})}
        if "weight_decay" in accepted:
            options["weight_decay"] = 0.1
        yield pytest.param(kind, options, id=f"{name}-loop")
        for variant in ("foreach", "fused"):
            if variant in accepted:
                yield pytest.param(kind, {**options, variant: True}, id=f"{name}-{variant}")


@pytest.mark.parametrize(("kind", "options"), list(every_dense_optimizer()))
def test_every_optimizer_reaches_the_plain_weights_and_state(ranks, kind, options):
    if kind is torch.optim.Adagrad and "fused" in options and ranks.backend in GPU_BACKENDS:
        pytest.skip("torch 2.11 has no fused Adagrad for CUDA")

    def loop(ctx):
        model = wrap(ctx, Net(depth=1, outputs=1))  # One row leaves every rank but the first an empty shard.
        parameters = [p for p in model.parameters() if p.ndim == 2 or kind.__name__ != "Muon"]
        optimizer = kind(parameters, **options)
        train(ctx, model, optimizer)
        return optimizer.state_dict()["state"]

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_may_run_the_model_many_times_inside_a_step(ranks, line_search):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1, dropout=0.0))
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, line_search_fn=line_search)
        x = batch(ctx)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model(x))
            ctx.backward(loss)
            return ctx.all_reduce(model, loss.detach()) / ctx.world

        return [optimizer.step(closure) for _ in range(STEPS)]

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("variant", [{}, {"foreach": True}, {"fused": True}], ids=["loop", "foreach", "fused"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_sgd_adamw_and_clipping_gather_nothing(ranks, kind, variant):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **variant)
        for _ in range(STEPS):
            optimizer.zero_grad(set_to_none=False)
            ctx.backward(loss_of(model(batch(ctx))))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=bool(variant))
            optimizer.step()
        assert ctx.plain or sharded.stats(model).operator_gathers == 0

    ranks.assert_same_as_plain(loop, worlds=(2,))


@pytest.mark.parametrize(
    "decays", [lambda name, p: p.ndim >= 2, lambda name, p: name.startswith("blocks.1.")], ids=["by_ndim", "by_name"]
)
def test_parameter_groups_and_a_scheduler_work(ranks, decays):
    def loop(ctx):
        model = wrap(ctx)
        named = list(model.named_parameters())
        groups = [
            {"params": [p for name, p in named if decays(name, p)], "weight_decay": 0.5},
            {"params": [p for name, p in named if not decays(name, p)], "weight_decay": 0.0, "lr": 0.02},
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(STEPS):
            train(ctx, model, optimizer, steps=1)
            scheduler.step()

    ranks.assert_same_as_plain(loop)


def test_one_foreach_step_may_hold_shards_and_whole_parameters(ranks):
    def loop(ctx):
        model = wrap(ctx, ignore=["head"])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
        optimizer.register_step_pre_hook(lambda *_: ctx.record(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        train(ctx, model, optimizer)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("when", ["before_wrapping", "after_wrapping", "after_a_forward", "after_a_backward"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])  # Adagrad makes its state at once.
def test_the_optimizer_may_be_made_at_any_time(ranks, kind, when):
    def loop(ctx):
        net, optimizers = Net(depth=2), []

        def now(moment):
            if moment == when:
                optimizers.append(kind(net.parameters(), lr=0.01))

        now("before_wrapping")
        model = wrap(ctx, net)
        now("after_wrapping")
        loss = loss_of(model(batch(ctx)))
        now("after_a_forward")
        ctx.backward(loss)
        now("after_a_backward")
        optimizers[0].step()
        train(ctx, model, optimizers[0])

    ranks.assert_same_as_plain(loop)


def test_an_optimizer_loads_whole_state_and_its_own(ranks):
    def loop(ctx):
        elsewhere = Net(depth=1)
        earlier = torch.optim.AdamW(elsewhere.parameters(), lr=0.01)
        loss_of(elsewhere(torch.randn(5, 4))).backward()
        earlier.step()

        model = wrap(ctx, Net(depth=1))
        state = earlier.state_dict()
        for _ in range(2):
            optimizer = torch.optim.AdamW(model.parameters())
            optimizer.load_state_dict(state)
            train(ctx, model, optimizer)
            state = optimizer.state_dict()

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("foreach", [False, True], ids=["loop", "foreach"])
@pytest.mark.parametrize("norm_type", [2, 1, 3, 0.5, 0, math.inf, -math.inf])
def test_clipping_by_norm_returns_the_norm_of_the_whole_model(ranks, norm_type, foreach):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1, outputs=1))
        optimizer = sgd(model)
        for max_norm in (0.01, 1e9, 0.1):
            optimizer.zero_grad()
            ctx.backward(loss_of(model(batch(ctx))))
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type, foreach=foreach)
            assert type(norm) is torch.Tensor
            ctx.record(norm)
            optimizer.step()

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("foreach", [False, True], ids=["loop", "foreach"])
def test_clipping_by_value_works(ranks, foreach):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach))
        train(ctx, model, optimizer)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_a_nan_in_one_shard_makes_clipping_raise_on_every_rank(ranks, norm_type):
    def loop(ctx):
        model = wrap(ctx)
        ctx.backward(loss_of(model(batch(ctx))))
        model.stem.weight.grad[-1, 0] = math.nan
        with pytest.raises(RuntimeError, match="non-finite"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type, error_if_nonfinite=True)
        train(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_gradients_may_be_read_and_edited_by_hand(ranks):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1))
        optimizer = sgd(model)

        def edit(*_):
            for p in model.parameters():
                ctx.record(p.grad.abs().max().item(), p.grad.mean(), p.grad.numel(), bool(p.grad.isfinite().all()))
                p.grad -= p.grad.mean(0, keepdim=True) / 2
                p.grad.add_(torch.randn_like(p), alpha=0.01)
            model.head.bias.grad = torch.ones(2)

        optimizer.register_step_pre_hook(edit)
        train(ctx, model, optimizer)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("forwards", [1, 2])
def test_autocast_gives_the_plain_result(ranks, forwards):
    def loop(ctx):
        model = wrap(ctx, Net().float())

        def loss():
            total = 0
            for _ in range(forwards):
                with torch.autocast(ctx.device.type, torch.bfloat16):
                    output = model(batch(ctx).float())
                assert output.dtype == torch.bfloat16
                total += loss_of(output.float())
            return total

        train(ctx, model, loss=loss)

    ranks.assert_same_as_plain(loop, tolerance=FLOAT32_TOLERANCE)


def test_backward_and_step_may_run_inside_autocast(ranks):
    def loop(ctx):
        model = wrap(ctx, Net().float())
        # With its cache on, autocast hides each step from the plain model too.
        with torch.autocast(ctx.device.type, torch.bfloat16, cache_enabled=False):
            train(ctx, model, loss=lambda: loss_of(model(batch(ctx).float()).float()))

    ranks.assert_same_as_plain(loop, tolerance=FLOAT32_TOLERANCE)


def test_autocast_keeps_no_copy_of_released_weights(ranks):
    def loop(ctx):
        model = wrap(ctx, Net(depth=8, hidden=3000, dropout=0.0).float())
        half_copies = 2 * sum(parameter.numel() for parameter in model.parameters())
        x = ctx.randn(1, 4).float()
        train(ctx, model, loss=lambda: loss_of(model(x)) / 100, steps=2)  # Any pool of buffers is now filled.
        with torch.autocast(ctx.device.type, torch.bfloat16), LiveBytes() as memory:
            output = model(x)
            held = memory.now
        assert held > 0.8 * half_copies if ctx.plain else held < 0.4 * half_copies
        ctx.backward(loss_of(output.float()))

    ranks.assert_same_as_plain(loop, worlds=(2,), stages=(3,), tolerance=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("variant", [{}, {"fused": True}], ids=["loop", "fused"])
@pytest.mark.parametrize("unscale_first", [False, True], ids=["step", "unscale_then_step"])
def test_an_overflow_in_one_shard_of_one_rank_makes_all_ranks_skip_the_step(ranks, unscale_first, variant):
    def loop(ctx):
        model = wrap(ctx, Net(depth=2).float())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, **variant)
        scaler = torch.amp.GradScaler(ctx.device.type, init_scale=1024.0)
        for overflow in (False, True, False):
            optimizer.zero_grad()
            spike = math.inf if overflow and ctx.rank == ctx.world - 1 else 0.0
            ctx.backward(scaler.scale(loss_of(model(batch(ctx).float())) + model.stem.weight[0, 0] * spike))
            before = ctx.snapshot(model.stem.bias)
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(ctx.full(model.stem.bias), before) == overflow
        assert scaler.get_scale() == 512.0
        return gradients(model)

    ranks.assert_same_as_plain(loop, tolerance=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("variant", [{}, {"fused": True}], ids=["loop", "fused"])
def test_a_compiled_step_reaches_the_plain_weights(ranks, variant):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **variant)
        step = optimizer.step if ctx.plain else torch.compile(optimizer.step, backend="eager")
        for _ in range(STEPS):
            optimizer.zero_grad()
            ctx.backward(loss_of(model(batch(ctx))))
            step()

    ranks.assert_same_as_plain(loop, stages=(3,))
