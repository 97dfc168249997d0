"""Copies of shards between the host and the device, on streams of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sharded.comm.transfer import CopyWait, Stages, Wait


class CopyStream:
    """Copies offloaded rows to the device and gradients back, beside the compute stream.

    Each copy waits for the compute stream, and all buffers are allocated on that, so Note [Only wait() orders] holds
    here too. Buffers that the copy stream owned would have to be handed over with `record_stream`, and would pile up
    for as long as the host runs ahead of the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._may_be_uploading = False

    @functools.cached_property
    def _up(self) -> Any:
        return torch.Stream(self._device)

    @functools.cached_property
    def _down(self) -> Any:
        """Downloads have a second stream, so that the upload for a prefetch does not queue behind gradients."""
        return torch.Stream(self._device)

    def upload(self, start: Callable[[], list[Wait]]) -> list[Wait]:
        """Run `start`, which copies rows to the device and issues their gather. Returns the waits for both."""
        self._up.wait_stream(torch.accelerator.current_stream(self._device))
        self._may_be_uploading = True
        with self._up:
            waits = start()
        copied = self._up.record_event()
        return [CopyWait(lambda timeout: torch.accelerator.current_stream(self._device).wait_event(copied)), *waits]

    def download(self, tensors: list[Tensor]) -> Stages[list[Tensor]]:
        """Copy to pinned host memory. The host waits only when it comes back for the result."""
        copies = [torch.empty_like(tensor, device="cpu", pin_memory=True) for tensor in tensors]
        self._down.wait_stream(torch.accelerator.current_stream(self._device))
        with self._down:
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
        copied = self._down.record_event()
        yield [CopyWait(lambda timeout: copied.synchronize())]
        return copies

    def synchronize(self) -> None:
        """Block the host until no copy reads a shard any more."""
        if self._may_be_uploading:
            self._may_be_uploading = False
            self._up.synchronize()

    def wait_for_downloads(self, operands: Iterable[object]) -> None:
        """Block the host until the plain operands of an operator on offloaded rows have arrived from the device.

        Code that follows a tensor's device, as `GradScaler` does, sends its operands there without blocking, which
        would be right on a GPU. Such a copy lands in pinned memory, and may not have arrived yet.
        """
        if any(isinstance(one, Tensor) and one.is_cpu and one.is_pinned() for one in operands):
            torch.accelerator.current_stream(self._device).synchronize()
