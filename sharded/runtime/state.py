"""All that one wrapped model holds. `Model` adds the passes that work on it."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.layout import UnitLayout
from sharded.runtime.aliases import Aliases
from sharded.runtime.float8 import scales_for
from sharded.runtime.gradients import Gradients, Syncing
from sharded.runtime.node_cache import NodeCache
from sharded.runtime.nonfinite import Nonfinite
from sharded.runtime.options import Options
from sharded.runtime.progress import Progress
from sharded.runtime.tree import Tree
from sharded.runtime.unit import Unit, requires_grad
from sharded.runtime.wholes import ForwardRecord, Wholes
from sharded.tensor import Placement, ShardedParameter, Versions


@dataclass
class Blueprint:
    """What a copy of a model takes along."""

    options: Options
    params: list[ShardedParameter]
    layouts: list[UnitLayout]
    compute_types: list[torch.dtype | None]  # For each parameter; None is the shard's own.
    ignored: dict[str, nn.Parameter]
    tree: Tree
    parallel: dict[int, tuple[Any, Any]]  # For each parameter that was a `DTensor`: its mesh and placements.


class ModelState:
    """What is set here lasts as long as the model. `lay_out` sets the rest, and does so again for new parameters."""

    def __init__(self, placement: Placement, options: Options) -> None:
        self.placement, self.coordinator, self.options = placement, placement.coordinator, options
        self.aliases, self.syncing, self.progress = Aliases(), Syncing(), Progress()
        self.nonfinite = Nonfinite(self.coordinator)
        self.buffers_due = False  # Whether the next call takes rank zero's buffers, even without autograd.
        self.warned: set[str] = set()  # Of what, so that each warning comes once.
        self.offloaded = False  # Inside `sharded.offloaded`.

    def lay_out(self, blueprint: Blueprint, id: int, new_versions: Callable[[], Versions]) -> None:
        self.blueprint, self.params, self.tree = blueprint, blueprint.params, blueprint.tree
        self.id = id  # The same on all ranks.
        self.ignored = list(blueprint.ignored.values())
        self.units = [
            Unit(id, number, layout, self.params, blueprint.compute_types, self.options.reduce_dtype)
            for number, layout in enumerate(blueprint.layouts)
        ]
        self.places = {index: (unit, at) for unit in self.units for at, index in enumerate(unit.members)}
        self.versions = new_versions()
        self.aliases.lay_out(self.units)
        self.node_cache = cache = self._new_node_cache()
        self.float8_scales = scales_for(self.params, self.placement, self.options.static)
        self.wholes = Wholes(self.units, self.placement, self.options, self.versions, cache, self.float8_scales)
        self.gradients = Gradients(
            id, self.places, dict(blueprint.ignored), self.placement, self.versions, self.syncing, cache
        )

    def _new_node_cache(self) -> NodeCache | None:
        """None if it could save nothing, since all holders are on one node."""
        nodes = set(self.coordinator.world.hosts_of(self.placement.holders))
        room = self.options.node_cache
        return NodeCache(room, self.params, self.placement) if room and len(nodes) > 1 else None

    def all_to_all_groups(self) -> list[tuple[int, ...]]:
        """The sets of ranks among which its gradients travel by all-to-all."""
        items = [unit.item("narrow reduce", at) for unit, at in self.places.values() if unit.reduces_narrow]
        return self.placement.all_to_all_groups(items)

    def saved_weight(self, unit: Unit, at: int, exact: bool, record: ForwardRecord | None) -> Tensor:
        """The whole of a weight that a forward has saved. `exact` is the shard's own type, not the compute type."""
        raise NotImplementedError

    def keep_whole_on_host(self) -> None:
        """For a copy that only this rank has: so that its calls need no other rank."""
        for param in self.params:
            if (copy := param.alias_state.copy) is not None:
                self.coordinator.reader.keep_whole(copy, self.options.timeout)

    def trainable(self) -> int:
        """A fingerprint of which parameters require gradients."""
        with torch_internals.without_torch_function():
            return zlib.crc32(bytes(map(requires_grad, (*self.params, *self.ignored))))

    def as_used(self, index: int, whole: Tensor) -> Tensor:
        """A gathered parameter as the model's code expects it: a `DTensor`, if it was one."""
        if index not in self.blueprint.parallel:
            return whole
        from torch.distributed.tensor import DTensor

        spec, (mesh, placements) = self.params[index].spec, self.blueprint.parallel[index]
        return DTensor.from_local(whole, mesh, placements, shape=torch.Size(spec.shape), stride=spec.strides)
