"""Gathering batches of small units on one host: from the outboxes straight into wholes that are used again.

Making a small tensor and copying a pack's rows into it takes the host longer than moving its bytes. A landing's tensors
are made once, and one read fills in a rank's rows of a whole batch. A message is those rows, with no padding.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from sharded.comm.outboxes import Delivery, Outboxes, memory_of
from sharded.comm.reusable import Reusable
from sharded.comm.route import Item, Route

# Room for the two batches that are whole at a time. A landing beyond these limits is used once.
KEPT_BYTES = 12 * 2**20
KEPT_ON_A_SHELF = 256
FEWEST_UNITS = 2  # In a batch. A unit that travels alone is not small, or is much of its model.

_FORM = attrgetter("dtype", "is_cpu")


class Landing(Reusable):
    """The wholes of one unit."""

    def __init__(self, items: Sequence[Item]) -> None:
        super().__init__([torch.empty(cut.shape, dtype=dtype, device="cpu") for cut, dtype, _ in items])
        self.rows: list[list[memoryview]] = [[] for _ in range(items[0].cut.size)]  # By rank, in each whole.
        for whole, (cut, dtype, _) in zip(self._tensors, items, strict=True):
            memory, piece = memory_of(whole), cut.piece * dtype.itemsize
            for rank, rows in enumerate(self.rows):
                rows.append(memory[rank * piece : (rank + 1) * piece])


class Shelf:
    """The landings for units that are alike, with the one that was lent longest ago first."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items, self.forms = items, [(item.dtype, True) for item in items]
        self.landings: list[Landing] = []


class Landings:
    def __init__(self, outboxes: Outboxes) -> None:
        self._outboxes = outboxes
        # Routes hold the shelves, which so go with their model.
        self._shelves = weakref.WeakValueDictionary[tuple[Item, ...], Shelf]()

    def shelves_for(self, route: Route, units: Sequence[slice]) -> list[Shelf]:
        """One for each unit of a gather, or none if it must be packed. The items decide, so all ranks agree."""
        simple = not any(pack.permuted or pack.dtype.is_complex for pack in route.packs)
        fits = sum(pack.piece * pack.dtype.itemsize for pack in route.packs) <= self._outboxes.message_bytes
        if len(units) < FEWEST_UNITS or route.large or route.unsent or not simple or not fits:
            return []
        return [self._shelves.setdefault(items, Shelf(items)) for items in (tuple(route.items[at]) for at in units)]

    def gather(self, shards: Sequence[Tensor], shelves: list[Shelf]) -> tuple[list[Delivery], list[Tensor]]:
        """Start a gather. Returns what to wait for, and the wholes, which must be held until then."""
        wholes: list[Tensor] = []
        incoming: list[list[memoryview]] = [[] for _ in range(shelves[0].items[0].cut.size)]
        for shelf in shelves:
            landing = self._take(shelf)
            wholes += landing.lend()  # Before the next is taken, since it is free until then.
            for targets, rows in zip(incoming, landing.rows, strict=True):
                targets += rows
        forms = [form for shelf in shelves for form in shelf.forms]
        return self._outboxes.post_to_all(_as_sent(shards, forms), incoming), wholes

    def clear(self) -> None:
        for shelf in self._shelves.values():
            shelf.landings = []

    def _take(self, shelf: Shelf) -> Landing:
        at = next((at for at, landing in enumerate(shelf.landings) if landing.is_free()), None)
        if at is None or not (landing := shelf.landings.pop(at)).is_intact():
            landing = Landing(shelf.items)
            kept = sum(one.landings[0].size * len(one.landings) for one in self._shelves.values() if one.landings)
            if kept + landing.size > KEPT_BYTES or len(shelf.landings) == KEPT_ON_A_SHELF:
                return landing
        shelf.landings.append(landing)
        return landing


def _as_sent(shards: Sequence[Tensor], forms: list[tuple[torch.dtype, bool]]) -> Sequence[Tensor]:
    """Tensors whose bytes are the rows as they travel."""
    as_they_lie = all(map(Tensor.is_contiguous, shards)) and not any(map(Tensor.is_neg, shards))
    if as_they_lie and list(map(_FORM, shards)) == forms:
        return shards
    return [shard.to("cpu", dtype).resolve_neg().contiguous() for shard, (dtype, _) in zip(shards, forms, strict=True)]
