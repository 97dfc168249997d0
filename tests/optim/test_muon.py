"""`sharded.optim.Muon` against `torch.optim.Muon` on the plain model."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import sharded
from sharded.optim import muon

WIDTHS = (5, 9, 2, 7, 7, 1)  # Tall, wide and square matrices, some with fewer rows than there are ranks.


def network():
    return nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(WIDTHS)))


def train(context):
    model = context.wrap(network(), ignore=["3"])
    first, second, *others = model.parameters()
    groups = [{"params": [first, second], "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, {"params": others}]
    optimizer = (torch.optim.Muon if context.plain else sharded.optim.Muon)(groups, lr=0.02)
    for step in range(3):
        optimizer.zero_grad()
        second.requires_grad_(step != 1)
        optimizer.step(lambda: context.backward(model(context.randn(4, 5)).square().mean()))
    return [optimizer.state[param]["momentum_buffer"] for param in model.parameters()]


@pytest.mark.parametrize(("backend", "worlds"), [("gloo", (1, 2, 3)), ("collectives", (2,)), ("sim", (2,))])
def test_it_gives_the_result_and_the_state_of_torchs_muon(ranks, backend, worlds):
    ranks.assert_same_as_plain(train, worlds=worlds, stages=(3,))


def test_each_matrix_is_orthogonalized_on_one_rank_and_nothing_is_gathered(ranks):
    def step():
        model = sharded.ShardedModule(network())
        model(torch.ones(5)).sum().backward()
        with mock.patch.object(muon, "_orthogonalize", wraps=muon._orthogonalize) as spy:
            sharded.optim.Muon(model.parameters()).step()
        assert sharded.stats(model).operator_gathers == 0
        return [tuple(call.args[0].shape) for call in spy.call_args_list]

    first, second = ranks.run(step)
    assert sorted(first + second) == sorted(zip(WIDTHS[1:], WIDTHS, strict=False))
    assert (len(first), len(second)) == (3, 2)


def test_a_complex_matrix_is_refused():
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.complex64))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(ValueError, match="Muon takes real matrices"):
        sharded.optim.Muon([weight]).step()
