"""A simulated accelerator named "sim", with real values, and a backend named "nccl" for it.

It has CUDA's streams, events, pinned memory and errors, and autograd runs on a thread of the device. A missing wait or
`record_stream` is a race, which is found on every run. A host runs on past a collective that has not ended. The
kernels are the CPU's, and `torch.compile` makes none for it.

    ranks.on("sim").run(program)                                # In a test. A race fails it.
    torchrun --nproc-per-node=2 -m tests.simulator script.py    # Any script. A race makes its status 1.

Once installed, the device cannot be taken out of a process, so pytest's own process never has it.
"""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Iterator
from unittest import mock

from tests.simulator import compiling, device, findings, nccl, operators
from tests.simulator.extension import extension
from tests.simulator.findings import Seen, take_races, watch

__all__ = [
    "Seen",
    "begin_test",
    "install",
    "memory_limit",
    "patience",
    "pinned_bytes",
    "selected_devices",
    "take_races",
    "unwaited_collectives",
    "watch",
    "without_peer_access",
]


def install() -> None:
    """Make the simulated device this process's accelerator. Call it before the first backward."""
    device.register()
    operators.register()
    nccl.register()
    compiling.register()
    extension().listen(findings.hear)
    atexit.register(extension().listen, None)


def begin_test() -> None:
    compiling.leave_bitsandbytes_uncompiled()
    extension().forget_selected_devices()
    extension().forget_unwaited_collectives()


def selected_devices() -> set[int]:
    """The devices that a thread has switched to or allocated on, in this test. CUDA would have a context on each."""
    return extension().selected_devices()


def unwaited_collectives() -> list[str]:
    """The asynchronous collectives of this test whose `wait()` has not been called."""
    return extension().unwaited_collectives()


def pinned_bytes() -> int:
    """The pinned memory in use, with each block rounded up to a power of two as on CUDA."""
    return extension().pinned_bytes()


@contextlib.contextmanager
def memory_limit(total: int, outside: int = 0) -> Iterator[None]:
    """Inside the block a device has `total` bytes, of which `outside` are taken by something other than torch."""
    extension().set_capacity(total, outside)
    try:
        yield
    finally:
        extension().set_capacity(extension().FULL_CAPACITY, 0)


def without_peer_access() -> contextlib.AbstractContextManager:
    """Inside the block, the devices say that they cannot reach each other's memory."""
    return mock.patch.object(device, "has_peer_access", False)


@contextlib.contextmanager
def patience(seconds: float) -> Iterator[None]:
    """How long a kernel waits for a collective before the host runs on. Only the speed depends on it."""
    before = extension().exchange_patience(seconds)
    try:
        yield
    finally:
        extension().exchange_patience(before)
