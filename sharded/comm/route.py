"""How a list of tensors travels: large ones where they lie, small ones packed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from sharded.comm.transports import Sum, Transport
from sharded.layout import Cut

if TYPE_CHECKING:
    from sharded.comm.landings import Shelf


class Item(NamedTuple):
    """A tensor as it travels. Every rank must give the same items, which alone decide the packing."""

    cut: Cut
    dtype: torch.dtype
    summed_as: torch.dtype | None = None  # A wider type, for a reduce on a transport that `widens`.

    @property
    def sum_type(self) -> torch.dtype:
        return self.summed_as or self.dtype


class Stack(NamedTuple):
    """Neighbours in a pack whose rows have one shape, so that their shards are joined without a view of each."""

    span: slice
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]  # Of this rank's rows in the buffer: size, strides, offset.


class Pack:
    """Small tensors of one type that share a buffer, which has a row for each rank.

    rank 0   aaaa bb c
    rank 1   aaaa b. .      . padding
    """

    def __init__(self, dtype: torch.dtype, positions: list[int], cuts: list[Cut], rank: int) -> None:
        self.dtype, self.positions, self.cuts = dtype, positions, cuts
        self.pieces = [cut.piece for cut in cuts]
        *self.offsets, self.piece = itertools.accumulate(self.pieces, initial=0)
        self.shapes, self.strides = [cut.shape for cut in cuts], [cut.strides for cut in cuts]
        self.local_shapes = [cut.local_shape(rank) for cut in cuts]
        self.permuted = any(cut.channels_last for cut in cuts)
        self.plain = not self.permuted and all(cut.even for cut in cuts)  # Each shard is its piece as it is.
        self.stacks: list[Stack] = []
        for row, run in itertools.groupby(range(len(cuts)), key=lambda at: cuts[at].shape[1:]) if self.plain else ():
            members = list(run)
            first, last = members[0], members[-1]
            shape = (sum(self.local_shapes[at][0] for at in members), *row)
            offset = rank * self.piece + self.offsets[first]
            self.stacks.append(Stack(slice(first, last + 1), (shape, self.strides[first], offset)))


class Route:
    """Worked out once for items that travel at every step, since the host would spend more on it than on sending."""

    def __init__(self, items: Sequence[Item], transport: Transport) -> None:
        self.items = items
        self.roomy = False  # Whether a whole's storage may have bytes to spare, since no user is going to keep it.
        self.shelves: list[Shelf] = []  # Where each unit lands, for a gather that needs no pack.
        self.unsent: list[int] = []  # Positions of the items that have no pieces to send.
        self.large: list[int] = []
        small: dict[tuple[torch.dtype, torch.dtype], list[int]] = {}
        for at, (cut, dtype, _) in enumerate(items):
            if transport.size == 1 or not cut.shape or not cut.numel:
                self.unsent.append(at)
            elif cut.piece * dtype.itemsize >= transport.packed_bytes:
                self.large.append(at)
            else:
                small.setdefault((dtype, items[at].sum_type), []).append(at)
        for positions in small.values():
            positions.sort(key=lambda at: items[at].cut.shape[1:])
        self.packs = [Pack(key[0], ats, [items[at].cut for at in ats], transport.rank) for key, ats in small.items()]
        rank, cuts = transport.rank, [items[at].cut for at in self.large]
        # This rank's rows in each large item's buffer: size, strides, offset.
        self.own_rows = [(cut.local_shape(rank), cut.strides, rank * cut.piece) for cut in cuts]
        # What a reduce leaves on this rank: of each large item, and then of each pack.
        self.sums = [Sum(items[at].cut.piece, items[at].sum_type) for at in self.large]
        self.sums += [Sum(pack.piece, items[pack.positions[0]].sum_type) for pack in self.packs]
        order = [*self.unsent, *self.large, *(at for pack in self.packs for at in pack.positions)]
        self._ranking = sorted(range(len(order)), key=order.__getitem__)

    def in_order(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The items' order, from that of unsent ones, large ones and packs."""
        return list(map(results.__getitem__, self._ranking))
