"""`memory_budget`: stage 3 keeps as many units whole as fit."""

import pytest
import torch
from torch import nn

import sharded

UNITS, UNIT_BYTES = 6, (8 * 8 + 8) * 4


def stack():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(UNITS)))


def gathers_a_step(model):
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        before = sharded.stats(model).gathers
        model(torch.ones(8, requires_grad=True)).sum().backward()
        optimizer.step()
    return sharded.stats(model).gathers - before


def test_each_unit_that_fits_saves_a_gather_from_stage_3_to_stage_2(ranks):
    def program():
        budgets = [count * UNIT_BYTES + 1 for count in range(1, UNITS + 2)]
        counts = [gathers_a_step(sharded.ShardedModule(stack(), memory_budget=budget)) for budget in budgets]
        assert counts == [11, 10, 9, 8, 7, 6, 6]
        assert counts[0] == gathers_a_step(sharded.ShardedModule(stack()))
        assert counts[-1] == gathers_a_step(sharded.ShardedModule(stack(), stage=2))

    ranks.run(program)


@pytest.mark.parametrize("recompute", [False, True])
def test_what_is_kept_never_exceeds_the_budget(ranks, recompute):
    def program():
        model = sharded.ShardedModule(stack(), memory_budget=3 * UNIT_BYTES + 8, recompute=recompute)
        losses = []
        for part in model, model[0], model, model[1]:
            losses.append(part(torch.ones(8)).sum())
            assert 0 < sharded.stats(model).whole_bytes <= 3 * UNIT_BYTES
        while losses:
            losses.pop(0).backward()
            assert sharded.stats(model).whole_bytes <= 3 * UNIT_BYTES
        assert sharded.stats(model).whole_bytes == 0

    ranks.run(program)


def test_the_budget_counts_bytes_of_the_compute_type(ranks):
    def program():
        model = sharded.ShardedModule(stack(), memory_budget=3 * UNIT_BYTES, param_dtype=torch.bfloat16)
        assert gathers_a_step(model) == UNITS

    ranks.run(program)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory_budget": "0.25KiB"}, f"memory_budget=256 cannot hold the unit 5. Pass at least {UNIT_BYTES} bytes"),
        ({"memory_budget": "plenty"}, "is not a size"),
        ({"memory_budget": -1}, "is not a size"),
        ({"memory_budget": "1GB", "stage": 2}, "is for stage 3"),
    ],
)
def test_a_budget_that_will_not_do_says_what_would(options, words):
    with pytest.raises(ValueError, match=words):
        sharded.ShardedModule(stack(), **options)
