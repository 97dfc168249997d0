"""One thread at a time, although autograd has one for the CPU and one for each device.

In one backward, both reach the library if shards are offloaded. And a device's thread may be the last to hold a
backward that has failed, and so end it, when the user's thread already has the error and goes on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def exclusive(method: F) -> F:
    """For each method by which autograd's threads come in. It holds the reentrant `self.lock`, one for each engine."""

    @functools.wraps(method)
    def holding(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return method(self, *args, **kwargs)

    return holding  # type: ignore[return-value]
