"""Running out of memory on the simulated device: the error says where the memory is, and the other ranks say who."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import sharded
from tests import simulator
from tests.reporting.common import Loop, network

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="sim")


def limit_of(room, outside=0):
    """The device has just that much room left."""
    return simulator.memory_limit(torch.accelerator.memory_allocated() + outside + room, outside)


def advice_in(error):
    assert type(error) is torch.OutOfMemoryError and len(error.args) == 1 and str(error).count("would help") == 1
    assert str(error).startswith("The simulated device is out of memory")
    return str(error).partition("the most promising first:\n")[2].splitlines()


def test_in_a_forward_the_error_has_the_split_and_the_loop_can_try_again(ranks):
    def program():
        loop, message, kept = Loop(), None, []
        loop.steps(2)

        def use_much(*_):
            kept.append(allocate(4 * MIB))
            allocate(4 * MIB)

        if loop.rank == 1:
            with limit_of(6 * MIB, outside=2 * MIB), loop.model[2].register_forward_hook(use_much):
                with pytest.raises(torch.OutOfMemoryError) as caught:
                    loop.model(loop.tokens)
            message = str(caught.value), advice_in(caught.value)
        loop.steps(1)
        with pytest.raises(sharded.DesyncError) as later:  # The ranks have got over it.
            loop.backward() if loop.rank else loop.optimizer.step()
        assert "memory" not in str(later.value)
        return message

    _, (message, advice) = ranks.on("sim").run(program)
    lines = {" ".join(line.split()) for line in message.splitlines()}
    assert {
        "activations 4.0 MiB",
        "outside torch's allocator 2.0 MiB",
        "weights 6.2 KiB",
        "optimizer 12.3 KiB",
    } <= lines
    assert "rank 1 ran out of memory" in message
    assert len(advice) == 2 and "other programs" in advice[1]
    assert all(
        cure in advice[0] for cure in ("recompute=", "chunk_tokens=", "offload_activations=", "context_parallel=")
    )


@pytest.mark.parametrize("where", ["layer", "loss", "forward"])
def test_the_other_ranks_name_the_rank_that_ran_out(ranks, where):
    def program():
        loop = Loop()
        loop.steps(2)

        def too_much(*_):
            allocate(2 * MIB * loop.rank)

        hooks = {
            "layer": lambda module, args, output: output.register_hook(too_much) and None,
            "loss": lambda *_: None,
            "forward": too_much,
        }
        with limit_of(MIB), loop.model[1].register_forward_hook(hooks[where]):
            with pytest.raises((torch.OutOfMemoryError, sharded.DesyncError)) as caught:
                loss = loop.model(loop.tokens).sum()
                if where == "loss":
                    loss.register_hook(too_much)
                loss.backward()
        if loop.rank == 1 and where != "layer":  # It skips the batch, and the others are left alone in their backward.
            with pytest.raises(sharded.DesyncError):
                loop.optimizer.step()
        loop.optimizer.zero_grad()
        loop.steps(1)
        return advice_in(caught.value) if loop.rank == 1 else str(caught.value)

    other, advice = ranks.on("sim").run(program)
    assert other.startswith("rank 1 ran out of memory.") and any("activation_budget=" in line for line in advice)


@pytest.mark.parametrize("kind", ["first step", "foreach", "elementwise"])
def test_in_an_optimizers_step_the_advice_is_about_the_state(ranks, kind):
    def program():
        adam = sharded.optim.elementwise(torch.optim.AdamW) if kind == "elementwise" else torch.optim.AdamW
        loop = Loop(make_optimizer=lambda params: adam(params, foreach=kind == "foreach"))
        loop.steps(0 if kind == "first step" else 1)
        loop.backward()
        with limit_of(0), pytest.raises(torch.OutOfMemoryError) as caught:
            loop.optimizer.step()
        Loop().steps(1)  # Until a step, these ranks' errors would name the shortage.
        return advice_in(caught.value)

    for advice in ranks.on("sim").run(program):
        assert any("offload=True" in line for line in advice)


@pytest.mark.parametrize(
    ("options", "syncs", "cure"),
    [
        ({"stage": 2}, True, "stage=3"),
        ({"memory_budget": "1GiB"}, True, "a lower memory_budget="),
        ({}, False, "without no_sync()"),
    ],
)
def test_the_advice_names_the_option_that_holds_the_memory(ranks, options, syncs, cure):
    def program():
        loop = Loop(
            nn.Sequential(*network(), *(nn.Linear(*sizes) for sizes in [(16, 256), (256, 256), (256, 1)])),
            units=list("0123456"),
            **options,
        )
        with contextlib.nullcontext() if syncs else loop.model.no_sync():
            loop.backward()
        loop.optimizer.zero_grad() if syncs else None
        with limit_of(MIB), loop.model[6].register_forward_hook(lambda *_: allocate(2 * MIB)):
            with pytest.raises(torch.OutOfMemoryError) as caught:
                loop.model(loop.tokens)
        loop.steps(1)
        return advice_in(caught.value)

    for failed, *held in ranks.on("sim").run(program):  # The allocation that fails is larger than all that is held.
        assert failed.startswith("  activations") and any(cure in line for line in held[:2]), held


def test_the_advice_counts_the_failed_allocation_and_names_no_cure_that_would_change_nothing(ranks):
    def program():
        module = nn.Sequential(*network(), nn.Linear(16, 4096).requires_grad_(False))
        loop = Loop(module, units=list("01234"), recompute=True)
        loop.steps(1)
        gc.collect()
        with limit_of(2 * MIB), loop.model[1].register_forward_hook(lambda *_: allocate(4 * MIB)):
            with pytest.raises(torch.OutOfMemoryError) as caught:
                loop.model(loop.tokens)
        loop.steps(1)
        return advice_in(caught.value)

    for first, *others in ranks.on("sim").run(program):
        assert first.startswith("  activations: chunk_tokens=")
        assert any("4 bits" in line and "8-bit optimizer" not in line for line in others), others


@pytest.mark.parametrize("options", [{"recompute": True}, {"offload": True}], ids=str)
def test_a_backward_that_runs_out_on_all_ranks_can_be_tried_again(ranks, options):
    def program():
        loop = Loop(**options)
        loop.steps(1)

        def use_much_in_the_backward(module, args, output):
            output.register_hook(lambda _: allocate(2 * MIB))

        with limit_of(MIB), loop.model[1].register_forward_hook(use_much_in_the_backward):
            with pytest.raises(torch.OutOfMemoryError) as caught:
                loop.backward()
        loop.optimizer.zero_grad()
        loop.steps(1)
        return advice_in(caught.value)

    assert all(ranks.on("sim").run(program))


def test_running_out_in_a_gather_ends_the_job_with_the_ranks_name(ranks):
    def program():
        loop = Loop()
        loop.steps(1)
        gc.collect()
        with limit_of(0 if loop.rank else MIB):
            loop.steps(1)

    other, own = ranks.on("sim").run_throwaway(program)
    assert advice_in(own.error) and "rank 1 ran out of memory." in str(other.error), other
