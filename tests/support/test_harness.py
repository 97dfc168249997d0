"""The harness is the judge of everything else, so it has tests of its own."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import faults
from tests.support.context import differences, play
from tests.support.memory import LiveBytes
from tests.support.pool import RankFailure


def sum_of_ranks(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


def wait_for_ever():
    threading.Event().wait()


def test_ranks_share_a_group_and_answer_in_order(ranks):
    assert ranks.run(sum_of_ranks, 10, world=3) == [(0, 33), (1, 33), (2, 33)]


def test_ranks_are_reused_until_one_fails(ranks):
    before = ranks.run(os.getpid)
    assert ranks.run(os.getpid) == before
    with pytest.raises(RankFailure, match=r"(?s)rank 1 raised.*data loader broke.*rank 0 returned"):
        ranks.run(lambda: dist.get_rank() == 1 and faults.throw())
    assert not set(ranks.run(os.getpid)) & set(before)


def test_a_hang_fails_with_the_stack_of_every_rank(ranks):
    ranks.run(lambda: wait_for_ever.__name__)  # The ranks are up, and have imported this file.
    with pytest.raises(RankFailure, match=r"(?s)rank 0 hangs.*wait_for_ever.*rank 1 hangs.*wait_for_ever"):
        ranks.run(wait_for_ever, timeout=0.5)


def test_the_backend_reaches_the_ranks(ranks):
    def transport():
        return os.environ.get("SHARDED_TRANSPORT")

    assert ranks.run(transport) == [None, None]
    assert ranks.on("collectives").run(transport) == ["collectives"] * 2


def test_throwaway_ranks_tell_how_each_ended(ranks):
    def end():
        dist.barrier()
        return [lambda: "done", faults.throw, faults.kill, faults.leave, faults.stop][dist.get_rank()]()

    done, threw, killed, left, stopped = ranks.run_throwaway(end, world=5, faulty=[4])
    assert done.value == "done"
    assert isinstance(threw.error, OSError)
    assert (killed.exitcode, left.exitcode) == (-signal.SIGKILL, 0)
    assert not stopped.answered


def test_the_plain_side_counts_a_missing_gradient_as_zero_and_keeps_none(ranks):
    def loop(ctx):
        model = ctx.wrap(nn.ParameterDict({name: torch.ones(1) for name in ("all", "first", "none")}))
        loss = model.module["all"].sum() * (ctx.rank + 1)
        ctx.backward(loss + model.module["first"].sum() if ctx.rank == 0 else loss)

    for result in ranks.run(play, loop, None, {}):
        assert result["model 0"]["gradients"] == {"all": 1.5, "first": 0.5, "none": None}


def test_the_plain_side_treats_buffers_and_gradients_as_ddp_does(ranks):
    def loop(ctx, wrap):
        model = wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        for _ in range(2):
            ctx.backward(model.train()(ctx.randn(4, 3)).pow(3).sum())
            with torch.no_grad():
                ctx.record(model.eval()(ctx.randn(4, 3)), model(ctx.randn(4, 3)))
        return [p.grad for p in model.parameters()], list(model.buffers())

    plain = ranks.run(play, lambda ctx: loop(ctx, ctx.wrap), None, {})
    ddp = ranks.run(play, lambda ctx: loop(ctx, nn.parallel.DistributedDataParallel), None, {})
    assert differences([{**result, "model 0": 0} for result in plain], [{**r, "model 0": 0} for r in ddp], 1e-10) == []


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.tensor(1 + 1e-8, dtype=torch.float64), torch.tensor(1.0, dtype=torch.float64)),
        (torch.zeros(2), None),
        (torch.zeros(2), torch.zeros(2).double()),
        (torch.zeros(1), torch.zeros(())),
        (float("nan"), float("nan")),
        ([1], [1, 1]),
        ({"a": 1}, {"b": 1}),
    ],
)
def test_the_comparison_sees_a_difference(actual, expected):
    assert len(differences({"x": [actual]}, {"x": [expected]}, 1e-10)) == 1


def test_live_bytes_follow_storage_that_only_the_graph_holds():
    old = torch.ones(1000, requires_grad=True)
    with LiveBytes() as memory:
        view = old[:10]
        assert memory.now == 0
        loss = old.exp().sum()
        assert memory.now == 4004
    del loss, view
    assert (memory.now, memory.peak) == (0, 4004)
