"""`sharded plan` across nodes, held against two real nodes of two ranks."""

import contextlib

import pytest
import torch
from torch import nn

import sharded
from benchmarks.memory import peak_tensor_bytes
from tests.planning.test_advice import planned

JOB = "tests.nodes.test_planning:blocks --input 64 --param-dtype bf16 --micro-batches 3"


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4)))


def real_step(options):
    others = peak_tensor_bytes(lambda: None)
    model = sharded.ShardedModule(blocks(), param_dtype=torch.bfloat16, **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        for left in reversed(range(3)):
            with model.no_sync(replicas_only=True) if left else contextlib.nullcontext():
                model(torch.zeros(1, 64)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    before, peak, after = sharded.stats(model), peak_tensor_bytes(step) - others, sharded.stats(model)
    return peak, [getattr(after, name) - getattr(before, name) for name in ("bytes_within_nodes", "bytes_across_nodes")]


@pytest.mark.parametrize("options", [{}, {"node_cache": 2**20}, {"node_cache": 100_000}], ids=str)
def test_it_gives_the_peak_and_the_bytes_within_and_across_nodes(ranks, capsys, monkeypatch, options):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    flags = "".join(f" --{name.replace('_', '-')} {value}" for name, value in options.items())
    plan = planned(capsys, f"{JOB} -w 4 --backend gloo{flags}")
    peak, sent = ranks.on("gloo-nodes").run(real_step, options, world=4)[0]
    assert plan["device"]["peak"] == pytest.approx(peak, rel=0.05)
    assert list(plan["sent"].values()) == sent


def test_replicas_send_their_float32_rows_round_a_ring_once_a_step(capsys):
    plan = planned(capsys, f"{JOB} -w 16 --shard-size 8")
    assert plan["sent"]["across nodes"] == plan["moved"]["replicas"] == plan["device"]["most"]["weights"]


def test_the_memory_of_the_all_to_alls_does_not_grow_past_16_nodes(capsys):
    small, large, largest = (planned(capsys, f"{JOB} -w {8 * nodes}")["all_to_all"] for nodes in (2, 16, 128))
    assert small < large == largest < 2 * 2**30


def test_the_advice_names_a_cache_that_fits_and_crosses_once(capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    plan = planned(capsys, f"{JOB} -w 4 --backend gloo --capacity 2MiB")
    advice = plan["advice"]["across"]
    assert "node_cache=" in advice["line"] and advice["peak"] <= 2 * 2**20
    assert advice["across"] < plan["sent"]["across nodes"] / 4
