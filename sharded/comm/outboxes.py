"""Messages among CPU ranks on one host, through shared memory, which costs less than a loopback socket.

A rank copies what it sends into its outbox, and tells the receiver where. The receiver copies it out when it waits, and
says so, which frees the place. So sending never waits, and no thread has to run in between.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from io import FileIO
from typing import Any

from torch import Tensor

from sharded.comm.channel import Late, drop_on_fork

# Of a transfer's wholes, this much goes through the outbox, which has the messages of two to four transfers at a time.
SHARED_BYTES = 32 * 2**20
# An outbox is a sparse file, which takes memory only where it has been written. Slots lie `SHARED_BYTES` apart.
FILE_BYTES = 2**44
_NOTICE = struct.Struct("<?qq")  # Whether a message has been read (or else sent), its number, and its offset.
_MESSAGE = ctypes.c_char * FILE_BYTES  # One type for all sizes, since making a type outlasts reading a small message.
_MOST_TARGETS = 1024  # Of one read, on Linux.


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a tensor that has no gaps. They keep it alive."""
    memory: Any = _MESSAGE.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory)[: tensor.nbytes]


def _read(file: FileIO, offset: int, targets: Sequence[memoryview]) -> None:
    """Outboxes are read and not mapped, so that each counts once in the ranks' resident memory."""
    for start in range(0, len(targets), _MOST_TARGETS):
        offset += os.preadv(file.fileno(), targets[start : start + _MOST_TARGETS], offset)


class _Slot:
    """Room for one message in this rank's outbox."""

    def __init__(self, file: FileIO, offset: int, size: int) -> None:
        self.offset, self.memory = offset, mmap.mmap(file.fileno(), size, offset=offset)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.readers = 0  # That have yet to read it.


class _Neighbour:
    """Another rank: the connection that notices travel on, and its outbox."""

    def __init__(self, connection: socket.socket, file: FileIO) -> None:
        self.connection, self.file = connection, file
        self.poll = select.poll()
        self.poll.register(connection, select.POLLIN)
        self.unread = b""
        self.ended = False
        self.offsets: dict[int, int] = {}  # Of its messages that wait for this rank, by number.
        self.slots: dict[int, _Slot] = {}  # Of this rank's messages that wait for it.

    def send(self, number: int, slot: _Slot) -> None:
        self.slots[number] = slot
        slot.readers += 1
        self.tell(False, number, slot.offset)

    def tell(self, read: bool, number: int, offset: int = 0) -> None:
        with contextlib.suppress(OSError):  # Waiting will tell that it is gone.
            self.connection.sendall(_NOTICE.pack(read, number, offset), socket.MSG_NOSIGNAL)

    def listen(self, seconds: float) -> None:
        """Take in its notices, waiting up to `seconds` for one."""
        if self.ended or not self.poll.poll(1000 * min(seconds, 60)):
            return
        data = b""
        with contextlib.suppress(OSError):
            data = self.connection.recv(2**16)
        self.ended, data = not data, self.unread + data
        complete = len(data) - len(data) % _NOTICE.size
        self.unread = data[complete:]
        for read, number, offset in _NOTICE.iter_unpack(data[:complete]):
            if read:
                self.slots.pop(number).readers -= 1
            else:
                self.offsets[number] = offset


@dataclass
class Delivery:
    """A message that is due from another rank, and the memory that it fills."""

    neighbour: _Neighbour
    number: int
    targets: Sequence[memoryview]

    def wait(self, timeout: float) -> None:
        neighbour, deadline = self.neighbour, time.monotonic() + timeout
        while (offset := neighbour.offsets.pop(self.number, None)) is None:
            if neighbour.ended or (left := deadline - time.monotonic()) <= 0:
                raise Late(None)
            neighbour.listen(left)
        _read(neighbour.file, offset, self.targets)
        neighbour.tell(True, self.number)


class Outboxes:
    """This rank's outbox, and its way to those of all others.

    The ranks must post in the same order, each to all. None then gets far ahead, and notices never fill a connection.
    """

    def __init__(self, file: FileIO, links: dict[int, tuple[socket.socket, FileIO]]) -> None:
        self.message_bytes = SHARED_BYTES // (len(links) + 1)  # The most that a post may send to one rank.
        self._file = file
        self._neighbours = {peer: _Neighbour(*link) for peer, link in links.items()}
        self._slots: list[_Slot] = []
        self._posted = 0
        drop_on_fork(self)

    def post(self, outgoing: dict[int, list[Tensor]], incoming: dict[int, list[memoryview]]) -> list[Delivery]:
        """Send each rank its contiguous tensors, of `message_bytes` at most. They may be changed at once."""
        self._begin()
        written: dict[tuple[int, ...], _Slot] = {}  # A gather sends the same to all.
        for peer, tensors in outgoing.items():
            if (key := tuple(map(id, tensors))) not in written:
                written[key] = self._write(tensors)
            self._neighbours[peer].send(self._posted, written[key])
        return [Delivery(self._neighbours[peer], self._posted, targets) for peer, targets in incoming.items()]

    def post_to_all(self, tensors: Sequence[Tensor], incoming: Sequence[list[memoryview]]) -> list[Delivery]:
        """The same, with one message for all. `incoming` is by rank, and this rank's is filled at once."""
        self._begin()
        slot, deliveries = self._write(tensors), []
        for neighbour in self._neighbours.values():
            neighbour.send(self._posted, slot)
        for rank, targets in enumerate(incoming):
            if rank in self._neighbours:
                deliveries.append(Delivery(self._neighbours[rank], self._posted, targets))
            else:
                _read(self._file, slot.offset, targets)
        return deliveries

    def _begin(self) -> None:
        self._posted += 1
        for neighbour in self._neighbours.values():
            neighbour.listen(0)

    def _write(self, tensors: Sequence[Tensor]) -> _Slot:
        slot = next((slot for slot in self._slots if not slot.readers), None)
        if slot is None:
            slot = _Slot(self._file, len(self._slots) * SHARED_BYTES, self.message_bytes)
            self._slots.append(slot)
        address = slot.address
        for tensor in tensors:
            ctypes.memmove(address, tensor.data_ptr(), size := tensor.nbytes)
            address += size
        return slot

    def drop(self) -> None:
        """Ranks that wait for this one fail, once they have read what it has sent."""
        for neighbour in self._neighbours.values():
            neighbour.ended = True
            neighbour.connection.close()
            neighbour.file.close()
        self._file.close()
        self._slots = []

    __del__ = drop
