"""Moving tokens to their experts and back, and the parts of an expert among the ranks that share it.

All ranks make each of these calls, at the same point of the plan.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.comm import Stages, Transport
from sharded.errors import ShardedError
from sharded.layout import Assignment, Cut, as_bytes
from sharded.runtime.unit import Unit


@functools.lru_cache(64)
def _slots(assignment: Assignment, rank: int, device: torch.device) -> Tensor:
    """For each expert, where this rank sends its tokens: `rank * width + place`, with the expert's place on that rank.

    One more slot, past all others, is for an index that names no expert.
    """
    return torch.tensor([*assignment.slots(rank), assignment.width * len(assignment.ranges)], device=device)


_overlaps = functools.lru_cache(256)(Assignment.overlaps)


class Route:
    """Which rank computes each (token, choice) pair of one call. The host waits for the device once, to learn that."""

    def __init__(self, model: Any, unit: Unit, index: Tensor) -> None:
        self._model, self._unit, placement = model, unit, model.placement
        self._cuts: list[Cut] = [param.spec.cut for param in unit.params]
        self._assignment = assignment = Assignment.of(max(self._cuts, key=lambda cut: cut.numel))
        size, width, self._shape = placement.size, assignment.width, index.shape
        own = assignment.ranges[placement.rank]
        self.experts, self._expert_count = slice(own.start, own.stop), len(own)  # Those that this rank computes.
        if model.coordinator.world.simulated:  # There are no values, so the routing is taken to be even.
            self._order = torch.arange(index.numel(), device=index.device)
            self._to_each = self._from_each = [(index.numel() + rank) // size for rank in range(size)]
            self.index = (self._order % self._expert_count).to(index.dtype)[:, None]
            return
        flat = index.reshape(-1).long()
        slots = _slots(assignment, placement.rank, flat.device)
        slots = slots[flat.where((flat >= 0) & (flat < assignment.count), assignment.count)]
        self._order = slots.argsort(stable=True)
        counts = slots.new_zeros(size * width + 1).scatter_add_(0, slots, torch.ones_like(slots))
        # Each rank is told how many pairs each of its experts gets, and last, how many indices name no expert.
        sent = torch.cat([counts[:-1].view(size, width), counts[-1].expand(size, 1)], 1)
        arrived = self._exchange(sent, [1] * size, [1] * size)
        totals = torch.stack([sent[:, :-1].sum(1), arrived[:, :-1].sum(1), arrived[:, -1]])
        self._to_each, self._from_each, unknown = totals.tolist()
        if any(unknown):
            raise ShardedError(
                f"{unit.name} was given an expert's index that is not from 0 to {assignment.count - 1}. To send a "
                "token nowhere, give it any expert and a weight of zero."
            )
        # For each pair that arrives here, the place of its expert in this rank's stacks.
        places = torch.arange(width, dtype=index.dtype, device=flat.device).repeat(size)
        self.index = places.repeat_interleave(arrived[:, :-1].reshape(-1), output_size=sum(self._from_each))[:, None]

    # Tokens

    def send_tokens(self, tokens: Tensor) -> Tensor:
        """Takes a row for each of this rank's tokens, and returns a row for each pair that this rank computes."""
        return self._exchange(tokens[self._order // max(self._shape[1], 1)], self._to_each, self._from_each)

    def send_choices(self, values: Tensor) -> Tensor:
        """Takes values as [tokens, choices], and returns a row of one value for each pair that this rank computes."""
        return self._exchange(values.reshape(-1, 1)[self._order], self._to_each, self._from_each)

    def bring_back(self, rows: Tensor) -> Tensor:
        """Takes a row for each pair that this rank computes, and returns its own tokens', as [tokens, choices, ...]."""
        arrived = self._exchange(rows, self._from_each, self._to_each)
        return torch.empty_like(arrived).index_copy_(0, self._order, arrived).view(*self._shape, *rows.shape[1:])

    # Weights

    def stacks(self) -> list[Tensor]:
        """The experts that this rank computes, in the compute type. Where it can, each is an alias of its shard."""
        found, placement = [], self._model.placement
        for param, cut, dtype in zip(self._unit.params, self._cuts, self._unit.compute_types, strict=True):
            flat = param.local.detach().reshape(-1).to(placement.device, dtype)
            if (overlaps := _overlaps(self._assignment, cut, placement.rank)) is not None:
                given, taken = overlaps
                pieces = [flat[span.start : span.stop] for span in given if span]
                flat = self._exchange(torch.cat([flat[:0], *pieces]), list(map(len, given)), taken)
            found.append(flat.view(self._expert_count, *cut.shape[1:]))
        return found

    def own_rows(self, at: int, grad: Tensor | None) -> Tensor:
        """This rank's rows of the averaged gradient of parameter `at`, given that of its stack. None means zeros."""
        placement, cut, summed = self._model.placement, self._cuts[at], self._unit.sum_types[at]
        shape, overlaps = cut.local_shape(placement.rank), _overlaps(self._assignment, cut, placement.rank)
        if overlaps is None and grad is not None:
            return grad.to(summed, copy=True, memory_format=torch.contiguous_format).view(shape).div_(placement.size)
        total = torch.zeros(math.prod(shape), dtype=summed, device=placement.device)
        if overlaps is not None:
            given, taken = overlaps
            flat = total.new_zeros(sum(taken), dtype=self._unit.compute_types[at]) if grad is None else grad.reshape(-1)
            spans = list(filter(None, given))
            arrived = self._exchange(flat, taken, list(map(len, given)))
            for span, piece in zip(spans, arrived.split(list(map(len, spans))), strict=True):
                total[span.start : span.stop].add_(piece, alpha=1 / placement.size)  # A float16 sum could overflow.
        return total.view(shape)

    def _exchange(self, rows: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        """An all-to-all of rows. They travel as bytes, since backends support few types."""
        placement, each = self._model.placement, math.prod(rows.shape[1:]) * rows.element_size()
        arrived = rows.new_empty(sum(from_each), *rows.shape[1:])
        self._model.counts.bytes_exchanged += (sum(to_each) - to_each[placement.rank]) * each
        into, sent = as_bytes(arrived), as_bytes(rows)
        bytes_from, bytes_to = [count * each for count in from_each], [count * each for count in to_each]
        stages = _all_to_all(placement.transport(), into, sent, bytes_from, bytes_to)
        placement.coordinator.run(stages, "exchange", self._unit.name)
        return arrived


def _all_to_all(
    transport: Transport, into: Tensor, sent: Tensor, from_each: list[int], to_each: list[int]
) -> Stages[None]:
    yield transport.all_to_all(into, sent, from_each, to_each)
