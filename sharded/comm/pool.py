"""Reusable host buffers. A fresh large one costs more in page faults than it takes to send."""

from __future__ import annotations

import torch
from torch import Tensor

from sharded import torch_internals

POOLED_BYTES = 256 * 2**10  # The allocator reuses smaller blocks by itself, as a GPU's does at any size.


class Pool:
    """Hands out a buffer again only once no tensor refers to it, so nobody has to give one back."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spare_bytes = 0  # How much unused memory may stay in the pool.
        self._storages: list[torch.UntypedStorage] = []

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        size = numel * dtype.itemsize
        if not POOLED_BYTES <= size <= self.spare_bytes or self.device.type != "cpu":
            return torch.empty(numel, dtype=dtype, device=self.device)
        for storage in reversed(self._storages):
            if storage.nbytes() == size and not torch_internals.holders_of(storage):
                self._storages.remove(storage)
                self._storages.append(storage)
                vars(storage).clear()
                return torch.empty(0, dtype=dtype, device=self.device).set_(storage)
        self.trim()
        buffer = torch.empty(numel, dtype=dtype, device=self.device)
        if type(buffer) is Tensor:  # A fake tensor has no memory to reuse.
            self._storages.append(buffer.untyped_storage())
        return buffer

    def trim(self) -> None:
        """Free the unused buffers that have lain longest, down to `spare_bytes`."""
        spare, kept = 0, []
        for storage in reversed(self._storages):
            unused = not torch_internals.holders_of(storage)
            if unused and spare + storage.nbytes() > self.spare_bytes:
                continue
            spare += storage.nbytes() if unused else 0
            kept.append(storage)
        self._storages = kept[::-1]

    def clear(self) -> None:
        self._storages = []
