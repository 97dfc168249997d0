"""Averaging whole tensors over the ranks, so that each is left with its own rows."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm.transfer import Stages, Wait
from sharded.comm.transports import Mean, Transport
from sharded.layout import Bucket, Cut

_TYPE_AND_DEVICE = attrgetter("dtype", "device")
# Collectives that have been started: their waits, what gives the total, and buffers to keep alive until then.
Started = tuple[list[Wait], Mean, object]


class ReduceItem(NamedTuple):
    cut: Cut
    dtype: torch.dtype  # Of the whole that is handed in. One of another type is cast to it first.
    summed: torch.dtype
    stored: torch.dtype  # Of the shard that the rows are for.
    across: torch.dtype | None = None  # In which a node's sums go to other nodes. None is that of the sum.


class Types(NamedTuple):
    """As in `ReduceItem`."""

    dtype: torch.dtype
    summed: torch.dtype
    stored: torch.dtype
    across: torch.dtype


class Reduce:
    """Reduces one list of tensors, again and again. All buckets and views are worked out here, once.

    One kernel packs the shared bucket, and one takes its mean. One more takes the mean of all other buckets. Each mean
    is a flat *total*, of which this rank's rows are views. So a small gradient that is kept holds on to no large one.
    """

    def __init__(self, transport: Transport, items: Sequence[ReduceItem], widens: bool = False) -> None:
        """With `widens`, gradients travel in their own type, even if that of their sum is wider."""
        self._transport, self._widens = transport, widens
        self._groups = self._new_groups(items)
        order = [at for group in self._groups for at in group.positions]
        # For each item, where its rows are among those of all groups.
        self._in_order = sorted(range(len(order)), key=lambda place: order[place])

    def _new_groups(self, items: Sequence[ReduceItem]) -> list[Group]:
        transport = self._transport
        scalars, large, small = dict[int, ReduceItem](), dict[int, ReduceItem](), dict[int, ReduceItem]()
        for at, item in enumerate(items):
            needs_cast = item.dtype is not item.summed and not self._widens
            is_large = item.cut.piece * item.dtype.itemsize >= transport.own_bucket_bytes
            if not item.cut.shape:
                scalars[at] = item
            elif transport.size > 1 and is_large and item.cut.even and not needs_cast:
                large[at] = item
            else:
                small[at] = item
        return [
            *(SharedBucket(transport, cuts, types, self._widens) for types, cuts in by_types(small).items()),
            *(OwnBuckets(transport, cuts, types) for types, cuts in by_types(large).items()),
            *(Scalars(transport, cuts, types) for types, cuts in by_types(scalars).items()),
        ]

    def average(self, wholes: list[Tensor | None]) -> Stages[list[Tensor]]:
        """The totals, in the type of the sum. None stands for zeros.

        The wholes are only read. Their list is emptied, so that those which have been packed are freed at once.
        """
        started = [group.start(wholes) for group in self._groups]
        wholes.clear()
        yield [wait for waits, _, _ in started for wait in waits]
        return [mean() for _, mean, _ in started]

    def as_stored(self, totals: list[Tensor]) -> list[Tensor]:
        return [total.to(group.stored) for total, group in zip(totals, self._groups, strict=True)]

    def rows(self, totals: list[Tensor]) -> list[Tensor]:
        """This rank's rows of each item."""
        rows: list[Tensor] = []
        for total, group in zip(totals, self._groups, strict=True):
            rows += map(total.as_strided, group.shapes, group.strides, group.offsets)
        in_order = [rows[place] for place in self._in_order]
        # A detached view does not refer to its base. So the total is freed once each gradient has other `.data`.
        return list(map(Tensor.detach, in_order))


class Group:
    """Items of the same types that end in one total."""

    def __init__(self, transport: Transport, cuts: dict[int, Cut], types: Types) -> None:
        dtype, self._summed, self.stored, _ = types
        self._transport = transport
        self.positions, self.cuts = list(cuts), list(cuts.values())
        self.shapes = [cut.local_shape(transport.rank) for cut in self.cuts]
        self.strides = [cut.local_strides for cut in self.cuts]
        self._deep = [(at, cut.as_rows) for at, cut in enumerate(self.cuts) if cut.depth > 1]
        self.offsets = list(range(len(cuts)))  # Of each item's rows in the total.
        self._like = torch.empty(0, dtype=dtype, device=transport.device)
        self._needs_no_conversion = {_TYPE_AND_DEVICE(self._like)}
        self._always_converts = dtype.is_complex or any(cut.channels_last for cut in self.cuts)

    def start(self, wholes: list[Any]) -> Started:
        raise NotImplementedError

    def terms(self, wholes: list[Any]) -> list[Tensor]:
        """What this rank adds to each sum, with its dimensions in the order of the shard's memory."""
        terms = [wholes[at] for at in self.positions]
        missing = [term for term in terms if term is None]
        if missing or self._always_converts or set(map(_TYPE_AND_DEVICE, terms)) != self._needs_no_conversion:
            return list(map(self._term, terms, self.cuts))
        for at, shape in self._deep:
            terms[at] = terms[at].reshape(shape)
        return list(map(Tensor.resolve_neg, terms))

    def _term(self, whole: Tensor | None, cut: Cut) -> Tensor:
        term = self._like.new_zeros(cut.shape) if whole is None else whole.to(self._like).resolve_conj().resolve_neg()
        return term.reshape(cut.as_rows).permute(cut.order)


class Scalars(Group):
    """Every rank holds a scalar and must get the very same sum, which only an all-reduce promises."""

    def start(self, wholes: list[Any]) -> Started:
        total = torch.stack(self.terms(wholes)).to(self._summed).div_(self._transport.size)
        return self._transport.all_reduce(total), lambda: total, None


class OwnBuckets(Group):
    """Large tensors that travel as they lie in memory."""

    def __init__(self, transport: Transport, cuts: dict[int, Cut], types: Types) -> None:
        super().__init__(transport, cuts, types)
        self.offsets = list(Bucket.of(self.cuts, types.dtype.itemsize).offsets)
        self._spans = [slice(start, start + cut.piece) for start, cut in zip(self.offsets, self.cuts, strict=True)]

    def start(self, wholes: list[Any]) -> Started:
        buckets = flat(self.terms(wholes))
        return *self._transport.reduce(buckets, self._spans, self._summed), buckets


class SharedBucket(Group):
    """Tensors that are small, or need padding or a cast. Packing does both."""

    def __init__(self, transport: Transport, cuts: dict[int, Cut], types: Types, widens: bool) -> None:
        super().__init__(transport, cuts, types)
        self._sent = types.dtype if widens else types.summed
        bucket = Bucket.of(self.cuts, self._sent.itemsize)
        self.offsets, self.piece = list(bucket.offsets), bucket.piece
        # Each span of the bucket is filled by an item's term, or by zeros if it is a gap for alignment. `_packing` says
        # for each span that is not empty where its filler is, in a list of the terms followed by those zeros.
        gaps = [span for span in range(len(bucket.spans)) if span not in bucket.member_spans]
        self._gaps = [self._like.new_zeros(transport.size, bucket.spans[span]) for span in gaps]
        fillers = {span: at for at, span in enumerate((*bucket.member_spans, *gaps))}
        self._packing = [fillers[span] for span, length in enumerate(bucket.spans) if length]

    def start(self, wholes: list[Any]) -> Started:
        if not self.piece:
            return [], lambda: self._like.new_empty(0, dtype=self._summed), None
        shared = self.pack(wholes)
        return *self._transport.reduce([shared.view(-1)], [slice(0, self.piece)], self._summed), shared

    def pack(self, wholes: list[Any]) -> Tensor:
        """The bucket, with a row for each rank."""
        shared = self._like.new_empty(self._transport.size, self.piece, dtype=self._sent)
        fillers = self.terms(wholes) + self._gaps
        packed = [fillers[at] for at in self._packing]
        torch_internals.chunk_cat(packed, 0, self._transport.size, out=shared)
        return shared


def by_types(items: dict[int, ReduceItem]) -> dict[Types, dict[int, Cut]]:
    """The cuts of the items, by their position, for each combination of types."""
    found: dict[Types, dict[int, Cut]] = {}
    for at, item in items.items():
        found.setdefault(Types(item.dtype, item.summed, item.stored, item.across or item.summed), {})[at] = item.cut
    return found


def flat(terms: list[Tensor]) -> list[Tensor]:
    if type(terms[0]) is Tensor and not all(map(Tensor.data_ptr, terms)):
        # Some gradients, such as that of `sgn`, are zeros with no memory behind them. A collective needs real ones.
        terms = [one if one.data_ptr() else torch.zeros(one.shape, dtype=one.dtype, device=one.device) for one in terms]
    return list(map(Tensor.flatten, map(Tensor.contiguous, terms)))
