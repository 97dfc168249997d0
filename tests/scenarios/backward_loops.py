"""Loops with several forwards and backwards. Each takes `wrap(net)`, so it can also run under recomputation."""

import contextlib

import pytest
import torch
from torch import nn

import sharded
from tests.scenarios.models import (
    IN,
    STEPS,
    WIDTH,
    LanguageModel,
    Net,
    assert_released,
    batch,
    gradients,
    loss_of,
    next_token_loss,
    sgd,
    train,
)


def steps_of(ctx, model, *, set_to_none=True):
    """Yield once for each step, between `zero_grad` and `step`."""
    optimizer = sgd(model)
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=set_to_none)
        yield step
        optimizer.step()
    assert_released(ctx, model)


def backward_twice_with_retain_graph(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model):
        loss = loss_of(model(batch(ctx)))
        ctx.backward(loss, retain_graph=True)
        ctx.record(gradients(model))
        ctx.backward(loss)


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.early_head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        hidden = self.stem(x)
        return self.early_head(hidden), self.head(self.blocks(hidden))


def two_losses_that_reach_different_parts(ctx, wrap):
    model = wrap(TwoHeads())
    for step in steps_of(ctx, model):
        first, second = model(batch(ctx))[:: -1 if step % 2 else 1]
        ctx.backward(loss_of(first), retain_graph=True)
        ctx.record(gradients(model))
        ctx.backward(loss_of(second))


def two_forwards_and_one_backward(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model):
        ctx.backward(loss_of(model(batch(ctx)) * model(batch(ctx))))


def a_forward_fed_by_the_one_before(ctx, wrap):
    model = wrap(Net(outputs=IN))
    for _ in steps_of(ctx, model):
        ctx.backward(loss_of(model(model(batch(ctx)).tanh())))


def two_forwards_then_their_backwards_in_either_order(ctx, wrap):
    model = wrap(Net())
    for step in steps_of(ctx, model):
        losses = [loss_of(model(batch(ctx))) for _ in range(2)]
        for loss in reversed(losses) if step % 2 else losses:
            ctx.backward(loss)


def one_block_called_several_times(ctx, wrap):
    net = Net(depth=2)
    net.blocks = nn.Sequential(*(net.blocks[index] for index in (0, 0, 1, 0)))
    train(ctx, wrap(net))


def a_weight_shared_by_two_units(ctx, wrap):
    net = Net()
    net.blocks[2].mlp[0].weight = net.blocks[0].mlp[0].weight
    net.blocks[1].norm = net.blocks[0].norm
    train(ctx, wrap(net))


def tied_embeddings(ctx, wrap):
    model = wrap(LanguageModel())
    train(ctx, model, loss=lambda: next_token_loss(ctx, model))
    assert model.head.weight is model.embed.weight


def accumulation(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model, set_to_none=False):
        for _ in range(2):
            ctx.backward(loss_of(model(batch(ctx))))


def accumulation_under_no_sync(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model):
        for last in (False, False, True):
            with contextlib.nullcontext() if last else model.no_sync():
                ctx.backward(loss_of(model(batch(ctx))))


def no_sync_between_reduced_backwards_into_zeroed_gradients(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model, set_to_none=False):
        for sync in (True, False, True):
            with contextlib.nullcontext() if sync else model.no_sync():
                ctx.backward(loss_of(model(batch(ctx))))


def forward_and_backward_on_different_sides_of_no_sync(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model):
        outside = loss_of(model(batch(ctx)))
        with model.no_sync():
            ctx.backward(outside)
            inside = loss_of(model(batch(ctx)))
        ctx.backward(inside)


def a_step_on_unreduced_gradients_is_refused_and_loses_nothing(ctx, wrap):
    model = wrap(Net())
    optimizer = sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with model.no_sync():
            ctx.backward(loss_of(model(batch(ctx))))
        if not ctx.plain and ctx.world > 1:
            with pytest.raises(sharded.ShardedError, match="no_sync"):
                optimizer.step()
        ctx.backward(loss_of(model(batch(ctx))))
        optimizer.step()


def a_gan(ctx, wrap):
    generator, critic = wrap(Net(depth=2, outputs=IN)), wrap(Net(depth=2, outputs=1))
    generator_optimizer, critic_optimizer = sgd(generator), sgd(critic)
    softplus = nn.functional.softplus
    for step in range(STEPS):
        fake = generator(batch(ctx))
        critic_optimizer.zero_grad()
        ctx.backward(softplus(-critic(batch(ctx))).mean() + softplus(critic(fake.detach())).mean())
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        critic.requires_grad_(step != 1)  # Some recipes freeze the critic here, and some do not.
        ctx.backward(softplus(-critic(fake)).mean())
        critic.requires_grad_(True)
        generator_optimizer.step()


def a_gradient_penalty(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model):
        x = batch(ctx).requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        assert all(parameter.grad is None for parameter in model.parameters())
        ctx.backward(loss_of(output) + (slope.norm(dim=1) - 1).square().mean())
        del output, slope


def autograd_grad_for_the_parameters(ctx, wrap):
    model = wrap(Net())
    for _ in steps_of(ctx, model):
        grads = ctx.grad(loss_of(model(batch(ctx))), model.parameters())
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            assert parameter.grad is None
            parameter.grad = grad


def backward_for_some_inputs_only(ctx, wrap):
    model = wrap(Net())
    for step in steps_of(ctx, model):
        x = batch(ctx).requires_grad_()
        ctx.backward(loss_of(model(x)), inputs=[x, *list(model.parameters())[step::5]])
        ctx.record(x.grad, gradients(model))


def hooks_on_parameters_see_the_average(ctx, wrap):
    seen = {}

    def clamp(name):
        def hook(grad):
            seen.setdefault(name, []).append(grad.clone())
            return grad.clamp(-0.02, 0.02)

        return hook

    model = wrap(Net())
    for name, parameter in list(model.named_parameters())[::3]:
        ctx.average_before_hooks(parameter)
        parameter.register_hook(clamp(name))
    train(ctx, model)
    return dict(sorted(seen.items()))


def post_accumulate_hooks_see_the_average_once(ctx, wrap):
    seen = {}

    def halve(name):
        def hook(parameter):
            seen.setdefault(name, []).append(parameter.grad.clone())
            parameter.grad.mul_(0.5)

        return hook

    model = wrap(Net())
    for name, parameter in list(model.named_parameters())[::3]:
        ctx.average_before_hooks(parameter)
        parameter.register_post_accumulate_grad_hook(halve(name))
    for _ in steps_of(ctx, model):
        for _ in range(2):
            ctx.backward(loss_of(model(batch(ctx))))
    return dict(sorted(seen.items()))


class Tripwire(nn.Module):
    """Raises in the pass that `armed` names."""

    armed = None

    def forward(self, x):
        self.trip("forward")
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda grad: self.trip("backward"))
        return x

    def trip(self, where):
        if self.armed == where:
            raise MemoryError(f"tripped in {where}")


def recover_from_an_exception(ctx, wrap, where):
    net, tripwire = Net(), Tripwire()
    net.blocks[1].mlp.insert(1, tripwire)
    model = wrap(net)
    optimizer = sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        tripwire.armed = where
        with pytest.raises(MemoryError, match=f"tripped in {where}"):
            ctx.backward(loss_of(model(batch(ctx))))
        tripwire.armed = None
        train(ctx, model, optimizer, steps=1)
    assert_released(ctx, model)


def an_exception_in_forward(ctx, wrap):
    recover_from_an_exception(ctx, wrap, "forward")


def an_exception_in_backward(ctx, wrap):
    recover_from_an_exception(ctx, wrap, "backward")


# torch itself refuses these under a reentrant checkpoint.
LOOPS_THAT_NAME_INPUTS = [a_gradient_penalty, autograd_grad_for_the_parameters, backward_for_some_inputs_only]

LOOPS = [
    backward_twice_with_retain_graph,
    two_losses_that_reach_different_parts,
    two_forwards_and_one_backward,
    a_forward_fed_by_the_one_before,
    two_forwards_then_their_backwards_in_either_order,
    one_block_called_several_times,
    a_weight_shared_by_two_units,
    tied_embeddings,
    accumulation,
    accumulation_under_no_sync,
    no_sync_between_reduced_backwards_into_zeroed_gradients,
    forward_and_backward_on_different_sides_of_no_sync,
    a_step_on_unreduced_gradients_is_refused_and_loses_nothing,
    a_gan,
    *LOOPS_THAT_NAME_INPUTS,
    hooks_on_parameters_see_the_average,
    post_accumulate_hooks_see_the_average_once,
    an_exception_in_forward,
    an_exception_in_backward,
]
