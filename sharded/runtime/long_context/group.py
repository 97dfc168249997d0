"""The ranks that split one batch: how they find each other, and how tensors move among them.

Note [A group's exchanges]
    An exchange cannot be served by a rank that has no use for it, and on NCCL it must have the same place among the
    gathers and reduces on all of its ranks. So each is an entry of the plan, at which the hosts meet. A rank waits
    until its whole group has come, and all say what they are about to send. Only then is the collective started.

    If a rank of the group is missing at the start of a call, the others run that call unsplit. Later that is no longer
    possible, and they raise. Other groups only serve the meeting, so they may do something else entirely.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from sharded.comm import Stages, Transport
from sharded.errors import DesyncError, ShardedError
from sharded.isolation import Isolated
from sharded.layout import as_bytes
from sharded.runtime.model import Model
from sharded.schedule import GROUP_EXCHANGE, Entry, name_ranks, ranks_in
from sharded.torch_internals import FakeTensor


def members_of(rank: int, size: int) -> tuple[int, ...]:
    """The `size` neighbouring ranks that `rank` is one of."""
    first = rank - rank % size
    return tuple(range(first, first + size))


class Group:
    def __init__(self, model: Model) -> None:
        self._model = weakref.ref(model)
        self.size = model.options.context_parallel
        self.members = members_of(model.coordinator.rank, self.size)
        self.rank = self.members.index(model.coordinator.rank)
        self.bits = sum(1 << member for member in self.members)

    @property
    def model(self) -> Model:
        if (model := self._model()) is None or model.problem is not None:
            raise ShardedError("This model has been deleted or unwrapped since its forward. Run the backward first.")
        return model

    def meet(self, subject: Hashable) -> dict[Hashable, int]:
        """Wait for the group. Returns the ranks of the whole job that have come here, as bits, by their subjects."""
        model = self.model
        coordinator = model.coordinator
        with model.forward.backward.lock:
            model.forward.open(model)
            if coordinator.schedule.open is None or model.versions.is_lone or not coordinator.door.is_open():
                return {}
            return coordinator.meet_at(Entry(GROUP_EXCHANGE, model.id, 0, 0, 0), subject, self.bits)

    @contextlib.contextmanager
    def exchanging(self, what: str, form: object) -> Iterator[None]:
        """Around an exchange in the middle of a split call. `form` is whatever the ranks must agree on.

        Any error inside ends the job, since the others would wait on the device for this rank.
        """
        self._require_together(what, form)
        try:
            with Isolated():
                yield
        except BaseException as error:
            if not (coordinator := self.model.coordinator).world.alone:
                coordinator.abort(f"rank {coordinator.rank} raised {error!r:.900} in {what}. Restart the job.")
            raise

    def _require_together(self, what: str, form: object) -> None:
        subject = what, repr(form)
        if missing := self.bits & ~self.meet(subject).get(subject, 0) & ~(1 << self.members[self.rank]):
            raise DesyncError(
                f"Under context_parallel={self.size}, rank {self.members[self.rank]} has come to {what}, but "
                f"{name_ranks(ranks_in(missing))} did not. The ranks of a group compute one batch together, so they "
                "must run the same layers and the same backwards. If the model skips layers at random, give them the "
                "same seed: sharded.data_ranks(model)[0]. If one of them has raised, see the error there."
            )

    def all_to_all(self, sent: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        """Takes and returns a flat tensor, and counts in elements. It travels as bytes, as backends have few types."""
        model, width = self.model, sent.element_size()
        arrived = sent.new_empty(sum(from_each))
        model.counts.bytes_exchanged += (sum(to_each) - to_each[self.rank]) * width
        if type(sent) is not FakeTensor:
            sizes = [count * width for count in from_each], [count * width for count in to_each]
            model.coordinator.run(_all_to_all(self._transport(), as_bytes(arrived), as_bytes(sent), *sizes), "exchange")
        return arrived

    def all_gather(self, bucket: Tensor) -> None:
        """Fill in the other ranks' rows of `bucket`, which has one for each rank."""
        model = self.model
        model.counts.bytes_exchanged += (self.size - 1) * bucket[0].numel() * bucket.element_size()
        if type(bucket) is not FakeTensor:
            model.coordinator.run(_all_gather(self._transport(), bucket.view(-1).view(torch.uint8)), "exchange")

    def _transport(self) -> Transport:
        return self.model.placement.transport(self.members)


def _all_to_all(
    transport: Transport, into: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]
) -> Stages[None]:
    yield transport.all_to_all(into, sent, from_each, to_each)


def _all_gather(transport: Transport, bucket: Tensor) -> Stages[None]:
    yield transport.gather([bucket])
