"""The gathers and reduces that are in flight."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import Item, Transfer
from sharded.runtime.gradients import Ledger
from sharded.schedule import Key

if TYPE_CHECKING:
    from sharded.runtime.engine import Engine
    from sharded.runtime.model import Model


@dataclass
class _Batch:
    transfer: Transfer
    model: Model
    keys: Sequence[Key]
    spans: dict[Key, slice] = field(default_factory=dict)  # Where each key's tensors are among the results.
    indices: list[int] = field(default_factory=list)  # The parameter behind each result.
    results: list[Tensor] | None = None


class Traffic:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.offers: dict[Key, dict[int, Tensor | None]] = {}  # This rank's gradients, until their reduce starts.
        self.ledger: Ledger | None = None
        self._gathers: dict[Key, _Batch] = {}
        self._reduces: deque[_Batch] = deque()

    def pending(self) -> int:
        return len(self._gathers) + len(self._reduces)

    def start(self, model: Model, keys: Sequence[Key]) -> None:
        """Issue gathers, or reduces, of one model as one transfer."""
        op = keys[0].entry.op
        items, indices, spans = list[Item](), list[int](), dict[Key, slice]()
        tensors: list[Any] = []
        for key in keys:
            unit = model.units[key.entry.unit]
            positions, travelling = unit.positions(key.entry.mask), model.items(op, unit)
            spans[key] = slice(len(items), len(items) + len(positions))
            items += [travelling[at] for at in positions]
            indices += [unit.members[at] for at in positions]
            if op == "reduce":
                offer = self.offers.pop(key, {})
                tensors += [offer.get(at) for at in positions]
                model.counts.reduces[unit.name] += 1
                model.counts.bytes_reduced += key.entry.size
            else:
                tensors += [unit.params[at].local for at in positions]
                model.counts.gathers[unit.name] += 1
                model.counts.bytes_gathered += key.entry.size
        exchange = model.placement.exchange
        exchange.pool.spare_bytes = max(exchange.pool.spare_bytes, model.spare_bytes)
        with _profiled("", model, keys):
            if op == "fetch":
                transfer = model.placement.start_gather(tensors, [model.params[index].spec for index in indices])
            else:
                transfer = (exchange.reduce if op == "reduce" else exchange.gather)(tensors, items)
        batch = _Batch(transfer, model, keys, spans, indices)
        if op != "reduce":
            model.was_read = True
            self._gathers.update(dict.fromkeys(keys, batch))
            return
        # With the one before it, that makes two in flight. Each holds a unit's whole gradients.
        self._reduces.append(batch)
        self.finish_reduces(leave=1)

    def take(self, key: Key) -> list[Tensor]:
        batch = self._gathers.pop(key)
        if batch.results is None:
            batch.results = self._finish(batch)
        span = batch.spans[key]
        taken = batch.results[span]
        batch.results[span] = [_NOTHING] * len(taken)
        return taken

    def drop(self, key: Key) -> None:
        self.engine.wait(self._gathers.pop(key).transfer)

    def finish_reduces(self, leave: int = 0) -> None:
        while len(self._reduces) > leave:
            batch = self._reduces.popleft()
            reduced = self._finish(batch)
            if self.ledger is not None:
                self.ledger.add(batch.model, batch.indices, reduced)

    def settle(self) -> None:
        """Wait for whatever all ranks have started, and throw it away."""
        self.ledger = None
        self.offers.clear()
        self.finish_reduces()
        for key in list(self._gathers):
            self.drop(key)

    def forget(self) -> None:
        """After a fault, when nothing will arrive."""
        self.ledger = None
        self.offers.clear()
        self._gathers.clear()
        self._reduces.clear()

    def _finish(self, batch: _Batch) -> list[Tensor]:
        with _profiled(".wait", batch.model, batch.keys):
            self.engine.wait(batch.transfer)
            return batch.transfer.finish()


_NOTHING: Any = None


def _profiled(suffix: str, model: Model, keys: Sequence[Key]) -> contextlib.AbstractContextManager[Any]:
    if not torch_internals.is_profiling():
        return contextlib.nullcontext()
    verb = "reduce" if keys[0].entry.op == "reduce" else "gather"
    names = ", ".join(model.units[key.entry.unit].name for key in keys)
    return torch.profiler.record_function(f"sharded.{verb}{suffix}({names})")
