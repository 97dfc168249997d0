"""The gathers and reduces that have been started, and are not over yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sharded.comm import Transfer
from sharded.schedule import Batch, Key

Gathering = Transfer[dict[Key, list[Tensor]]]


class InFlight:
    """All ranks start the same batches in the same order, so the later stages of transfers have one order too."""

    def __init__(self, advance: Callable[[Transfer[Any], bool], None]) -> None:
        self._advance = advance  # Waits for a transfer's stage, and if told so goes on to the next.
        self._gathers: dict[Key, Gathering] = {}
        self._reduces: list[Transfer[None]] = []

    def __len__(self) -> int:
        return len(self._gathers) + len(self._reduces)

    def gathered_bytes(self) -> int:
        return sum(key.entry.size for key in list(self._gathers))

    def add_gather(self, batch: Batch, transfer: Gathering) -> None:
        for key in batch:
            self._gathers[key] = transfer

    def take(self, key: Key) -> list[Tensor]:
        transfer = self._gathers.pop(key)
        if not transfer.done:
            self._advance(transfer, True)
        return transfer.result.pop(key)

    def drop(self, key: Key) -> None:
        """Even a gather that nobody wants must be waited for before its memory is used again."""
        self._advance(self._gathers.pop(key), False)

    def add_reduce(self, transfer: Transfer[None]) -> None:
        self._reduces.append(transfer)

    def advance_reduces(self) -> None:
        """Move each on by a stage. Called before another starts, so that only one holds whole gradients at a time."""
        for transfer in self._reduces:
            self._advance(transfer, True)
        self._reduces = [transfer for transfer in self._reduces if not transfer.done]

    def finish(self) -> None:
        while self._reduces:
            self.advance_reduces()
        for key in list(self._gathers):
            self.drop(key)

    def forget(self) -> None:
        """After a fault, when nothing will arrive."""
        self._gathers, self._reduces = {}, []
