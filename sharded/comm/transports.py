"""The ways to move buckets: collectives on NCCL and its like, and point-to-point messages among CPU ranks."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded.comm.channel import PeerTimeout
from sharded.comm.transfer import Wait
from sharded.layout import as_bytes
from sharded.torch_internals import FakeTensor

Mean = Callable[[], Tensor]  # Returns the result of a reduce. It may be called only after that reduce's waits.
_UNUSED_TAG = 2**30  # No rank sends a message with it.


class Transport(ABC):
    """The ranks among which buckets move. A bucket is flat, and has one piece for each rank, in rank order."""

    own_bucket_bytes = 2**20  # A tensor with a smaller piece shares a bucket, since a collective has a fixed cost.
    widens = False  # Whether buckets may travel in a narrower type than that of their sum.

    def __init__(self, group: Any, rank: int, size: int, device: torch.device) -> None:
        self.group, self.rank, self.size, self.device = group, rank, size, device
        # The bytes of all buckets so far: of those that went round a ring, and of those sent straight to each rank.
        self.ring_bytes = self.direct_bytes = 0

    @abstractmethod
    def gather(self, buckets: list[Tensor]) -> list[Wait]:
        """Fill in the other ranks' pieces of each bucket, in place."""

    @abstractmethod
    def reduce(
        self, buckets: list[Tensor], spans: list[slice], dtype: torch.dtype, may_round: bool = False
    ) -> tuple[list[Wait], Mean]:
        """Average this rank's piece of each bucket over the ranks, in `dtype`, into `spans` of one new flat tensor.

        With `may_round`, the mean may be rounded to the buckets' type in the end, if that saves a kernel.
        """

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> list[Wait]:
        self.ring_bytes += 2 * tensor.nbytes
        if self.size == 1 or isinstance(tensor, FakeTensor):
            return []
        options = dist.AllreduceOptions()
        options.reduceOp = op
        return self._waits([self.group.allreduce([_real(tensor)], options)])

    def broadcast(self, tensor: Tensor) -> list[Wait]:
        """Give all ranks the first rank's values, in place."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        return self._waits([self.group.broadcast([as_bytes(tensor)], options)])

    def all_to_all(self, received: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]) -> list[Wait]:
        self.direct_bytes += sent.nbytes
        if type(sent) is FakeTensor:
            return []
        options = dist.AllToAllOptions()
        return self._waits([self._all_to_all_group.alltoall_base(received, sent, from_each, to_each, options)])

    @property
    def _all_to_all_group(self) -> Any:
        return self.group

    def connect_all_to_all(self) -> list[Wait]:
        """Make the backend allocate its memory for all-to-alls now. All ranks call this together."""
        return []

    def disconnect(self) -> None:  # noqa: B027  (only gloo has a way)
        """Make ranks that wait for this one fail now."""

    def release(self) -> None:
        """Let go of the process groups, which shards that outlive the job must not keep."""
        self.group = None

    def _waits(self, works: Sequence[Any]) -> list[Wait]:
        return [functools.partial(self._wait, works)]

    def _wait(self, works: Sequence[Any], timeout: float) -> None:
        # A timeout would block the host. The next meeting notices a missing rank instead.
        for work in works:
            work.wait()


class Collectives(Transport):
    """The backend's own collectives, as on NCCL.

    With `widens`, gradients in a narrow type are exchanged as they are, and summed on arrival.

    That has the precision of a float32 reduce-scatter with half its bytes, and needs no whole float32 copy. It is for
    ranks on one host whose devices reach each other directly. Among all ranks of several hosts, an all-to-all would
    load each link many times more than a ring does. See Note [A reduce across nodes].
    """

    def __init__(
        self,
        group: Any,
        rank: int,
        size: int,
        device: torch.device,
        widens: bool,
        new_all_to_all_group: Callable[[], Any] | None = None,
    ) -> None:
        """Without `new_all_to_all_group`, all-to-alls use `group`. See Note [The all-to-all has a group of its own]."""
        super().__init__(group, rank, size, device)
        self.widens = widens
        self._new_all_to_all_group = new_all_to_all_group
        self._own_all_to_all_group: Any = None
        renamed = hasattr(dist.ProcessGroup, "all_gather_single_coalesced")  # In torch 2.13.
        self._gather = "all_gather_single_coalesced" if renamed else "allgather_into_tensor_coalesced"
        self._reduce = "reduce_scatter_single_coalesced" if renamed else "reduce_scatter_tensor_coalesced"

    @property
    def _all_to_all_group(self) -> Any:
        if self._new_all_to_all_group is not None and self._own_all_to_all_group is None:
            self._own_all_to_all_group = self._new_all_to_all_group()
        return self._own_all_to_all_group or self.group

    def connect_all_to_all(self) -> list[Wait]:
        if self._new_all_to_all_group is None or self._own_all_to_all_group is not None:
            return []
        sent = torch.zeros(self.size, dtype=torch.uint8, device=self.device)
        return self.all_to_all(torch.empty_like(sent), sent, [], [])

    def release(self) -> None:
        self.group = self._own_all_to_all_group = self._new_all_to_all_group = None

    def gather(self, buckets: list[Tensor]) -> list[Wait]:
        # As bytes, since backends support few of the types that a weight may have.
        wholes = [bucket.view(torch.uint8) for bucket in buckets]
        pieces = []
        for whole in wholes:
            size = whole.nbytes // self.size
            pieces.append(whole[self.rank * size : (self.rank + 1) * size])
            self.ring_bytes += whole.nbytes
        return self._waits(self._issue(self._gather, wholes, pieces))

    def reduce(
        self, buckets: list[Tensor], spans: list[slice], dtype: torch.dtype, may_round: bool = False
    ) -> tuple[list[Wait], Mean]:
        if buckets[0].dtype is dtype:
            return self._reduce_scatter(buckets, spans, dtype)
        # All buckets arrive side by side, a row for each sender, so that one kernel sums them all.
        arrivals = buckets[0].new_empty(self.size, spans[-1].stop)
        self.direct_bytes += arrivals.nbytes
        works = []
        if type(arrivals) is not FakeTensor:
            group = self._all_to_all_group
            for bucket, span in zip(buckets, spans, strict=True):
                works.append(group.alltoall(arrivals[:, span].unbind(), bucket.chunk(self.size)))
        # A mean in a 16-bit type is summed in float32 too, and rounded once.
        return self._waits(works), lambda: arrivals.mean(0, dtype=None if may_round else dtype)

    def _reduce_scatter(self, buckets: list[Tensor], spans: list[slice], dtype: torch.dtype) -> tuple[list[Wait], Mean]:
        total = buckets[0].new_empty(spans[-1].stop)
        self.ring_bytes += total.nbytes * self.size
        pieces = [total[span] for span in spans]
        if dtype.is_complex:
            pieces, buckets = list(map(_real, pieces)), list(map(_real, buckets))
        divide_first = dtype is torch.float16  # Its sum could overflow where the mean does not.
        if divide_first:
            buckets = [bucket / self.size for bucket in buckets]
        works = self._issue(self._reduce, pieces, buckets, dist.ReduceScatterOptions())
        return self._waits(works), lambda: total if divide_first else total.div_(self.size)

    def _issue(self, collective: str, outputs: Sequence[Tensor], *arguments: Any) -> list[Any]:
        if type(outputs[0]) is FakeTensor:  # There is nothing to move, and no fake kernel.
            return []
        return [getattr(self.group, collective)(outputs, *arguments)]


class Gloo(Transport):
    """A gloo group of the library's own. Its waits block the host, and so can time out."""

    widens = True

    def disconnect(self) -> None:
        # A wait that times out is the one way to make gloo close its connections.
        with contextlib.suppress(RuntimeError):
            work = self.group.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))

    def _wait(self, works: Sequence[Any], timeout: float) -> None:
        try:
            for work in works:
                if isinstance(work, RuntimeError):
                    raise work
                work.wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            raise PeerTimeout(None) from error


class GlooCollectives(Gloo):
    """For tensors on a GPU, which gloo's point-to-point messages cannot carry."""

    def gather(self, buckets: list[Tensor]) -> list[Wait]:
        self.ring_bytes += sum(bucket.nbytes for bucket in buckets)
        pieces = [list(bucket.view(torch.uint8).chunk(self.size)) for bucket in buckets]
        return self._waits([self.group.allgather([one], [one[self.rank]]) for one in pieces])

    def reduce(
        self, buckets: list[Tensor], spans: list[slice], dtype: torch.dtype, may_round: bool = False
    ) -> tuple[list[Wait], Mean]:
        arrivals = list(map(torch.empty_like, buckets))
        waits: list[Wait] = []
        for arrived, bucket in zip(arrivals, buckets, strict=True):
            waits += self.all_to_all(_real(arrived), _real(bucket), [], [])

        def mean() -> Tensor:
            total = buckets[0].new_empty(spans[-1].stop, dtype=dtype)
            for arrived, span in zip(arrivals, spans, strict=True):
                torch.mean(arrived.view(self.size, -1), 0, dtype=dtype, out=total[span])
            return total

        return waits, mean


class PointToPoint(Gloo):
    """Messages between each pair of CPU ranks. Gloo's own gather and reduce-scatter take about three times as long."""

    own_bucket_bytes = 256 * 2**10

    def gather(self, buckets: list[Tensor]) -> list[Wait]:
        self.direct_bytes += sum(bucket.nbytes for bucket in buckets)
        chunks, peers = [bucket.chunk(self.size) for bucket in buckets], self._peers()
        outgoing = [(peer, pieces[self.rank]) for pieces in chunks for peer in peers]
        return self.send_and_receive(outgoing, [(peer, pieces[peer]) for pieces in chunks for peer in peers])

    def reduce(
        self, buckets: list[Tensor], spans: list[slice], dtype: torch.dtype, may_round: bool = False
    ) -> tuple[list[Wait], Mean]:
        self.direct_bytes += sum(bucket.nbytes for bucket in buckets)
        chunks = [bucket.chunk(self.size) for bucket in buckets]
        arrivals = {peer: buckets[0].new_empty(spans[-1].stop) for peer in self._peers()}
        outgoing = [(peer, pieces[peer]) for pieces in chunks for peer in arrivals]
        incoming = [(peer, arrived[span]) for span in spans for peer, arrived in arrivals.items()]

        def mean() -> Tensor:
            first, *others = arrivals.values()
            total = first.to(torch.float32 if dtype is torch.float16 else dtype)  # A float16 sum could overflow.
            for other in others:
                total.add_(other)
            for pieces, span in zip(chunks, spans, strict=True):
                total[span].add_(pieces[self.rank])
            return total.div_(self.size).to(dtype)

        return self.send_and_receive(outgoing, incoming), mean

    def send_and_receive(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> list[Wait]:
        """Start moving these tensors, each of which is paired with the rank that it goes to or comes from.

        Sends go first. A send holds the connection's lock, on which gloo's thread would spin if data came in.
        """
        works: list[Any] = []
        try:
            works.extend(self.group.send([piece], peer, 0) for peer, piece in outgoing)
            works.extend(self.group.recv([piece], peer, 0) for peer, piece in incoming)
        except RuntimeError as error:
            # A peer is gone. The error is put off until the wait, whose caller finds out which rank has failed.
            works.insert(0, error)
        return self._waits(works)

    def _peers(self) -> list[int]:
        return [(self.rank + offset) % self.size for offset in range(1, self.size)]


class Alone(Transport):
    """A world of one. A reduce copies all gradients into one bucket, which is the result."""

    def gather(self, buckets: list[Tensor]) -> list[Wait]:
        return []

    def reduce(
        self, buckets: list[Tensor], spans: list[slice], dtype: torch.dtype, may_round: bool = False
    ) -> tuple[list[Wait], Mean]:
        (shared,) = buckets
        return [], lambda: shared


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
