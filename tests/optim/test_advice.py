"""The warning about optimizers that lose what sharding saves."""

import warnings

import pytest
import torch
from torch import nn

import sharded


class KeepsWhole(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param].setdefault("history", torch.zeros(param.shape))


def warnings_of(kind):
    model = sharded.ShardedModule(nn.Linear(4, 6, bias=False))
    optimizer = kind(model.parameters())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    return [str(warning.message) for warning in caught if warning.category is sharded.optim.OptimizerWarning]


def test_an_optimizer_that_gathers_is_named_once_with_its_operator_and_the_cure(ranks):
    for (message,) in ranks.run(warnings_of, torch.optim.Muon):
        assert message.startswith("Muon gathers whole tensors at every step, for ")
        assert "mm" in message and "sharded.optim.Muon gives the same result" in message


def test_whole_state_is_named_once(ranks):
    for (message,) in ranks.run(warnings_of, KeepsWhole):
        assert message.startswith("KeepsWhole keeps the state 'history' of weight whole on every rank.")


@pytest.mark.parametrize(("kind", "world"), [(torch.optim.AdamW, 2), (sharded.optim.Muon, 2), (torch.optim.Muon, 1)])
def test_nothing_is_said_where_nothing_is_lost(ranks, kind, world):
    assert ranks.run(warnings_of, kind, world=world) == [[]] * world
