"""Two views of a rank's peak memory: what the operating system gave it, and what its tensors needed."""

from __future__ import annotations

import gc
import resource
import sys
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def peak_resident_bytes() -> int:
    """The most that this process has had resident so far, the interpreter and torch's libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_tensor_bytes(work: Callable[[], Any], fake: bool = False, device: torch.device | None = None) -> int:
    """The most bytes that all of this process's tensors held at once while `work` ran. It runs slowly.

    Scratch space inside a kernel or a backend does not count. With `fake`, only fake tensors do, and with a
    `device`, only those on it.
    """
    tracker = _Tracker((FakeTensor,) if fake else _PLAIN, device)
    gc.collect()
    for thing in gc.get_objects():
        if type(thing) in tracker.kinds:
            tracker.note([thing, thing.grad if thing.is_leaf else None])

    resize = torch.UntypedStorage.resize_

    def resize_and_note(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        resize(storage, size)
        tracker.note_storage(storage)
        return storage

    # FSDP2 frees and refills its weights by resizing their storage, which is not an operator.
    with mock.patch.object(torch.UntypedStorage, "resize_", resize_and_note), tracker:
        work()
    return tracker.peak


class _Tracker(TorchDispatchMode):
    """Counts each storage from when it is first seen until it is freed."""

    def __init__(self, kinds: tuple[type, ...], device: torch.device | None) -> None:
        super().__init__()
        self.kinds, self._device = kinds, device
        self.peak = 0
        self._now = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented  # The subclass goes first, and its operators on plain tensors come back here.
        result = func(*args, **(kwargs or {}))
        self.note(tree_leaves((args, kwargs, result)))
        return result

    def note(self, things: list[Any]) -> None:
        for thing in things:
            if type(thing) in self.kinds and thing.layout == torch.strided and not thing.is_meta:
                self.note_storage(thing.untyped_storage())

    def note_storage(self, storage: torch.UntypedStorage) -> None:
        if self._device is not None and storage.device.type != self._device.type:
            return
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self._now += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self._now)

    def _forget(self, key: int) -> None:
        self._now -= self._sizes.pop(key)
