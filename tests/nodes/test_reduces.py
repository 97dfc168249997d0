"""Reduces across nodes, with two ranks on each of two unless a test lays them out in another way."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sharded
from benchmarks import rounding
from sharded.comm import ReduceItem, nccl, route
from sharded.layout import Cut
from sharded.runtime import model_of
from tests import simulator
from tests.comm.test_buckets import BF16, F16, F32, placement, reduce
from tests.scenarios.models import batch, loss_of, sgd, wrap

SHAPES = [(64, 24), (12, 5), (7, 3), (1,), (), (0, 2), (32,), (2, 40, 30), (8, 4, 3, 2)]


def wholes_of(rank, dtype):
    generator = torch.Generator().manual_seed(rank)
    *wholes, last = [torch.randn(shape, generator=generator).to(dtype) for shape in SHAPES]
    return [wholes[0].T.contiguous().T, *wholes[1:], last.contiguous(memory_format=torch.channels_last)]


@contextlib.contextmanager
def on_nodes(nodes):
    """A new group of all ranks, in which rank r is on `nodes[r]`."""
    with mock.patch.dict(os.environ, GROUP_RANK=nodes[dist.get_rank()]):
        yield dist.new_group()


@pytest.mark.parametrize("backend", ["gloo-nodes", "sim-nodes"])
def test_a_nodes_mean_is_rounded_once_and_only_in_bfloat16(ranks):
    def program():
        here = placement()
        for dtype, across in (BF16, BF16), (BF16, None), (F16, None):
            mine, by_rank = wholes_of(here.rank, dtype), [wholes_of(rank, dtype) for rank in range(4)]
            cuts = [Cut.of(whole, 4) for whole in mine]
            rows = reduce(here, [ReduceItem(cut, dtype, F32, F32, across) for cut in cuts], mine)
            for own, cut, terms in zip(rows, cuts, zip(*by_rank, strict=True), strict=True):
                means = [(first.float() + second.float()) / 2 for first, second in (terms[:2], terms[2:])]
                first, second = (mean.to(across if across and cut.shape else F32).float() for mean in means)
                torch.testing.assert_close(own, cut.take((first + second) / 2, here.rank), rtol=1e-6, atol=1e-7)

    ranks.run(program, world=4)


def test_the_benchmark_of_rounding_has_the_librarys_arithmetic(ranks):
    def program():
        here, by_rank = placement(), torch.stack([wholes_of(rank, BF16)[0] for rank in range(4)])
        cut = Cut.of(by_rank[0], 4)
        (rows,) = reduce(here, [ReduceItem(cut, BF16, F32, F32, BF16)], [by_rank[here.rank]])
        assert rows.equal(cut.take(rounding.in_two_stages(by_rank, ranks_a_node=2), here.rank))

    ranks.on("sim-nodes").run(program, world=4)


@pytest.mark.parametrize("backend", ["sim-nodes"])
def test_only_bfloat16_crosses_by_default_and_float32_on_request(ranks):
    def reduces(**options):
        model = sharded.ShardedModule(nn.Linear(8, 8), **{"param_dtype": BF16} | options)
        loss = model(torch.full((2, 8), 1.0 + dist.get_rank())).square().sum()
        with simulator.watch() as seen:
            loss.backward()
        kinds = [one.partition(" in group")[0] for one in seen.collectives if "all_gather" not in one]
        return kinds, sharded.full(model.weight.grad)

    def program():
        found = []
        for options in {}, {"reduce_dtype": F32}, {"param_dtype": F16}, {"param_dtype": None}:
            torch.manual_seed(0)
            found.append(reduces(**options))
        with simulator.without_peer_access(), on_nodes("aabb") as group:
            torch.manual_seed(0)
            found.append(reduces(process_group=group))
        assert found[0][1].equal(found[-1][1])
        return [collectives for collectives, _ in found]

    narrow, ring = "all_to_all of BFloat16", "reduce_scatter (sum) of Float"
    expected = [[narrow, narrow], [narrow, ring], ["all_to_all of Half", ring], [ring], [ring, narrow]]
    assert ranks.run(program, world=4) == [expected] * 4


@pytest.mark.parametrize(
    ("nodes", "options", "hops"),
    [
        ("aabb", {}, [2, 2, 1]),
        ("abcd", {}, [1, 2, 2]),
        ("abab", {}, None),
        ("aaab", {}, None),
        ("abcd", {"shard_size": 2}, [1, 2, 1]),
        ("aabc", {"shard_size": 2}, None),  # One copy lies on one node, and the other on two.
    ],
    ids=str,
)
def test_nodes_of_any_sizes_and_order_give_the_plain_result(ranks, nodes, options, hops):
    def loop(ctx):
        with on_nodes(nodes) as group, mock.patch.object(route, "MAX_NEAR_NODES", 2):
            model = wrap(ctx, process_group=group, node_cache="1MiB", **options)
        optimizer = sgd(model)
        for _ in range(2):
            optimizer.zero_grad()
            with model.no_sync(**{} if ctx.plain else {"replicas_only": True}):
                ctx.backward(loss_of(model(batch(ctx))))
            ctx.backward(loss_of(model(batch(ctx))))
            optimizer.step()
        if not ctx.plain:
            found = model_of(model.module).placement.route.hops
            assert (found and list(map(len, found))) == hops
            narrow = sharded.ShardedModule(nn.Linear(8, 8).float(), process_group=group, param_dtype=BF16, **options)
            narrow(torch.full((1, 8), 1.0 + ctx.rank, dtype=F32)).sum().backward()
            assert sharded.full(narrow.weight.grad).equal(torch.full((8, 8), 2.5, dtype=F32))

    ranks.on("sim-nodes").assert_same_as_plain(loop, worlds=[4], stages=[3])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(2, 130), st.integers(1, 4), st.data())
def test_the_hops_cover_all_ranks_and_an_all_to_all_has_few_peers(nodes, width, data):
    holders = tuple(range(nodes * width))
    hosts = [holder // width for holder in holders]

    def hops(rank):
        return route.find_route(holders, hosts, rank, False).hops

    own = hops(data.draw(st.sampled_from(holders)))
    reached = [rank for far in own.far for near in hops(far).near for rank in hops(near).node]
    assert reached == list(holders)
    assert nccl.all_to_all_bytes([hosts[rank] for rank in own.near]) <= 2**30


def test_shard_size_gives_replicas_without_a_mesh(ranks):
    def loop(ctx):
        model = wrap(ctx, shard_size=2)
        ctx.backward(loss_of(model(batch(ctx))))
        sgd(model).step()
        if not ctx.plain:
            assert model.stem.weight.rows == [range(14), range(14, 28)][ctx.rank % 2]

    ranks.on("sim-nodes").assert_same_as_plain(loop, worlds=[4], stages=[3])


def test_a_shard_size_that_will_not_do_is_refused_before_any_rank_waits(ranks):
    def program():
        if dist.get_rank():
            return
        module = nn.Linear(2, 2)
        for size, message in (3, "does not divide the 4 ranks. Pass one of 1, 2, 4"), (0, "number"), (2.0, "number"):
            with pytest.raises(ValueError, match=message):
                sharded.ShardedModule(module, shard_size=size)
        assert type(module.weight) is nn.Parameter

    ranks.on("gloo-nodes").run(program, world=4)
