"""The pinned memory in which activations wait."""

from __future__ import annotations

import weakref

import psutil
import torch
from torch import Tensor

from sharded.errors import ShardedError
from sharded.layout import format_bytes

_MAX_BLOCKS, _SMALL_BYTES = 4, 2**20


class HostMemory:
    """Counts what this process holds, since pinning more than the host has gets a process killed, with no error."""

    def __init__(self) -> None:
        self.held = 0
        self._most = 0  # Torch keeps freed pinned memory for later, so up to this much needs no more of the host's.

    def allocate(self, size: int) -> list[Tensor]:
        """Blocks of bytes that add up to `size`."""
        if self.held + size > self._most and size > psutil.virtual_memory().available:
            raise self._too_little(size)
        try:
            blocks = [torch.empty(one, dtype=torch.uint8, device="cpu", pin_memory=True) for one in block_sizes(size)]
        except RuntimeError as error:
            raise self._too_little(size) from error
        self.held += size
        self._most = max(self._most, self.held)
        weakref.finalize(blocks[0], self._release, size).atexit = False
        return blocks

    def _release(self, size: int) -> None:
        self.held -= size

    def _too_little(self, size: int) -> ShardedError:
        return ShardedError(
            f"offload_activations=True needs at least {format_bytes(self.held + size)} of pinned host memory on this "
            f"rank. It holds {format_bytes(self.held)} so far, and cannot get {format_bytes(size)} more: the host has "
            f"{format_bytes(psutil.virtual_memory().available)} available for all its ranks. Pass recompute=True, or "
            "use shorter samples. `sharded plan --offload-activations` gives the size for a whole step."
        )


HOST_MEMORY = HostMemory()


def block_sizes(size: int) -> list[int]:
    """Torch rounds a pinned block up to a power of two. Cutting off such powers leaves at most an eighth unused."""
    sizes: list[int] = []
    while len(sizes) < _MAX_BLOCKS - 1 and size > _SMALL_BYTES and size.bit_count() > 1:
        sizes.append(1 << (size.bit_length() - 1))
        size -= sizes[-1]
    return [*sizes, size]
