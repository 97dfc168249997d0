"""The benchmarks compare like with like, and count rightly. Nothing here judges a time."""

import dataclasses
import json
import math
import subprocess
import sys

import pytest
import torch

from benchmarks import launch, optimizer, step
from benchmarks.measure import measure
from benchmarks.memory import peak_tensor_bytes
from benchmarks.systems import SET_UP
from benchmarks.workloads import SYSTEMS, WORKLOADS

CPU = torch.device("cpu")


def run_module(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], cwd=launch.ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def result(seconds=(1.0,), losses=(3.0, 2.0), **peaks):
    return {"seconds": seconds, "losses": losses, "peaks": peaks, "ranks": 2}


def test_every_named_system_has_a_set_up():
    assert set(SYSTEMS) == set(SET_UP)


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.ranks == 2])
def test_all_systems_give_the_same_losses(ranks, name):
    workload = WORKLOADS[name].tiny()
    arguments = (CPU, dataclasses.asdict(workload))
    runs = {system: ranks.run(measure, *arguments, system, count_tensors=False)[:1] for system in workload.systems}
    assert step.loss_mismatches(workload, runs) == []


@pytest.mark.parametrize("losses", [(3.0, 2.001), (3.0, math.nan)])
def test_a_run_whose_losses_differ_fails(monkeypatch, losses):
    runs = {"floor": [result(losses=(3.0, 9.0))], "ddp": [result()], "fsdp2": [result(), result(losses=losses)]}
    runs["floor"][0]["device"] = "CPU"
    monkeypatch.setattr(step, "run", lambda *_: runs)
    with pytest.raises(SystemExit, match=r"did not do the same work.*\ngpt: fsdp2 gave .* but ddp gave [^\n]*$"):
        step.main([])


def test_figures_are_medians_over_rounds_set_against_the_floor_and_fsdp2():
    rounds = [result((1.5, 1.5, 9.0), tensor_bytes=7), result((2.0,)), result((4.0,))]
    figures = step.summarize(WORKLOADS["gpt"], {"floor": [result()], "fsdp2": [result((3.0,))], "sharded-3": rounds})
    assert figures["sharded-3"] == {
        "seconds": {"median": 2.0, "low": 1.5, "high": 4.0},
        "overhead_seconds": 1.0,
        "speed_over_fsdp2": 1.5,
        "tokens_per_second": 256.0,
        "tensor_bytes": 7,
    }


def test_each_round_runs_every_system_and_starts_with_another():
    assert "".join(name for _, name in launch.interleave("abc", 3)) == "abcbcacab"


def test_the_peak_counts_views_once_and_follows_frees_and_resizes():
    kept = torch.zeros(1 << 20, dtype=torch.uint8)

    def work():
        kept.untyped_storage().resize_(0)
        for _ in range(3):
            torch.zeros(4 << 20, dtype=torch.uint8).view(2, -1)

    idle = peak_tensor_bytes(lambda: None)
    assert peak_tensor_bytes(work) - idle == 3 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bert", "no workload bert"),
        ("bfloat16 --systems ddp", "ddp cannot run the workload bfloat16"),
        ("lora --layers 3", "has a pretrained model"),
        ("--rounds 0", "from 1 up"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(capsys, arguments, message):
    with pytest.raises(SystemExit):
        step.main(arguments.split())
    assert message in capsys.readouterr().err


def test_a_failed_rank_ends_the_launch_with_its_output():
    with pytest.raises(SystemExit, match=r"(?s)TypeError.*math:sqrt ended with status 1"):
        launch.launch("math:sqrt", 1, "cpu")


def test_step_runs_under_torchrun_and_reports_once(tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"]
    options = ["--tiny", "--device=cpu", "--rounds=1", "--systems", "sharded-3", "ddp", "--json", tmp_path / "out.json"]
    output = run_module(*torchrun, "benchmarks.step", *options)
    figures = json.loads((tmp_path / "out.json").read_text())["workloads"]["gpt"]["systems"]
    assert output.count("| sharded-3 ") == 1
    assert 0 < figures["sharded-3"]["tensor_bytes"] < figures["ddp"]["tensor_bytes"] < figures["ddp"]["resident_bytes"]


def test_host_reports_each_world_size_and_the_growth(tmp_path):
    run_module("benchmarks.host", "--layers=1", "--rounds=1", "--steps=1", "--json", tmp_path / "out.json")
    figures = json.loads((tmp_path / "out.json").read_text())
    assert [row["world_size"] for row in figures["added"] if row["system"] == "sharded"] == [8, 1024]
    assert all(row["large"]["bookkeeping_bytes"] > row["small"]["bookkeeping_bytes"] for row in figures["growth"][1:])


@pytest.mark.parametrize("kind", optimizer.KINDS)
def test_shards_and_dtensors_take_the_same_optimizer_steps(ranks, kind):
    runs = {(kind, name): ranks.run(optimizer.measure, CPU, name, kind, 3, 2)[:1] for name in optimizer.SYSTEMS}
    losses = runs[kind, "dtensor"][0]["losses"]
    assert losses[-1] < losses[0]
    assert runs[kind, "sharded"][0]["losses"] == pytest.approx(losses, rel=1e-5)
    assert optimizer.show(optimizer.summarize(runs)[-1])["both / DTensor's"] == "1.00"
