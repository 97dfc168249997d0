"""A unit, and its weights while they are whole."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.layout import UnitLayout
from sharded.schedule import Entry
from sharded.tensor import ShardedParameter

if TYPE_CHECKING:
    from sharded.runtime.binding import Binding
    from sharded.runtime.model import Model


class Unit:
    """Parameters that are gathered and reduced together. A `mask` picks some of them, by position, as bits."""

    def __init__(self, number: int, layout: UnitLayout, params: list[ShardedParameter]) -> None:
        self.number, self.name, self.members = number, layout.name, layout.members
        self.params = [params[index] for index in layout.members]
        self.everything = (1 << len(self.params)) - 1
        self.entries: dict[tuple[str, int], Entry] = {}
        # Where the parameters are attributes: a module, a name, and the parameter's position.
        self.places: list[tuple[weakref.ref[nn.Module], str, int]] = []
        self.rnns: list[weakref.ref[nn.RNNBase]] = []
        self.kept: weakref.ref[Whole] | None = None  # Weak: a whole lives only while some use holds it.
        self.binding: Binding | None = None
        self.pins = 0  # Open `gathered` contexts.
        self.pinned: Whole | None = None

    def positions(self, mask: int) -> list[int]:
        return [position for position in range(len(self.params)) if mask >> position & 1]

    def whole(self) -> Whole | None:
        """The gathered weights, if they are still held and still current."""
        return None if self.kept is None else self.kept()

    def forget_whole(self) -> None:
        if (whole := self.whole()) is not None:
            whole.tensors = []
        self.kept = self.pinned = None


class Source(NamedTuple):
    """Left on a storage that holds a whole weight, or a cast of one, to say how it can be had again."""

    model: weakref.ref[Model]
    number: int  # Of the parameter, in the model.
    exact: bool  # In the shard's own type, not the compute type.
    stamp: int
    version: int
    cast: torch.dtype | None = None


def source_of(tensor: Tensor) -> Source | None:
    return getattr(tensor.untyped_storage(), "sharded_source", None)


def mark_source(tensor: Tensor, source: Source) -> None:
    tensor.untyped_storage().sharded_source = source  # type: ignore[attr-defined]


class Whole:
    """A unit's gathered weights. Dropping the last reference releases them."""

    def __init__(self, model: Model, unit: Unit, tensors: list[Tensor]) -> None:
        self.tensors, self.model, self.size = tensors, model.id, model.entry("gather", unit).size
        self.versions: list[int] = []
        # Positions of the copies, whose edits would be lost, and of those that are the shards (in a world of one).
        self.copies: list[int] = []
        self.aliases: list[int] = []

    def prepare(self, model: Model, unit: Unit) -> None:
        """Before the model's code gets the tensors, which it may save for the backward, or edit."""
        if self.versions:
            return
        tensors, reference = self.tensors, weakref.ref(model)
        self.versions = list(map(torch_internals.version_of, tensors))
        for index, tensor, version in zip(unit.members, tensors, self.versions, strict=True):
            mark_source(tensor, Source(reference, index, False, model.stamp, version))
        self.copies = [at for at, tensor in enumerate(tensors) if type(tensor) is Tensor and tensor.numel()]
        if model.placement.size == 1:
            self.aliases = [at for at in self.copies if _shares_memory(tensors[at], unit.params[at].local)]
            self.copies = sorted({*self.copies} - {*self.aliases})
        for at in self.copies:
            if not torch_internals.is_unwritten(tensors[at]):  # A landing is still watched from its last use.
                torch_internals.watch_for_writes(tensors[at])


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()
