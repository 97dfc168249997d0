"""`requires_grad` is read at each forward, and frozen weights cost no reduce."""

import pytest
import torch
from torch import nn

import sharded
from tests.scenarios.models import STEPS, Net, assert_released, batch, gradients, loss_of, sgd, train, wrap

pytestmark = pytest.mark.every_backend


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("through", ["wrapper", "inner_module", "earlier_reference"])
def test_layers_may_be_frozen_and_unfrozen_between_steps(ranks, through):
    def loop(ctx):
        net = Net()
        earlier = dict(net.named_parameters())
        model = wrap(ctx, net)
        optimizer = sgd(model)
        for frozen in ("nothing", "blocks.1", ("stem", "blocks.0"), ("head", "blocks.2.mlp.0.bias"), "nothing"):
            parameters = {
                "wrapper": model.named_parameters(),
                "inner_module": model.module.named_parameters(),
                "earlier_reference": earlier.items(),
            }
            for name, parameter in parameters[through]:
                parameter.requires_grad = not name.startswith(frozen)
            train(ctx, model, optimizer, steps=1)
            ctx.record(gradients(model))

    ranks.assert_same_as_plain(loop)


def test_requires_grad_may_be_set_on_a_module_or_on_a_weight_attribute(ranks):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)
        model.requires_grad_(False)
        model.head.weight.requires_grad = True
        train(ctx, model, optimizer, steps=1)
        model.module.blocks[0].requires_grad_(True)
        train(ctx, model, optimizer, steps=1)
        model.requires_grad_(True)
        train(ctx, model, optimizer, steps=1)

    ranks.assert_same_as_plain(loop)


def test_a_parameter_group_may_be_added_later(ranks):
    def loop(ctx):
        model = wrap(ctx, Net().requires_grad_(False))
        optimizer = sgd(model.head.requires_grad_())
        for block in reversed(model.blocks):
            train(ctx, model, optimizer, steps=1)
            optimizer.add_param_group({"params": block.requires_grad_().parameters(), "lr": 0.01})
        train(ctx, model, optimizer, steps=1)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("grad_mode", ["no_grad", "inference_mode", "enable_grad"])
def test_unfreezing_after_validation_trains_the_layer(ranks, grad_mode):
    def loop(ctx):
        net = Net()
        net.blocks[1].requires_grad_(False)
        model = wrap(ctx, net)
        with getattr(torch, grad_mode)():
            ctx.record(model.eval()(batch(ctx)))
        net.blocks[1].requires_grad_(True)
        train(ctx, model.train())
        assert all(parameter.grad is not None for parameter in net.blocks[1].parameters())

    ranks.assert_same_as_plain(loop)


def test_a_part_frozen_unit_trains_only_its_adapters(ranks):
    def loop(ctx):
        net = Net().requires_grad_(False)
        for block in net.blocks:
            block.mlp[0] = LoRA(block.mlp[0])
        model = wrap(ctx, net)
        train(ctx, model)
        assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_frozen_weights_of_a_part_frozen_unit_are_not_sent_in_its_reduce(ranks):
    def loop(ctx):
        net = Net(hidden=1000).requires_grad_(False)
        for block in net.blocks:
            block.norm.requires_grad_(True)
        model = wrap(ctx, net)
        train(ctx, model, steps=1)
        if not ctx.plain:
            assert 0 < sharded.stats(model).bytes_reduced < sharded.summary(model).whole_bytes / 20

    ranks.assert_same_as_plain(loop, worlds=(2, 3))


@pytest.mark.parametrize("frozen", [0, 1, 2], ids=["first", "middle", "last"])
def test_a_wholly_frozen_unit_passes_gradients_on_without_a_reduce(ranks, frozen):
    def loop(ctx):
        net = Net()
        net.blocks[frozen].requires_grad_(False)
        model = wrap(ctx, net)
        train(ctx, model)
        assert_released(ctx, model)
        if not ctx.plain and ctx.world > 1:
            reduces = sharded.stats(model).reduces_by_unit
            assert [reduces.get(f"blocks.{index}", 0) for index in range(3)] == [
                0 if index == frozen else STEPS for index in range(3)
            ]

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("grad_mode", ["no_grad", "enable_grad"])
def test_a_frozen_teacher_beside_a_student_is_never_reduced(ranks, grad_mode):
    def loop(ctx):
        teacher = wrap(ctx, Net().requires_grad_(False).eval())
        student = wrap(ctx, Net(depth=2))

        def loss():
            x = batch(ctx)
            output = student(x)
            with getattr(torch, grad_mode)():
                target = teacher(x)
            return loss_of(output - target)

        train(ctx, student, loss=loss)
        assert_released(ctx, teacher)
        assert ctx.plain or sharded.stats(teacher).reduces == 0

    ranks.assert_same_as_plain(loop)
