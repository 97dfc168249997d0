"""The ways to move flat buffers: point-to-point among CPU ranks, and collectives on NCCL and its like.

Everything is asynchronous and ordered only by `wait()`, so the order that holds on a CPU holds on a GPU.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import torch_internals
from sharded.comm.channel import Late
from sharded.comm.outboxes import Delivery, Outboxes, memory_of
from sharded.comm.pool import Pool

Works = list[Any]
Means = Callable[[], list[Tensor]]  # To be called after the wait.
_UNUSED_TAG = 2**30


class Sum(NamedTuple):
    """What one buffer of a reduce comes to on a rank."""

    piece: int
    dtype: torch.dtype


class _Refused(NamedTuple):
    """A message to or from a rank that gloo knows to be gone. It fails in the wait, where such faults are explained."""

    error: RuntimeError

    def wait(self, timeout: timedelta) -> None:
        raise self.error


class Transport(ABC):
    """Buffers here are flat, with one `piece` for each rank in rank order."""

    packed_bytes: int  # A tensor with a smaller piece is packed with others.
    widens = False  # Whether a sum may be of a wider type than its buffer.
    sends_at_once = False  # Whether a transfer is sent as it starts, and takes memory until the receivers wait for it.

    def __init__(self, group: Any, rank: int, size: int, device: torch.device) -> None:
        self.group, self.rank, self.size, self.device = group, rank, size, device
        self.on_gloo = group is not None and not isinstance(group, dist.ProcessGroup)

    @abstractmethod
    def gather(self, buffers: list[Tensor]) -> Works:
        """Fill in the other ranks' pieces of each buffer, in place."""

    @abstractmethod
    def reduce(self, buffers: list[Tensor], results: list[Sum], pool: Pool) -> tuple[Works, Means]:
        """Average this rank's piece of each buffer over the ranks, into new tensors. A buffer may lack its padding."""

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Works:
        if self.size == 1:
            return []
        options = dist.AllreduceOptions()
        options.reduceOp = op
        return [self.group.allreduce([_real(tensor)], options)]

    def broadcast(self, tensor: Tensor) -> Works:
        """From the first rank."""
        if self.size == 1 or not tensor.numel():
            return []
        options = dist.BroadcastOptions()
        options.rootRank = 0
        return [self.group.broadcast([tensor.view(torch.uint8)], options)]

    def wait(self, works: Works, timeout: float) -> None:
        try:
            for work in works:
                # On a device, a timeout would block the host. The next meeting notices a missing rank instead.
                if self.on_gloo:
                    work.wait(timedelta(seconds=timeout))
                else:
                    work.wait()
        except RuntimeError as error:
            if not self.on_gloo:
                raise
            raise Late(None) from error

    def hang_up(self) -> None:
        """Make ranks that wait for this one fail now."""
        if self.on_gloo:
            # A wait that times out is the one way to make gloo close its connections.
            with contextlib.suppress(RuntimeError):
                work = self.group.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


class PointToPoint(Transport):
    """Gloo's own gather and reduce-scatter take about three times as long as sending the same bytes."""

    packed_bytes = 256 * 2**10
    widens = True

    def _peers(self) -> list[int]:
        return [(self.rank + offset) % self.size for offset in range(1, self.size)]

    def post(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> Works:
        """Sends go first. A send holds the connection's lock, on which gloo's thread would spin if data came in."""
        works: Works = []
        try:
            works.extend(self.group.send([piece], peer, 0) for peer, piece in outgoing if piece.numel())
            works.extend(self.group.recv([piece], peer, 0) for peer, piece in incoming if piece.numel())
        except RuntimeError as error:
            works.insert(0, _Refused(error))
        return works

    def share(self, data: bytes, timeout: float) -> list[bytes]:
        """Every rank's `data`, which is of one length."""
        table = torch.tensor([list(data)] * self.size, dtype=torch.uint8, device="cpu")
        self.wait(self.gather([table.view(-1)]), timeout)
        return list(map(bytes, table.tolist()))

    def gather(self, buffers: list[Tensor]) -> Works:
        cut = [buffer.view(self.size, -1).unbind() for buffer in buffers]
        outgoing = [(peer, pieces[self.rank]) for pieces in cut for peer in self._peers()]
        return self.post(outgoing, [(peer, pieces[peer]) for pieces in cut for peer in self._peers()])

    def reduce(self, buffers: list[Tensor], results: list[Sum], pool: Pool) -> tuple[Works, Means]:
        outgoing, incoming, terms = list[tuple[int, Tensor]](), list[tuple[int, Tensor]](), []
        for buffer, (piece, dtype) in zip(buffers, results, strict=True):
            own = buffer[self.rank * piece : (self.rank + 1) * piece]
            # The first term arrives in the tensor that will hold the sum, if that has its type.
            arriving = [pool.make(own.numel(), dtype)] if dtype == own.dtype else []
            arriving += [pool.take(own.numel(), own.dtype) for _ in range(self.size - 1 - len(arriving))]
            terms.append([*arriving, own])
            outgoing += [(peer, buffer[peer * piece : (peer + 1) * piece]) for peer in self._peers()]
            incoming += zip(self._peers(), arriving, strict=True)

        def mean(pieces: list[Tensor], result: Sum) -> Tensor:
            first, *others = pieces
            total = first if first.dtype == result.dtype else pool.make(first.numel(), result.dtype).copy_(first)
            for other in others:
                total.add_(other)
            return total.div_(self.size)  # While it is still in the cache.

        return self.post(outgoing, incoming), lambda: list(map(mean, terms, results))


class OneHost(PointToPoint):
    """Messages go through shared memory, and through gloo once a transfer has filled its room there."""

    sends_at_once = True

    def __init__(self, group: Any, rank: int, size: int, device: torch.device, outboxes: Outboxes) -> None:
        super().__init__(group, rank, size, device)
        self.outboxes = outboxes

    def post(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> Works:
        (shared_out, rest_out), (shared_in, rest_in) = self._divide(outgoing), self._divide(incoming)
        targets = {peer: list(map(memory_of, pieces)) for peer, pieces in shared_in.items()}
        return [*self.outboxes.post(shared_out, targets), *super().post(rest_out, rest_in)]

    def _divide(self, messages: list[tuple[int, Tensor]]) -> tuple[dict[int, list[Tensor]], list[tuple[int, Tensor]]]:
        """Both ends of a message see the same sizes in the same order, and so decide alike."""
        shared: dict[int, list[Tensor]] = {peer: [] for peer in self._peers()}
        rest, room = [], [self.outboxes.message_bytes] * self.size
        for peer, piece in messages:
            if 0 < piece.nbytes <= room[peer]:
                room[peer] -= piece.nbytes
                shared[peer].append(piece)
            else:
                rest.append((peer, piece))
        return shared, rest

    def wait(self, works: Works, timeout: float) -> None:
        for work in works:
            if isinstance(work, Delivery):
                work.wait(timeout)
            else:
                super().wait([work], timeout)

    def hang_up(self) -> None:
        self.outboxes.drop()
        super().hang_up()


class Collectives(Transport):
    packed_bytes = 2**20

    def gather(self, buffers: list[Tensor]) -> Works:
        # As bytes, since backends support few of the types that a weight may have.
        wholes = [buffer.view(torch.uint8) for buffer in buffers]
        sizes = [buffer.nbytes // self.size for buffer in buffers]
        pieces = [whole.narrow(0, self.rank * size, size) for whole, size in zip(wholes, sizes, strict=True)]
        works: Works = torch_internals.gather_coalesced(self.group, wholes, pieces)
        return works

    def reduce(self, buffers: list[Tensor], results: list[Sum], pool: Pool) -> tuple[Works, Means]:
        padded = [pad(buffer, piece * self.size) for buffer, (piece, _) in zip(buffers, results, strict=True)]
        totals = [buffer.new_empty(piece) for buffer, (piece, _) in zip(buffers, results, strict=True)]
        works: Works = []
        for dtype in dict.fromkeys(total.dtype for total in totals):
            outputs = [_real(total) for total in totals if total.dtype == dtype]
            inputs = [_real(buffer) for buffer in padded if buffer.dtype == dtype]
            works += torch_internals.reduce_scatter_coalesced(self.group, outputs, inputs)

        def means() -> list[Tensor]:
            padded.clear()  # Held until now, for backends that keep no reference to their inputs.
            if totals:
                torch_internals.divide_each(totals, self.size)
            return totals

        return works, means


class Alone(Transport):
    """A world of one, in which every item stays unsent."""

    packed_bytes = 0

    def gather(self, buffers: list[Tensor]) -> Works:
        return []

    def reduce(self, buffers: list[Tensor], results: list[Sum], pool: Pool) -> tuple[Works, Means]:
        return [], list


def pad(flat: Tensor, numel: int) -> Tensor:
    return flat if flat.numel() == numel else torch.cat([flat, flat.new_zeros(numel - flat.numel())])


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
