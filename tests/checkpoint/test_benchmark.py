"""The checkpoint benchmark runs, and each of its systems loads what it saved."""

import json
from unittest import mock

import torch

from benchmarks import checkpoint
from tests.checkpoint.common import names_in


def test_the_benchmark_reports_every_system_and_leaves_no_file(ranks, tmp_path, capsys):
    def measure(**arguments):
        with mock.patch.object(checkpoint, "WIDTH", 8):
            return checkpoint.measure(torch.device("cpu"), **arguments)

    def on_the_pool(function, world, device, **arguments):
        return ranks.run(measure, world=world, **arguments)[0]

    options = ["--megabytes", "1", "--rounds", "1", "--saves", "1", "--folder", str(tmp_path)]
    with mock.patch.object(checkpoint, "launch", on_the_pool):
        checkpoint.main([*options, "--json", str(tmp_path / "figures.json")])
    rows = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert [row["system"] for row in rows] == list(checkpoint.SYSTEMS)
    assert all(row["save_seconds"]["median"] >= row["stall_seconds"]["median"] > 0 for row in rows)
    assert "| fsdp2-full" in capsys.readouterr().out and names_in(tmp_path) == ["figures.json"]
