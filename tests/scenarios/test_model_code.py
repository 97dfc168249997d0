"""Models as people write them: any containers, weights read anywhere, any way in."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sharded
from tests.scenarios.models import (
    IN,
    WIDTH,
    Block,
    LanguageModel,
    Net,
    assert_released,
    batch,
    loss_of,
    next_token_loss,
    sgd,
    train,
    wrap,
)

pytestmark = pytest.mark.every_backend


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Opaque:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


CONTAINERS = {
    "dataclass": (Record, lambda box: box.value),
    "dict": (lambda x: {"a": [None, (x, "text")]}, lambda box: box["a"][1][0]),
    "custom_object": (Opaque, lambda box: box.value),
    "closure": (lambda x: lambda: x, lambda box: box()),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_inputs_and_outputs_may_travel_in_any_container(ranks, container):
    pack, unpack = CONTAINERS[container]

    class BoxedBlock(Block):
        def forward(self, box):
            return pack(super().forward(unpack(box)))

    class BoxedNet(Net):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(BoxedBlock(), BoxedBlock())

        def forward(self, *, box):
            return pack(self.head(unpack(self.blocks(pack(self.stem(unpack(box)))))))

    def loop(ctx):
        model = wrap(ctx, BoxedNet())
        x = batch(ctx).requires_grad_()
        train(ctx, model, loss=lambda: loss_of(unpack(model(box=pack(x)))))
        assert_released(ctx, model)
        return x.grad

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("use_output", [True, False], ids=["added_to_the_loss", "alone"])
def test_a_loss_left_on_an_attribute_trains_its_weights(ranks, use_output):
    class Routed(Block):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 3)

        def forward(self, x):
            self.balance = self.router(x).logsumexp(-1).mean()
            return super().forward(x)

    def loop(ctx):
        net = Net()
        net.blocks = nn.Sequential(Routed(), Routed())
        model = wrap(ctx, net)

        def loss():
            output = model(batch(ctx))
            balance = sum(block.balance for block in net.blocks)
            return balance + loss_of(output) if use_output else balance

        train(ctx, model, loss=loss)

    ranks.assert_same_as_plain(loop)


def test_an_output_that_is_a_view_may_be_edited_in_place(ranks):
    class Viewing(Block):
        def forward(self, x):
            return super().forward(x).view(-1).view_as(x)

    class Editing(Net):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(Viewing(), Viewing())

        def forward(self, x):
            hidden = self.stem(x)
            for block in self.blocks:
                hidden = block(hidden)
                hidden[:, 0] *= 2
            return self.head(hidden).t()

    def loop(ctx):
        model = wrap(ctx, Editing())
        train(ctx, model, loss=lambda: loss_of(model(batch(ctx)).add_(1).relu_()))

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize(
    "select", [lambda w: w, lambda w: w[1:4], lambda w: w.t()[::2]], ids=["weight", "rows", "strided_view"]
)
def test_an_output_that_is_a_weight_keeps_its_value_and_its_gradient(ranks, select):
    class Showing(Block):
        def forward(self, x):
            return super().forward(x), select(self.mlp[0].weight)

    class Collecting(Net):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Showing() for _ in range(3))

        def forward(self, x):
            hidden, weights = self.stem(x), []
            for block in self.blocks:
                hidden, weight = block(hidden)
                weights.append(weight)
            return self.head(hidden), weights

    def loop(ctx):
        model = wrap(ctx, Collecting())

        def loss():
            output, kept = model(batch(ctx))
            with torch.no_grad():
                _, kept_without_graph = model(batch(ctx))
                model(batch(ctx))  # It would overwrite any buffer that was taken back too early.
            ctx.record(kept, kept_without_graph)
            return loss_of(output) + sum(loss_of(weight * ctx.randn(1)) for weight in kept)

        train(ctx, model, loss=loss)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("units", [[Block], [nn.Embedding, nn.Linear]], ids=["blocks", "leaves"])
def test_a_parent_may_read_the_weights_of_its_children(ranks, units):
    class Reading(LanguageModel):
        def __init__(self):
            super().__init__()
            del self.head
            self.never_called = Block()

        def forward(self, tokens):
            hidden = self.embed(tokens) * self.blocks[1].mlp[3].bias
            hidden = self.blocks(hidden) + self.never_called.mlp[0].weight[0]
            return F.linear(hidden, self.embed.weight)

    def loop(ctx):
        model = ctx.wrap(Reading(), units=units)
        train(ctx, model, loss=lambda: next_token_loss(ctx, model))
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("units", [None, [nn.Linear], [nn.MultiheadAttention]], ids=["auto", "linears", "attention"])
def test_multihead_attention_trains_and_takes_its_fast_path_in_evaluation(ranks, units):
    def loop(ctx):
        layer = nn.TransformerEncoderLayer(8, 2, dim_feedforward=5, batch_first=True)
        model = ctx.wrap(nn.TransformerEncoder(layer, 2), units=units)
        train(ctx, model, loss=lambda: loss_of(model(ctx.randn(2, 3, 8))))
        with torch.no_grad():
            return model.eval()(ctx.randn(2, 3, 8))

    ranks.assert_same_as_plain(loop)


class MatMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


# `hidden` differs from rank to rank, so a gradient that is added without a reduce shows.
OUTSIDE_USES = {
    "operator": lambda model, hidden: loss_of(F.linear(hidden, model.head.weight, model.head.bias)),
    "method": lambda model, hidden: loss_of(hidden @ model.blocks[0].mlp[0].weight.T),
    "index": lambda model, hidden: loss_of(hidden * model.head.weight[1]),
    "elementwise": lambda model, hidden: (model.stem.bias * hidden[0]).sum(),
    "list_argument": lambda model, hidden: loss_of(torch.cat([hidden, model.head.weight]).prod(0)),
    "square_penalty": lambda model, hidden: 0.1 * sum(p.square().sum() for p in model.parameters()),
    "norm_penalty": lambda model, hidden: hidden.mean() * sum(p.norm() for p in model.parameters()) / 50,
    "flat_penalty": lambda model, hidden: nn.utils.parameters_to_vector(model.parameters()).abs().mean(),
    "custom_function": lambda model, hidden: loss_of(MatMul.apply(hidden, model.head.weight)),
}


@pytest.mark.parametrize("use", OUTSIDE_USES)
def test_a_loss_outside_the_model_may_use_weights(ranks, use):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)

        def outside():
            return OUTSIDE_USES[use](model, ctx.randn(5, WIDTH))

        train(ctx, model, optimizer, loss=outside, steps=1)
        train(ctx, model, optimizer, loss=lambda: loss_of(model(batch(ctx))) + outside(), steps=1)
        train(ctx, model, optimizer, loss=lambda: outside() + loss_of(model(batch(ctx))), steps=1)
        assert_released(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_sharded_full_is_differentiable(ranks):
    def loop(ctx):
        model = wrap(ctx)
        weight = model.blocks[1].mlp[0].weight
        train(ctx, model, loss=lambda: loss_of(MatMul.apply(model.encode(batch(ctx)), ctx.full(weight))))

    ranks.assert_same_as_plain(loop)


def test_a_custom_function_inside_the_model_gets_a_plain_weight(ranks):
    class Custom(Net):
        def forward(self, x):
            assert not isinstance(self.head.weight, sharded.Shard)
            assert self.head.weight.data_ptr() != 0
            return MatMul.apply(self.encode(x), self.head.weight)

    ranks.assert_same_as_plain(lambda ctx: train(ctx, wrap(ctx, Custom())))


def test_a_forward_may_use_the_tensors_that_parameters_yields(ranks):
    class Penalized(Net):
        def forward(self, x):
            first = next(self.parameters())
            return super().forward(x.to(first.device, first.dtype)) * sum(p.mean() for p in self.parameters())

    ranks.assert_same_as_plain(lambda ctx: train(ctx, wrap(ctx, Penalized(depth=1))))


WAYS_IN = {
    "method": lambda ctx, model: model.encode(batch(ctx)),
    "inner_module": lambda ctx, model: model.module(batch(ctx)),
    "inner_forward": lambda ctx, model: model.module.forward(batch(ctx)),
    "one_unit": lambda ctx, model: model.blocks[0](ctx.randn(5, WIDTH)),
    "slice_of_units": lambda ctx, model: model.blocks[1:](ctx.randn(5, WIDTH)),
    "part_of_a_unit": lambda ctx, model: model.blocks[1].mlp[0](ctx.randn(5, WIDTH)),
    "piece_by_piece": lambda ctx, model: model.head(model.blocks[2](model.stem(ctx.randn(5, IN)))),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_any_call_into_the_model_trains_it(ranks, way):
    def loop(ctx):
        model = wrap(ctx)
        optimizer = sgd(model)
        for _ in range(2):
            train(ctx, model, optimizer, loss=lambda: loss_of(WAYS_IN[way](ctx, model)), steps=2)
            assert_released(ctx, model)
            train(ctx, model, optimizer, steps=1)

    ranks.assert_same_as_plain(loop)


def test_generate_sees_the_weights_of_each_step(ranks):
    def loop(ctx):
        model = wrap(ctx, LanguageModel())

        def loss():
            ctx.record(model.generate(ctx.randint(model.VOCABULARY, 2, 2), 3))
            return next_token_loss(ctx, model)

        train(ctx, model, loss=loss)

    ranks.assert_same_as_plain(loop)


def test_the_models_own_hooks_fire_and_may_read_weights(ranks):
    def loop(ctx):
        net = Net()
        net.blocks[0].register_forward_pre_hook(lambda block, args: args[0] * block.norm.weight)
        model = wrap(ctx, net)
        net.blocks[1].register_forward_hook(lambda block, args, output: output + block.mlp[3].bias)
        net.blocks[2].register_full_backward_hook(lambda block, inputs, outputs: ctx.record(inputs, outputs))
        train(ctx, model)

    ranks.assert_same_as_plain(loop)


def test_a_part_without_a_unit_may_call_itself_when_it_is_called_from_outside(ranks):
    class Recursive(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3))

        def forward(self, x, depth):
            return (self(x, depth - 1) if depth else x).sin() * self.weight

    def loop(ctx):
        model = ctx.wrap(nn.ModuleDict({"part": Recursive(), "other": nn.Linear(3, 3)}))
        ctx.backward(model.part(ctx.randn(3), 2).sum() + model.other(ctx.randn(3)).sum())

    ranks.assert_same_as_plain(loop)


def test_a_part_that_raises_in_its_first_call_from_outside_leaves_the_model_at_rest(ranks):
    def loop(ctx):
        model = wrap(ctx, Net())
        with pytest.raises(RuntimeError, match="normalized_shape"):
            model.blocks[0].norm(ctx.randn(WIDTH + 1))
        assert isinstance(model.blocks[0].norm.weight, nn.Parameter)
        train(ctx, model)

    ranks.assert_same_as_plain(loop)
