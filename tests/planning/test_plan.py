"""`sharded plan`, held against real ranks."""

import contextlib
import io
import json

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import sharded
from benchmarks.plan import CASES, DEVICE_CASES, forecast, measure, write_model
from sharded import cli

HERE = "tests.planning.test_plan"
BYTES = 4 * 4 * (16 * 16 + 16)


def stack():
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))


def frozen():
    return stack().requires_grad_(False)


def large_head():
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(5)), nn.Linear(16, 48, bias=False))


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


class Detached(Branching):
    def forward(self, x):
        return x


def run(capsys, command):
    status = cli.main(["plan", *command.split()])
    return status, *capsys.readouterr()


def planned(capsys, options=""):
    status, out, err = run(capsys, f"{HERE}:stack --input 16 -w 8 --json {options}")
    assert status == 0, err
    return json.loads(out)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(None, name := str(tmp_path_factory.mktemp("llama")), tiny=True)
    return name


@pytest.mark.filterwarnings("error::sharded.optim.OptimizerWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "planned"), [("gloo", "gloo"), ("strict", "nccl")])
def test_the_plan_is_within_a_twentieth_of_a_real_run_and_moves_the_same_bytes(ranks, folder, name, planned):
    real, plan = ranks.run(measure, torch.device("cpu"), folder, name)[0], forecast(folder, name, planned)
    assert plan["peak"] == pytest.approx(real["peak"], rel=0.05)
    assert plan["moved"] == real["moved"]


def test_a_large_head_is_counted_with_the_blocks_that_hide_its_gather(capsys):
    _, out, _ = run(capsys, f"{HERE}:large_head --input 16 -w 8 --json")
    block = 4 * 16 * 16
    # Three blocks and the head. Each is gathered into a bucket, and the running one has been copied out of it.
    assert 6 * block <= json.loads(out)["device"]["most"]["gathered"] <= 7 * block


@pytest.mark.parametrize("name", DEVICE_CASES)
def test_the_plan_of_offloaded_activations_is_within_a_twentieth_of_a_run_on_the_device(ranks, folder, name):
    real = ranks.on("sim").run(lambda: measure(torch.get_default_device(), folder, name))[0]
    with sdpa_kernel(SDPBackend.MATH):  # The simulated device has no other.
        assert forecast(folder, name, "nccl") == pytest.approx(real, rel=0.05)


@pytest.mark.filterwarnings("error:.*gathers whole tensors")
def test_each_kind_of_state_is_a_ranks_share(capsys):
    found = planned(capsys)
    assert (found["parameters"], found["units"]) == (BYTES // 4, 4)
    assert found["device"]["most"]["weights"] == BYTES // 8
    assert found["device"]["most"]["optimizer"] == 2 * BYTES // 8 + 8 * 4  # And a count of steps for each tensor.
    assert found["device"]["peak"] == sum(found["device"]["at_peak"].values())
    assert found["moved"]["reduces"] == BYTES * 7 // 8


def test_options_change_the_plan_as_they_would_the_job(capsys):
    assert planned(capsys, "--stage 2 --param-dtype bf16")["moved"]["gathers"] == BYTES // 2 * 7 // 8
    assert planned(capsys, "--trainable 3.*")["moved"]["reduces"] == BYTES // 4 * 7 // 8
    assert planned(capsys, "--micro-batches 2")["moved"]["reduces"] == 2 * BYTES * 7 // 8
    for whole in "--no-sync", "--stage 2":  # As the trainers accumulate.
        assert planned(capsys, f"--micro-batches 2 {whole}")["device"]["most"]["gradients"] >= BYTES
    found = planned(capsys, "--replicas 2 --offload --optimizer sgd-momentum --dtype float64")
    assert found["device"]["most"]["weights"] == found["device"]["most"]["optimizer"] == 0
    assert found["host"]["most"]["weights"] == found["moved"]["replicas"] == 2 * BYTES // 4


def test_a_hugging_face_config_gives_a_table_a_verdict_and_a_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    status, out, _ = run(capsys, f"{tmp_path} -w 1024 --recompute --capacity 1GiB --plot {tmp_path}/step.svg")
    assert status == 3
    assert "2,470,486,016 parameters" in out
    assert "It does not fit in 1.00 GiB" in out
    assert "gathered" in (tmp_path / "step.svg").read_text()
    status, _, err = run(capsys, f"{tmp_path}/step.svg -w 2")
    assert (status, "is no Hugging Face config" in err) == (1, True)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{HERE}:absent", "cannot be imported"),
        ("builtins:dict", "returned a dict"),
        (f"{HERE}:stack", "Give the shape of one sample"),
        (f"{HERE}:stack --input 16 --replicas 3", "do not split into 3 replicas"),
        (f"{HERE}:stack --input 16 -w 100000", "too large to plan"),
        (f"{HERE}:stack --input 16 -w 65 --backend gloo", "at most 64"),
        (f"{HERE}:stack --input 16 --micro-batches 1000", "at most 64 micro-batches"),
        (f"{HERE}:stack --input 16 --memory-budget 1", "Pass at least"),
        (f"{HERE}:stack --input 16 --param-dtype int8", "Pass a floating-point type"),
        (f"{HERE}:stack --input 16 --dtype int64", "only accepts floating point"),
        (f"{HERE}:stack --input 15", "does not run on these inputs"),
        (f"{HERE}:stack --input 16 --4bit", "Pass --lora RANK too"),
        (f"{HERE}:stack --input 16 --lora 2 --4bit", "for a model of transformers"),
        (f"{HERE}:stack --input 16 --experts", "finds none of transformers'"),
        (f"{HERE}:frozen --input 16", "no parameter to train"),
        (f"{HERE}:Branching --input 16", "depends on the values of a tensor"),
        (f"{HERE}:Detached --input 16", "no tensor with a gradient"),
    ],
)
def test_what_cannot_be_planned_is_explained(capsys, command, words):
    status, out, err = run(capsys, f"-w 2 {command}")
    assert (status, out) == (1, "")
    assert words in err
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("option", ["-b 0", "--dtype wide", "--capacity lots", "--input 3,4"])
def test_bad_usage_says_what_is_needed(capsys, option):
    with pytest.raises(SystemExit):
        run(capsys, f"{HERE}:stack -w 2 {option}")
    assert "needs a" in capsys.readouterr().err


def test_a_plan_is_refused_inside_a_job(ranks):
    def program():
        with contextlib.redirect_stderr(io.StringIO()) as said:
            assert cli.main(["plan", f"{HERE}:stack", "--input", "16", "-w", "2"]) == 1
        assert "outside the training job" in said.getvalue()
        assert sharded.summary(sharded.ShardedModule(stack())).world_size == 2

    ranks.run(program)
