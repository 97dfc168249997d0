"""What the `sharded` logger says at DEBUG about a model that has been laid out."""

from __future__ import annotations

import logging

from sharded.layout import format_bytes
from sharded.runtime.state import ModelState
from sharded.schedule import name_ranks

_log = logging.getLogger("sharded")


def log_layout(model: ModelState) -> None:
    if not _log.isEnabledFor(logging.DEBUG):
        return
    grid, device = model.placement.grid, model.placement.device
    lines = [f"sharded: rank {model.coordinator.rank} has model {model.id} on {device}, with {model.options}"]
    lines.append(f"  group that shares the rows: {name_ranks(list(grid.holders))}")
    lines.append(f"  group that holds the same rows: {name_ranks(list(grid.replicas))}")
    if grid.copy != grid.holders:
        lines.append(f"  group that holds all tensor-parallel parts: {name_ranks(list(grid.copy))}")
    if (hops := model.placement.route.hops) is not None:
        groups = " then ".join(name_ranks(list(ranks)) for ranks in hops if len(ranks) > 1)
        lines.append(f"  groups that sum gradients: {groups}")
    if (size := model.options.context_parallel) > 1:
        first = model.coordinator.rank // size * size
        lines.append(f"  group that splits a batch's tokens: {name_ranks(list(range(first, first + size)))}")
    for unit in model.units:
        lines.append(f"  unit {unit.name}: {len(unit.params)} tensors, {format_bytes(unit.gather_entry.size)} gathered")
    _log.debug("\n".join(lines))
