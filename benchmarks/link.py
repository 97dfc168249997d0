"""Two network namespaces with a delayed or a slow wire between them, and with no route to anywhere else.

The delay is the kernel's netem where there is one, and otherwise vde's wirefilter, which runs in user space.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.launch import ROOT, Node, under_torchrun, unwinding_on_termination

ADDRESSES, INTERFACE, PORT = ("192.0.2.1", "192.0.2.2"), "wire", 29400
VETH_MTU, VDE_MTU = 9000, 2000  # wirefilter passes no frame over 2 KiB.
PROBE_BYTES = 8 * 2**20
TIMEOUT_SECONDS = 60


class Unavailable(Exception):
    """The link cannot be made here. The message says what it needs."""


class Link(NamedTuple):
    nodes: list[Node]
    kind: str

    def probe(self) -> dict[str, Any]:
        """The round trip of the idle link, and its throughput with both directions busy, by plain TCP."""
        echo, ask = ([*node.inside, sys.executable, "-m", "benchmarks.link"] for node in self.nodes)
        with _running([*echo, "echo"], stdout=subprocess.PIPE) as server:
            server.stdout.readline()  # It is listening.
            return {"kind": self.kind, **json.loads(_run(*ask, "ask"))}


@contextlib.contextmanager
def delayed(milliseconds: float) -> Iterator[Link]:
    """A link that holds each packet back this long, in either direction. Nothing of it outlasts the block."""
    with _two_nodes() as (nodes, stack):
        if _has_netem(nodes[0]):
            kind = _join_by_veth(nodes, "netem", "delay", f"{milliseconds}ms", "limit", 100_000)
        else:
            kind = _join_by_vde(nodes, milliseconds, stack)
        yield _brought_up(nodes, kind)


@contextlib.contextmanager
def slow(megabits: int) -> Iterator[Link]:
    """A link that carries so many bits a second in either direction. Traffic inside a node does not pass it."""
    with _two_nodes() as (nodes, _):
        kind = _join_by_veth(nodes, "tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "200ms")
        yield _brought_up(nodes, kind)


@contextlib.contextmanager
def _two_nodes() -> Iterator[tuple[list[Node], contextlib.ExitStack]]:
    if under_torchrun():
        raise Unavailable("it starts its own ranks, so it needs plain python in place of torchrun")
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unavailable("it needs root on Linux, to make network namespaces")
    if not shutil.which("ip"):
        raise Unavailable("it needs the command ip (apt-get install iproute2)")

    with unwinding_on_termination(), contextlib.ExitStack() as stack:
        names = [f"sharded-{os.getpid()}-{secrets.token_hex(4)}" for _ in ADDRESSES]
        for name in names:
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], capture_output=True)
            _run("ip", "netns", "add", name)
        yield [Node(number, ("ip", "netns", "exec", name), INTERFACE) for number, name in enumerate(names)], stack


def _brought_up(nodes: list[Node], kind: str) -> Link:
    for node, address in zip(nodes, ADDRESSES, strict=True):
        _run(*node.inside, "ip", "address", "add", f"{address}/24", "dev", INTERFACE)
        for interface in ("lo", INTERFACE):
            _run(*node.inside, "ip", "link", "set", interface, "up")
    return Link(nodes, kind)


def _has_netem(node: Node) -> bool:
    try:
        for verb in ("add", "delete"):
            _run(*node.inside, "tc", "qdisc", verb, "dev", "lo", "root", "netem")
    except Unavailable:
        return False
    return True


def _join_by_veth(nodes: list[Node], *discipline: Any) -> str:
    second = nodes[1].inside[-1]
    _run(*nodes[0].inside, "ip", "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", second)
    for node in nodes:
        _run(*node.inside, "ip", "link", "set", INTERFACE, "mtu", VETH_MTU)
        _run(*node.inside, "tc", "qdisc", "add", "dev", INTERFACE, "root", *discipline)
    return f"{discipline[0]}, MTU {VETH_MTU}"


def _join_by_vde(nodes: list[Node], milliseconds: float, stack: contextlib.ExitStack) -> str:
    """wirefilter makes two taps on the first node, and one then moves to the second."""
    if not shutil.which("wirefilter"):
        raise Unavailable("it needs tc and a kernel with netem, or vde's wirefilter (apt-get install vde-wirefilter)")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    # wirefilter splits its two ends at the first colon, so the first is named in a file.
    (folder / "end").write_text(f"tap://{INTERFACE}\n")
    command = [*nodes[0].inside, "wirefilter", "-v", f"{folder / 'end'}:tap://far", "-d", f"{milliseconds:g}"]
    log = stack.enter_context((folder / "log").open("w"))
    # It ends with its input, so it goes even if this process is killed.
    wirefilter = stack.enter_context(_running(command, stdin=subprocess.PIPE, stdout=log, stderr=log))

    deadline = time.monotonic() + TIMEOUT_SECONDS
    while "far:" not in _run(*nodes[0].inside, "ip", "link", "show"):
        if wirefilter.poll() is not None or time.monotonic() > deadline:
            raise Unavailable(f"wirefilter made no taps, for which it needs /dev/net/tun: {Path(log.name).read_text()}")
        time.sleep(0.05)
    _run(*nodes[0].inside, "ip", "link", "set", "far", "netns", nodes[1].inside[-1])
    _run(*nodes[1].inside, "ip", "link", "set", "far", "name", INTERFACE)
    for node in nodes:
        _run(*node.inside, "ip", "link", "set", INTERFACE, "mtu", VDE_MTU, "txqueuelen", 10_000)
    return f"wirefilter, MTU {VDE_MTU}"


def _run(*words: Any) -> str:
    command = list(map(str, words))
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5 * TIMEOUT_SECONDS)
    if done.returncode:
        raise Unavailable(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


@contextlib.contextmanager
def _running(command: Sequence[Any], **streams: Any) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, cwd=ROOT, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def _echo() -> None:
    with socket.create_server((ADDRESSES[0], PORT)) as server:
        print("listening", flush=True)
        connection, _ = server.accept()
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while data := connection.recv(2**20):
            connection.sendall(data)


def _ask() -> None:
    with socket.create_connection((ADDRESSES[0], PORT)) as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

        def there_and_back(size: int) -> float:
            sender = threading.Thread(target=connection.sendall, args=[bytes(size)])
            start = time.perf_counter()
            sender.start()
            replies.read(size)
            return time.perf_counter() - start

        round_trip = statistics.median(there_and_back(1) for _ in range(21))
        # The first of these opens TCP's window.
        seconds = statistics.median(there_and_back(PROBE_BYTES) for _ in range(3))
    print(json.dumps({"round_trip_seconds": round_trip, "bytes_per_second": PROBE_BYTES / seconds}))


if __name__ == "__main__":
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    {"echo": _echo, "ask": _ask}[sys.argv[1]]()
