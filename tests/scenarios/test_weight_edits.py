"""Every way of editing a weight is seen by the next forward."""

import pytest
import torch
from torch import nn

from tests.scenarios.models import FLOAT32_TOLERANCE, STEPS, Net, batch, loss_of, sgd, train, wrap

pytestmark = pytest.mark.every_backend


def without_grad(edit):
    return torch.no_grad()(edit)


EDITS = {
    "data_clamp": lambda p: p.data.clamp_(-0.1, 0.1),
    "data_assigned_whole": lambda p: setattr(p, "data", torch.randn(p.shape)),
    "data_assigned_from_itself": lambda p: setattr(p, "data", p.data * 0.5),
    "data_copy": lambda p: p.data.copy_(torch.randn(p.shape)),
    "data_row": lambda p: p.data[0].zero_(),
    "data_column": lambda p: p.data[:, 1].add_(1),
    "data_view_of_a_view": lambda p: p.data.t()[1:].mul_(2),
    "data_flat_view": lambda p: p.data.view(-1)[::3].fill_(0.25),
    "detach": lambda p: p.detach().neg_(),
    "mul": without_grad(lambda p: p.mul_(0.5)),
    "setitem_mask": without_grad(lambda p: p.__setitem__(p < 0, 0.0)),
    "setitem_rows": without_grad(lambda p: p.__setitem__(slice(1, None), torch.randn(p.shape[1]))),
    "out_argument": without_grad(lambda p: torch.tanh(p * 3, out=p)),
    "normalize_columns": without_grad(lambda p: p.div_(p.norm(dim=0, keepdim=True))),
    "foreach": without_grad(lambda p: torch._foreach_mul_([p], 0.5)),
    "init_normal": lambda p: nn.init.normal_(p, std=0.3),
    "init_kaiming": nn.init.kaiming_uniform_,
    "init_truncated_normal": lambda p: nn.init.trunc_normal_(p, std=0.3),
    "init_orthogonal": nn.init.orthogonal_,
    "init_eye": nn.init.eye_,
    "init_constant": lambda p: nn.init.constant_(p, 0.1),
}


def edit_at_three_moments(ctx, edit):
    """Edit before any forward, after a step, and after a forward whose backward never comes."""
    model = wrap(ctx, Net(depth=2))
    optimizer = sgd(model)
    for step in range(STEPS):
        abandoned = model(batch(ctx)) if step == 2 else None
        edit(model)
        train(ctx, model, optimizer, steps=1)
        del abandoned


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_parameter_is_seen_by_the_next_forward(ranks, edit):
    def edit_model(model):
        for parameter in (model.blocks[1].mlp[0].weight, model.head.weight):
            EDITS[edit](parameter)

    ranks.assert_same_as_plain(lambda ctx: edit_at_three_moments(ctx, edit_model))


def halve_through_state_dict(model):
    for value in model.state_dict().values():
        value.mul_(0.5)


def load_own_halved_state(model):
    model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()})


MODEL_EDITS = {
    "load_whole_tensors": lambda model: model.load_state_dict(Net(depth=2).state_dict()),
    "load_shards": load_own_halved_state,
    "load_into_the_inner_module": lambda model: model.module.load_state_dict(Net(depth=2).state_dict()),
    "load_into_one_layer": lambda model: model.head.load_state_dict(Net().head.state_dict()),
    "load_a_part": lambda model: model.load_state_dict({"head.bias": torch.randn(2)}, strict=False),
    "state_dict_in_place": halve_through_state_dict,
    "reset_parameters": lambda model: model.apply(lambda m: getattr(m, "reset_parameters", lambda: None)()),
    "vector_to_parameters": lambda model: nn.utils.vector_to_parameters(torch.randn(16), model.head.parameters()),
}


@pytest.mark.parametrize("edit", MODEL_EDITS)
def test_an_edit_to_the_model_is_seen_by_the_next_forward(ranks, edit):
    ranks.assert_same_as_plain(lambda ctx: edit_at_three_moments(ctx, MODEL_EDITS[edit]))


@pytest.mark.parametrize("alias", ["data", "row", "to_local", "state_dict"])
def test_an_edit_through_an_alias_taken_long_before_is_seen(ranks, alias):
    def loop(ctx):
        model = wrap(ctx)
        weight = model.head.weight
        kept = {
            "data": lambda: weight.data,
            "row": lambda: weight.data[1],
            "to_local": lambda: weight.data if ctx.plain else weight.to_local(),
            "state_dict": lambda: model.state_dict()["head.weight"],
        }[alias]()
        for _ in range(STEPS):
            train(ctx, model, steps=1)
            ctx.record(model(batch(ctx)))
            with torch.no_grad():
                kept.mul_(0.5)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (lambda model: model.to(torch.get_default_device()), 1e-10),
        (lambda model: model.module.double(), 1e-10),
        (lambda model: model.float().double(), 1e-10),
        (lambda model: model.to(torch.float32), FLOAT32_TOLERANCE),
    ],
    ids=["same_device", "same_type", "there_and_back", "float32"],
)
def test_to_keeps_the_parameters_with_their_attributes_hooks_and_gradients(ranks, convert, tolerance):
    def loop(ctx):
        net, calls = Net(), []
        weight = net.head.weight
        weight.label = "no decay"
        weight.register_hook(lambda grad: grad * 2)
        weight.register_post_accumulate_grad_hook(lambda parameter: calls.append(parameter.label))
        optimizer = sgd(net)
        model = wrap(ctx, net)
        ctx.backward(loss_of(model(batch(ctx))))

        convert(model)
        assert model.head.weight is weight
        ctx.record(weight.grad)
        train(ctx, model, optimizer, loss=lambda: loss_of(model(batch(ctx).to(weight.dtype))))
        assert calls == ["no decay"] * (1 + STEPS)

    ranks.assert_same_as_plain(loop, tolerance=tolerance)
