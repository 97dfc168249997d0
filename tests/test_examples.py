"""The examples, run as their first lines say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import require_simulator

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parent.parent
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def run(example, *arguments, launcher=(), status=0):
    command = [sys.executable, *launcher, ROOT / "examples" / example, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def losses_in(output):
    return [float(loss) for loss in re.findall(r"  loss (\S+)", output)]


def test_the_demo_learns_saves_samples_and_resumes_at_another_world_size(tmp_path):
    first = run("demo.py", "--steps=10", "--out", tmp_path, launcher=TORCHRUN)
    losses = losses_in(first)
    held, whole = map(float, re.search(r"(\S+) MB on rank zero, (\S+) MB unsharded", first).groups())
    assert losses[-1] < losses[0] - 1
    assert held == pytest.approx(whole / 2, rel=0.02)
    assert "in a plain process:\n\nThe class " in first

    second = run("demo.py", "--steps=1", "--out", tmp_path)
    assert "after step 10" in second and "step   11/11" in second
    assert losses_in(second)[0] < losses[0] - 1


@pytest.mark.parametrize("offload", [[], ["--offload"]], ids=["on the device", "offloaded"])
def test_a_pretrained_model_in_bfloat16_follows_the_plain_one_on_the_simulated_device(tmp_path, offload):
    """It downloads distilbert/distilgpt2. A race would make the job fail."""
    require_simulator()
    options = ["--dtype=bfloat16", "--steps=3", "--batch=2", "--length=8", "--out", tmp_path, "--compare", *offload]
    losses = losses_in(run("finetune_hf.py", *options, launcher=[*TORCHRUN, "-m", "tests.simulator"]))
    assert len(losses) == 6 and losses[:3] == pytest.approx(losses[3:], abs=1e-5)


def test_long_context_gives_the_losses_of_one_rank():
    def losses(**options):
        return losses_in(run("long_context.py", "--steps=3", "--context=32", **options))

    alone = losses()
    assert alone[2] < alone[0] and losses(launcher=TORCHRUN) == pytest.approx(alone, abs=2e-3)


def test_sampling_before_the_demo_says_what_to_run(tmp_path):
    assert "Run `make demo` first" in run("sample.py", tmp_path, status=2)
