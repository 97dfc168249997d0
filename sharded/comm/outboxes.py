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

from torch import Tensor

from sharded.comm.channel import Late, drop_on_fork

# Of a transfer's wholes, this much goes through the outbox, which has the messages of two to four transfers at a time.
SHARED_BYTES = 32 * 2**20
# An outbox is a sparse file, which takes memory only where it has been written. Slots lie `SHARED_BYTES` apart.
FILE_BYTES = 2**44
_NOTICE = struct.Struct("<?qq")  # Whether a message has been read (or else sent), its number, and its offset.
_MESSAGE = ctypes.c_char * FILE_BYTES  # One type for all sizes, since making a type outlasts reading a small message.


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
    """A message that is due from another rank, and the tensors that it fills."""

    neighbour: _Neighbour
    number: int
    tensors: Sequence[Tensor]

    def wait(self, timeout: float) -> None:
        neighbour, deadline = self.neighbour, time.monotonic() + timeout
        while (offset := neighbour.offsets.pop(self.number, None)) is None:
            if neighbour.ended or (left := deadline - time.monotonic()) <= 0:
                raise Late(None)
            neighbour.listen(left)
        # Read and not mapped, so that each outbox counts once in the ranks' resident memory.
        for tensor in self.tensors:
            memory = memoryview(_MESSAGE.from_address(tensor.data_ptr()))[: tensor.nbytes]
            offset += os.preadv(neighbour.file.fileno(), [memory], offset)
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

    def post(self, outgoing: dict[int, list[Tensor]], incoming: dict[int, list[Tensor]]) -> list[Delivery]:
        """Send each rank its contiguous tensors, of `message_bytes` at most. They may be changed at once."""
        self._posted += 1
        for neighbour in self._neighbours.values():
            neighbour.listen(0)
        written: dict[tuple[int, ...], _Slot] = {}  # A gather sends the same to all.
        for peer, tensors in outgoing.items():
            if (key := tuple(map(id, tensors))) not in written:
                written[key] = self._write(tensors)
            slot = self._neighbours[peer].slots[self._posted] = written[key]
            slot.readers += 1
            self._neighbours[peer].tell(False, self._posted, slot.offset)
        return [Delivery(self._neighbours[peer], self._posted, tensors) for peer, tensors in incoming.items()]

    def _write(self, tensors: list[Tensor]) -> _Slot:
        slot = next((slot for slot in self._slots if not slot.readers), None)
        if slot is None:
            slot = _Slot(self._file, len(self._slots) * SHARED_BYTES, self.message_bytes)
            self._slots.append(slot)
        address = slot.address
        for tensor in tensors:
            ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
            address += tensor.nbytes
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
