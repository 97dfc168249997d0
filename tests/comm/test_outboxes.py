"""Ranks on one host send through shared memory, and through sockets wherever they cannot."""

import contextlib
import os
import resource
import socket
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from sharded.comm import Item, Late, World, outboxes, pages
from sharded.comm.exchange import Exchange
from sharded.comm.transports import OneHost, PointToPoint
from sharded.layout import Cut
from tests.support import faults

CPU = torch.device("cpu")


def connect():
    world = World(dist.group.WORLD)
    world.connect(set(), 60, lambda: None, lambda: None)
    return world, Exchange(world.transport(CPU, 60))


def start_gather(exchange, wholes):
    items = [Item(Cut.of(whole, exchange.size), whole.dtype) for whole in wholes]
    rows = [item.cut.take(whole, exchange.rank) for item, whole in zip(items, wholes, strict=True)]
    return exchange.gather(rows, exchange.route(items))


def finished(transfer):
    transfer.wait(60)
    return transfer.finish()


def numbers(count, start=0):
    return torch.arange(start, start + count, dtype=torch.float32)


def outbox_bytes(exchange):
    return os.fstat(exchange.transport.outboxes._file.fileno()).st_blocks * 512


@pytest.mark.parametrize("world", [2, 3])
def test_transfers_arrive_whole_in_whatever_order_each_rank_waits_for_them(ranks, world):
    def program():
        world, exchange = connect()
        assert type(exchange.transport) is OneHost
        for round in range(3):
            sent = [[numbers(300_001, round + at), numbers(5, at)] for at in range(6)]
            transfers = [start_gather(exchange, wholes) for wholes in sent]
            for at in torch.randperm(6, generator=torch.Generator().manual_seed(exchange.rank + round)).tolist():
                assert all(map(torch.equal, finished(transfers[at]), sent[at]))
        world.close("done", orderly=True)

    ranks.run(program, world=world)


def test_what_is_past_the_room_in_the_outbox_arrives_too_and_takes_none(ranks):
    def program():
        with mock.patch.object(outboxes, "SHARED_BYTES", 2**21):
            world, exchange = connect()
            for step in range(8):
                sent = [numbers(count, step) for count in (400_000, 2_000_000, 200_000, 9)]
                assert all(map(torch.equal, finished(start_gather(exchange, sent)), sent))
        assert 0 < outbox_bytes(exchange) <= 2 * 2**20
        world.close("done", orderly=True)

    ranks.run(program)


@pytest.mark.parametrize(("stage", "units"), [(2, 2), (3, 4)])
def test_the_outbox_stays_within_a_few_units_however_far_one_rank_lags(ranks, stage, units):
    def program():
        layers = [nn.Linear(1024, 1024, bias=False) for _ in range(10)]
        for layer in layers if dist.get_rank() else ():
            layer.register_forward_hook(lambda *_: time.sleep(0.01))
            layer.register_full_backward_hook(lambda *_: time.sleep(0.01))
        group = dist.new_group()
        model = sharded.ShardedModule(nn.Sequential(*layers), stage=stage, process_group=group)
        for _ in range(3):
            model(torch.ones(1, 1024, requires_grad=True)).sum().backward()
        used = outbox_bytes(layers[0].weight.placement.exchange)
        dist.barrier()
        dist.destroy_process_group(group)
        return used

    assert 0 < max(ranks.run(program)) <= units * 2 * 2**20


def failing(owner, name):
    return mock.patch.object(owner, name, side_effect=OSError("refused"))


def c_library(**functions):
    return mock.patch.object(pages, "_libc", return_value=SimpleNamespace(**functions))


@contextlib.contextmanager
def small_files():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


OBSTACLES = {
    "asked": lambda: mock.patch.dict(os.environ, SHARDED_TRANSPORT="sockets"),
    "old C library": c_library,
    "no memory file": lambda: c_library(memfd_create=lambda name, flags: -1),
    "file size limit": small_files,
    "another user": lambda: mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1),
    "no descriptor passes": lambda: failing(socket, "recv_fds"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
@pytest.mark.parametrize("hindered", [0, 1, 2])
def test_all_ranks_use_sockets_if_one_cannot_share_memory(ranks, obstacle, hindered):
    def program():
        with OBSTACLES[obstacle]() if dist.get_rank() == hindered else contextlib.nullcontext():
            before = len(psutil.Process().net_connections("unix"))
            world, exchange = connect()
        assert type(exchange.transport) is PointToPoint
        assert len(psutil.Process().net_connections("unix")) <= before
        assert torch.equal(finished(start_gather(exchange, [numbers(7)]))[0], numbers(7))
        world.close("done", orderly=True)

    ranks.run(program, world=3)


def test_a_python_without_memfd_create_shares_memory_too(ranks):
    def program():
        with mock.patch.dict(vars(os)):
            vars(os).pop("memfd_create", None)
            world, exchange = connect()
        assert type(exchange.transport) is OneHost
        assert not os.get_inheritable(exchange.transport.outboxes._file.fileno())
        world.close("done", orderly=True)

    ranks.run(program)


def test_an_unknown_transport_is_refused(ranks):
    def program():
        with mock.patch.dict(os.environ, SHARDED_TRANSPORT="socket"), pytest.raises(ValueError, match="sockets or"):
            connect()

    assert [outcome.error for outcome in ranks.run_throwaway(program)] == [None, None]


@pytest.mark.parametrize(("fault", "timeout"), [(faults.kill, 60), (faults.stop, 0.2)])
def test_a_wait_for_a_missing_rank_fails_after_giving_what_it_had_sent(ranks, fault, timeout):
    def program():
        _, exchange = connect()
        first = start_gather(exchange, [numbers(8)])
        if exchange.rank:
            fault()
        with pytest.raises(Late):
            start_gather(exchange, [numbers(8)]).wait(timeout)
        return finished(first)[0].tolist()

    assert ranks.run_throwaway(program, faulty=[1], timeout=30)[0].value == numbers(8).tolist()
