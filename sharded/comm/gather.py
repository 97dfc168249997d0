"""Making wholes out of every rank's rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm.offload import CopyStream
from sharded.comm.transfer import Stages, Wait
from sharded.comm.transports import Transport
from sharded.layout import Bucket, Cut

# Torch's kernel for copying a list of tensors lacks some of the other types.
_CAST_TOGETHER = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Rows that need no cast are copied as integers of their size. CUDA's kernel for lists takes even equal floats through
# float32, which turns all NaNs into one, and so damages 4-bit weights whose bytes are stored as bfloat16.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class GatherItem(NamedTuple):
    cut: Cut
    stored: torch.dtype  # Of the shard.
    dtype: torch.dtype  # Of the whole. The cast comes before the collective.


class Gather:
    """Gathers one list of shards, again and again. All buckets and views are worked out here, once.

    For each pair of types, one kernel casts all rows into this rank's piece of their buckets, and one more takes the
    shared bucket apart. Every whole has a storage of its own, so one that the user keeps holds on to no other.
    """

    def __init__(self, transport: Transport, items: Sequence[GatherItem], ranks_a_hop: int = 1) -> None:
        """A collective's fixed cost is mostly its hops between nodes, which a ring makes once in `ranks_a_hop` ranks.

        So across nodes, tensors with smaller pieces are worth a bucket of their own, which saves taking them apart.
        """
        own_bucket_bytes = transport.own_bucket_bytes // ranks_a_hop
        self._transport, self._items = transport, items
        by_types: dict[tuple[torch.dtype, torch.dtype], dict[int, Cut]] = {}
        for at, (cut, stored, dtype) in enumerate(items):
            by_types.setdefault((stored, dtype), {})[at] = cut
        self._groups = [_Group(transport, cuts, *types, own_bucket_bytes) for types, cuts in by_types.items()]
        order = [at for group in self._groups for at in group.positions]
        # For each item, where its whole is among those of all groups.
        self._in_order = sorted(range(len(order)), key=lambda place: order[place])

    def run(self, shards: Sequence[Tensor], copy_stream: CopyStream | None = None) -> Stages[list[Tensor]]:
        """Gather the wholes, in the order of the items.

        The rows are copied in the first stage, so the shards may be changed right after it. Offloaded shards may be
        changed only after `copy_stream.synchronize()`.

        In a world of one, wholes that need no cast are aliases of their shards.
        """
        if self._transport.size == 1 and copy_stream is None and all(map(_is_whole_already, shards, self._items)):
            yield ()
            return [shard.data for shard in shards]
        buffers = [list(map(group.new_empty, group.sizes)) for group in self._groups]
        start = functools.partial(self._start, shards, buffers)
        yield start() if copy_stream is None else copy_stream.upload(start)
        wholes: list[Tensor] = []
        for group, group_buffers in zip(self._groups, buffers, strict=True):
            wholes += group.wholes(group_buffers)
        return [wholes[place] for place in self._in_order]

    def _start(self, shards: Sequence[Tensor], buffers: list[list[Tensor]]) -> list[Wait]:
        buckets: list[Tensor] = []
        for group, group_buffers in zip(self._groups, buffers, strict=True):
            group.copy_in(shards, group_buffers)
            buckets += group_buffers[group.unsent :]
        return self._transport.gather(buckets) if buckets else []


def _is_whole_already(shard: Tensor, item: GatherItem) -> bool:
    return shard.dtype is item.dtype and shard.stride() == item.cut.strides and not shard.storage_offset()


class _Group:
    """The items of one pair of types.

    Its buffers are, in order: one for each item that needs no collective, one for each large item, and the bucket that
    the small items share. `positions`, and each list with an entry for each item, are in that order too.
    """

    def __init__(
        self, transport: Transport, cuts: dict[int, Cut], stored: torch.dtype, dtype: torch.dtype, own_bucket_bytes: int
    ) -> None:
        rank, size = transport.rank, transport.size
        unsent, large, small = [], [], []
        for at, cut in cuts.items():
            if size == 1 or not cut.shape or not cut.numel:
                unsent.append(at)
            elif cut.piece * dtype.itemsize >= own_bucket_bytes:
                large.append(at)
            else:
                small.append(at)
        self.positions, self.unsent = [*unsent, *large, *small], len(unsent)
        self._bucket = bucket = Bucket.of([cuts[at] for at in small], dtype.itemsize)
        self.sizes = [cuts[at].numel for at in unsent] + [cuts[at].piece * size for at in large]  # Of the buffers.
        own_buffers = len(self.sizes)
        self._buffer_of = list(range(own_buffers)) + [own_buffers for _ in small]
        if small:
            self.sizes.append(bucket.piece * size)

        # The view of each whole on its storage.
        ordered = [cuts[at] for at in self.positions]
        self._shapes, self._strides = [cut.shape for cut in ordered], [cut.gathered_strides for cut in ordered]
        self._reordered = [(at, cut) for at, cut in enumerate(ordered) if cut.channels_last and cut.depth > 1]
        self._size, self._span_shapes = size, [(size, span) for span in bucket.spans]

        # The view of this rank's rows in each item's buffer.
        self._own_shapes = [cut.local_shape(rank) for cut in ordered]
        self._own_strides = [cut.local_strides for cut in ordered]
        self._own_offsets = [0] * len(unsent) + [rank * cuts[at].piece for at in large]
        self._own_offsets += [rank * bucket.piece + offset for offset in bucket.offsets]

        self._as_integers = _INTEGERS.get(dtype.itemsize) if stored is dtype and not dtype.is_complex else None
        self._copies_in_one_kernel = self._as_integers is not None or {stored, dtype} <= _CAST_TOGETHER
        self._non_blocking = transport.device.type != "cpu"
        self.new_empty = torch.empty(0, dtype=dtype, device=transport.device).new_empty

    def copy_in(self, shards: Sequence[Tensor], buffers: list[Tensor]) -> None:
        sources = [shards[at] for at in self.positions]
        if self._as_integers is not None:
            buffers = [buffer.view(self._as_integers) for buffer in buffers]
            sources = [source.resolve_neg().view(self._as_integers) for source in sources]
        bases = [buffers[number] for number in self._buffer_of]
        targets = list(map(Tensor.as_strided, bases, self._own_shapes, self._own_strides, self._own_offsets))
        if self._copies_in_one_kernel:
            torch_internals.foreach_copy(targets, sources, self._non_blocking)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, self._non_blocking)

    def wholes(self, buffers: list[Tensor]) -> list[Tensor]:
        if self._span_shapes:  # Take the shared bucket apart, into a storage for each of its items.
            spans = list(map(self.new_empty, self._span_shapes))  # Only the form with `out` is a single kernel.
            torch.split_with_sizes_copy(buffers[-1].view(self._size, -1), self._bucket.spans, dim=1, out=spans)
            buffers = buffers[:-1] + [spans[number] for number in self._bucket.member_spans]
        # Detached, since autograd restricts what may be done to a view.
        wholes = list(map(Tensor.detach, map(Tensor.as_strided, buffers, self._shapes, self._strides)))
        for at, cut in self._reordered:
            wholes[at] = cut.as_whole(wholes[at])
        return wholes
