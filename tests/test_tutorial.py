"""The commands of docs/tutorial.md, in their order, with a tiny model and short samples.

What the page starts with torchrun runs on the pool's two ranks, which have imported transformers already.
"""

import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from sharded import cli
from sharded.checking import loops
from tests.integrations.hf import llama, save_with_tokenizer
from tests.integrations.launched import as_under_torchrun

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text()
TORCHRUN = "torchrun --standalone --nproc-per-node=8 "
SMALLER = {"--steps 200": "--steps 2", "--steps 300": "--steps 3", "step-200": "step-2", "step-300": "step-3"}


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


def start(folder, program, *arguments):
    """Run the `sharded` command or the script in this process, and return what it printed."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if program == "sharded":
                assert cli.main(arguments) == 0
            else:
                with as_under_torchrun(), mock.patch.object(sys, "argv", [program, *arguments]):
                    runpy.run_path(str(ROOT / program), run_name="__main__")
    finally:
        os.chdir(before)
    return output.getvalue()


def start_on_a_rank(folder, line):
    if line != "-m sharded check":
        return start(folder, *shlex.split(line), "--batch=4", "--seq-len=16", "--lr=1e-2")
    with mock.patch.dict(loops.LOOPS, [*loops.LOOPS.items()][:1], clear=True):  # tests/test_check.py runs the rest.
        return start(folder, "sharded", "check", "--no-timing")


@pytest.mark.slow
def test_the_commands_train_resume_and_export_what_an_unbroken_run_does(ranks, tmp_path, monkeypatch):
    save_with_tokenizer(original := llama(max_position_embeddings=4096), tmp_path / "Qwen/Qwen3-8B")
    monkeypatch.chdir(tmp_path)
    commands, printed = blocks("sh"), []
    for large, small in SMALLER.items():
        commands = commands.replace(large, small)
    install, download, write_text, *lines = commands.splitlines()
    assert install.startswith("pip install") and download == "hf download Qwen/Qwen3-8B"
    subprocess.run([sys.executable, *shlex.split(write_text)[1:]], check=True)
    for line in lines:
        if line.startswith(TORCHRUN):
            printed.append(ranks.run(start_on_a_rank, tmp_path, line.removeprefix(TORCHRUN))[0])
        else:
            printed.append(start(tmp_path, *shlex.split(line)))

    planned, checked, trained, resumed, inspected, _ = printed
    assert "peak, in" in planned and " ok " in checked and "All checksums match" in inspected
    assert re.findall(r"step +(\d+)  loss", trained) == ["1", "2"]
    assert resumed.startswith("Resumed from runs/tutorial/checkpoints/step-2\nstep    3")

    unbroken = lines[3].removeprefix(TORCHRUN) + " --out unbroken"
    ranks.run(start_on_a_rank, tmp_path, unbroken)
    expected = load_file("unbroken/checkpoints/step-3/model.safetensors")
    torch.testing.assert_close(
        load_file("runs/tutorial/checkpoints/step-3/model.safetensors"), expected, rtol=0, atol=0
    )

    exec(blocks("python"), names := {})
    tuned, earlier = names["model"].lm_head.weight, load_file("runs/tutorial/model-200/model.safetensors")
    assert torch.equal(tuned, expected["lm_head.weight"].bfloat16())
    moved = [(weight - original.lm_head.weight).norm() for weight in (earlier["lm_head.weight"], tuned)]
    assert 0.01 < moved[0] < moved[1]
