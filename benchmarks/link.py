"""Two network namespaces with a slow wire between them, and with no route to anywhere else."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.launch import Node, under_torchrun, unwinding_on_termination

ADDRESSES, INTERFACE, MTU = ("192.0.2.1", "192.0.2.2"), "wire", 9000
TIMEOUT_SECONDS = 60


class Unavailable(Exception):
    """The link cannot be made here. The message says what it needs."""


@contextlib.contextmanager
def slow(megabits: int) -> Iterator[list[Node]]:
    """Two nodes whose link carries so many bits a second in either direction. Nothing of them outlasts the block."""
    if under_torchrun():
        raise Unavailable("it starts its own ranks, so it needs plain python in place of torchrun")
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unavailable("it needs root on Linux, to make network namespaces")
    if not shutil.which("ip") or not shutil.which("tc"):
        raise Unavailable("it needs the commands ip and tc (apt-get install iproute2)")

    with unwinding_on_termination(), contextlib.ExitStack() as stack:
        names = [f"sharded-{os.getpid()}-{secrets.token_hex(4)}" for _ in ADDRESSES]
        for name in names:
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], capture_output=True)
            _run("ip", "netns", "add", name)
        nodes = [Node(number, ("ip", "netns", "exec", name), INTERFACE) for number, name in enumerate(names)]
        far_end = "peer", "name", INTERFACE, "netns", names[1]
        _run(*nodes[0].inside, "ip", "link", "add", INTERFACE, "type", "veth", *far_end)
        limit = "tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "200ms"
        for node, address in zip(nodes, ADDRESSES, strict=True):
            _run(*node.inside, "tc", "qdisc", "add", "dev", INTERFACE, "root", *limit)
            _run(*node.inside, "ip", "address", "add", f"{address}/24", "dev", INTERFACE)
            _run(*node.inside, "ip", "link", "set", INTERFACE, "mtu", MTU, "up")
            _run(*node.inside, "ip", "link", "set", "lo", "up")
        yield nodes


def _run(*words: Any) -> None:
    command = list(map(str, words))
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if done.returncode:
        raise Unavailable(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
