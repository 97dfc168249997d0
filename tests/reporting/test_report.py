"""Each diagnosis of `sharded.report` is proved by planting its cause."""

import gc
import itertools
import json
import random
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from sharded.comm import stopwatch
from sharded.comm.channel import TcpChannel
from sharded.comm.offload import CopyStream
from sharded.comm.transfer import CopyWait
from sharded.comm.transports import Collectives
from sharded.coordinator.step_log import KEPT_STEPS, Totals
from sharded.reporting import collecting, flops
from sharded.reporting.advice import advise
from sharded.reporting.leaks import Leaks
from sharded.reporting.times import Times, Window
from sharded.runtime import model_of
from sharded.runtime.long_context import offloading
from tests import simulator
from tests.experts.models import Experts, Mixture
from tests.reporting.common import BATCH, BLOCKS, LENGTH, VOCABULARY, WIDTH, Loop, network, with_a_delay_that_stands_out

MIB = 2**20


def slowed(owner, name, delay, kind=lambda wait: wait):
    """Make a method of a transport, which returns waits, take longer to be waited for."""
    stock = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: [kind(lambda _: time.sleep(delay)), *stock(*args)])


@pytest.mark.parametrize(("on", "static"), [("sim", False), ("sim", True), ("gloo", False)])
@with_a_delay_that_stands_out
def test_a_slow_rank_and_a_slow_loader_are_named_and_the_link_is_not_blamed(ranks, on, static, scale):
    def program():
        loop = Loop(static=static)
        delay = loop.warm_up(scale)
        with loop.model[2].register_forward_hook(lambda *_: time.sleep(delay * (loop.rank == 1))):
            loop.steps(2)
        slow_rank = sharded.report(loop.model, loop.optimizer)
        loop.steps(3, before=lambda: time.sleep(delay * (loop.rank == 0)))
        return delay, slow_rank, sharded.report(loop.model, loop.optimizer)

    for delay, slow_rank, slow_loader in ranks.on(on).run(program):
        assert (slow_rank.steps, slow_rank.slowest_rank, slow_rank.late_in) == (2, 1, "model")
        assert (slow_loader.steps, slow_loader.slowest_rank, slow_loader.late_in) == (3, 0, "between")
        assert f"Rank 1 on {socket.gethostname()}" in slow_rank.advice and "num_workers=" in slow_loader.advice
        assert slow_loader.advice.startswith("Rank 0")
        for report in slow_rank, slow_loader:
            assert max(report.waits, key=report.waits.get) == "ranks" and report.late_seconds > delay / 2
            assert sum(report.waits.values()) + sum(report.phases.values()) == pytest.approx(report.step_seconds)


@with_a_delay_that_stands_out
def test_ranks_that_take_turns_at_being_late_and_a_loader_that_is_slow_everywhere(ranks, scale):
    def program():
        loop, turns = Loop(), itertools.count(dist.get_rank())
        delay = 2 * loop.warm_up(scale)
        with loop.model[2].register_forward_hook(lambda *_: time.sleep(delay * (next(turns) % 2))):
            loop.steps(2)
        uneven = sharded.report(loop.model)
        loop.steps(2, before=lambda: time.sleep(delay))
        return uneven.advice, sharded.report(loop.model).advice

    for uneven, starved in ranks.on("sim").run(program):
        assert "take turns" in uneven and "between steps" in starved and "num_workers=" in starved


@with_a_delay_that_stands_out
def test_a_slow_link_is_told_from_a_slow_rank_and_the_units_are_named(ranks, scale):
    def program():
        loop = Loop()
        delay, reduce = loop.warm_up(scale) / 3, Collectives.reduce
        with slowed(Collectives, "gather", delay):
            loop.steps(1)
        gathers = sharded.report(loop.model)

        def slow_reduce(*args):
            waits, mean = reduce(*args)
            return [lambda _: time.sleep(2 * delay), *waits], mean

        with mock.patch.object(Collectives, "reduce", slow_reduce):
            loop.steps(1)
        return gathers, sharded.report(loop.model)

    for gathers, reduces in ranks.on("sim").run(program):
        assert max(gathers.waits, key=gathers.waits.get) == "gathers" and "stage=2" in gathers.advice
        assert max(reduces.waits, key=reduces.waits.get) == "reduces" and "param_dtype=" in reduces.advice
        assert set(list(gathers.slowest_units)[:2]) == {"1", "2"}  # Only these are gathered for the backward too.


@with_a_delay_that_stands_out
def test_slow_offload_and_slow_token_exchanges_are_named(ranks, scale):
    def program():
        mixture, inputs = Loop(Mixture(), units=None, experts=[Experts]), torch.randn(5, 4, device="sim")
        mixture.tokens = inputs
        delay = mixture.warm_up(scale) / 8
        with slowed(Collectives, "all_to_all", delay):
            mixture.steps(1)
        exchanges, loop = sharded.report(mixture.model), Loop(offload=True)
        delay = loop.warm_up(scale) / 3
        with slowed(CopyStream, "upload", delay, CopyWait):
            loop.steps(1)
        return exchanges, sharded.report(loop.model)

    for exchanges, offload in ranks.on("sim").run(program):
        assert max(exchanges.waits, key=exchanges.waits.get) == "exchanges" and "experts" in exchanges.advice
        assert max(offload.waits, key=offload.waits.get) == "offload" and "offload" in offload.advice
        assert offload.memory["weights"] == offload.memory["optimizer"] == 0 < offload.memory["offloaded"]


@with_a_delay_that_stands_out
def test_waits_for_offloaded_activations_and_for_a_split_context_are_named(ranks, scale):
    class Attending(nn.Sequential):
        def forward(self, tokens):
            heads = self[1](self[0](tokens)).unflatten(-1, (2, -1)).transpose(1, 2)
            mixed = sharded.split_attention(nn.functional.scaled_dot_product_attention, heads, heads, heads)
            return self[3](self[2](mixed.transpose(1, 2).flatten(2)))

    def program():
        loop = Loop(offload_activations=True)
        delay, stock = loop.warm_up(scale) / 3, offloading._Copy.for_current_stream
        with mock.patch.object(offloading._Copy, "for_current_stream", lambda copy: time.sleep(delay) or stock(copy)):
            loop.steps(1)
        offload, split = sharded.report(loop.model), Loop(Attending(*network()), context_parallel=2)
        delay = split.warm_up(scale) / 3
        with slowed(Collectives, "all_to_all", delay):
            split.steps(1)
        return offload, sharded.report(split.model)

    for offload, split in ranks.on("sim").run(program):
        assert max(offload.waits, key=offload.waits.get) == "offload" and "recompute=True" in offload.advice
        assert offload.memory_after_forward["offloaded"] > 0 == offload.memory["offloaded"]
        assert max(split.waits, key=split.waits.get) == "exchanges" and "context_parallel=" in split.advice
        assert split.tokens_per_second * split.step_seconds == pytest.approx(BATCH * LENGTH)  # The ranks share a batch.


@with_a_delay_that_stands_out
def test_across_nodes_the_advice_is_the_cache_and_the_cache_shows_in_the_memory(ranks, scale):
    def program():
        loop = Loop()
        with slowed(Collectives, "gather", loop.warm_up(scale) / 3):
            loop.steps(1)
        advice, cached = sharded.report(loop.model).advice, Loop(node_cache="1MiB")
        cached.backward()
        return advice, sharded.report(cached.model).memory["node_cache"], sharded.summary(cached.model).whole_bytes

    for advice, cache, whole in ranks.on("sim-hosts").run(program):
        assert "node_cache=" in advice and "shard_size=1" in advice and cache == whole


@pytest.mark.parametrize("static", [False, True])
def test_rank_zero_reports_alone_while_the_others_train_block_or_have_returned(ranks, static):
    def program():
        loop, reports = Loop(static=static), []
        for count in 0, 3, 2:
            loop.steps(count)
            if loop.rank == 0:
                reports.append(sharded.report(loop.model))
            if count == 3:
                dist.all_reduce(torch.ones(1))
        loop.steps(1)
        if loop.rank == 1:
            del loop
            gc.collect()
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 0:
            reports.append(sharded.report(loop.model))
        dist.all_reduce(torch.ones(1))
        return [(report.steps, report.silent_ranks, report.slowest_rank is None) for report in reports]

    assert ranks.on("sim").run(program) == [[(0, (), True), (3, (), False), (2, (), False), (1, (), False)], []]


def test_a_rank_that_does_not_answer_is_listed_and_the_rest_is_reported(ranks):
    def program():
        loop = Loop()
        sharded.report(loop.model)
        loop.steps(1)
        with mock.patch.object(TcpChannel, "ask", return_value=None), mock.patch.dict(collecting._PATIENCE, {None: 0}):
            report = sharded.report(loop.model)
        return report.steps, report.silent_ranks, f"no figures from rank {1 - loop.rank}" in str(report)

    assert ranks.on("sim").run(program) == [(1, (1,), True), (1, (0,), True)]


def test_measuring_adds_no_wait_of_the_host_and_holds_bounded_memory(ranks):
    def program():
        loop = Loop()
        log = model_of(loop.model.module).coordinator.step_log
        assert log.stopwatch is None
        loop.steps(2)
        sharded.report(loop.model)
        with simulator.watch() as seen:
            loop.steps(KEPT_STEPS + 3)
        assert seen.waits == [] and len(log.answer(model_of(loop.model.module).unique_name, 2)) == 0
        with mock.patch.object(stopwatch, "_READ_EVERY", 16), torch.no_grad():
            for _ in range(10):
                loop.model(loop.tokens).sum().item()
        assert len(log.stopwatch._marks) < 48
        steps = sharded.report(loop.model).steps
        del loop
        gc.collect()
        assert log.stopwatch is None  # Later models pay nothing.
        return steps

    assert ranks.on("sim").run(program) == [KEPT_STEPS + 3] * 2


def test_memory_is_split_by_kind_and_adds_up_to_the_device(ranks):
    def program():
        with simulator.memory_limit(64 * MIB, outside=8 * MIB):
            loop, other = Loop(), sharded.ShardedModule(nn.Linear(64, 64, bias=False))
            sharded.report(loop.model)
            loop.steps(1)
            loop.backward()
            before = sharded.report(loop.model).memory
            with sharded.gathered(loop.model):
                kept = torch.empty(MIB, dtype=torch.uint8, device="sim")
                after = sharded.report(loop.model, loop.optimizer).memory
            summary = sharded.summary(loop.model)
        own = summary.shard_bytes
        assert (before["weights"], before["gradients"], before["optimizer"]) == (own, own, 2 * own), before
        assert (before["gathered"], after["gathered"]) == (0, summary.whole_bytes), after
        assert after["activations"] - before["activations"] == pytest.approx(kept.nbytes, rel=0.01)
        assert before["other_models"] == sharded.summary(other).shard_bytes and before["outside"] == 8 * MIB
        assert sum(before.values()) == 64 * MIB

    ranks.on("sim").run(program)


@pytest.mark.slow
def test_compiled_blocks_and_8_bit_state_are_measured_too(ranks):
    def program():
        from bitsandbytes.optim import AdamW8bit

        loop = Loop(make_optimizer=lambda params: sharded.optim.elementwise(AdamW8bit)(params, min_8bit_size=256))
        loop.model[1].compile(backend="eager")
        sharded.report(loop.model)
        with sharded.detect_nonfinite(loop.model):
            loop.steps(2)
        return sharded.report(loop.model)

    for report in ranks.on("gloo").run(program):
        assert report.steps == 2 and report.phases["model"] > 0 and report.memory["optimizer"] > 0
        assert report.tokens_per_second * report.step_seconds == pytest.approx(2 * BATCH * LENGTH)


def test_a_leak_is_found_with_its_rank(ranks):
    def program():
        loop, kept = Loop(), []
        sharded.report(loop.model)
        loop.steps(5)
        healthy, loop = sharded.report(loop.model), Loop()
        sharded.report(loop.model)
        sharded.all_reduce(loop.model, 0)
        loop.steps(5, before=lambda: kept.append(torch.empty(MIB * loop.rank, dtype=torch.uint8, device="sim")))
        return healthy, sharded.report(loop.model)

    for healthy, leaking in ranks.on("sim").run(program):
        assert (healthy.memory_growth, healthy.growing_rank) == (0, None)
        assert (leaking.memory_growth, leaking.growing_rank) == (MIB, 1)
        assert "rank 1 grows by 1.0 MiB" in leaking.advice
        assert healthy.memory_after_forward["gathered"] > 0 and healthy.memory_after_forward["activations"] > 0


@pytest.mark.parametrize("leak", [0, 10 * MIB])
@pytest.mark.parametrize("every", [8, 100])
def test_batches_of_varying_size_are_no_leak_and_do_not_hide_one(leak, every):
    """The last batch's logits take up to 1 GiB at the end of a step, on each of eight ranks."""
    draws, leaks, found = random.Random(0), Leaks(), []
    totals = [
        [
            Totals(step, {}, {}, {"allocated": draws.randrange(1024 * MIB) + step * leak * (rank == 5)})
            for step in range(30 * every + 1)
        ]
        for rank in range(8)
    ]
    for step in range(every, 30 * every + 1, every):
        recent = slice(max(0, step - KEPT_STEPS), step + 1)
        found.append(leaks.find({rank: Window(own[step - every], own[recent]) for rank, own in enumerate(totals)}))
    if leak:
        assert found[-1] == {"memory_growth": pytest.approx(leak, rel=0.2), "growing_rank": 5}
    else:
        assert not any(found)


def test_a_busy_device_is_told_to_recompute_less_only_if_it_recomputes(ranks):
    def program():
        choices = {}, {"recompute": True}, {"param_dtype": torch.bfloat16}
        models = [Loop(**options).model for options in choices]
        times = Times(1.0, {}, {"between": 0, "optimizer": 0}, {}, {}, 0, 0, 0, "model")
        return [advise(sharded.Report(1, 0, 2, {}), model_of(model.module), set(), times) for model in models]

    plain, recomputed, narrow = ranks.on("sim").run(program)[0]
    assert "param_dtype=" in plain and "activation_budget=" in recomputed and "torch.compile" in narrow


def test_what_goes_the_slow_way_is_counted_and_gets_the_advice(ranks):
    class Shuffled(nn.Sequential):
        calls = 0

        def forward(self, tokens):
            self.calls += 1
            hidden = self[0](tokens)
            for at in (1, 2) if self.calls % 2 else (2, 1):
                hidden = self[at](hidden)
            return self[3](hidden)

    def program():
        def read_alone():
            if loop.rank == 0:
                sharded.full(loop.model[3].bias)
            dist.all_reduce(torch.ones(1))

        loop, reports = Loop(), []
        for before, count in (lambda: None, 3), (lambda: loop.model[3].weight.detach().cumsum(0), 2), (read_alone, 1):
            sharded.report(loop.model)
            loop.steps(count, before)
            reports.append(sharded.report(loop.model))
        loop = Loop(Shuffled(*network()))
        loop.warm_up()
        loop.steps(2)
        return *reports, sharded.report(loop.model)

    for healthy, gathering, alone, shuffled in ranks.on("sim").run(program):
        assert healthy.slow_paths["lone_reads"] == healthy.slow_paths["operator_gathers"] == 0
        assert "units=" not in healthy.advice  # Though nothing was foreseen in its first step.
        assert gathering.slow_paths["operator_gathers"] == 2 and "elementwise" in gathering.advice
        assert alone.slow_paths["lone_reads"] >= 1 and "model.join()" in alone.advice
        assert shuffled.slow_paths["plan_misses"] >= 2 and "units=" in shuffled.advice


def test_tokens_and_flops_are_counted_once_a_step_with_two_optimizers_and_accumulation(ranks):
    def program():
        loop = Loop()
        params = list(loop.model.parameters())
        optimizers = torch.optim.SGD(params[:2]), torch.optim.SGD(params[2:])
        sharded.report(loop.model)
        for _ in range(3):
            loop.backward()
            loop.backward()
            with torch.no_grad():
                loop.model(loop.tokens)
            for optimizer in optimizers:
                optimizer.step()
        return sharded.report(loop.model, peak_flops=1e9)

    for report in ranks.on("sim").run(program):
        tokens = 2 * BATCH * LENGTH  # On a rank.
        assert report.steps == 3 and report.tokens_per_second * report.step_seconds == pytest.approx(2 * tokens)
        work = 6 * (BLOCKS * WIDTH * WIDTH + WIDTH * VOCABULARY) * tokens
        assert report.mfu * 1e9 * report.step_seconds == pytest.approx(work)
        assert dict(report) == report.as_dict() and json.dumps(report.as_dict()) and report["mfu"] == report.mfu
        assert report.scalars()["sharded/mfu"] == report.mfu and "of the device's peak" in str(report)


@pytest.mark.parametrize("name", ["llama", "mixture"])
def test_the_flops_of_a_transformers_model_are_those_that_torch_counts(name):
    from torch.utils.flop_counter import FlopCounterMode

    from tests.integrations import hf

    model, tokens = getattr(hf, name)(), torch.ones(2, 8, dtype=torch.long)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.model.layers[0].mlp.requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model(tokens).logits.sum().backward()
    assert flops.of_training(model, 2 * 8, 2 * 8 * 8) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("Tesla V100-PCIE-32GB", 112e12),
        ("NVIDIA GB300", 2500e12),
        ("NVIDIA H20", 148e12),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_devices_peak_is_known_by_its_name(name, peak):
    with mock.patch("torch.cuda.get_device_name", return_value=name):
        assert flops.peak_of(torch.device("cuda", 0)) == peak


def test_it_works_without_ranks_and_refuses_bad_arguments(ranks):
    def program():
        loop = Loop()
        first = sharded.report(loop.model)
        assert first.steps == 0 and first.scalars() == {} and "No optimizer step" in str(first)
        loop.steps(2)
        report = sharded.report(loop.model)
        assert (report.steps, report.slowest_rank, sum(report.waits.values())) == (2, 0, 0)
        with pytest.raises(TypeError, match="an optimizer or None"):
            sharded.report(loop.model, "adam")
        with pytest.raises(ValueError, match="peak_flops="):
            sharded.report(loop.model, peak_flops=0)
        with pytest.raises(ValueError, match="needs a wrapped model"):
            sharded.report(nn.Linear(2, 2))

    ranks.on("gloo").run(program, world=1)


def test_waiting_for_other_ranks_has_a_span_in_the_profiler(ranks):
    def program():
        loop = Loop()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loop.steps(1)
        return "sharded.wait_for_ranks" in {event.name for event in profile.events()}

    assert ranks.on("gloo").run(program) == [True, True]
