"""A unit that is called several times in a row, as a head is on chunks of tokens, is reduced once.

Note [Gradients of repeated calls]
    Each call has a gather node of its own, and so a whole gradient of its own. If the unit is about to get another,
    they are summed here, in the type of their sum. That sum takes the place of the reduce in flight, which is waited
    for first, so no more whole gradients are held than otherwise. For the same reason only one large unit is held at
    a time: its sum is handed in as soon as the backward turns to another large one.

    The graph says which nodes are still to come. It cannot say that of a reentrant recomputation, which makes its
    nodes during the backward. There, a unit is expected again if it is the backward's first, or has come twice already.
    A wrong guess costs time and changes no result, and the ranks need not guess alike.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from sharded.isolation import Isolated
from sharded.runtime.node import Gathered
from sharded.runtime.state import ModelState
from sharded.runtime.unit import Unit
from sharded.schedule import ADVANCE_REDUCES, Entry, batch_limit

_SIZE = attrgetter("gather_entry.size")


@dataclass
class _Sum:
    """The gradients of a unit's calls so far, by position in the unit."""

    model: ModelState
    is_expected: bool = True  # Whether more may come.
    totals: dict[int, Tensor | None] = field(default_factory=dict)
    types: dict[int, torch.dtype] = field(default_factory=dict)  # The widest in which each has arrived.


class Repeats:
    """See Note [Gradients of repeated calls]."""

    def __init__(self) -> None:
        self.sums: dict[Unit, _Sum] = {}  # Oldest first.
        self.begin([])

    def begin(self, due: list[Gathered]) -> None:
        """A backward begins, which will run the nodes of `due`."""
        self._due = sorted(due, key=attrgetter("number"), reverse=True)  # Autograd runs the latest first.
        self._places = {gathered.number: place for place, gathered in enumerate(self._due)}
        self._last_places = {gathered.unit: place for place, gathered in enumerate(self._due)}
        self._next = 0  # The place of the first node that has not run.
        self._last_finished: Unit | None = None

    def expects_more(self, gathered: Gathered) -> bool:
        """A node has got its gradients. Returns whether its unit is to wait for those of another."""
        unit, is_in_graph = gathered.unit, gathered.number in self._places
        if is_in_graph:
            self._next = self._places[gathered.number] + 1
        elif unit in self.sums or self._last_finished in (None, unit):
            return True
        is_still_due = unit in self._last_places and self._last_places[unit] >= self._next
        if is_still_due and self._comes_soon(gathered.model, unit):
            return True
        self._last_finished = unit
        return False

    def _comes_soon(self, model: ModelState, unit: Unit) -> bool:
        between = {unit}
        for place in range(self._next, len(self._due)):
            if self._due[place].unit is unit:
                return True
            between.add(self._due[place].unit)
            if not _fit_together(model, between):
                break
        return False

    def add(self, model: ModelState, unit: Unit, grads: dict[int, Tensor | None], is_expected: bool) -> None:
        """A backward must be open, and the home stream current.

        Even the last call's gradients only join the sum, so that they are freed before the sum is cast.
        """
        if unit not in self.sums:
            if self._last_finished is not None and _SIZE(unit) > _small_bytes(model):
                # All ranks must do this at one point, since the later stages of a reduce are collectives too.
                model.coordinator.need(Entry(ADVANCE_REDUCES, model.id, unit.number, 0, 0))
            self.sums[unit] = _Sum(model)
        held = self.sums[unit]
        held.is_expected = is_expected
        with Isolated():
            for at, grad in grads.items():
                total = held.totals.setdefault(at, None)
                if grad is None:
                    continue
                held.types[at] = torch.promote_types(held.types.get(at, grad.dtype), grad.dtype)
                if total is None:
                    held.totals[at] = grad.to(torch.promote_types(unit.sum_types[at], grad.dtype), copy=True)
                else:
                    total.add_(grad)

    def turn_to(self, model: ModelState, unit: Unit) -> None:
        """The backward is about to work on `unit`. Hand in the sums that are complete, or that leave no room for it."""
        for other in [other for other in self.sums if other is not unit]:
            if not self.sums[other].is_expected or not _fit_together(model, {unit, *self.sums}):
                self._hand_in(other)

    def hand_in_all(self) -> None:
        for unit in list(self.sums):
            self._hand_in(unit)

    def _hand_in(self, unit: Unit) -> None:
        """A sum is rounded once, and then travels as the gradient of a single call does."""
        held, self._last_finished = self.sums.pop(unit), unit
        held.model.wholes.release(unit)
        with held.model.coordinator.home.entered(), Isolated():
            for at, dtype in held.types.items():
                held.totals[at] = held.totals[at].to(dtype)  # type: ignore[union-attr]
            held.model.gradients.hand_in(unit, held.totals)


def _small_bytes(model: ModelState) -> float:
    return batch_limit(sum(map(_SIZE, model.units)))


def _fit_together(model: ModelState, units: Collection[Unit]) -> bool:
    """Whether all but the largest take no more room than the small reduces that wait for their batch may."""
    sizes = list(map(_SIZE, units))
    return bool(sum(sizes) - max(sizes) <= _small_bytes(model))
