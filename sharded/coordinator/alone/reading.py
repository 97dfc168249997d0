"""Asking the other ranks for their rows, and putting a whole together. Any thread may do this."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from sharded.comm import World
from sharded.coordinator.alone.copies import COPIES, Copy, is_whole
from sharded.coordinator.alone.giving import Giver, memory_of
from sharded.coordinator.alone.names import Name, Unavailable
from sharded.coordinator.alone.recipes import AtHand, Fetched, Recipe
from sharded.coordinator.door import Door
from sharded.coordinator.monitor import Monitor
from sharded.errors import DesyncError
from sharded.isolation import Isolated

GRACE_SECONDS = 2.0  # For a rank that lacks a value, and is blocked, so that it cannot come to it.
_PAUSE = 0.005
_log = logging.getLogger("sharded")
R = TypeVar("R")


class Reader:
    def __init__(self, world: World, monitor: Monitor, door: Door, giver: Giver) -> None:
        self._world, self._monitor, self._door, self._giver = world, monitor, door, giver
        self._has_warned = False
        self.reads = 0  # Of wholes, so far.

    def read(self, describe: Callable[[], Sequence[Fetched]], timeout: float, all_parts: bool = True) -> list[Tensor]:
        """Wholes in host memory. Without `all_parts`, this rank's tensor-parallel part of each.

        Beside a trainer the values may change during the read. It then begins again, with what `describe` says now.
        """
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            try:
                return self._patiently(functools.partial(self._fetch, describe(), timeout, all_parts), timeout)
            except Unavailable as missing:
                if self._door.is_open() or time.monotonic() > deadline:
                    raise self._error(missing) from None
            time.sleep(_PAUSE)

    def read_range(self, name: Name, rank: int, first: int, into: Tensor, timeout: float) -> None:
        """Fill a flat host tensor with that rank's elements, from the place `first` in their memory on."""
        ask = functools.partial(self._ask, rank, [name], [into], timeout, (first, first + len(into)))
        try:
            self._patiently(ask, timeout)
        except Unavailable as missing:
            raise self._error(missing) from None

    def read_copy(self, copy: Copy, timeout: float) -> Tensor:
        """A new whole, where the copy's rows are."""
        try:
            return self._patiently(functools.partial(self._whole_of, copy, timeout), timeout)
        except Unavailable as missing:
            raise self._error(missing) from None

    def keep_whole(self, copy: Copy, timeout: float) -> None:
        """Make a copy independent of the other ranks, if they still have its operands. They must be at a meeting."""
        if is_whole(copy):
            return
        try:
            copy.recipe = AtHand(self._whole_of(copy, timeout).cpu())
        except Unavailable:  # Most such copies are left over from logging, and are never read.
            copy.recipe = None

    def announce(self, holder: Hashable, writes: int) -> None:
        """Have all ranks begin their next write to a model with a meeting, as they do after a gather."""
        for rank in range(self._world.size):
            self._world.channel.ask(rank, ("reading", holder, writes))

    def is_on_all_ranks(self, holder: Hashable) -> bool:
        return all(self._world.channel.ask(rank, ("has", holder)) is not False for rank in range(self._world.size))

    # Recipes

    def _whole_of(self, copy: Copy, timeout: float) -> Tensor:
        if (description := copy.description()) is None:
            raise Unavailable(f"a tensor that was computed from {copy.layout.name}", self._world.rank, False)
        with Isolated():
            # This rank may have overwritten its own rows of an operand, but it has those of the result.
            return copy.layout.with_own_rows(self._evaluate(description, timeout), copy.rows)

    def _evaluate(self, value: Any, timeout: float) -> Any:
        if isinstance(value, AtHand):
            return value.tensor
        if isinstance(value, Fetched):
            holder = self._giver.holders.get(value.name.holder)
            whole = None if holder is None else holder.gather(value)
            return self._fetch([value], timeout)[0] if whole is None else whole
        if not isinstance(value, Recipe):
            return value
        try:
            return self._run(value, timeout)
        except Unavailable as missing:
            if value.result is None:
                raise
            try:
                return self._fetch([value.result], timeout)[0]
            except Unavailable as too:
                raise Unavailable(missing.label, too.rank, missing.may_come or too.may_come) from None

    def _run(self, recipe: Recipe, timeout: float) -> Tensor:
        def operand(description: Any) -> Any:
            value = self._evaluate(description, timeout)
            if not isinstance(value, Tensor) or not value.dim():
                return value
            return value.to(recipe.device, copy=isinstance(description, AtHand))  # The operator may edit it.

        return recipe.func(*map(operand, recipe.args), **{key: operand(one) for key, one in recipe.kwargs.items()})

    # Rows

    def _fetch(self, wanted: Sequence[Fetched], timeout: float, all_parts: bool = True) -> list[Tensor]:
        wholes: list[Tensor] = []
        by_rank: dict[int, list[tuple[Name, Tensor]]] = {}
        for one in wanted:
            whole, views = one.layout.empty_on_host(one.dtype, all_parts)
            wholes.append(whole)
            if one.name.holder == COPIES:
                views.pop(self._world.rank).fill_(1)  # See `_whole_of`.
            for rank, view in views.items():
                by_rank.setdefault(rank, []).append((one.name, view))
        for rank, pairs in by_rank.items():
            arrived = [view.contiguous() for _, view in pairs]
            self._ask(rank, [name for name, _ in pairs], [rows.view(-1) for rows in arrived], timeout)
            for (_, view), rows in zip(pairs, arrived, strict=True):
                view.copy_(rows)
        self.reads += len(wanted)
        self._warn_once(wanted[0].name.label)
        return [one.layout.cut.as_whole(whole) for one, whole in zip(wanted, wholes, strict=True)]

    def _ask(
        self, rank: int, names: Sequence[Name], into: Sequence[Tensor], timeout: float, span: tuple[int, ...] = ()
    ) -> None:
        question = "rows", list(map(tuple, names)), *span
        answer = self._world.channel.ask(rank, question, list(map(memory_of, into)), timeout)
        if answer is None:
            raise DesyncError(
                f"rank {rank} does not answer, so {names[0].label} cannot be read. If its script has ended, it "
                "waited for as long as timeout= says: pass a longer one. Otherwise see its log."
            )
        if answer is not True:
            label, may_come = answer
            raise Unavailable(label, rank, may_come)

    def _patiently(self, attempt: Callable[[], R], timeout: float) -> R:
        """Try again for as long as a rank that lacks a value may still come to it."""
        start = last_moving = time.monotonic()
        while True:
            try:
                return attempt()
            except Unavailable as missing:
                if not missing.may_come:
                    raise
                status, now = self._monitor.ask(missing.rank), time.monotonic()
                # Beside a trainer the other rank keeps moving, whether or not it comes to this value.
                if self._door.is_open() and status is not None and not status.waiting and not status.collective:
                    last_moving = now
                if now - start > timeout or now - last_moving > GRACE_SECONDS:
                    raise
            time.sleep(_PAUSE)

    def _error(self, missing: Unavailable) -> DesyncError:
        rank, label = self._world.rank, missing.label
        if not self._door.is_open():
            return DesyncError(
                f"A thread reads {label} while another thread trains, and the value has changed during the read. Read "
                "it in the training loop, or clone it there and hand the clone to the thread."
            )
        if missing.rank == rank:
            problem = "it cannot be computed again, since what went into it has been changed since"
        elif missing.may_come:
            problem = f"on rank {missing.rank} that has been changed since, or deleted, or was never made"
        else:
            problem = f"on rank {missing.rank} that has been changed since"
        return DesyncError(
            f"rank {rank} reads {label} alone, but {problem}. Read it before the next edit, step or zero_grad(), "
            "inside `model.join()`. Or call sharded.full on it on every rank."
        )

    def _warn_once(self, label: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "sharded: rank %d reads %s alone, over the host's network, which is slow. If that matters, put the "
                "part that only some ranks run inside `model.join()`, and take norms of gradients on all ranks.",
                self._world.rank, label,
            )  # fmt: skip
