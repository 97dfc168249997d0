"""The data path, with tensors on both sides of the size at which they are packed."""

import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from benchmarks import fakes
from sharded import torch_internals
from sharded.comm import Item
from sharded.comm.pool import ANCHOR_BYTES, HEAP_BYTES, POOLED_BYTES, Pool
from sharded.layout import Cut
from sharded.runtime import default_engine

SHAPES = [(1025, 1024), (1200, 900), (1, 400_000), (7, 3), (1,), (), (0, 2), (6, 2)]


def wholes_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in SHAPES]


@pytest.mark.parametrize("backend", ["gloo", "sockets", "collectives"])
@pytest.mark.parametrize("world", [1, 2, 3])
def test_gather_and_reduce_move_large_small_uneven_and_empty_tensors(ranks, world):
    def program():
        engine, rank = default_engine(), dist.get_rank()
        engine.together("test")
        exchange = engine.placement(torch.device("cpu")).exchange
        mine = wholes_of(rank)
        items = [Item(Cut.of(whole, world), whole.dtype) for whole in mine]

        def finished(transfer):
            transfer.wait(60)
            return transfer.finish()

        means = [sum(terms) / world for terms in zip(*map(wholes_of, range(world)), strict=True)]
        rows = finished(exchange.reduce(mine, exchange.route(items)))
        torch.testing.assert_close(rows, [item.cut.take(mean, rank) for item, mean in zip(items, means, strict=True)])
        torch.testing.assert_close(mine, wholes_of(rank), rtol=0, atol=0)
        halves = exchange.route([item._replace(dtype=torch.bfloat16) for item in items])
        torch.testing.assert_close(finished(exchange.gather(rows, halves)), [mean.bfloat16() for mean in means])

    ranks.run(program, world=world)


@pytest.mark.parametrize("backend", ["gloo", "collectives"])
@pytest.mark.parametrize("world", [2, 3])
def test_small_shards_that_are_joined_by_the_shape_of_their_rows_come_back_in_order(ranks, world):
    def program():
        engine, rank = default_engine(), dist.get_rank()
        engine.together("test")
        exchange = engine.placement(torch.device("cpu")).exchange
        shapes = [(6, 5), (12,), (6, 1, 3, 3), (18, 5), (6, 4, 1, 1), (6,), (12, 1, 3, 3), (6, 2)]
        generator = torch.Generator().manual_seed(0)
        wholes = [torch.randn(shape, generator=generator) for shape in shapes]
        items = [Item(Cut.of(whole, world), whole.dtype) for whole in wholes]
        route = exchange.route(items)
        assert [len(pack.stacks) for pack in route.packs] == [5]
        transfer = exchange.gather(
            [item.cut.take(whole, rank) for item, whole in zip(items, wholes, strict=True)], route
        )
        transfer.wait(60)
        torch.testing.assert_close(transfer.finish(), wholes, rtol=0, atol=0)

    ranks.run(program, world=world)


@pytest.mark.parametrize("types", ["bfloat16 bfloat16", "bfloat16 float16", "float64 float64", "none bfloat16"])
def test_packed_gradients_of_any_types_are_summed_in_the_type_of_the_reduce(ranks, types):
    def gradients(rank):
        drawn = zip(types.split(), wholes_of(rank)[3::4], strict=True)
        return [None if name == "none" else whole.to(getattr(torch, name)) for name, whole in drawn]

    def program():
        engine, rank = default_engine(), dist.get_rank()
        engine.together("test")
        exchange, cuts = engine.placement(torch.device("cpu")).exchange, [Cut(shape, 2) for shape in SHAPES[3::4]]
        transfer = exchange.reduce(gradients(rank), exchange.route([Item(cut, torch.float32) for cut in cuts]))
        transfer.wait(60)
        for rows, cut, one, other in zip(transfer.finish(), cuts, gradients(0), gradients(1), strict=True):
            mean = torch.zeros(cut.shape) if one is None else (one.float() + other.float()) / 2
            torch.testing.assert_close(rows, cut.take(mean, rank), rtol=0, atol=0)

    ranks.run(program, world=2)


@pytest.mark.every_backend
def test_large_tensors_of_several_types_and_layouts_are_cast_as_they_travel_together(ranks):
    f16, f32, f64, c64, c128 = torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128
    forms = [  # Shape, the tensor's type, the type that it travels in, and what is done to it.
        ((1025, 1024), f16, f32, torch.clone),
        ((1026, 1024), f16, f32, lambda x: x.T.contiguous().T),
        ((1, 600_000), f16, f32, torch.clone),
        ((1026, 1024), f16, f64, torch.clone),
        ((1026, 1024), f32, f32, torch.clone),
        ((1026, 1024), f32, f64, lambda x: torch.complex(x, -x).conj().imag),
        ((1026, 1024), c64, c128, lambda x: (x * 1j).conj()),
        ((129, 64, 8, 8), f32, f64, lambda x: x.contiguous(memory_format=torch.channels_last)),
        ((7, 3), f16, f32, torch.clone),
    ]

    def tensors_of(rank):
        torch.manual_seed(rank)
        return [change(torch.randn(shape).to(dtype)) for shape, dtype, _, change in forms]

    def program():
        engine, rank, mine = default_engine(), dist.get_rank(), tensors_of(dist.get_rank())
        engine.together("test")
        exchange = engine.placement(mine[0].device).exchange
        items = [Item(Cut.of(tensor, 2), form[2]) for tensor, form in zip(mine, forms, strict=True)]
        route = exchange.route(items)
        assert len(route.large) == len(forms) - 1

        first, second = ([one.to(item.dtype) for one, item in zip(tensors_of(r), items, strict=True)] for r in (0, 1))
        transfer = exchange.reduce(mine, route)
        transfer.wait(60)
        means = [item.cut.take((one + other) / 2, rank) for item, one, other in zip(items, first, second, strict=True)]
        torch.testing.assert_close(transfer.finish(), means, rtol=0, atol=0)

        transfer = exchange.gather(
            [item.cut.take(one, rank) for item, one in zip(items, tensors_of(0), strict=True)], route
        )
        transfer.wait(60)
        torch.testing.assert_close(transfer.finish(), first, rtol=0, atol=0)

    ranks.run(program, world=2)


def test_on_collectives_more_large_tensors_take_no_more_copies_or_divisions():
    class Counting(torch_internals.DispatchMode):
        def __init__(self):
            super().__init__()
            self.calls = Counter()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "copy" in func.__name__ or "div" in func.__name__:
                self.calls[func.__name__] += 1
            return func(*args, **(kwargs or {}))

    def calls_for(count):
        exchange, cut = default_engine().placement(torch.device("cpu")).exchange, Cut((1024, 1024), 2)
        values = [torch.ones(cut.local_shape(0)) for _ in range(count)]
        with Counting() as counting:
            for start, dtype in (exchange.gather, torch.bfloat16), (exchange.reduce, torch.float32):
                transfer = start(values, exchange.route([Item(cut, dtype)] * count))
                transfer.wait(60)
                values = transfer.finish()
        return counting.calls

    with fakes.group(2):  # Gloo's collectives make copies of their own.
        few, many = calls_for(2), calls_for(5)
    assert few == many
    assert many.total() == 3


def test_of_the_buffers_that_it_does_not_reuse_the_pool_holds_at_most_one():
    pool = Pool(torch.device("cpu"))
    buffers = [pool.make(size, torch.uint8).fill_(7) for size in [ANCHOR_BYTES] * 8 + [HEAP_BYTES + 1]]
    assert all(buffer.eq(7).all() for buffer in buffers)
    storages = [weakref.ref(buffer.untyped_storage()) for buffer in buffers]
    del buffers
    assert sum(storage().nbytes() for storage in storages if storage() is not None) <= ANCHOR_BYTES
    pool.clear()
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("hold", [lambda buffer: buffer[5:].detach(), torch.Tensor.untyped_storage, torch.Tensor.numpy])
def test_a_buffer_is_used_again_only_when_nothing_refers_to_it(hold):
    pool = Pool(torch.device("cpu"))
    pool.spare_bytes = 4 * POOLED_BYTES
    first = pool.take(POOLED_BYTES, torch.uint8)
    address, holder = first.data_ptr(), hold(first)
    del first
    second = pool.take(POOLED_BYTES, torch.uint8)
    assert second.data_ptr() != address
    del holder
    assert pool.take(POOLED_BYTES // 4, torch.float32).data_ptr() == address
