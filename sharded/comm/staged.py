"""A reduce whose bytes cross the network once, and in the narrow type.

Note [A reduce across nodes]
    First the ranks of a node exchange their gradients, and sum them in float32. Each is left with the *node's sums* of
    the rows of those ranks that have its own place in their nodes. Then those ranks exchange the sums, in bfloat16 if
    the gradients were, and sum in float32 again. That rounds once more than a float32 reduce-scatter, where a bfloat16
    ring rounds once for each rank. On very many nodes a third stage follows, in float32, with few bytes left.

    Every stage cuts its bucket into equal parts. So packing puts the ranks' pieces in the order of their places:

        a whole, on 3 nodes of 2    0 1 2 3 4 5
        its bucket                  0 2 4 1 3 5
        the node's sums             0 2 4 on the first rank of each node, and 1 3 5 on the second
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.comm.reduce import Group, Reduce, ReduceItem, Scalars, SharedBucket, Started, Types, by_types, flat
from sharded.comm.transfer import Stages
from sharded.comm.transports import Transport
from sharded.layout import Bucket, Cut


class StagedReduce(Reduce):
    """`hops` are the transports of the node, the near ranks and the far ones. `holders` is that of all."""

    def __init__(self, holders: Transport, hops: Sequence[Transport], items: Sequence[ReduceItem]) -> None:
        self._hops = hops
        super().__init__(holders, items)
        self._by_place = [group for group in self._groups if isinstance(group, _ByPlace)]
        self._scalars = self._groups[len(self._by_place) :]

    def _new_groups(self, items: Sequence[ReduceItem]) -> list[Group]:
        tensors = by_types({at: item for at, item in enumerate(items) if item.cut.shape})
        scalars = by_types({at: item for at, item in enumerate(items) if not item.cut.shape})
        groups: list[Group] = [_ByPlace(self._transport, cuts, types, self._hops) for types, cuts in tensors.items()]
        return groups + [Scalars(self._transport, cuts, types) for types, cuts in scalars.items()]

    def average(self, wholes: list[Tensor | None]) -> Stages[list[Tensor]]:
        return (yield from self.across_nodes((yield from self.within_node(wholes, exact=False))))

    def within_node(self, wholes: list[Tensor | None], exact: bool = True) -> Stages[list[Tensor]]:
        """The node's sums. Unless they are to be `exact`, they may be rounded for the next stage already."""
        buckets = [group.pack(wholes) for group in self._by_place]
        scalars = [group.start(wholes) for group in self._scalars]
        wholes.clear()  # They are freed before the buffers of the first stage are allocated.
        started = [group.send(buckets.pop(0), exact) for group in self._by_place] + scalars
        return (yield from _results(started))

    def node_sums(self, sums: list[Tensor]) -> list[Tensor]:
        """Views of what `within_node` gave: for each item, a row for each node. A scalar is averaged already."""
        views: list[Tensor] = []
        for total, group in zip(sums, self._groups, strict=True):
            by_node = total.view(group.nodes if isinstance(group, _ByPlace) else 1, -1 if total.numel() else 0)
            views += [by_node.narrow(1, at, cut.piece) for at, cut in zip(group.offsets, group.cuts, strict=True)]
        return [views[place] for place in self._in_order]

    def across_nodes(self, sums: list[Tensor]) -> Stages[list[Tensor]]:
        """The totals. The list of sums is emptied, so that each is freed after its stage."""
        sums, scalars = [sums.pop(0) for _ in self._by_place], sums
        for hop in [hop for hop in self._hops[1:] if hop.size > 1]:
            sums = yield from _results([group.go_on(hop, sums.pop(0)) for group in self._by_place])
        return sums + scalars


def _results(started: list[Started]) -> Stages[list[Tensor]]:
    waits = [wait for own, _, _ in started for wait in own]
    if waits:  # A rank that is alone on its node goes straight on.
        yield waits
    means = [mean for _, mean, _ in started]
    del waits
    started.clear()  # What was sent is freed before the means are allocated.
    return [mean() for mean in means]


def _finished(total: Tensor) -> Started:
    return [], lambda: total, None


class _ByPlace(Group):
    """Items in one bucket, which one kernel packs. Those that need padding are put in a bucket of their own first."""

    def __init__(self, holders: Transport, cuts: dict[int, Cut], types: Types, hops: Sequence[Transport]) -> None:
        even = {at: cut for at, cut in cuts.items() if _needs_no_padding(cut, types.dtype)}
        padded = {at: cut for at, cut in cuts.items() if at not in even}
        super().__init__(holders, even | padded, types)
        self._node, self._near, far = hops
        self.nodes = self._near.size * far.size
        self._even = Group(holders, even, types)
        self._padded = SharedBucket(holders, padded, types, widens=True)
        bucket = Bucket.of(self.cuts, types.dtype.itemsize)
        self.offsets = list(bucket.offsets)
        self._shape = self._node.size, self._near.size, far.size, bucket.piece
        # How each term is viewed, so that its pieces come in the bucket's order.
        pieces = [cut.piece for cut in even.values()] + ([self._padded.piece] if self._padded.piece else [])
        self._view_shapes = [(*self._shape[:3], piece) for piece in pieces]
        steps = 1, self._node.size, self._node.size * self._near.size
        self._view_strides = [(*(step * piece for step in steps), 1) for piece in pieces]
        self._across = types.across if self._near.size > 1 else types.summed
        self._within = types.dtype if self._node.widens or self._node.size == 1 else types.summed

    def pack(self, wholes: list[Any]) -> Tensor:
        bucket = self._like.new_empty(self._shape, dtype=self._within)
        terms = flat(self._even.terms(wholes)) if self._even.positions else []
        if self._padded.piece:
            terms.append(self._padded.pack(wholes))
        if terms:
            torch.cat(list(map(Tensor.as_strided, terms, self._view_shapes, self._view_strides)), 3, out=bucket)
        return bucket.view(-1)

    def send(self, bucket: Tensor, exact: bool) -> Started:
        """The first stage."""
        if not bucket.numel():
            return _finished(bucket.to(self._summed))
        if self._node.size == 1:
            return _finished(bucket.to(self._summed) if exact else bucket)
        return self._reduce(self._node, bucket, may_round=not exact and self._across is self._within)

    def go_on(self, hop: Transport, sums: Tensor) -> Started:
        if not sums.numel():
            return _finished(sums)
        return self._reduce(hop, sums.to(self._across if hop is self._near else self._summed), may_round=False)

    def _reduce(self, hop: Transport, bucket: Tensor, may_round: bool) -> Started:
        span = slice(0, bucket.numel() // hop.size)
        return *hop.reduce([bucket], [span], self._summed, may_round), bucket


def _needs_no_padding(cut: Cut, dtype: torch.dtype) -> bool:
    return cut.even and 0 < cut.piece == Bucket.of([cut], dtype.itemsize).piece
