"""What the C library knows of host memory, for sharing it and for avoiding page faults."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from io import FileIO
from typing import Any

_CLOSE_ON_EXEC = 1


def ask_for_huge_pages(address: int, size: int) -> None:
    """One fault then maps 2 MiB instead of 4 KiB, as for NumPy's arrays. A system may lack or decline this."""
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        skipped = -address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), advice)


def is_in_heap(address: int) -> bool:
    """Whether malloc took it from its main heap, and not from a mapping of its own."""
    return sys.platform == "linux" and address < (_libc().sbrk(ctypes.c_ssize_t(0)) or 0)


def memory_file(name: str) -> FileIO:
    """As `os.memfd_create`, which Pythons lack that were built for old systems, as conda's are."""
    create = getattr(_libc(), "memfd_create", None)
    if create is None or (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError("This system gives no file in memory.")
    return FileIO(descriptor, "r+")


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_void_p
    return libc
