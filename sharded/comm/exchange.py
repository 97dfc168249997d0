"""Gather and reduce lists of tensors: large ones where they lie, small ones packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm.pool import Pool
from sharded.comm.staging import Staging
from sharded.comm.transports import Transport, Works, pad
from sharded.layout import Cut

BROADCAST_BYTES = 32 * 2**20


class Item(NamedTuple):
    """A tensor as it travels. Every rank must give the same items, which alone decide the packing."""

    cut: Cut
    dtype: torch.dtype


class Transfer:
    """Communication in flight. It holds the buffers, which nothing may touch until `wait` has returned."""

    def __init__(self, transport: Transport, works: Works, finish: Callable[[], list[Tensor]]) -> None:
        self._transport, self._works = transport, works
        self.finish = finish  # Gives the results. Call it at most once, after `wait`.
        self.on_arrival: Callable[[], None] | None = None

    def wait(self, timeout: float) -> None:
        works, self._works = self._works, []
        self._transport.wait(works, timeout)
        arrived, self.on_arrival = self.on_arrival, None
        if arrived is not None:
            arrived()


class Exchange:
    """Communication among the ranks that share the rows of a model, on one device."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank, self.size, self.device = transport.rank, transport.size, transport.device
        self.pool = Pool(self.device)
        self.staging: Staging | None = None  # Made when offloaded shards are first gathered.

    def gather(self, shards: Sequence[Tensor], items: Sequence[Item]) -> Transfer:
        """Start making each whole from this rank's rows, cast to its item's type. Each has a storage of its own.

        The rows are copied first, so they may be changed at once; offloaded ones after `staging.finish_reading()`.
        In a world of one, a whole that needs no cast is an alias of its shard.
        """
        if self.device.type == "cpu" or not any(shard.is_cpu for shard in shards):
            return self._gather(shards, items)[0]
        self.staging = self.staging or Staging(self.device)
        (transfer, buffers), hand_over = self.staging.run(lambda: self._gather(shards, items))
        transfer.on_arrival = lambda: hand_over(buffers)
        return transfer  # type: ignore[no-any-return]

    def _gather(self, shards: Sequence[Tensor], items: Sequence[Item]) -> tuple[Transfer, list[Tensor]]:
        wholes: dict[int, Tensor] = {}
        buffers, packs = [], []
        unsent, large, small = self._sort(items)
        for index in unsent:
            wholes[index] = self._keep(shards[index], items[index])
        for index in large:
            cut, dtype = items[index]
            buffers.append(self.pool.take(cut.piece * self.size, dtype))
            wholes[index] = buffers[-1].as_strided(cut.shape, cut.strides)
            cut.take(wholes[index], self.rank).copy_(shards[index], non_blocking=self.device.type != "cpu")
        for dtype, indices in small.items():
            own = torch_internals.concatenate_flat([_as_piece(shards[i], items[i].cut) for i in indices])
            buffers.append(self.pool.take(own.numel() * self.size, dtype))
            pack = buffers[-1].view(self.size, -1)
            pack[self.rank].copy_(own)
            packs.append((pack, indices))

        def finish() -> list[Tensor]:
            for pack, indices in packs:
                cuts = [items[index].cut for index in indices]
                for index, cut, part in zip(indices, cuts, _unpack(pack, cuts), strict=True):
                    wholes[index] = part.as_strided(cut.shape, cut.strides)
            return [wholes[index] for index in range(len(items))]

        works = self.transport.gather(buffers) if buffers else []
        return Transfer(self.transport, works, finish), [*buffers, *wholes.values()]

    def reduce(self, wholes: Sequence[Tensor | None], items: Sequence[Item]) -> Transfer:
        """Start averaging whole tensors (None: zeros), to get this rank's rows of each. The inputs are only read."""
        terms = [self._term(whole, item) for whole, item in zip(wholes, items, strict=True)]
        unsent, large, small = self._sort(items)
        if self.size == 1:
            unsent, large = [], unsent
        buffers = [terms[index].contiguous().view(-1) for index in large]
        pieces = [items[index].cut.piece for index in large]
        for dtype, indices in small.items():
            pieces.append(sum(items[index].cut.piece for index in indices))
            buffers.append(self.pool.take(pieces[-1] * self.size, dtype))
            torch_internals.pack_by_rank([terms[i] for i in indices], self.size, buffers[-1].view(self.size, -1))
        works, sums = self.transport.reduce(buffers, pieces, self.pool)
        # Every rank holds a scalar, and must get the very same sum.
        rows = {index: terms[index].reshape(-1).clone() for index in unsent}
        works += [work for flat in rows.values() if flat.numel() for work in self.transport.all_reduce(flat)]

        def finish() -> list[Tensor]:
            totals = sums()
            if self.size > 1:
                for total in (*totals, *rows.values()):
                    total.div_(self.size)
            rows.update(zip(large, totals, strict=False))
            for total, indices in zip(totals[len(large) :], small.values(), strict=True):
                rows.update(zip(indices, total.split_with_sizes([items[i].cut.piece for i in indices]), strict=True))
            return [rows[i].as_strided(cut.local_shape(self.rank), cut.strides) for i, (cut, _) in enumerate(items)]

        return Transfer(self.transport, works, finish)

    def _sort(self, items: Sequence[Item]) -> tuple[list[int], list[int], dict[torch.dtype, list[int]]]:
        """Positions of the items that need no pieces sent, of the large ones, and of the small ones by type."""
        unsent, large = [], []
        small: dict[torch.dtype, list[int]] = {}
        for index, (cut, dtype) in enumerate(items):
            if self.size == 1 or not cut.shape or not cut.numel:
                unsent.append(index)
            elif cut.piece * dtype.itemsize >= self.transport.packed_bytes:
                large.append(index)
            else:
                small.setdefault(dtype, []).append(index)
        return unsent, large, small

    def _keep(self, shard: Tensor, item: Item) -> Tensor:
        cut, dtype = item
        as_it_is = shard.dtype == dtype and shard.device == self.device and shard.stride() == cut.strides
        if self.size == 1 and as_it_is and not shard.storage_offset():
            return shard.data
        whole = torch.empty_strided(cut.shape, cut.strides, dtype=dtype, device=self.device)
        return whole.copy_(shard, non_blocking=self.device.type != "cpu") if cut.numel else whole

    def _term(self, whole: Tensor | None, item: Item) -> Tensor:
        """What this rank adds to a sum, with its dimensions in the order of the shard's memory."""
        cut, dtype = item
        if whole is None:
            return self.pool.take(cut.numel, dtype).zero_().view(cut.shape)
        if whole.dtype != dtype or whole.device != self.device:
            whole = whole.to(self.device, dtype)
        if dtype.is_complex or whole.is_neg():
            whole = whole.resolve_conj().resolve_neg()
        return whole.permute(cut.order) if cut.channels_last else whole


def _as_piece(shard: Tensor, cut: Cut) -> Tensor:
    return shard if cut.even and not cut.channels_last else pad(cut.flatten(shard), cut.piece)


def _unpack(pack: Tensor, cuts: list[Cut]) -> Sequence[Tensor]:
    sizes = [cut.piece for cut in cuts]
    if pack.is_cpu:
        return torch.split_with_sizes_copy(pack, sizes, dim=1)  # type: ignore[func-returns-value, return-value]
    # Only the form with `out` is a single kernel.
    parts = [pack.new_empty((pack.shape[0], size)) for size in sizes]
    torch.split_with_sizes_copy(pack, sizes, dim=1, out=parts)
    return parts


def in_bundles(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group tensors by type into bundles of bounded size, for one collective each."""
    bundles: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        size = tensor.numel() * tensor.element_size()
        bundle, filled = filling.get(tensor.dtype, ([], 0))
        if not bundle or filled + size > BROADCAST_BYTES:
            bundle, filled = [], 0
            bundles.append(bundle)
        bundle.append(tensor)
        filling[tensor.dtype] = bundle, filled + size
    return bundles
