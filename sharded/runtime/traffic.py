"""The gathers and reduces that are in flight."""

from __future__ import annotations

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import Route, Transfer
from sharded.runtime.gradients import Ledger
from sharded.schedule import REDUCES, Key
from sharded.tensor.shard import LOCAL

if TYPE_CHECKING:
    from sharded.runtime.engine import Engine
    from sharded.runtime.model import Model

CARGOES_A_UNIT = 16


class Cargo:
    """What a batch of keys moves. A model keeps these, since the same batches come at every step."""

    def __init__(self, model: Model, keys: tuple[Key, ...]) -> None:
        self.op = keys[0].entry.op
        self.size = sum(key.entry.size for key in keys)
        units = [model.units[key.entry.unit] for key in keys]
        self.names = [unit.name for unit in units]
        self.positions = {key: unit.positions(key.entry.mask) for key, unit in zip(keys, units, strict=True)}
        self.spans: dict[Key, slice] = {}  # Where each key's tensors are among the results.
        self.indices: list[int] = []  # The parameter behind each result.
        for unit, (key, positions) in zip(units, self.positions.items(), strict=True):
            self.spans[key] = slice(len(self.indices), len(self.indices) + len(positions))
            self.indices += [unit.members[at] for at in positions]
        self.params = [model.params[index] for index in self.indices]
        self.route: Route | None = None  # A fetch finds its own, which may take in tensor-parallel parts.
        if self.op != "fetch":
            items = [model.item(self.op, index) for index in self.indices]
            self.route = model.placement.exchange.route(items, () if self.op in REDUCES else [*self.spans.values()])


@dataclass
class _Batch:
    transfer: Transfer
    model: Model
    cargo: Cargo
    arrived: bool = False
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

    def start(self, model: Model, keys: tuple[Key, ...]) -> None:
        """Issue gathers, or reduces, of one model as one transfer."""
        if (cargo := model.cargoes.get(keys)) is None:
            if len(model.cargoes) > CARGOES_A_UNIT * len(model.units):
                model.cargoes.clear()
            cargo = model.cargoes[keys] = Cargo(model, keys)
        exchange, counts = model.placement.exchange, model.counts
        exchange.pool.spare_bytes = max(exchange.pool.spare_bytes, model.spare_bytes)
        if exchange.transport.sends_at_once:
            # These are waited for next anyway. Their arrival tells that the ones before have been read, and are gone.
            for earlier in self._reduces if cargo.op in REDUCES else self._gathers.values():
                self._wait(earlier)
        with _profiled("", cargo):
            if cargo.route is None:
                transfer = model.placement.start_gather(list(map(LOCAL, cargo.params)), [p.spec for p in cargo.params])
            elif cargo.op in REDUCES:
                transfer = exchange.reduce(self._take_offers(cargo), cargo.route)
            else:
                transfer = exchange.gather(list(map(LOCAL, cargo.params)), cargo.route)
        batch = _Batch(transfer, model, cargo)
        if cargo.op not in REDUCES:
            counts.gathers.update(cargo.names)
            counts.bytes_gathered += cargo.size
            model.was_read = True
            self._gathers.update(dict.fromkeys(keys, batch))
            return
        counts.reduces.update(cargo.names)
        counts.bytes_reduced += cargo.size
        # With the one before it, that makes two in flight. Each holds a unit's whole gradients.
        self._reduces.append(batch)
        self.finish_reduces(leave=1)

    def _take_offers(self, cargo: Cargo) -> list[Tensor | None]:
        grads: list[Tensor | None] = []
        for key, positions in cargo.positions.items():
            grads += map(self.offers.pop(key, {}).get, positions)
        return grads

    def is_ready(self, key: Key) -> bool:
        """Whether `take` has nothing to do but hand the wholes over."""
        return (batch := self._gathers.get(key)) is not None and batch.results is not None

    def take(self, key: Key) -> list[Tensor]:
        batch = self._gathers.pop(key)
        if batch.results is None:
            batch.results = self._finish(batch)
        span = batch.cargo.spans[key]
        taken = batch.results[span]
        batch.results[span] = [_NOTHING] * len(taken)
        return taken

    def drop(self, key: Key) -> None:
        self._wait(self._gathers.pop(key))

    def finish_reduces(self, leave: int = 0) -> None:
        while len(self._reduces) > leave:
            batch = self._reduces.popleft()
            reduced = self._finish(batch)
            if self.ledger is not None:
                self.ledger.add(batch.model, batch.cargo.indices, reduced)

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

    def _wait(self, batch: _Batch) -> None:
        if not batch.arrived:
            with _profiled(".wait", batch.cargo):
                self.engine.wait(batch.transfer)
            batch.arrived = True

    def _finish(self, batch: _Batch) -> list[Tensor]:
        self._wait(batch)
        with _profiled(".wait", batch.cargo):
            return batch.transfer.finish()


_NOTHING: Any = None


def _profiled(suffix: str, cargo: Cargo) -> contextlib.AbstractContextManager[Any]:
    if not torch_internals.is_profiling():
        return contextlib.nullcontext()
    verb = "reduce" if cargo.op in REDUCES else "gather"
    return torch.profiler.record_function(f"sharded.{verb}{suffix}({', '.join(cargo.names)})")
