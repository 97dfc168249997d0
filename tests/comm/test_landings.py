"""Batches of small units land in wholes that are used again, but never while anything can still see them."""

import itertools
import weakref
from unittest import mock

import pytest
import torch

from sharded.comm import Item, landings
from sharded.layout import Cut
from tests.comm.test_outboxes import connect, finished

SHAPES = [(6, 4), (5, 3), (1,), (7, 2, 2)]


def draw(units, shapes=SHAPES):
    """The same on every rank, and different at every call."""
    return [torch.randn(shape) for shape in shapes * units]


def route_for(exchange, wholes, units, dtype=None):
    items = [Item(Cut.of(whole, exchange.size), dtype or whole.dtype) for whole in wholes]
    each = len(wholes) // units
    return exchange.route(items, [slice(at, at + each) for at in range(0, len(wholes), each)])


def start(exchange, route, wholes, change=lambda rows: rows):
    rows = [change(item.cut.take(whole, exchange.rank)) for item, whole in zip(route.items, wholes, strict=True)]
    return exchange.gather(rows, route)


def run(ranks, program, world=2):
    def connected():
        world, exchange = connect()
        program(exchange)
        world.close("done", orderly=True)

    ranks.run(connected, world=world)


def with_gaps(rows):
    return torch.stack([rows, rows], dim=-1)[..., 0]


def lazily_negated(rows):
    return torch._neg_view(-rows)


@pytest.mark.parametrize("world", [2, 3])
def test_wholes_arrive_in_any_order_however_each_rank_holds_its_rows(ranks, world):
    def program(exchange):
        changes = [lambda rows: rows, with_gaps, lazily_negated, torch.Tensor.double]
        for turn, dtype in itertools.product(range(len(changes)), [torch.float32, torch.bfloat16]):
            sent = [draw(3) for _ in range(3)]
            route = route_for(exchange, sent[0], 3, dtype)
            assert route.shelves
            transfers = [start(exchange, route, one, changes[(turn + exchange.rank) % len(changes)]) for one in sent]
            for at in [2, 0, 1] if exchange.rank else [0, 1, 2]:
                got = finished(transfers[at])
                torch.testing.assert_close(got, [whole.to(dtype) for whole in sent[at]], rtol=0, atol=0)
                assert len({whole.untyped_storage().data_ptr() for whole in got}) == len(got)

    run(ranks, program, world)


def test_a_batch_may_have_more_tensors_than_one_read_can_fill(ranks):
    def program(exchange):
        sent = draw(2, [(3,)] * 1100)
        route = route_for(exchange, sent, 2)
        assert route.shelves
        assert torch.equal(torch.stack(finished(start(exchange, route, sent))), torch.stack(sent))

    run(ranks, program)


def test_what_cannot_land_is_packed(ranks):
    def program(exchange):
        channels_last = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        odd = [
            torch.randn(()),
            torch.randn(0, 2),
            torch.randn(2**18),
            torch.randn(4, dtype=torch.cfloat),
            channels_last,
        ]
        for one in odd:
            sent = [torch.randn(4), one] * 2
            route = route_for(exchange, sent, 2)
            assert not route.shelves
            assert all(map(torch.equal, finished(start(exchange, route, sent)), sent))

    run(ranks, program)


def test_a_landing_is_used_again_and_keeps_nothing_from_its_last_use(ranks):
    def program(exchange):
        route = route_for(exchange, draw(2), 2)
        first = finished(start(exchange, route, draw(2)))
        storages = [weakref.ref(whole.untyped_storage()) for whole in first]
        first[0].t_().requires_grad_()
        first[1].untyped_storage().note = first[1].note = "stale"
        del first
        second = finished(start(exchange, route, sent := draw(2)))
        assert all(whole.untyped_storage() is storage() for whole, storage in zip(second, storages, strict=True))
        assert all(map(torch.equal, second, sent)) and not second[0].requires_grad
        assert not vars(second[1]) and not vars(second[1].untyped_storage())

    run(ranks, program)


# Each way to hold on to a whole, and to read it afterwards.
HOLDS = {
    "tensor": (lambda whole: whole, lambda held: held),
    "view": (lambda whole: whole.t().data, torch.Tensor.t),
    "array": (torch.Tensor.numpy, torch.from_numpy),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held).view(SHAPES[0])),
}


@pytest.mark.parametrize("way", HOLDS)
def test_a_whole_that_is_held_keeps_its_values(ranks, way):
    def program(exchange):
        hold, read = HOLDS[way]
        route = route_for(exchange, sent := draw(2), 2)
        held = hold(finished(start(exchange, route, sent))[0])
        for _ in range(3):
            finished(start(exchange, route, draw(2)))
        assert torch.equal(read(held), sent[0])

    run(ranks, program)


def test_a_landing_whose_memory_was_moved_or_resized_is_not_used_again(ranks):
    def program(exchange):
        route = route_for(exchange, draw(2), 2)
        moves = [torch.Tensor.share_memory_, lambda t: t.resize_(1000), lambda t: t.untyped_storage().resize_(0)]
        for move in moves:
            storage = weakref.ref(move(finished(start(exchange, route, draw(2)))[0]))
            assert all(map(torch.equal, finished(start(exchange, route, sent := draw(2))), sent))
            assert storage() is None

    run(ranks, program)


@pytest.mark.parametrize(("limit", "value"), [("KEPT_BYTES", 3 * 4 * 68), ("KEPT_ON_A_SHELF", 3)])
def test_few_landings_are_kept_and_none_after_a_release_or_without_a_route(ranks, limit, value):
    def program(exchange):
        def gather_and_drop():
            got = finished(start(exchange, route, sent := draw(8)))
            assert all(map(torch.equal, got, sent))
            return [weakref.ref(whole.untyped_storage()) for whole in got]

        route = route_for(exchange, draw(8), 8)
        with mock.patch.object(landings, limit, value):
            storages = gather_and_drop()
        assert sum(storage() is not None for storage in storages) == 3 * len(SHAPES)
        exchange.release_buffers()
        assert not any(storage() is not None for storage in storages)
        storages, route = gather_and_drop(), None
        assert not any(storage() is not None for storage in storages)

    run(ranks, program)
