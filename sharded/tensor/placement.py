"""Where a shard lives, and what it needs from the layers above."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import Exchange, Item, Transfer, World
from sharded.layout import Cut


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

    def __init__(self, referee: Referee, device: torch.device, holders: tuple[int, ...]) -> None:
        self.referee, self.device = referee, device
        self.holders = holders  # Ranks of the world, in the order of their rows.
        self.rank, self.size = holders.index(referee.world.rank), len(holders)
        self.operator_gathers = Counter[str]()  # By the operator that had no better rule.
        self._kinds: dict[tuple[int, ...], object] = {}

    @cached_property
    def exchange(self) -> Exchange:
        """Made on first use, which all ranks come to together."""
        return Exchange(self.referee.world.transport(self.device, self.referee.timeout, self.holders))

    def release_buffers(self) -> None:
        if "exchange" in vars(self):
            self.exchange.pool.clear()

    def kind_of(self, shape: tuple[int, ...]) -> object:
        """One object for all shards that are cut alike, so that comparing them is cheap."""
        return self._kinds.setdefault(shape, object())

    def gather(self, rows: Tensor, cut: Cut) -> Tensor:
        """A new whole, on the device of `rows`. The ranks must have agreed to this."""
        with torch_internals.Offstage():
            transfer = self.exchange.gather([rows], [Item(cut, rows.dtype)])
            self.referee.wait(transfer)
            return transfer.finish()[0].to(rows.device, copy=self.size == 1)


class Spec:
    """What a parameter has in common with its gradient, its optimizer state, and all else made from it."""

    def __init__(self, placement: Placement, cut: Cut, name: str, static: bool = False) -> None:
        self.placement, self.cut, self.name, self.static = placement, cut, name, static
        self.kind = placement.kind_of(cut.shape)

    def recut(self, cut: Cut) -> Spec:
        return self if cut == self.cut else Spec(self.placement, cut, self.name, self.static)

    def take(self, whole: Tensor) -> Tensor:
        return self.cut.take(whole, self.placement.rank)

    def copy_rows(self, whole: Tensor, device: torch.device | None = None) -> Tensor:
        """This rank's rows of a whole, in memory of their own."""
        rows = self.take(whole.detach())
        return torch.empty_strided(rows.shape, self.cut.strides, dtype=rows.dtype, device=device or rows.device).copy_(
            rows
        )


class Cell:
    """What all aliases of one shard share."""

    __slots__ = ("__weakref__", "index", "owner", "unreduced", "version")

    def __init__(self) -> None:
        self.owner: weakref.ref[Owner] | None = None  # Set for a parameter, with its position in the model.
        self.index = 0
        self.version = 0  # Counts the in-place edits that autograd would object to.
        self.unreduced: Tensor | None = None  # For a gradient: this rank's whole sum under `no_sync`.
