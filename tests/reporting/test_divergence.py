"""A bad sample or a bad layer is planted on one rank, and every rank must be told where it is."""

import contextlib
import copy
import logging
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from tests import simulator
from tests.experts.models import Experts, Mixture
from tests.reporting.common import Loop, network


def caught_in(model, backward):
    with pytest.raises(sharded.NonfiniteError) as caught, sharded.detect_nonfinite(model):
        backward()
    model.zero_grad()
    return caught.value


def spoil(rank, value=math.nan):
    """A hook for a gradient, or a factor for a sample."""
    return lambda tensor: tensor * (value if dist.get_rank() == rank else 1)


@pytest.mark.parametrize(
    "options", [{}, {"stage": 2, "param_dtype": torch.bfloat16}, {"static": True}, {"offload": True}], ids=str
)
def test_a_bad_sample_and_a_bad_layer_are_named_on_all_ranks_and_training_goes_on(ranks, options):
    def program():
        loop = Loop(**options)
        loop.steps(3)
        sample = caught_in(loop.model, lambda: spoil(1)(loop.model(loop.tokens).sum()).backward())
        with loop.model[1].register_forward_hook(
            lambda m, args, output: output.register_hook(spoil(0, math.inf)) and None
        ):
            layer = caught_in(loop.model, loop.backward)
        with sharded.detect_nonfinite(loop.model):
            loop.steps(1)
        assert all(sharded.full(param).isfinite().all() for param in loop.model.parameters())
        return [(error.ranks, error.parameter, str(error)) for error in (sample, layer)]

    first, second = ranks.on("sim").run(program)
    sample, layer = first
    assert first == second and sample[:2] == ((1,), "3.bias") and layer[:2] == ((0,), "1.0.bias")
    assert "All 7 gradients on rank 1" in sample[2] and "3 of 7 gradients on rank 0" in layer[2]


def test_it_sees_no_sync_ignored_parameters_and_a_context_on_one_rank(ranks):
    def program():
        loop = Loop(ignore=["3"], units=list("012"))
        with sharded.detect_nonfinite(loop.model), loop.model.no_sync():
            spoil(0)(loop.model(loop.tokens).sum()).backward()
        with pytest.raises(sharded.NonfiniteError) as accumulated:
            loop.backward()
        loop.model.zero_grad()
        context = sharded.detect_nonfinite(loop.model) if loop.rank else contextlib.nullcontext()
        with pytest.raises(sharded.NonfiniteError) as ignored, context:
            (loop.model(loop.tokens).sum() + spoil(1)(loop.model[3].weight.sum())).backward()
        loop.model.zero_grad()
        with simulator.watch() as seen, sharded.detect_nonfinite(loop.model):
            loop.backward()
        return accumulated.value.ranks, ignored.value.ranks, ignored.value.parameter, len(seen.waits)

    assert ranks.on("sim").run(program) == [((0,), (1,), "3.weight", 1)] * 2


def test_zeroed_gradients_are_not_held_against_the_next_backward_and_bad_weights_are_not_a_layers_fault(ranks):
    def program():
        loop = Loop()
        with sharded.detect_nonfinite(loop.model):
            with loop.model.no_sync():
                spoil(1)(loop.model(loop.tokens).sum()).backward()
            loop.optimizer.zero_grad()
            loop.steps(1)
            with loop.model.no_sync():
                spoil(1)(loop.model(loop.tokens).sum()).backward()
                loop.backward()
        assert caught_in(loop.model, loop.backward).ranks == (1,)
        loop.model[1][0].weight.data.fill_(math.nan)
        return str(caught_in(loop.model, loop.backward))

    for message in ranks.on("sim").run(program):
        assert "every rank" in message and "GradScaler" in message and "that layer" not in message


def test_under_offload_the_norms_of_ignored_parameters_stack_with_the_others(ranks):
    def program():
        loop = Loop(ignore=["3"], units=list("012"), offload=True)
        loop.backward()
        expected = [param.grad.norm().item() for param in loop.model.parameters()]
        assert torch.stack(list(sharded.grad_norms(loop.model).values())).tolist() == pytest.approx(expected)

    ranks.on("sim").run(program)


@pytest.mark.parametrize("world", [1, 3])
def test_it_works_on_any_number_of_cpu_ranks_and_reaches_one_that_waits_in_join(ranks, world):
    def program():
        loop = Loop()
        with pytest.raises(sharded.NonfiniteError) as caught, sharded.detect_nonfinite(loop.model), loop.model.join():
            if loop.rank != 1:
                spoil(world - 1)(loop.model(loop.tokens).sum()).backward()
        return caught.value.ranks

    assert ranks.on("gloo").run(program, world=world) == [(world - 1,)] * world


def test_a_rank_whose_experts_got_anothers_bad_tokens_is_not_blamed(ranks):
    def program():
        model = sharded.ShardedModule(Mixture(), experts=[Experts])
        return caught_in(model, lambda: spoil(1)(model(torch.randn(16, 4)).sum()).backward()).ranks

    assert ranks.on("sim").run(program) == [(1,), (1,)]


def test_all_norms_take_one_collective_and_a_loop_over_them_takes_two(ranks):
    def program():
        plain = nn.Sequential(*(nn.Linear(5, 5) for _ in range(15)), nn.Linear(5, 1, bias=False))
        model, inputs = sharded.ShardedModule(copy.deepcopy(plain), ignore=["15"]), torch.randn(3, 5)
        plain[2].bias.requires_grad = model[2].bias.requires_grad = False
        for one in plain, model:
            one(inputs).sum().backward()

        def in_a_loop(one, order):
            return {name: param.grad.norm(order) for name, param in one.named_parameters() if param.grad is not None}

        costs = []
        for order, norms in (2, sharded.grad_norms), (math.inf, sharded.grad_norms), (2, in_a_loop), (1, in_a_loop):
            meetings = sharded.stats(model).meetings
            with simulator.watch() as seen:
                found = norms(model, order)
            costs.append((sharded.stats(model).meetings - meetings, len(seen.collectives), len(seen.waits)))
            torch.testing.assert_close(found, in_a_loop(plain, order))
        for one in plain, model:  # What has travelled ahead is not used after an edit.
            one[7].weight.grad.mul_(3)
        torch.testing.assert_close(in_a_loop(model, 2), in_a_loop(plain, 2))
        return costs

    assert ranks.on("sim").run(program) == [[(1, 1, 0), (1, 1, 0), (2, 2, 0), (2, 2, 0)]] * 2


def test_norms_of_mixed_types_and_of_one_rank_alone_are_the_plain_ones(ranks):
    def program():
        plain, inputs = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4).double()]), torch.randn(3, 4)
        model = sharded.ShardedModule(copy.deepcopy(plain))
        for one in plain, model:
            one[1](one[0](inputs).double()).sum().backward()
        if dist.get_rank() == 0:
            expected = {name: param.grad.double().norm() for name, param in plain.named_parameters()}
            torch.testing.assert_close(sharded.grad_norms(model), expected, rtol=1e-6, atol=0)
        sharded.all_reduce(model, 0)

    ranks.on("gloo").run(program)


def test_at_debug_the_logger_tells_the_units_the_groups_and_each_change_of_plan(ranks):
    def program():
        logger, lines = logging.getLogger("sharded"), []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            loop = Loop(network())
            loop.steps(2)
            settled = len(lines)
            loop.steps(2)
            assert len(lines) == settled
            loop.model[2].register_forward_hook(lambda module, args, output: loop.model[0](loop.tokens) + output)
            loop.steps(1)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
        return lines[:settled], lines[settled:]

    first, changed = ranks.on("gloo").run(program)[0]
    assert "group that shares the rows: ranks 0 and 1" in first[0] and "unit 1: 2 tensors, 4.1 KiB" in first[0]
    assert "forward" in first[1] and first[1].endswith("gather 0, gather 1, gather 2, gather 3")
    assert "reduce 0" in first[2] and changed[0].endswith("gather 2, gather 0, gather 3")
