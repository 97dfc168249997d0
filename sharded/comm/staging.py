"""A side stream for the copies of offloaded shards, so that a prefetch does not hold up compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Staging:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.Stream(device)

    def run(self, start: Callable[[], Any]) -> tuple[Any, Callable[[list[Tensor]], None]]:
        """Call `start` on the side stream. Also returns what to call, with its buffers, before using them."""
        with self.stream:
            result = start()
            done = self.stream.record_event()

        def hand_over(buffers: list[Tensor]) -> None:
            current = torch.accelerator.current_stream(self.device)
            current.wait_event(done)
            for buffer in buffers:
                buffer.record_stream(current)

        return result, hand_over

    def finish_reading(self) -> None:
        """Block the host until no copy reads a shard any more."""
        self.stream.synchronize()
