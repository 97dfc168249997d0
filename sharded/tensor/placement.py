"""The ranks among which a model's rows are divided, and the device on which they are put together."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sharded.comm import (
    CopyStream,
    Gather,
    GatherItem,
    Grid,
    Reduce,
    ReduceItem,
    Route,
    StagedReduce,
    Stages,
    Transport,
)
from sharded.coordinator import Coordinator
from sharded.layout import Cut

_CACHED_LISTS = 256
_IS_CPU = attrgetter("is_cpu")
_PLACEMENTS: weakref.WeakValueDictionary[Any, Placement] = weakref.WeakValueDictionary()


class Placement:
    """One process group, device and grid, shared by all shards on them. It is freed with the last of those shards."""

    def __init__(self, coordinator: Coordinator, device: torch.device, grid: Grid) -> None:
        self.coordinator, self.device, self.grid = coordinator, device, grid
        self.device_type = device.type  # Cached, since torch builds the string at each access.
        self.holders = grid.holders  # Ranks of the world, in the order of their rows.
        self.rank, self.size = self.holders.index(coordinator.rank), len(self.holders)
        self.operator_gathers = Counter[str]()  # For each operator, how often it had to gather a shard.
        self.on_host: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()  # Weights being saved.
        self.joint_results: dict[Hashable, Tensor] = {}  # Of reductions of gradients, until those change.
        self.patches: set[object] = set()  # Those that must last for as long as there are shards.
        coordinator.giver.serve_from(device)
        self.copy_stream = None if device.type == "cpu" else CopyStream(device)
        self._layout_keys: dict[object, object] = {}
        # Cached, so that units of the same shapes work out their buckets' layout only once.
        self._gathers: Callable[..., Gather] = functools.lru_cache(_CACHED_LISTS)(Gather)
        self._reduces: Callable[..., Reduce] = functools.lru_cache(_CACHED_LISTS)(Reduce)
        self._staged_reduces: Callable[..., Reduce] = functools.lru_cache(_CACHED_LISTS)(StagedReduce)

    @classmethod
    def of(cls, coordinator: Coordinator, device: torch.device, grid: Grid | None = None) -> Placement:
        key = id(coordinator), device, grid or Grid.flat(coordinator.rank, coordinator.size)
        return _PLACEMENTS.get(key) or _PLACEMENTS.setdefault(key, cls(coordinator, *key[1:]))

    def transport(self, members: tuple[int, ...] | None = None) -> Transport:
        """The transport among `members`, by default the holders. The first use makes it, so all must come together."""
        return self.coordinator.world.transport(self.device, self.coordinator.timeout, members or self.holders)

    @property
    def route(self) -> Route:
        """The first use finds it, so all ranks must come together."""
        return self.coordinator.world.route(self.device, self.coordinator.timeout, self.holders)

    @functools.cached_property
    def _ranks_a_hop(self) -> int:
        hosts = Counter(self.coordinator.world.hosts_of(self.holders))
        return min(hosts.values()) if len(hosts) > 1 else 1

    def gather_for(self, items: tuple[GatherItem, ...]) -> Gather:
        return self._gathers(self.transport(), items, self._ranks_a_hop)

    def reduce_for(self, items: tuple[ReduceItem, ...], with_node_sums: bool = False) -> Reduce:
        """Stages pay only for gradients that are narrower than their sum, or if the node's sums are to wait."""
        route = self.route
        if route.hops is not None and (with_node_sums or any(item.dtype is not item.summed for item in items)):
            return self._staged_reduces(self.transport(), tuple(map(self.transport, route.hops)), items)
        return self._reduces(self.transport(), items, route.widens)

    def all_to_all_groups(self, items: Sequence[ReduceItem]) -> list[tuple[int, ...]]:
        """The sets of ranks among which such gradients travel by all-to-all."""
        narrow, hops = [item for item in items if item.dtype is not item.summed], self.route.hops
        if not narrow or hops is None:
            return [self.holders] if narrow and self.route.widens else []
        groups = [hops.node] if self.transport(hops.node).widens else []
        if len(hops.near) > 1 and any(item.across for item in narrow):
            groups.append(hops.near)
        return groups

    def stream_for(self, shards: Sequence[Tensor]) -> CopyStream | None:
        """The stream for copies between these rows and the device, if any of them is offloaded."""
        return self.copy_stream if self.copy_stream is not None and any(map(_IS_CPU, shards)) else None

    def gather(
        self, items: tuple[GatherItem, ...], shards: Sequence[Tensor], among: tuple[int, ...] | None = None
    ) -> Stages[list[Tensor]]:
        """`among` are the ranks that have the rows, if those are not the holders."""
        buckets = self.gather_for(items) if among is None else self._gathers(self.transport(among), items)
        return buckets.run(shards, self.stream_for(shards))

    def stack(self, value: Tensor) -> Stages[Tensor]:
        """All-gather `value` along a new first dimension, over the ranks that hold one full copy of the model."""
        transport = self.transport(self.grid.copy)
        item = GatherItem(Cut((transport.size, *value.shape), transport.size), value.dtype, value.dtype)
        (stacked,) = yield from self._gathers(transport, (item,)).run([value[None]], self.stream_for([value]))
        return stacked

    def new_event(self) -> torch.Event | None:
        """For the end of an edit, which the copy for a rank that reads alone must wait for. None if none need."""
        return None if self.copy_stream is None or self.coordinator.world.alone else torch.Event(self.device)

    def record(self, event: torch.Event) -> None:
        event.record(torch.accelerator.current_stream(self.device.index))

    def layout_key_for(self, layout: object) -> object:
        """One object for all shards that are cut alike, so that comparing them is cheap."""
        return self._layout_keys.setdefault(layout, object())
