"""The benchmarks compare like with like, and count rightly. Nothing here judges a time."""

import dataclasses
import importlib.util
import json
import math
import os
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks import budget, experts, launch, link, nodes, page, sections, step, trainers, turns
from benchmarks.figures import loss_mismatches, render, summarize
from benchmarks.measure import build, measure
from benchmarks.memory import peak_tensor_bytes
from benchmarks.systems import SET_UP
from benchmarks.workloads import DEEPSPEED, SYSTEMS, WORKLOADS

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("name", WORKLOADS)
def test_all_systems_give_the_same_losses(ranks, name):
    workload = WORKLOADS[name].tiny()
    arguments = (CPU, dataclasses.asdict(workload))
    systems = [system for system in workload.systems if system not in DEEPSPEED]
    runs = {system: ranks.run(measure, *arguments, system, count_tensors=False)[:1] for system in systems}
    assert loss_mismatches(workload, runs) == []


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_deepspeed_gives_the_same_losses():
    # On fresh ranks, since it patches torch.
    step.main(["--tiny", "--device=cpu", "--rounds=1", "--steps=4", "--systems", "ddp", *DEEPSPEED])


def test_without_deepspeed_one_line_says_that_it_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    _, workloads = step.parse_arguments(["gpt", "deep"])
    assert not any(set(DEEPSPEED) & set(workload.systems) for workload in workloads.values())
    assert capsys.readouterr().out == "Left out, since DeepSpeed is not installed: deepspeed-2, deepspeed-3.\n"


@pytest.mark.parametrize("losses", [(3.0, 2.001), (3.0, math.nan)])
def test_a_run_whose_losses_differ_fails(monkeypatch, losses):
    runs = {"floor": [result(losses=(3.0, 9.0))] * 2, "ddp": [result()] * 2, "fsdp2": [result(), result(losses=losses)]}
    runs["floor"][0]["device"] = "CPU"
    monkeypatch.setattr(step, "run", lambda *_: runs)
    with pytest.raises(SystemExit, match=r"did not do the same work.*\ngpt: fsdp2 gave .* but ddp gave [^\n]*$"):
        step.main([])


def test_figures_are_medians_over_rounds_set_against_the_floor_and_fsdp2():
    rounds = [result((1.5, 1.5, 9.0), tensor_bytes=7), result((2.0,)), result((4.0,))]
    fsdp2 = [result((3.0,)), result((2.5,)), result((4.0,))]
    figures = summarize(WORKLOADS["gpt"], {"floor": [result()] * 3, "fsdp2": fsdp2, "sharded-3": rounds})
    assert figures["sharded-3"] == {
        "seconds": {"median": 2.0, "low": 1.5, "high": 4.0},
        "fastest_seconds": 1.5,
        "overhead_seconds": 1.0,
        "overhead_over_fsdp2": 0.5,
        "speed_over_fsdp2": 1.5,
        "speed_by_round": {"median": 1.25, "low": 1.0, "high": 2.0},
        "tokens_per_second": 256.0,
        "tensor_bytes": 7,
    }


def test_the_memory_bound_has_the_state_the_activations_and_the_two_largest_units(ranks):
    workload = dataclasses.replace(WORKLOADS["gpt"].tiny(), layers=3)
    one, two = (
        ranks.run(measure, CPU, dataclasses.asdict(dataclasses.replace(workload, rows=rows)), "sharded-3", True)[0]
        for rows in (4, 8)
    )
    module = build(workload, CPU).module
    assert one["bound"]["state"] == 4 * sum(parameter.nbytes for parameter in module.parameters()) // 2
    assert one["bound"]["units"] >= 4 * sum(parameter.nbytes for parameter in module.blocks[0].parameters())
    assert two["bound"]["activations"] == pytest.approx(2 * one["bound"]["activations"], rel=0.02)
    assert "times the bound of" in render({"systems": summarize(workload, {"sharded-3": [one]})})


@pytest.fixture
def namespaces():
    """Skips the test where no slow link can be made, and lists what is left of those that the test makes."""
    try:
        with link.slow(1000):
            pass
    except link.Unavailable as reason:
        pytest.skip(str(reason))

    def listed():
        lines = subprocess.check_output(["ip", "netns", "list"], text=True).splitlines()
        return [line for line in lines if line.startswith(f"sharded-{os.getpid()}-")]

    return listed


def test_on_two_real_nodes_the_link_carries_each_byte_once_a_step(namespaces, tmp_path):
    figures = tmp_path / "out.json"
    nodes.main(["--width=128", "--steps=1", "--rounds=1", "--systems", "sharded-3-cache", f"--json={figures}"])
    (run,) = json.loads(figures.read_text())["nodes"]["sharded-3-cache"]
    assert 3 <= run["crossing"] < 3.3  # Half of the weights to each of two ranks, and half of the sums, in two bytes.
    assert namespaces() == []


def test_a_link_goes_with_its_processes_after_a_failure(namespaces):
    before = set(psutil.Process().children())
    with pytest.raises(ZeroDivisionError), link.slow(1000):
        assert len(namespaces()) == 2
        raise ZeroDivisionError
    assert namespaces() == [] and set(psutil.Process().children()) <= before


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("user", "missing"), [(1000, "root"), (0, "the commands ip")])
def test_the_benchmark_of_two_nodes_names_what_it_lacks(monkeypatch, user, missing):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=f"cannot run here: it needs {missing}"):
        nodes.main([])


def test_the_page_keeps_the_sections_that_were_not_run_or_that_failed(monkeypatch, tmp_path):
    old = ["## Many small layers\n\nold deep\n", "## Checkpoints\n\nold checkpoints\n"]
    (tmp_path / "performance.md").write_text("\n".join(["# Performance\n", *old, "## Dropped\n\nold notes\n"]))
    monkeypatch.setattr(page, "DOCS", tmp_path)
    monkeypatch.setattr(page, "run", lambda command, _: None if "checkpoint" in command else "new")
    monkeypatch.setattr(page.report, "machine", lambda: {"cores": 3, "processor": "X", "torch": "9", "python": "8"})
    with pytest.raises(SystemExit, match="stay as they were: checkpoint"):
        page.main(["checkpoint", "generate", "--rounds=7"])
    method = f"`python -m benchmarks.{sections.SECTIONS['generate'].command} --rounds 7`"
    new = f"## Generation\n\n{method}\non 3 cores of an X, with torch 9 and Python 8.\n\nnew\n"
    text = (tmp_path / "performance.md").read_text()
    assert text.endswith("\n".join([old[0], new, old[1]]))
    assert text.count("cores of") == 1  # This machine is not claimed for the sections that stayed.


def test_the_trainers_benchmark_runs_both_systems_to_the_same_gradients(tmp_path):
    trainers.main(["--layers=1", "--width=16", "--steps=1", "--rounds=1", f"--json={tmp_path / 'out.json'}"])
    for systems in json.loads((tmp_path / "out.json").read_text())["results"].values():
        ours, theirs = (runs[0]["norms"] for runs in systems.values())
        assert ours == pytest.approx(theirs, rel=1e-4) and min(ours) > 0


def test_the_budget_benchmark_runs_its_systems_to_the_same_losses_and_plots_them(tmp_path):
    budget.main(["--tiny", "--rounds=1", "--budgets=1", f"--plot={tmp_path / 'budget.svg'}"])
    assert "sharded, 1 MiB" in (tmp_path / "budget.svg").read_text()


def test_the_bytes_that_fsdp2_moves_for_a_mixture_are_those_of_its_weights(tmp_path):
    experts.main(["--layers=2", f"--json={tmp_path / 'out.json'}"])
    moved = json.loads((tmp_path / "out.json").read_text())["moved"]
    layer, ends = 1_451_270_144, 2 * 32000 * 4096 + 4096
    assert moved["fsdp2"] == (8 * 2 * layer + 6 * ends) * 7 // 8
    assert moved["sharded-experts"] < 0.1 * moved["fsdp2"] < moved["sharded-3"] < moved["fsdp2"]


def test_every_workload_has_a_section_whose_command_is_accepted():
    commands = [one.command.split() for one in (*sections.SECTIONS.values(), *sections.GPU_SECTIONS.values())]
    used = {name for program, *words in commands if program == "step" for name in step.parse_arguments(words)[1]}
    assert used == set(WORKLOADS)


def test_the_gpu_page_names_its_gpu_and_is_refused_without_one(monkeypatch, tmp_path, capsys):
    def run(command, _):
        program, *arguments = command.split()
        return " ".join(step.parse_arguments(arguments)[1]) if program == "benchmarks.step" else "new"

    monkeypatch.setattr(page, "DOCS", tmp_path)
    monkeypatch.setattr(page, "run", run)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit):
        page.main(["--gpu"])
    assert "finds no GPU" in capsys.readouterr().err
    monkeypatch.setattr(page.report, "gpu_name", lambda: "Some GPU")
    page.main(["--gpu"])
    assert [path.name for path in tmp_path.iterdir()] == ["performance-gpu.md"]
    text = (tmp_path / "performance-gpu.md").read_text()
    assert "on one Some GPU" in text and text.count("\n## ") == len(sections.GPU_SECTIONS)


@pytest.mark.parametrize("name", ["gpt", "bfloat16", "generate"])
def test_systems_on_fake_ranks_still_give_the_same_losses(ranks, name):
    (workload,) = step.parse_arguments([name, "--tiny", "--fake-ranks=8", "--steps=4"])[1].values()
    arguments = (CPU, dataclasses.asdict(workload))
    runs = {
        system: [ranks.run_throwaway(measure, *arguments, system, False, world=1)[0].value]
        for system in ("floor", "sharded-3", "fsdp2")
    }
    assert loss_mismatches(workload, runs) == []
    assert runs["sharded-3"][0]["ranks"] == 8 and runs["sharded-3"][0]["losses"] != runs["floor"][0]["losses"]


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
        ("lora --systems deepspeed-3", "deepspeed-3 cannot run the workload lora"),
        ("--fake-ranks 8 --ranks 2", "runs in one process"),
        ("--fake-ranks 8 --systems ddp", "ddp cannot run the workload gpt on fake ranks"),
        ("--rounds 0", "from 1 up"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(capsys, arguments, message):
    with pytest.raises(SystemExit):
        step.main(arguments.split())
    assert message in capsys.readouterr().err


def log_turns(device, name, path):
    for _ in range(3):
        turns.next_turn()
        with open(path, "a") as log:
            log.write(name)
    return name


def test_measurements_that_are_alive_together_take_turns(tmp_path):
    calls = [{"name": name, "path": str(tmp_path / "log")} for name in "ab"]
    assert launch.launch_together("tests.test_benchmarks:log_turns", 1, "cpu", calls) == ["a", "b"]
    assert (tmp_path / "log").read_text() == "ababab"


def test_a_failed_rank_ends_the_launch_with_its_output():
    with pytest.raises(SystemExit, match=r"(?s)TypeError.*math:sqrt ended with status 1"):
        launch.launch("math:sqrt", 1, "cpu")


def test_a_launch_ends_its_ranks_before_the_machine_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr(launch, "SPARE_BYTES", psutil.virtual_memory().total + 1)
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match=r"Stopped 2 ranks, .* memory left\. .* smaller --together"):
        launch.launch("builtins:str", 2, "cpu")
    assert set(psutil.Process().children()) <= before


def test_step_runs_under_torchrun_and_reports_once(tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"]
    options = ["--tiny", "--device=cpu", "--rounds=1", "--systems", "sharded-3", "ddp", "--json", tmp_path / "out.json"]
    output = run_module(*torchrun, "benchmarks.step", *options)
    figures = json.loads((tmp_path / "out.json").read_text())["workloads"]["gpt"]["systems"]
    assert output.count("| sharded-3 ") == 1
    assert 0 < figures["sharded-3"]["tensor_bytes"] < figures["ddp"]["tensor_bytes"] < figures["ddp"]["resident_bytes"]
