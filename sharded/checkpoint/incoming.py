"""Streams stored tensors into shards, one small buffer at a time. Casts happen on the host of the rank that reads."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sharded.checkpoint import host
from sharded.checkpoint.channel import BYTES_BETWEEN_AGREEMENTS, Channel, Message
from sharded.checkpoint.models import local_of
from sharded.checkpoint.progress import Progress
from sharded.checkpoint.sources.stored import Stored
from sharded.checkpoint.values import Ref
from sharded.layout import rows_of
from sharded.tensor import Shard

Source = Stored | Ref
"""A rank that does not read knows only the type and shape."""


def read_own_rows(channel: Channel, sources: Sequence[Stored], targets: Sequence[Tensor], progress: Progress) -> None:
    """Every rank reads what it holds, by itself. Called inside a `channel.step()`."""
    stream = _Stream(channel)
    for source, target in zip(sources, targets, strict=True):
        first = target.rows.start * _width(target) if isinstance(target, Shard) and target.dim() else 0
        for start, stop in _windows(source, target, local_of(target).numel()):
            stream.read_here(source, first + start, local_of(target), start, stop)
            channel.keep_alive()
        progress.advance(source.spec.nbytes)


def deal_out(channel: Channel, sources: Sequence[Source], targets: Sequence[Tensor], progress: Progress) -> None:
    """Rank zero reads, and sends each rank its rows."""
    stream = _Stream(channel)
    positions = _positions(channel, targets)
    unagreed = 0
    for source, target in zip(sources, targets, strict=True):
        if isinstance(target, Shard) and target.dim():
            stream.deal_rows(source, target, positions.get(id(target.placement), []))
        else:
            stream.deal_whole(source, local_of(target))
        progress.advance(source.spec.nbytes)
        unagreed += source.spec.nbytes
        if unagreed > BYTES_BETWEEN_AGREEMENTS:
            stream.finish()
            channel.agree()
            unagreed = 0
    stream.finish()
    channel.agree()


def _width(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:])


def _windows(source: Source, target: Tensor, count: int) -> Iterator[tuple[int, int]]:
    return host.windows(0, count, max(source.spec.dtype.itemsize, target.dtype.itemsize))


def _positions(channel: Channel, targets: Sequence[Tensor]) -> dict[int, list[list[int]]]:
    """On rank zero: for each placement, the ranks at each of its positions. Replicas share a position."""
    placements = {id(target.placement): target.placement for target in targets if isinstance(target, Shard)}
    gathered = channel.gather(json.dumps([placement.rank for placement in placements.values()]).encode())
    result: dict[int, list[list[int]]] = {key: [[] for _ in range(item.size)] for key, item in placements.items()}
    for rank, data in enumerate(gathered):
        for key, position in zip(placements, json.loads(data), strict=True):
            result[key][position].append(rank)
    return result


class _Stream:
    """One rank's buffers. A failure to read or copy is held back, and the messages still flow."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._uncast, self._staging = host.new_buffer(), host.new_buffer()
        self._in_flight: list[tuple[Tensor, list[Message]]] = [(host.new_buffer(), []) for _ in range(2)]
        self._turns = itertools.cycle(self._in_flight)

    def deal_rows(self, source: Source, target: Shard, positions: list[list[int]]) -> None:
        channel, local = self._channel, local_of(target)
        if channel.rank != 0:
            for start, stop in _windows(source, target, local.numel()):
                flat, is_direct = self._landing(local, start, stop)
                channel.wait([channel.receive(flat, 0)])
                self._store(flat, is_direct, local, start)
            return
        for position, ranks in enumerate(positions):
            rows = rows_of(target.shape[0], position, len(positions))
            first = rows.start * _width(target)
            for start, stop in _windows(source, target, len(rows) * _width(target)):
                if ranks == [0]:
                    self.read_here(source, first + start, local, start, stop)
                    continue
                buffer, messages = next(self._turns)
                channel.wait(messages)
                flat = self._read(source, first + start, host.slot(buffer, local.dtype, stop - start))
                messages += [channel.send(flat, rank) for rank in ranks if rank != 0]
                if 0 in ranks:
                    self._store(flat, False, local, start)

    def deal_whole(self, source: Source, local: Tensor) -> None:
        for start, stop in _windows(source, local, local.numel()):
            flat, is_direct = self._landing(local, start, stop)
            if self._channel.rank == 0:
                self._read(source, start, flat)
            self._channel.share(flat)
            self._store(flat, is_direct, local, start)

    def read_here(self, source: Source, first: int, local: Tensor, start: int, stop: int) -> None:
        flat, is_direct = self._landing(local, start, stop)
        self._store(self._read(source, first, flat), is_direct, local, start)

    def finish(self) -> None:
        for _, messages in self._in_flight:
            self._channel.wait(messages)

    def _landing(self, local: Tensor, start: int, stop: int) -> tuple[Tensor, bool]:
        """Where the range should arrive, and whether that is already its final place."""
        flat = host.direct(local, start, stop)
        return (host.slot(self._staging, local.dtype, stop - start), False) if flat is None else (flat, True)

    def _store(self, flat: Tensor, is_direct: bool, local: Tensor, start: int) -> None:
        with self._channel.attempt():
            if not is_direct:
                host.copy_in(local, start, flat)
            # A graph that saved the old values must notice, as it would after `load_state_dict`.
            torch.autograd.graph.increment_version(local)

    def _read(self, source: Source, first: int, flat: Tensor) -> Tensor:
        assert isinstance(source, Stored)
        with self._channel.attempt():
            if source.spec.dtype == flat.dtype:
                source.read(first, flat)
            else:
                uncast = host.slot(self._uncast, source.spec.dtype, flat.numel())
                source.read(first, uncast)
                flat.copy_(uncast)
        return flat
