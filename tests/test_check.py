"""`sharded check`."""

import contextlib
import io
from unittest import mock

import pytest
import torch

from sharded import cli
from sharded.checking import loops, timing
from sharded.comm import reduce, transports
from tests.jobs.torchrun import HANG_SECONDS, Torchrun


def table(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return {name: (result, status) for name, result, status in rows[2:]}


def check(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return cli.main(["check", "--no-timing", *arguments]), table(output.getvalue())


@pytest.mark.slow
def test_under_torchrun_it_prints_one_table_of_results_times_and_versions(tmp_path):
    with Torchrun(tmp_path / "log", "check", module="sharded") as job:
        assert job.status(HANG_SECONDS) == 0
    rows = table(job.output)
    assert job.output.count("| sharded check") == 1
    assert {rows[name][1] for name in (*loops.LOOPS, "last loss")} == {"ok"}
    assert "2 ranks" in rows["job"][0] and "torch" in rows["versions"][0] and float(rows["speed / FSDP2's"][0]) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_it_passes_on_a_device_and_leaves_no_file(ranks, tmp_path, world):
    def program():
        torch.set_default_device(None)
        return check("--folder", str(tmp_path))

    (status, rows), *others = ranks.run(program, world=world)
    assert status == 0 and {rows[name][1] for name in loops.LOOPS} == {"ok"}, rows
    assert "are free for tensors" in rows["device memory"][0]
    assert others == [(0, {})] * (world - 1) and not list(tmp_path.iterdir())


def test_a_reduce_that_is_wrong_on_one_rank_fails_the_check_on_all(ranks):
    def program():
        real = transports.PointToPoint.reduce

        def wrong(self, *arguments):
            waits, mean = real(self, *arguments)
            return waits, lambda: mean().mul_(1 + self.rank / 2)

        with mock.patch.object(transports.PointToPoint, "reduce", wrong):
            return check()

    (status, rows), (other, _) = ranks.on("gloo").run(program)
    assert status == other == 1
    assert {rows[name][1] for name in loops.LOOPS if name != "a mesh"} == {"FAILED"}  # There each rank holds all rows.


def test_a_wrong_reduce_of_large_weights_alone_fails_the_check(ranks):
    def program():
        real = reduce.OwnBuckets.start

        def wrong(self, wholes):
            return real(self, [None if whole is None else whole * 2 for whole in wholes])

        only = {name: loop for name, loop in loops.LOOPS.items() if name.startswith(("stage 3", "large"))}
        with mock.patch.object(reduce.OwnBuckets, "start", wrong), mock.patch.object(loops, "LOOPS", only):
            return check()

    status, rows = ranks.on("sim").run(program)[0]
    assert status == 1 and rows["large weights"][1] == rows["large weights, mixed"][1] == "FAILED"


def test_an_error_is_in_the_table(ranks):
    def program():
        with mock.patch("sharded.save", side_effect=OSError("no space\nleft")):
            return check()

    status, rows = ranks.run(program)[0]
    assert status == 1 and rows["save and load"] == ("OSError: no space left", "FAILED")


def test_on_several_nodes_it_times_the_node_cache_and_replicas_beside_fsdp2(ranks):
    def program():
        tiny = timing.Workload(loops.SHAPE._replace(layers=1), 8, torch.float32, 1)
        with (
            mock.patch.multiple(timing, workload_for=lambda device: tiny, ROUNDS=1, WARMUP=1),
            mock.patch.object(loops, "LOOPS", {"a node cache": loops.LOOPS["a node cache"]}),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            return cli.main(["check"]), table(output.getvalue())

    status, rows = ranks.on("gloo-nodes").run(program, world=4)[0]
    timed = ["default options", "node_cache", "shard_size=2", "FSDP2, a copy in each node"]
    assert status == 0 and all("tokens/s" in rows[name][0] and rows[name][1] == "ok" for name in timed), rows
