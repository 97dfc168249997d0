"""Reusable host buffers. A fresh large one costs more in page faults than it takes to send."""

from __future__ import annotations

import torch
from torch import Tensor

from sharded.comm import pages
from sharded.comm.reusable import Reusable

# glibc reuses smaller blocks by itself, as a GPU's allocator does at any size. Larger ones it maps anew each time.
HEAP_BYTES = 32 * 2**20
POOLED_BYTES = HEAP_BYTES
ANCHOR_BYTES = 2**20
SLACK_BYTES = 256


class Pool:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spare_bytes = 0  # How much unused memory may stay in the pool.
        self._kept: list[Reusable] = []
        # malloc gives the top of its heap back to the system whenever that is free, as after each `zero_grad`, and
        # the next step would fault it in again. Holding on to the highest buffer prevents that.
        self._anchor: torch.UntypedStorage | None = None
        self._top = 0

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        size = numel * dtype.itemsize
        if not POOLED_BYTES <= size <= self.spare_bytes or self.device.type != "cpu":
            return self.make(numel, dtype)
        for kept in reversed(self._kept):
            if kept.size == size and kept.is_free() and kept.is_intact():
                self._kept.remove(kept)
                self._kept.append(kept)
                return kept.lend()[0].view(dtype).data
        self.trim()
        buffer = self.make(numel, dtype)
        if type(buffer) is Tensor:  # A fake tensor has no memory to reuse.
            self._kept.append(Reusable([buffer.view(torch.uint8)]))
        return buffer

    def take_roomy(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A buffer whose place a tensor of the same size can take later, as a gradient takes that of a whole.

        malloc puts an aligned block only into a hole that is a little larger, and would grow the heap instead.
        """
        if self.device.type == "cpu" and ANCHOR_BYTES <= numel * dtype.itemsize < HEAP_BYTES:
            return self.take(numel + SLACK_BYTES // dtype.itemsize, dtype)[:numel]
        return self.take(numel, dtype)

    def make(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A buffer that does not come back to the pool."""
        buffer, size = torch.empty(numel, dtype=dtype, device=self.device), numel * dtype.itemsize
        if size >= ANCHOR_BYTES and type(buffer) is Tensor and buffer.is_cpu:
            address = buffer.data_ptr()
            if size >= HEAP_BYTES:
                pages.ask_for_huge_pages(address, size)
            elif address > self._top and pages.is_in_heap(address):
                self._top, self._anchor = address, buffer.untyped_storage()
        return buffer

    def trim(self) -> None:
        """Free the unused buffers that have lain longest, down to `spare_bytes`."""
        spare, staying = 0, []
        for kept in reversed(self._kept):
            unused = kept.size if kept.is_free() else 0
            if not unused or spare + unused <= self.spare_bytes:
                spare += unused
                staying.append(kept)
        self._kept = staying[::-1]

    def clear(self) -> None:
        self.spare_bytes, self._kept, self._top, self._anchor = 0, [], 0, None
