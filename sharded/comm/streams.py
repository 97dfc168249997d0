"""The stream that the library works on, and how it meets a model's other streams.

Note [The home stream]
    A model may run a branch on a second stream. It needs no wait for its weights there, since plain weights are always
    ready and never freed. Gathered ones are neither. So all gathers and reduces of a pass run on one *home* stream, the
    one on which the model was called. When another stream is current, the two wait for each other around that work,
    and a tensor that crosses between them is recorded on the stream that did not allocate it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_AT_HOME = contextlib.nullcontext()


class HomeStream:
    """See Note [The home stream]. It does nothing until a model is called on an accelerator."""

    def __init__(self) -> None:
        self.stream: torch.Stream | None = None
        self._device_index = 0
        self._probe: tuple[torch.Event, float] | None = None  # An event on the stream, and when it was recorded.

    def move_to_current(self, device: torch.device) -> None:
        """Make the current stream of `device` the home. No gather or reduce may be in flight."""
        if device.type == "cpu":
            return
        current = torch.accelerator.current_stream(device.index)
        if self.stream is not None and current != self.stream:
            current.wait_stream(self.stream)
        self.stream, self._device_index = current, device.index

    def current(self) -> torch.Stream | None:
        """The stream that the calling code runs on. None on the CPU."""
        return None if self.stream is None else torch.accelerator.current_stream(self._device_index)

    def entered(self, inputs: Iterable[Tensor | None] = ()) -> contextlib.AbstractContextManager[None]:
        """A context on the home stream, for work that reads `inputs`, which the current stream has made."""
        current = self.current()
        if self.stream is None or current is None or current == self.stream:
            return _AT_HOME
        record_on(self.stream, inputs)
        return _switched(current, self.stream)

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """A context for any thread. A new one is on device 0, and a call from there would make a context on that."""
        return _AT_HOME if self.stream is None else torch.accelerator.device_index(self._device_index)

    def is_busy(self) -> bool:
        """Whether work is waiting on the stream. Any thread may ask."""
        return self.stream is not None and not self.stream.query()

    def seconds_stalled(self) -> float:
        """For how long the stream has made no progress. Any thread may ask.

        A call records an event, and later calls return its age until the stream has reached it.
        """
        if self.stream is None:
            return 0.0
        probe = self._probe
        with self.on_device():
            if probe is None or probe[0].query():
                self._probe = probe = self.stream.record_event(), time.monotonic()
        return time.monotonic() - probe[1]


def record_on(stream: torch.Stream, tensors: Iterable[Tensor | None]) -> None:
    """Keep the memory of `tensors`, once they are freed, from being reused before `stream` is done with it."""
    for tensor in tensors:
        if tensor is not None and tensor.device == stream.device:
            tensor.record_stream(stream)


@contextlib.contextmanager
def _switched(current: torch.Stream, home: torch.Stream) -> Iterator[None]:
    home.wait_stream(current)
    try:
        with home:
            yield
    finally:
        current.wait_stream(home)
