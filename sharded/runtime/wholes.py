"""The owner of a model's gathered weights.

Note [Who holds a whole]
    A whole is released when the last of these lets go. No storage is ever shrunk or reused under a live tensor.

    a binding             while a call of its unit runs
    the window            until it goes unused from one gather to the next, or the pass ends
    a forward's record    until its backward: at stage 2 all units, with a budget the latest that fit, else the last
    a pin                 during `gathered`, or a method such as `generate`

    Whatever a pass misses is gathered again, so holding too little costs time and changes no result. A write to the
    weights empties all wholes at once, whoever holds them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sharded import torch_internals
from sharded.comm import Stages, all_at_once
from sharded.runtime.activations import Activations
from sharded.runtime.edits import Edits
from sharded.runtime.float8 import Float8Scales
from sharded.runtime.node_cache import NodeCache
from sharded.runtime.options import Options
from sharded.runtime.unit import BoundBatch, Unit, Whole
from sharded.schedule import Key
from sharded.tensor import LOCAL, Placement, ShardedParameter, Versions

# What a whole is kept for: its unit, and the id of its node if it has one. Another unit's node may reuse that id.
KeptFor = tuple[Unit, int | None]


@dataclass(eq=False)
class ForwardRecord:
    """What a forward's backward needs: its gather nodes, and the units left whole for it. Only its graph holds it."""

    model: int
    name: str  # Of the module that was called.
    nodes: list[weakref.ref[Any]] = field(default_factory=list)
    kept: dict[KeptFor, Whole] = field(default_factory=dict)
    in_backward: bool = False
    activations: Activations | None = None  # If they have a budget.
    last_bound: tuple[KeptFor, Whole] | None = None
    saved_since: dict[Unit, Wholes] = field(default_factory=dict)  # Units saved by autograd since `last_bound`.

    def finish(self) -> None:
        """Keep whole what the backward needs first: the last unit, and any whose weights were used after it began."""
        if self.activations is not None:
            self.activations.finish()
        last, self.last_bound = self.last_bound, None
        if last is not None:
            self.kept.setdefault(*last)
        while self.saved_since:
            unit, wholes = self.saved_since.popitem()
            if wholes.keeps_only_the_last and (whole := wholes.find(unit)) and whole not in self.kept.values():
                self.kept[unit, None] = whole


@dataclass(slots=True)
class Binding:
    """What a unit's parameters resolve to while it runs."""

    whole: Whole
    used: list[Tensor]  # What the model's code gets of the wholes. They lead to the parameters if it is differentiable.
    attributes: list[Tensor]  # The same, in the classes that the parameters had.
    differentiable: bool
    key: KeptFor
    calls: int = 0  # Running calls that hold it. With none, it was made for a read from outside the unit.


class Wholes:
    def __init__(
        self,
        units: list[Unit],
        placement: Placement,
        options: Options,
        versions: Versions,
        cache: NodeCache | None,
        scales: Float8Scales | None,
    ) -> None:
        self._units, self._placement, self._options, self._versions = units, placement, options, versions
        self._node_cache, self._scales = cache, scales
        self.edits = Edits(placement.coordinator, versions, cache)
        self.keeps_only_the_last = options.stage == 3 and options.memory_budget is None
        self.bindings: dict[Unit, Binding] = {}
        # The window has two parts: the units that were used since the last gather, and those used just before it.
        self.recent: dict[Unit, Whole] = {}
        self._older: dict[Unit, Whole] = {}
        self._live: dict[Unit, weakref.ref[Whole]] = {}
        self._records: weakref.WeakKeyDictionary[ForwardRecord, None] = weakref.WeakKeyDictionary()  # Oldest first.
        self._pins, self._pinned = Counter[Unit](), dict[Unit, Whole]()
        self._aliased: dict[int, ShardedParameter] = {}  # Parameters whose rows a plain tensor may share.

    def find(self, unit: Unit) -> Whole | None:
        """The unit's whole, if it is still held and still current."""
        whole = self._live[unit]() if unit in self._live else None
        if whole is not None and unit in self._pins:
            self._pinned[unit] = whole
        return whole

    def held(self) -> list[Whole]:
        return [whole for reference in self._live.values() if (whole := reference()) is not None]

    def gather(self, unit: Unit) -> Whole:
        coordinator = self._placement.coordinator
        whole = Whole(unit, coordinator.gather(unit.gather_entry, self._options.timeout), coordinator.home.current())
        self._live[unit] = weakref.ref(whole)
        if unit in self._pins:
            self._pinned[unit] = whole
        return whole

    def start(self, batch: BoundBatch, sizes: list[int]) -> Stages[dict[Key, list[Tensor]]]:
        """The bytes of what travels outside the batch's buckets are added to `sizes`."""
        shards = list(map(LOCAL, batch.params))
        if batch.extended:
            wholes = yield from self._gather_with_extensions(batch, shards, sizes)
        elif batch.op == "fetch" and any(param.spec.part for param in batch.params):
            wholes = yield from all_at_once([param.spec.gather(param.local) for param in batch.params])
        elif self._node_cache is not None and batch.op == "gather":
            wholes = yield from self._node_cache.gather(batch, shards)
        else:
            wholes = yield from batch.buckets.run(shards, self._placement.stream_for(shards))
        return {key: wholes[span] for key, span in batch.spans.items()}

    def _gather_with_extensions(
        self, batch: BoundBatch, shards: list[Tensor], sizes: list[int]
    ) -> Stages[list[Tensor]]:
        transfers: list[Any] = []
        for at, (extension, dtype) in batch.extended.items():
            wrap = extension.wrapped
            if self._scales is not None and batch.indices[at] in self._scales:
                wrap = functools.partial(self._scales.wrapped, batch.indices[at])
            transfers.append(extension.gather(batch.params[at], dtype, sizes, wrap))
            shards[at] = shards[at].new_empty(0)
        if self._node_cache is None:
            transfers.append(batch.buckets.run(shards, self._placement.stream_for(shards)))
        else:
            transfers.append(self._node_cache.gather(batch, shards))
        *extended, wholes = yield from all_at_once(transfers)
        for at, whole in zip(batch.extended, extended, strict=True):
            wholes[at] = whole
        return wholes  # type: ignore[no-any-return]

    # Bindings, and the window

    def bind(self, binding: Binding) -> None:
        """Replace the unit's binding. Calls that are running go on with the new one."""
        unit = binding.whole.unit
        if unit in self.bindings:
            binding.calls = self.bindings[unit].calls
            self._unbind(unit)
        self.bindings[unit] = binding

    def begin_call(self, binding: Binding) -> None:
        """Put the wholes on their modules as attributes, where they are quick to find and can be compiled."""
        binding.calls += 1
        for module_ref, name, at in binding.whole.unit.places:
            if (module := module_ref()) is not None:
                module.__dict__[name] = binding.attributes[at]

    def end_call(self, unit: Unit) -> None:
        if unit in self.bindings and (binding := self.bindings[unit]).calls:
            binding.calls -= 1
            if not binding.calls:
                self._older[unit] = binding.whole
                self._unbind(unit)

    def _unbind(self, unit: Unit) -> None:
        binding = self.bindings.pop(unit)
        for module_ref, name, _ in unit.places:
            if (module := module_ref()) is not None and name in module.__dict__:
                del module.__dict__[name]
        for rnn in unit.rnns:
            params = dict(zip(map(id, binding.attributes), unit.params, strict=True))
            weights = torch_internals.rnn_weights(rnn)
            weights[:] = [params.get(id(weight), weight) for weight in weights]
        if self.edits.write_back(binding.whole, binding.used):
            self._forget(unit)

    def release(self, unit: Unit) -> None:
        """Take a unit out of the window. It stays whole if it is running."""
        self.recent.pop(unit, None)
        self._older.pop(unit, None)
        if unit in self.bindings and not self.bindings[unit].calls:
            self._unbind(unit)

    def move_window(self) -> None:
        """Before each gather."""
        for unit in [unit for unit in self._older if unit not in self.recent]:
            self.release(unit)
        self._older, self.recent = self.recent, {}

    def empty_window(self) -> None:
        for unit in [*self.recent, *self._older]:
            self.release(unit)

    # Keeping wholes for later

    def keep(self, record: ForwardRecord, key: KeptFor, whole: Whole) -> None:
        """Keep a unit that a forward has just bound for the backward, as far as the stage and the budget allow."""
        record.saved_since = {}
        if self.keeps_only_the_last:
            record.last_bound = key, whole
            return
        record.kept[key] = whole
        if (room := self._options.memory_budget) is not None:
            self._records[record] = None
            self._drop_what_exceeds(room, whole.unit.model)

    def _drop_what_exceeds(self, room: int, model: int) -> None:
        """The oldest go first, since the backward comes to them last."""
        for record in reversed(list(self._records)):
            for key, whole in reversed(list(record.kept.items())):
                if whole.unit.model == model:
                    room -= whole.unit.gather_entry.size
                    if room < 0:
                        del record.kept[key]

    def units_that_fit(self) -> list[Unit]:
        room = self._options.memory_budget or math.inf
        sizes = itertools.accumulate(unit.gather_entry.size for unit in self._units)
        return [unit for unit, total in zip(self._units, sizes, strict=True) if total <= room]

    @contextlib.contextmanager
    def pinning(self, units: Sequence[Unit]) -> Iterator[None]:
        """Keep these units whole from their next use until the context ends."""
        self._pins += Counter(units)
        try:
            yield
        finally:
            self._pins -= Counter(units)
            self._pinned = {unit: whole for unit, whole in self._pinned.items() if unit in self._pins}

    # Staleness

    def invalidate(self) -> None:
        """Before a write. Running calls gather again when they next look a weight up."""
        self._versions.outdate_wholes()
        for unit in list(self.bindings):
            self._unbind(unit)
        for unit in list(self._live):
            self._forget(unit)

    def note_alias(self, param: ShardedParameter) -> None:
        self._aliased[id(param)] = param

    def has_aliases(self) -> bool:
        return bool(self._aliased)

    def invalidate_if_aliased(self) -> None:
        """The user can edit rows unseen through `to_local()`. While such a tensor lives, no whole outlives its pass."""
        if self._aliased:
            self.invalidate()
            self._aliased = {key: p for key, p in self._aliased.items() if torch_internals.has_other_users(p.local)}

    def _forget(self, unit: Unit) -> None:
        if unit in self._live and (whole := self._live.pop(unit)()) is not None:
            whole.tensors = []
