"""How the ranks of a group find that they are all on one host, and hand each other their outboxes.

They meet on Unix sockets whose names exist in one network namespace only, and both ends must be of one user.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable
from io import FileIO

from sharded.comm.outboxes import FILE_BYTES, Outboxes
from sharded.comm.pages import memory_file

MAX_RANKS = 32  # Each rank keeps a few files open for each other one.
_RANK = struct.Struct("<i")
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.


def find(rank: int, size: int, share: Callable[[bytes], list[bytes]], willing: bool) -> Outboxes | None:
    """None on all ranks, unless each is willing and reaches all others. `share` gives every rank's bytes."""
    if size > MAX_RANKS:
        return None
    with contextlib.ExitStack() as opened:
        search = _Search(rank, share(os.urandom(16)), opened)
        for step in (search.listen, search.call, search.answer):
            worked = False
            with contextlib.suppress(OSError):
                worked = willing and sys.platform == "linux" and step()
            if not worked:
                opened.close()  # Now, since another rank may be waiting on one of these connections.
            if b"\0" in share(bytes([worked])):
                return None
        opened.pop_all()
        return Outboxes(search.file, search.links)


class _Search:
    """Each step is over on all ranks before the next begins. What they open is closed with `opened`."""

    def __init__(self, rank: int, names: list[bytes], opened: contextlib.ExitStack) -> None:
        self.rank, self.keep = rank, opened.enter_context
        self.addresses = [b"\0sharded-" + name.hex().encode() for name in names]
        self.called: list[socket.socket] = []
        self.links: dict[int, tuple[socket.socket, FileIO]] = {}

    def listen(self) -> bool:
        self.file = self.keep(memory_file("sharded outbox"))
        self.file.truncate(FILE_BYTES)
        self.listener = self.keep(socket.socket(socket.AF_UNIX))
        self.listener.bind(self.addresses[self.rank])
        self.listener.listen(len(self.addresses))
        self.listener.setblocking(False)
        return True

    def call(self) -> bool:
        self.called = [self.keep(socket.socket(socket.AF_UNIX)) for _ in range(self.rank)]
        for connection, address in zip(self.called, self.addresses, strict=False):
            connection.setblocking(False)
            connection.connect(address)
        return all(map(self._greet, self.called))

    def answer(self) -> bool:
        with self.listener:
            callers = [self.keep(self.listener.accept()[0]) for _ in self.addresses[self.rank + 1 :]]
        return all(map(self._greet, callers)) and all(map(self._hear, callers + self.called))

    def _greet(self, connection: socket.socket) -> bool:
        connection.setblocking(True)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if trusted := _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            socket.send_fds(connection, [_RANK.pack(self.rank)], [self.file.fileno()])
        return bool(trusted)

    def _hear(self, connection: socket.socket) -> bool:
        data, files, *_ = socket.recv_fds(connection, _RANK.size, 1)
        for file in files:
            os.set_inheritable(file, False)
            self.links[_RANK.unpack(data)[0]] = connection, self.keep(FileIO(file))
        return bool(files)
