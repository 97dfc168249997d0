"""Whole jobs through the launchers. `benchmarks.unedited` has more."""

import os
import socket
import subprocess
import sys

import pytest

from benchmarks import unedited

pytestmark = pytest.mark.slow


def test_a_script_saves_the_same_weights_under_torchrun_and_under_srun(tmp_path):
    found = unedited.compare("language", tmp_path)
    assert (found["status"], found["status under run"], found["state, %"]) == (0, 0, 50)
    assert found["difference"] <= unedited.TOLERANCE

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, "-m", "sharded", "run", "--stage=2", unedited.SCRIPTS / "language.py", "--out", tmp_path]
    variables = os.environ | slurm | {"OMP_NUM_THREADS": "1"}
    tasks = [subprocess.Popen(command, env=variables | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    try:
        assert [task.wait(unedited.PATIENCE_SECONDS) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    plain = tmp_path / "language/plain/checkpoint.pt"
    assert unedited.difference(tmp_path / "checkpoint.pt", plain) <= unedited.TOLERANCE
