"""A unit, its weights while they are whole, and units as a batch of the plan moves them."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import GatherItem, ReduceItem, record_on
from sharded.layout import Cut, UnitLayout
from sharded.schedule import Batch, Entry, Key
from sharded.tensor import ShardedParameter
from sharded.tensor.extensions import EXTENSION, Extension
from sharded.tensor.packed import Packing

# Of a parameter, for loops that have turned `__torch_function__` off.
requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
MARK = "sharded_mark"  # On the storage of a whole or its cast: a `Provenance`, a position, and a version.


class Unit:
    """Parameters that are gathered and reduced together. A `mask` picks some of them, by position, as bits."""

    def __init__(
        self,
        model: int,
        number: int,
        layout: UnitLayout,
        params: Sequence[ShardedParameter],
        compute_types: Sequence[torch.dtype | None],
        reduce_dtype: torch.dtype | None,
    ) -> None:
        self.model, self.number, self.name, self.members = model, number, layout.name, layout.members
        self.params: list[ShardedParameter] = [params[index] for index in layout.members]
        self.everything = (1 << len(self.params)) - 1
        self._asked_compute_types = [compute_types[index] for index in layout.members]
        self._asked_sum_type = reduce_dtype
        # Where the parameters are attributes: a module, a name, and the parameter's position.
        self.places: list[tuple[weakref.ref[nn.Module], str, int]] = []
        self.rnns: Collection[nn.RNNBase] = ()  # Held weakly. Each keeps a list of the weights that it last looked up.
        self.packed: dict[int, tuple[Packing, list[int]]] = {}  # For each quantized weight: where its parts are.
        self.extended: dict[int, Extension] = {
            at: vars(param)[EXTENSION] for at, param in enumerate(self.params) if EXTENSION in vars(param)
        }
        self.work_out_types()

    def work_out_types(self) -> None:
        """When the unit is built, and whenever one of its parameters has been converted."""
        self.compute_types: list[torch.dtype] = []
        self.sum_types: list[torch.dtype] = []
        self._narrow_types: list[torch.dtype] = []
        for param, asked in zip(self.params, self._asked_compute_types, strict=True):
            compute = summed = stored = param.local.dtype
            if stored.is_floating_point:
                compute, summed = asked or stored, self._asked_sum_type or _at_least_float32(stored)
            self.compute_types.append(compute)
            self.sum_types.append(summed)
            self._narrow_types.append(min(summed, compute, key=attrgetter("itemsize")))
        self.reduces_narrow = self._narrow_types != self.sum_types  # Whether gradients are narrower than their sums.
        self._entries: dict[tuple[str, int], Entry] = {}
        self.gather_entry = self.entry("gather", self.everything)

    def positions(self, mask: int) -> list[int]:
        return [at for at in range(len(self.params)) if mask >> at & 1]

    def item(self, op: str, at: int) -> Any:
        """How a parameter travels in an entry with this `op`."""
        cut, stored = self.params[at].spec.cut, self.params[at].local.dtype
        if op in ("gather", "fetch"):
            return GatherItem(cut, stored, self.compute_types[at] if op == "gather" else stored)
        sent = self.sum_types[at] if op == "reduce" else self._narrow_types[at]
        # A node's sums have the range of float32, which bfloat16 shares and float16 lacks.
        may_round = sent is torch.bfloat16 and self._asked_sum_type is None
        return ReduceItem(cut, sent, self.sum_types[at], stored, sent if may_round else None)

    def entry(self, op: str, mask: int) -> Entry:
        if (op, mask) not in self._entries:
            if len(self._entries) > 4 * len(self.params) + 8:
                self._entries.clear()
            items = [self.item(op, at) for at in self.positions(mask)]
            size = sum(item.cut.numel * item.dtype.itemsize for item in items)
            self._entries[op, mask] = Entry(op, self.model, self.number, mask, size)
        return self._entries[op, mask]

    def reduce_entry(self, grads: Mapping[int, Tensor | None]) -> Entry:
        """The entry that reduces these gradients, by position, in the fewest bytes that lose nothing."""
        # A sum from `no_sync` is wider than the compute type, as is the gradient of a use outside the model.
        is_narrow = self.reduces_narrow
        for at, grad in grads.items():
            if grad is not None and grad.dtype is not self.compute_types[at]:
                is_narrow = False
        return self.entry("narrow reduce" if is_narrow else "reduce", sum([1 << at for at in grads]))


class Whole:
    """A unit's gathered weights, in the compute type. Dropping the last reference releases them."""

    def __init__(self, unit: Unit, tensors: list[Tensor], stream: torch.Stream | None) -> None:
        """They are ready on `stream`, which is None on the CPU."""
        self.unit, self.tensors = unit, tensors
        self.streams = [] if stream is None else [stream]  # Those that may use them.
        self.versions: list[int] = []  # Of the tensors, from when the model's code first got them.

    def share_with_current_stream(self) -> None:
        """Before code uses the tensors. See Note [The home stream]."""
        if not self.streams:
            return
        current = torch.accelerator.current_stream(self.streams[0].device_index)
        if current not in self.streams:
            current.wait_stream(self.streams[0])
            record_on(current, self.tensors)
            self.streams.append(current)


class BoundBatch:
    """A batch of the plan with its parameters looked up. A model keeps these, since the same come at every step."""

    def __init__(self, batch: Batch, units: Sequence[Unit], with_node_sums: bool) -> None:
        self.op = batch[0].entry.op
        self.names = [units[key.entry.unit].name for key in batch]
        self.label = ", ".join(self.names)
        self.positions = {key: units[key.entry.unit].positions(key.entry.mask) for key in batch}
        members = [(units[key.entry.unit], at) for key in batch for at in self.positions[key]]
        self.params = [unit.params[at] for unit, at in members]
        self.indices = [unit.members[at] for unit, at in members]
        placement, is_gather = self.params[0].spec.placement, self.op in ("gather", "fetch")
        # These travel as their class says, and the buckets have nothing in their places.
        self.extended = {
            place: (unit.extended[at], unit.compute_types[at])
            for place, (unit, at) in enumerate(members)
            if self.op == "gather" and at in unit.extended
        }
        self.items: tuple[Any, ...] = tuple(
            unit.item(self.op, at)._replace(cut=Cut((0,), placement.size))
            if place in self.extended
            else unit.item(self.op, at)
            for place, (unit, at) in enumerate(members)
        )
        items = self.items
        self.buckets: Any = placement.gather_for(items) if is_gather else placement.reduce_for(items, with_node_sums)
        narrow = is_gather or placement.route.widens or placement.route.hops is not None
        self.sent_bytes = sum(item.cut.numel * (item.dtype if narrow else item.summed).itemsize for item in items)
        self.spans: dict[Key, slice] = {}  # Where each key's parameters are among all.
        end = 0
        for key in batch:
            start, end = end, end + len(self.positions[key])
            self.spans[key] = slice(start, end)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize >= 4 else torch.float32
