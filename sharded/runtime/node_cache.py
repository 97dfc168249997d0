"""What a rank keeps under `node_cache=`, so that traffic stays inside its node.

Note [The ranks' caches agree]
    After a weight has been gathered across nodes, each rank keeps its part of it, as if the weight were sharded over
    the node alone. Later gathers put those parts together. All ranks must choose the same kind of gather, so a cache
    changes only at points that all of them pass in the same order: the start of a gather or a reduce, and a meeting.
    A write drops its weights at once, and the next meeting, which comes before the next gather, has all ranks drop
    them. The same goes for a weight of which some rank has `to_local()`, for as long as that tensor lives.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sharded.comm import GatherItem, Stages, Transfer, all_at_once
from sharded.errors import ShardedError
from sharded.runtime.unit import BoundBatch
from sharded.schedule import ranks_in
from sharded.tensor import Placement, ShardedParameter
from sharded.tensor.versions import local_edits_of
from sharded.torch_internals import has_other_users


@dataclasses.dataclass
class _Part:
    """This rank's rows of one weight. Their memory stays from step to step."""

    item: GatherItem  # Among the ranks of the node.
    rows: Tensor
    room: int  # The bytes that it counts for, which are the same on all ranks.
    source: _Crossing | None = None  # The gather that has filled it, or will. None if it is stale.


class _Crossing:
    """A gather across nodes, which fills parts when it arrives. It does so also on a rank that only serves it."""

    def __init__(self, stages: Stages[list[Tensor]], parts: list[_Part | None], place: int) -> None:
        self._transfer: Transfer[list[Tensor]] | None = Transfer(stages)
        self._fills = [None if part is None else (part.item.cut, part.rows) for part in parts]
        self._place = place
        self._wholes: list[Tensor] = []

    def wait(self, timeout: float) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is None:
            return
        transfer.advance(timeout)
        self._wholes.extend(transfer.result)
        for whole, fill in zip(transfer.result, self._fills, strict=True):
            if fill is not None:
                cut, rows = fill
                rows.copy_(cut.take(whole, self._place))

    def wholes(self) -> Stages[list[Tensor]]:
        try:
            yield [self.wait]
            return list(self._wholes)
        finally:
            self._wholes.clear()  # The parts outlive them.


class NodeCache:
    """Weights come first, since they save more bytes for their room. The node's sums of gradients get what is left."""

    def __init__(self, room: int, params: Sequence[ShardedParameter], placement: Placement) -> None:
        self._room, self._params, self._placement = room, params, placement
        self._parts: dict[int, _Part] = {}  # By the parameter's index, like all below.
        self._room_of_sums: dict[int, int] = {}
        self.sums: dict[int, Tensor] = {}
        self._changed = 0  # The weights that this rank has dropped since the last meeting, as bits.
        self._aliased: dict[int, int] = {}  # For those whose rows a plain tensor shares: the count of their edits.
        self._barred = 0  # Those that some rank has named at the last meeting and may still edit, as bits.

    def tensors(self) -> list[Tensor]:
        return [*(part.rows for part in self._parts.values()), *self.sums.values()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    # Weights

    def gather(self, batch: BoundBatch, shards: list[Tensor]) -> Stages[list[Tensor]]:
        hits = [at for at, index in enumerate(batch.indices) if at not in batch.extended and self._has(index)]
        misses = sorted(set(range(len(shards))).difference(hits))
        transfers = [self._gather_across(batch, shards, misses)] if misses else []
        if hits:
            transfers.append(self._gather_within([batch.indices[at] for at in hits]))
        results = yield from all_at_once(transfers)
        wholes = dict(zip(misses + hits, (whole for result in results for whole in result), strict=True))
        return [wholes[at] for at in range(len(shards))]

    def _has(self, index: int) -> bool:
        return index in self._parts and self._parts[index].source is not None

    def _gather_across(self, batch: BoundBatch, shards: list[Tensor], places: list[int]) -> Stages[list[Tensor]]:
        parts = [None if at in batch.extended else self._admit(batch.indices[at], batch.items[at]) for at in places]
        stages = self._placement.gather(tuple(batch.items[at] for at in places), [shards[at] for at in places])
        crossing = _Crossing(stages, parts, self._place)
        for part in filter(None, parts):
            part.source = crossing
        return crossing.wholes()

    def _gather_within(self, indices: list[int]) -> Stages[list[Tensor]]:
        parts = [self._arrived(index) for index in indices]
        for index in self._aliased.keys() & indices:
            if local_edits_of(self._params[index].local) != self._aliased[index]:
                raise ShardedError(
                    f"{self._params[index].spec.name} was edited through to_local() in the middle of a forward or a "
                    "backward, where node_cache= cannot follow. Call to_local() before the forward."
                )
        neighbours = self._placement.route.neighbours
        # A gather among one rank would give the parts themselves, which a forward may edit or keep.
        rows = [part.rows.clone() if len(neighbours) == 1 else part.rows for part in parts]
        return self._placement.gather(tuple(part.item for part in parts), rows, neighbours)

    @property
    def _place(self) -> int:
        return self._placement.route.neighbours.index(self._placement.coordinator.rank)

    def _arrived(self, index: int) -> _Part:
        part = self._parts[index]
        if part.source is not None:
            part.source.wait(self._placement.coordinator.timeout)
        return part

    def _admit(self, index: int, item: GatherItem) -> _Part | None:
        if self._barred >> index & 1:
            return None
        route = self._placement.route
        own = GatherItem(dataclasses.replace(item.cut, size=len(route.neighbours)), item.dtype, item.dtype)
        if index in self._parts and self._parts[index].item != own:  # The weight has been converted.
            self._room += self._parts.pop(index).room
        if index not in self._parts:
            room = dataclasses.replace(item.cut, size=route.fewest_neighbours).piece * item.dtype.itemsize
            if room > self._room:
                return None
            self._room -= room
            shape, strides = own.cut.local_shape(self._place), own.cut.local_strides
            rows = torch.empty_strided(shape, strides, dtype=item.dtype, device=self._placement.device)
            self._parts[index] = _Part(own, rows, room)
        return self._parts[index]

    def follow_edit(self, index: int, whole: Tensor) -> None:
        """A forward has edited this whole. All ranks make the same edit, so each can bring its part up to date."""
        if self._has(index):
            part = self._arrived(index)
            part.rows.copy_(part.item.cut.take(whole, self._place))

    def drop(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._changed |= 1 << index
            if index in self._parts:
                self._parts[index].source = None

    def note_alias(self, index: int) -> None:
        self._aliased.setdefault(index, local_edits_of(self._params[index].local))

    def statement(self) -> tuple[int, int]:
        """The weights that this rank has dropped, and those that it may edit unseen, as bits."""
        for index in [index for index in self._aliased if not has_other_users(self._params[index].local)]:
            del self._aliased[index]
            self._changed |= 1 << index
        return self._changed, sum(1 << index for index in self._aliased)

    def hear(self, statements: Iterable[Sequence[int]]) -> None:
        """Those of all ranks."""
        changed = self._barred = 0
        for dropped, aliased in statements:
            changed, self._barred = changed | dropped, self._barred | aliased
        self.drop(ranks_in(changed | self._barred))
        self._changed = 0

    def start_over(self) -> None:
        """The ranks have disagreed, and may have converted other weights."""
        self._room += sum(part.room for part in self._parts.values())
        self._parts = {}

    # The node's sums of gradients, under `no_sync(replicas_only=True)`

    def admits_sums(self, batch: BoundBatch) -> bool:
        nodes = self._placement.size // self._placement.route.fewest_neighbours
        wanted = {
            index: nodes * item.cut.piece * item.summed.itemsize
            for index, item in zip(batch.indices, batch.items, strict=True)
            if index not in self._room_of_sums
        }
        if sum(wanted.values()) > self._room:
            return False
        self._room -= sum(wanted.values())
        self._room_of_sums |= wanted
        return True

    def free_room_of_frozen(self) -> None:
        """As a backward begins, when the ranks have compared what trains."""
        for index in [index for index in self._room_of_sums if not self._params[index].requires_grad]:
            self._room += self._room_of_sums.pop(index)

    def add_sums(self, indices: list[int], sums: list[Tensor]) -> None:
        are_all_new = self.sums.keys().isdisjoint(indices)
        for index, own in zip(indices, sums, strict=True):
            if index in self.sums:
                self.sums[index].add_(own)
            else:  # They are views of one bucket, which would otherwise keep those that were added alive too.
                self.sums[index] = own if are_all_new else own.clone()

    def move_sums_into(self, indices: list[int], sums: list[Tensor]) -> None:
        for index, own in zip(indices, sums, strict=True):
            if index in self.sums:
                own.add_(self.sums.pop(index))
