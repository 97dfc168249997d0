"""The state of one wrapped model. It is the `Owner` that its parameters turn to."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.comm import Item
from sharded.comm.world import hash_of
from sharded.errors import ShardedError
from sharded.layout import UnitLayout, enclosing
from sharded.runtime import gradients, keeping
from sharded.runtime.options import Options
from sharded.runtime.unit import Unit
from sharded.schedule import Entry, Key
from sharded.tensor import Placement, ShardedParameter, pickling

if TYPE_CHECKING:
    from sharded.runtime.attach import Tree
    from sharded.runtime.engine import Engine
    from sharded.runtime.traffic import Cargo

# Copies made so far, by the lineage and write count of their original.
_COPIES = Counter[tuple[str, int]]()


@dataclass
class Counts:
    gathers: Counter[str] = field(default_factory=Counter)  # By unit.
    reduces: Counter[str] = field(default_factory=Counter)
    bytes_gathered: int = 0
    bytes_reduced: int = 0


@dataclass
class Blueprint:
    """All of a model's state that a copy takes along."""

    options: Options
    params: list[ShardedParameter]
    layouts: list[UnitLayout]
    compute_types: list[torch.dtype | None]  # For each parameter; None is the shard's own.
    ignored: dict[str, nn.Parameter]
    tree: Tree
    # For each parameter that was a `DTensor`, by position: its mesh and placements.
    parallel: dict[int, tuple[Any, Any]]


class Model:
    """Its modules hold it, and it holds them weakly, so that deleting them frees everything at once."""

    problem: str | None = None  # Why an unpickled model cannot run here.

    def __init__(self, blueprint: Blueprint, placement: Placement, id: int, lineage: str) -> None:
        self.blueprint, self.placement = blueprint, placement
        self.id = id  # The same on all ranks.
        self.lineage = lineage  # Also differs from job to job.
        self.engine: Engine = placement.referee  # type: ignore[assignment]
        self.options, self.params, self.tree = blueprint.options, blueprint.params, blueprint.tree
        self.ignored = list(blueprint.ignored.values())
        self.units = [Unit(number, layout, self.params) for number, layout in enumerate(blueprint.layouts)]
        self.place = {index: (unit, at) for unit in self.units for at, index in enumerate(unit.members)}
        # These are whole throughout a call of the model, so keeping them from one call to the next adds to no peak.
        self._outermost = [self.units[number] for number in enclosing(blueprint.layouts)]
        self.writes = self.steps = 0  # Compared at every meeting.
        self.was_read = True  # Since the last write.
        self.stamp = 0  # Changes whenever whole copies go stale.
        self.has_wholes = False
        self.lent: set[int] = set()  # Parameters whose rows may be aliased by a plain tensor.
        self.syncing = True  # False inside `no_sync`.
        self.unreduced: dict[int, weakref.ref[Any]] = {}  # The cells of gradients that `no_sync` has added to.
        self.unaveraged = 0  # The ignored parameters with a gradient of this rank's own, as bits.
        self.syncing_replicas = True
        self.put_off: set[int] = set()  # Parameters whose gradient awaits the replicas' sum.
        self.buffers_due = False
        self.offloaded = False  # Inside `sharded.offloaded`.
        self.cargoes: dict[tuple[Key, ...], Cargo] = {}
        self.counts = Counts()
        self.baseline = self.engine.totals(placement)
        self.spare_bytes = self._worth_pooling()
        reference: weakref.ref[Any] = weakref.ref(self)
        hash(reference)  # Parameters may outlive the model, and a dead reference has a hash only if it had one before.
        for index, param in enumerate(self.params):
            param.cell.owner, param.cell.index = reference, index
        self.hook_handles = gradients.intercept(self)
        self.engine.models[id] = self
        weakref.finalize(self, placement.release_buffers)

    def _worth_pooling(self) -> int:
        """Bytes for the buffers of a running block and the next one, and of the largest other unit that is frozen.

        A trainable one, such as an embedding, would lie idle just when its gradient needs the memory. At stage 2 all
        buffers are in use at once.
        """
        sizes = {unit: self.entry("gather", unit).size for unit in self.units if self.options.stage == 3}
        counts = Counter(sizes.values())
        blocks = [size for size, count in counts.items() if count > 2]
        frozen = [size for unit, size in sizes.items() if not any(param.requires_grad for param in unit.params)]
        return 2 * max(blocks, default=0) + max({*frozen} - {*blocks}, default=0)

    # Describing units to the schedule

    def item(self, op: str, index: int) -> Item:
        """How a parameter travels in an entry with this `op`."""
        cut = self.params[index].spec.cut
        if op != "narrow reduce":
            return Item(cut, self._type_for(op, index))
        computed, summed = self._type_for("gather", index), self._type_for("reduce", index)
        return Item(cut, computed, summed) if computed.itemsize < summed.itemsize else Item(cut, summed)

    def entry(self, op: str, unit: Unit, mask: int | None = None) -> Entry:
        mask = unit.everything if mask is None else mask
        if (op, mask) not in unit.entries:
            if len(unit.entries) > 4 * len(unit.params) + 8:
                unit.entries.clear()
            items = [self.item(op, unit.members[at]) for at in unit.positions(mask)]
            size = sum(cut.numel * dtype.itemsize for cut, dtype, _ in items)
            unit.entries[op, mask] = Entry(op, self.id, unit.number, mask, size)
        return unit.entries[op, mask]

    def reduce_entry(self, unit: Unit, grads: Mapping[int, Tensor | None]) -> Entry:
        """The entry that reduces these gradients, by position, in the fewest bytes that lose nothing."""
        mask = sum(1 << at for at in grads)
        wide, narrow = self.entry("reduce", unit, mask), self.entry("narrow reduce", unit, mask)
        if narrow.size == wide.size or not self.placement.exchange.transport.widens:
            return wide
        # A sum from `no_sync` is wider than that, as is the gradient of a use outside the model.
        computed = (g is None or g.dtype == self._type_for("gather", unit.members[at]) for at, g in grads.items())
        return narrow if all(computed) else wide

    def _type_for(self, op: str, index: int) -> torch.dtype:
        own = self.params[index].local.dtype
        if op == "gather" and own.is_floating_point:
            return self.blueprint.compute_types[index] or own
        if op == "reduce" and own.is_floating_point:
            return self.options.reduce_dtype or torch.promote_types(own, torch.float32)
        return own

    @functools.cached_property
    def only_compute_type(self) -> torch.dtype | None:
        """The type of all wholes, if they have but one. A tensor of that type is no cast of a weight."""
        types = {self._type_for("gather", index) for index in range(len(self.params))}
        return types.pop() if len(types) == 1 else None

    def as_used(self, index: int, whole: Tensor) -> Tensor:
        """A gathered parameter as the model's code expects it: a `DTensor`, if it was one."""
        if index not in self.blueprint.parallel:
            return whole
        from torch.distributed.tensor import DTensor

        spec = self.params[index].spec
        return DTensor.from_local(
            whole, *self.blueprint.parallel[index], shape=torch.Size(spec.shape), stride=spec.strides
        )

    def units_to_keep(self) -> list[Unit]:
        """Those that may stay whole through a method that calls the model many times."""
        if keeping.keeps_only_the_last(self):
            return self._outermost
        room = self.options.memory_budget or math.inf
        sizes = itertools.accumulate(self.entry("gather", unit).size for unit in self.units)
        return [unit for unit, total in zip(self.units, sizes, strict=True) if total <= room]

    def trainable(self) -> int:
        """A fingerprint of which parameters require gradients."""
        with torch_internals.without_torch_function():
            return zlib.crc32(bytes(map(gradients.requires_grad, (*self.params, *self.ignored))))

    # Keeping whole copies current

    def forget_wholes(self) -> None:
        self.stamp += 1
        if self.has_wholes:
            self.has_wholes = False
            self.engine.passes.unbind_all(self)
            for unit in self.units:
                unit.forget_whole()

    def forget_wholes_if_lent(self) -> None:
        """An edit through a plain alias is seen by nobody, so no whole copy outlives a pass while there is one."""
        if self.lent:
            self.forget_wholes()
            storages = {index: self.params[index].local.untyped_storage() for index in self.lent}
            self.lent = {index for index, storage in storages.items() if torch_internals.most_holders_of([storage]) > 1}

    @contextlib.contextmanager
    def pinning(self, units: Sequence[Unit]) -> Iterator[None]:
        """Keep these units whole from their next use until the context ends."""
        for unit in units:
            unit.pins += 1
        try:
            yield
        finally:
            for unit in units:
                unit.pins -= 1
                if not unit.pins:
                    unit.pinned = None

    # What parameters ask of their owner

    def is_running(self) -> bool:
        return self.engine.passes.is_running()

    def read(self, index: int) -> Tensor:
        """A new whole in the shard's own type, outside autograd."""
        whole = self.engine.passes.fetch(self, index)
        return whole.to(self.params[index].local.device, copy=self.placement.size == 1)

    def use(self, index: int, exact: bool = False) -> Tensor:
        return self.engine.passes.use(self, index, exact)

    def saving(self) -> contextlib.AbstractContextManager[None]:
        return self.engine.passes.saving()

    def before_write(self, count: int) -> None:
        # Otherwise a rank that is still reading would be served a mix of old and new weights.
        if self.was_read:
            self.engine.together("write", self.id, static=self.options.static)
            self.was_read = False
        if self.options.offload:
            self.placement.finish_reading()
        self.writes += count
        self.forget_wholes()

    def after_conversion(self, index: int) -> None:
        unit, _ = self.place[index]
        self.cargoes.clear()
        vars(self).pop("only_compute_type", None)
        unit.entries.clear()
        self.lend(index)

    def lend(self, index: int) -> None:
        self.lent.add(index)

    def differentiate(self, inputs: Sequence[Tensor], run: Callable[[], Any]) -> list[Tensor | None]:
        return self.engine.passes.backward.differentiate(self, inputs, run)

    # Copies

    def __getstate__(self) -> Any:
        if self.problem is not None:
            raise ShardedError(self.problem)
        return self.blueprint, pickling.home_of(self.placement), self.lineage, self.writes

    def __setstate__(self, state: Any) -> None:
        blueprint, home, lineage, writes = state
        placement = pickling.Homes.find(home)
        if isinstance(placement, str):
            self.problem = pickling.explain_stray("This model", home, placement)
            return
        if blueprint.params:
            placement = blueprint.params[0].spec.placement
        # Copies pair up across ranks without a word: by their original, its weights at the time, and their order.
        if len(_COPIES) > 4096:
            del _COPIES[next(iter(_COPIES))]
        _COPIES[lineage, writes] += 1
        lineage = hash_of((lineage, writes, _COPIES[lineage, writes]))
        Model.__init__(self, blueprint, placement, int(lineage, 16), lineage)
