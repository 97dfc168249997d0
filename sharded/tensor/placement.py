"""Where a shard lives, and what it needs from the layers above."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import Exchange, Grid, Item, Transfer, World
from sharded.comm.transports import pad
from sharded.layout import Cut, Part


class Referee(Protocol):
    """Keeps the ranks in step."""

    world: World
    timeout: float

    def together(self, verb: str, key: Any = "", *, static: bool = False) -> bool: ...
    def wait(self, transfer: Transfer) -> None: ...


class Owner(Protocol):
    """The wrapped model that a parameter belongs to."""

    params: list[Any]

    def is_running(self) -> bool: ...
    def read(self, index: int) -> Tensor: ...
    def use(self, index: int, exact: bool = False) -> Tensor: ...
    def saving(self) -> AbstractContextManager[None]: ...
    def before_write(self, count: int) -> None: ...
    def after_conversion(self, index: int) -> None: ...
    def lend(self, index: int) -> None: ...
    def differentiate(self, inputs: Sequence[Tensor], run: Any) -> list[Tensor | None]: ...


class Placement:
    """The ranks among which rows are dealt out, and the device on which they are put together."""

    def __init__(self, referee: Referee, device: torch.device, grid: Grid) -> None:
        self.referee, self.device, self.grid = referee, device, grid
        self.device_type = device.type  # Torch formats it anew each time.
        self.holders = grid.holders  # Ranks of the world, in the order of their rows.
        self.rank, self.size = self.holders.index(referee.world.rank), len(self.holders)
        self.operator_gathers = Counter[str]()  # By the operator that had no better rule.
        self.meshes: dict[str, Any] = {}  # For `DTensor` views, by device type.
        self._kinds: dict[object, object] = {}

    @cached_property
    def exchange(self) -> Exchange:
        """Among the holders. Made on first use, which all ranks come to together."""
        return Exchange(self.referee.world.transport(self.device, self.referee.timeout, self.holders))

    @cached_property
    def copy_exchange(self) -> Exchange:
        """Among the ranks of one full copy of the model: the holders of all tensor-parallel parts."""
        if self.grid.copy == self.holders:
            return self.exchange
        return Exchange(self.referee.world.transport(self.device, self.referee.timeout, self.grid.copy))

    def _exchanges(self) -> list[Exchange]:
        return [value for value in vars(self).values() if isinstance(value, Exchange)]

    def release_buffers(self) -> None:
        for exchange in self._exchanges():
            exchange.release_buffers()

    def finish_reading(self) -> None:
        """Wait until no copy to the device reads an offloaded shard."""
        for exchange in self._exchanges():
            if exchange.staging is not None:
                exchange.staging.finish_reading()

    def kind_of(self, form: object) -> object:
        """One object for all shards that are cut alike, so that comparing them is cheap."""
        return self._kinds.setdefault(form, object())

    def gather(self, rows: Tensor, spec: Spec) -> Tensor:
        """A new whole, on the device of `rows`. The ranks must have agreed to this."""
        with torch_internals.Offstage():
            transfer = self.start_gather([rows], [spec])
            self.referee.wait(transfer)
            return transfer.finish()[0].to(rows.device, copy=self.size == 1)

    def stack(self, value: Tensor) -> Tensor:
        """The `value` of each rank of one full copy of the model. The ranks must have agreed to this."""
        exchange = self.copy_exchange
        with torch_internals.Offstage():
            item = Item(Cut((exchange.size, *value.shape), exchange.size), value.dtype)
            transfer = exchange.gather([value[None]], exchange.route([item]))
            self.referee.wait(transfer)
            return transfer.finish()[0].to(value.device)

    def start_gather(self, shards: Sequence[Tensor], specs: Sequence[Spec]) -> Transfer:
        """Start making wholes in the shards' own types, out of all tensor-parallel parts."""
        if not any(spec.part for spec in specs):
            items = [Item(spec.cut, one.dtype) for one, spec in zip(shards, specs, strict=True)]
            return self.exchange.gather(shards, self.exchange.route(items))
        # Pieces of different parts differ in shape, so they travel flat, padded to the largest.
        exchange = self.copy_exchange
        flats = [
            pad(spec.cut.flatten(one), spec.blocks()[0][1].piece)[None] for one, spec in zip(shards, specs, strict=True)
        ]
        items = [Item(Cut((exchange.size, flat.numel()), exchange.size), flat.dtype) for flat in flats]
        transfer = exchange.gather(flats, exchange.route(items))
        stacked = transfer.finish
        transfer.finish = lambda: [spec.assemble(pieces) for spec, pieces in zip(specs, stacked(), strict=True)]
        return transfer


class Traits(NamedTuple):
    """What a shard knows of its parameter."""

    name: str
    static: bool = False  # The ranks have promised to run alike.
    part: Part | None = None


class Spec:
    """What a parameter has in common with its gradient, its optimizer state, and all else made from it."""

    def __init__(self, placement: Placement, cut: Cut, traits: Traits) -> None:
        self.placement, self.cut, self.traits = placement, cut, traits
        self.name, self.static, self.part = traits
        # With tensor parallelism `cut` is that of this rank's part, which is all that a pass gathers.
        whole = cut if self.part is None else Cut(self.part.shape, cut.size)
        self.shape, self.strides = whole.shape, whole.strides
        self.kind = placement.kind_of(self.part or cut.shape)

    def recut(self, cut: Cut) -> Spec:
        return self if cut == self.cut or self.part else Spec(self.placement, cut, self.traits)

    @cached_property
    def is_counted(self) -> bool:
        """Whether this rank adds to a total. Only the first copy of a scalar, or of what has no parts, does."""
        placement = self.placement
        first_part = self.part is not None or placement.holders[0] == placement.grid.copy[0]
        has_elements = 0 not in self.cut.local_shape(placement.rank)
        return first_part and has_elements and (bool(self.shape) or not placement.rank)

    def offsets(self) -> list[int]:
        """Where this rank's rows begin in the whole."""
        offsets = [self.cut.rows(self.placement.rank).start if dim == 0 else 0 for dim in range(len(self.shape))]
        if self.part is not None:
            offsets[self.part.dim] += self.part.span().start
        return offsets

    def take(self, whole: Tensor) -> Tensor:
        return self.cut.take(whole if self.part is None else self.part.take(whole), self.placement.rank)

    def copy_rows(self, whole: Tensor, device: torch.device | None = None) -> Tensor:
        """This rank's rows of a whole, in memory of their own."""
        return self.own(self.take(whole.detach()), device or whole.device)

    def own(self, rows: Tensor, device: torch.device) -> Tensor:
        """A copy of `rows` as a shard keeps them: pinned, if they are offloaded."""
        pinned = device.type == "cpu" and self.placement.device.type != "cpu"
        local = torch.empty_strided(rows.shape, self.cut.strides, dtype=rows.dtype, device=device, pin_memory=pinned)
        return local.copy_(rows)

    def blocks(self) -> list[tuple[int | None, Cut]]:
        """Each part's index and cut. The first is the largest."""
        part = self.part
        return [(None, self.cut)] if part is None else [(i, part.cut(self.cut.size, i)) for i in range(part.count)]

    def assemble(self, pieces: Tensor) -> Tensor:
        """The whole, from one flat piece for each rank of a full copy."""
        whole, size = pieces.new_empty_strided(self.shape, self.strides), self.cut.size
        for number, (index, cut) in enumerate(self.blocks()):
            block = whole if self.part is None else self.part.take(whole, index)
            for rank in range(size):
                rows = cut.take(block, rank)
                rows.copy_(pieces[number * size + rank].as_strided(rows.shape, cut.strides))
        return whole


class Cell:
    """What all aliases of one shard share. One is made for every gradient, so the defaults stand on the class."""

    owner: weakref.ref[Owner] | None = None  # Set for a parameter, with its position in the model.
    index = 0
    version = 0  # Counts the in-place edits that autograd would object to.
    unreduced: Tensor | None = None  # For a gradient: this rank's whole sum under `no_sync`.
