"""The bytes of live tensors after each allocation, by what they are for."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.tensor import Shard

KINDS = ("weights", "gradients", "optimizer", "gathered", "activations", "logits", "node_cache")
_PLAIN = (Tensor, torch.nn.Parameter, torch_internals.FakeTensor)


@dataclass(slots=True)
class _Block:
    size: int
    kind: str
    on_host: bool


class Timeline(torch_internals.DispatchMode):
    """Records each storage that operators allocate, and its release. A later `label` applies from its allocation on."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._events: list[tuple[_Block, int]] = []  # Plus one for an allocation, minus one for a release.
        self._live: dict[int, _Block] = {}
        self._purpose = "activations", False
        self._marks: list[tuple[int, str]] = []
        self.classes: int | None = None  # While it is set, new activations of this width are logits.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in _PLAIN for kind in types):
            # Let the shard's own dispatch run. The operators that it calls on plain tensors come back to this mode.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            for tensor in result if isinstance(result, (list, tuple)) else (result,):
                self._block_of(tensor)
        return result

    @contextlib.contextmanager
    def allocating(self, kind: str, on_host: bool = False) -> Iterator[None]:
        before, self._purpose = self._purpose, (kind, on_host)
        try:
            yield
        finally:
            self._purpose = before

    def label(self, tensors: Iterable[Any], kind: str, on_host: bool = False) -> None:
        for tensor in tensors:
            if block := self._block_of(tensor.local if isinstance(tensor, Shard) else tensor):
                block.kind, block.on_host = kind, on_host

    def mark(self, phase: str) -> None:
        """A phase of the step begins."""
        self._marks.append((len(self._events), phase))

    def samples(self, on_host: bool = False) -> list[tuple[str, dict[str, int]]]:
        """The phase, and the bytes of each kind, at each change from the first mark on."""
        now, phase, starts, found = dict.fromkeys(KINDS, 0), "", dict(self._marks), []
        for at, (block, sign) in enumerate(self._events):
            if at in starts:
                phase = starts[at]
                found.append((phase, dict(now)))
            if block.on_host == on_host:
                now[block.kind] += sign * block.size
                if phase:
                    found.append((phase, dict(now)))
        return found

    def _block_of(self, tensor: Any) -> _Block | None:
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_meta:
            return None
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            block = self._live[id(storage)] = _Block(storage.nbytes(), *self._purpose)
            if self._purpose == ("activations", False) and tensor.shape[-1:] == (self.classes,):
                block.kind = "logits"
            self._events.append((block, 1))
            weakref.finalize(storage, self._release, id(storage)).atexit = False
        return self._live[id(storage)]

    def _release(self, key: int) -> None:
        self._events.append((self._live.pop(key), -1))
