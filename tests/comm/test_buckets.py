"""The data path, with tensors on both sides of the size from which they get a bucket of their own."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded.comm import GatherItem, ReduceItem, Transfer
from sharded.coordinator import default_coordinator
from sharded.layout import Bucket, Cut
from sharded.tensor import Placement
from tests import simulator

BACKENDS = ("gloo", "collectives", "sim", "sim-hosts")
SHAPES = [(1025, 512), (1200, 450), (1, 200_000), (7, 3), (1,), (), (0, 2), (6, 2), (), (3, 0)]
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def wholes_of(rank, dtype=F64):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in SHAPES]


def placement():
    coordinator = default_coordinator()
    coordinator.together("test")
    return Placement.of(coordinator, torch.empty(0).device)


def gather(here, items, shards):
    return here.coordinator.run(here.gather(tuple(items), shards))


def reduce(here, items, wholes):
    buckets = here.reduce_for(tuple(items))
    return buckets.rows(buckets.as_stored(here.coordinator.run(buckets.average(list(wholes)))))


@pytest.mark.parametrize(("backend", "world"), [("gloo", 1), ("gloo", 2), *((name, 3) for name in BACKENDS)])
@pytest.mark.parametrize(("given_as", "summed"), [(F64, F64), (BF16, F32), (F16, F32)])
def test_gather_and_reduce_move_large_small_uneven_and_empty_tensors(ranks, world, given_as, summed):
    def program():
        here, mine = placement(), wholes_of(dist.get_rank(), given_as)
        cuts = [Cut.of(whole, world) for whole in mine]
        terms = zip(*(wholes_of(rank, given_as) for rank in range(world)), strict=True)
        means = [sum(one.to(summed) for one in ones) / world for ones in terms]
        rows = reduce(here, [ReduceItem(cut, given_as, summed, summed) for cut in cuts], mine)
        own = [cut.take(mean, here.rank) for cut, mean in zip(cuts, means, strict=True)]
        torch.testing.assert_close(rows, own)
        torch.testing.assert_close(mine, wholes_of(here.rank, given_as), rtol=0, atol=0)
        assert all(one.data_ptr() % 16 == 0 for one in rows if one.dim())
        wholes = gather(here, [GatherItem(cut, summed, BF16) for cut in cuts], own)
        torch.testing.assert_close(wholes, [mean.bfloat16() for mean in means], rtol=0, atol=0)
        assert len({id(whole.untyped_storage()) for whole in wholes}) == len(wholes)

    ranks.run(program, world=world)


@pytest.mark.parametrize("backend", ["gloo", "sim"])
@pytest.mark.parametrize("types", ["bfloat16 bfloat16", "bfloat16 float16", "float64 float64", "none bfloat16"])
def test_gradients_of_any_types_are_summed_in_the_type_of_the_reduce(ranks, types):
    def gradients(rank):
        drawn = zip(types.split(), wholes_of(rank)[3::4], strict=True)
        return [None if name == "none" else whole.to(getattr(torch, name)) for name, whole in drawn]

    def program():
        here, cuts = placement(), [Cut(shape, 2) for shape in SHAPES[3::4]]
        reduced = reduce(here, [ReduceItem(cut, F32, F32, F32) for cut in cuts], gradients(here.rank))
        for rows, cut, one, other in zip(reduced, cuts, gradients(0), gradients(1), strict=True):
            mean = torch.zeros(cut.shape) if one is None else (one.float() + other.float()) / 2
            torch.testing.assert_close(rows, cut.take(mean, here.rank), rtol=0, atol=0)

    ranks.run(program, world=2)


@pytest.mark.every_backend
def test_large_tensors_of_several_types_and_layouts_are_cast_as_they_travel_together(ranks):
    c64, c128 = torch.complex64, torch.complex128
    forms = [  # Shape, the tensor's type, the type that it travels in, and what is done to it.
        ((1025, 512), F16, F32, torch.clone),
        ((1026, 512), F16, F32, lambda x: x.T.contiguous().T),
        ((1, 600_000), F16, F32, torch.clone),
        ((1026, 512), F16, F64, torch.clone),
        ((1026, 512), F32, F32, torch.clone),
        ((1026, 512), F64, F64, lambda x: torch.complex(x, -x).conj().imag),
        ((1026, 512), c64, c128, lambda x: (x * 1j).conj()),
        ((130, 64, 8, 8), F32, F64, lambda x: x.contiguous(memory_format=torch.channels_last)),
        ((1026, 512), F32, F32, lambda x: torch._efficientzerotensor(x.shape, device=x.device)),
        ((7, 3), F16, F32, torch.clone),
    ]

    def tensors_of(rank):
        torch.manual_seed(rank)
        return [change(torch.randn(shape).to(dtype)) for shape, dtype, _, change in forms]

    def program():
        here, mine = placement(), tensors_of(dist.get_rank())
        cuts, types = [Cut.of(tensor, 2) for tensor in mine], [form[2] for form in forms]
        first, second = (
            [torch.zeros(()) + t.to(kind) for t, kind in zip(tensors_of(r), types, strict=True)] for r in (0, 1)
        )
        means = [cut.take((one + other) / 2, here.rank) for cut, one, other in zip(cuts, first, second, strict=True)]
        items = [ReduceItem(cut, kind, kind, kind) for cut, kind in zip(cuts, types, strict=True)]
        torch.testing.assert_close(reduce(here, items, mine), means, rtol=0, atol=0)

        shards = [cut.take(one, here.rank) for cut, one in zip(cuts, tensors_of(0), strict=True)]
        items = [GatherItem(cut, shard.dtype, kind) for cut, shard, kind in zip(cuts, shards, types, strict=True)]
        torch.testing.assert_close(gather(here, items, shards), first, rtol=0, atol=0)

    ranks.run(program, world=2)


@pytest.mark.parametrize(("backend", "buckets"), [("sim", 2), ("sim-hosts", 1)])
def test_narrow_gradients_are_exchanged_as_they_are(ranks, buckets):
    expected = ["all_to_all of BFloat16"] * buckets

    def program():
        here, wholes = placement(), [torch.ones(1024, 1024, dtype=BF16), torch.ones(16, dtype=BF16)]
        packed = weakref.ref(wholes[1])
        buckets = here.reduce_for(tuple(ReduceItem(Cut.of(whole, 2), BF16, F32, F32, BF16) for whole in wholes))
        transfer = Transfer(buckets.average(wholes))
        issued = simulator.unwaited_collectives()
        assert packed() is None
        transfer.advance(60)
        return issued

    assert ranks.run(program) == [expected] * 2


def test_on_one_host_the_sum_of_bfloat16_gradients_is_that_of_float32(ranks):
    def program():
        here, whole = placement(), torch.full((6,), [256.0, 1.0, 2.0**-7][dist.get_rank()], dtype=BF16)
        return reduce(here, [ReduceItem(Cut.of(whole, 3), BF16, F32, F32)], [whole])[0]

    for rows in ranks.on("sim").run(program, world=3):
        torch.testing.assert_close(rows, torch.full((2,), 257 + 2.0**-7) / 3, rtol=0, atol=0)


def test_units_of_the_same_shapes_share_the_arithmetic_of_their_buckets():
    with mock.patch.object(Bucket, "of", wraps=Bucket.of) as worked_out:
        here = placement()
        for _ in range(3):
            gather(here, [GatherItem(Cut((4, 4), 1), F32, BF16)], [torch.ones(4, 4)])
    assert worked_out.call_count == 1


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9))), st.integers(2, 9), st.sampled_from([1, 2, 4, 8, 16]))
def test_members_of_a_bucket_begin_on_16_byte_bounds_and_do_not_overlap(shapes, size, itemsize):
    cuts = [Cut(shape, size) for shape in shapes]
    bucket = Bucket.of(cuts, itemsize)
    ends = [*bucket.offsets[1:], bucket.piece]
    for cut, offset, end, span in zip(cuts, bucket.offsets, ends, bucket.member_spans, strict=False):
        assert offset * itemsize % 16 == 0 and 0 <= (end - offset - cut.piece) * itemsize < 16
        assert (sum(bucket.spans[:span]), bucket.spans[span]) == (offset, cut.piece)
    assert bucket.piece * itemsize % 16 == 0
