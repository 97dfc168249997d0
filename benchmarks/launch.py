"""Runs one measurement on fresh ranks, so that none inherits another's caches, heap or peak memory.

Under plain python, this process starts all the ranks. Under torchrun, each of torchrun's processes starts one.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import turns

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 1800
SPARE_BYTES = 2**29  # With less memory than this left, times mean nothing and the machine may stall.
_LAUNCHES = itertools.count()


class Node(NamedTuple):
    """A network of some ranks' own: its number, the words that run a command in it, and its interface to the others."""

    number: int
    inside: tuple[str, ...]
    interface: str


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_reporter() -> bool:
    """Tell whether this process is the one that prints and writes results."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def interleave(names: Sequence[Any], rounds: int) -> Iterator[tuple[int, Any]]:
    """Each name once a round. Rounds start at different names, so that a drifting machine favours none."""
    for index in range(rounds):
        start = index * len(names) // rounds
        for name in (*names[start:], *names[:start]):
            yield index, name


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let a request to terminate unwind this block, so that what the block started does not run on."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, handler)
        yield


def launch(function: str, ranks: int, device: str, *, nodes: Sequence[Node] = (), **arguments: Any) -> Any:
    """Call `function(device, **arguments)`, named as "module:name", on fresh ranks. Returns the first one's result.

    `nodes` has the node of each rank.
    """
    return launch_together(function, ranks, device, [arguments], nodes)[0]


def launch_together(
    function: str, ranks: int, device: str, calls: Sequence[dict[str, Any]], nodes: Sequence[Node] = ()
) -> list[Any]:
    """`launch` once for the arguments of each of `calls`, all at the same time. They may take `turns`."""
    with unwinding_on_termination(), tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        places = _places(ranks)
        rings = [stack.enter_context(turns.ring(len(calls))) for _ in places]
        folders, children = [Path(root, str(member)) for member in range(len(calls))], {}
        for member, (folder, arguments) in enumerate(zip(folders, calls, strict=True)):
            folder.mkdir()
            order = {"function": function, "arguments": arguments, "device": device, "folder": str(folder)}
            order["id"] = next(_LAUNCHES)
            for rank, place in enumerate(places):
                child = stack.enter_context(_start(order, place, nodes[rank] if nodes else None, rings[rank][member]))
                stack.callback(child.kill)
                children[child] = member

        if failure := _wait(children):
            member, problem = failure
            logs = [f"--- rank {log.stem}\n{log.read_text()}" for log in sorted(folders[member].glob("*.log"))]
            raise SystemExit("\n".join([*logs, f"{function} {problem}, given {calls[member]}."]))
        return [json.loads(min(folder.glob("*.json")).read_text()) for folder in folders]


def _start(order: dict[str, Any], place: dict[str, str], node: Node | None, pipes: tuple[int, int]) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.launch", json.dumps(order)]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **place, turns.VARIABLE: " ".join(map(str, pipes))}
    if node:
        command = [*node.inside, *command]
        environment |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": node.interface}
        environment["GROUP_RANK"] = str(node.number)
    with Path(order["folder"], f"{place['RANK']}.log").open("w") as log:
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, pass_fds=pipes)


def _places(ranks: int) -> list[dict[str, str]]:
    if under_torchrun():
        return [{"RANK": os.environ["RANK"]}]
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    return [{"RANK": str(rank), "LOCAL_RANK": str(rank), **shared} for rank in range(ranks)]


def _wait(children: dict[subprocess.Popen, int]) -> tuple[int, str] | None:
    """Wait until all have ended or one has failed, and say what went wrong in which member."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        codes = [(member, child.poll()) for child, member in children.items()]
        for member, code in codes:
            if code:
                return member, f"ended with status {code}"
            if code is None and time.monotonic() > deadline:
                return member, f"did not end within {TIMEOUT_SECONDS} s"
        if all(code == 0 for _, code in codes):
            return None
        if psutil.virtual_memory().available < SPARE_BYTES:
            raise SystemExit(
                f"Stopped {len(children)} ranks, since this machine has under {SPARE_BYTES // 2**20} MiB of memory "
                "left. Close other programs, or pass a smaller model or a smaller --together."
            )
        time.sleep(0.1)


def _run_rank(order: dict[str, Any]) -> None:
    # Imported here because a child's peak resident memory starts from its parent's.
    import torch
    import torch.distributed as dist

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if order["device"] == "cuda" or (order["device"] == "auto" and has_gpus):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    else:
        device, backend = torch.device("cpu"), "gloo"

    if under_torchrun():
        # torchrun's store outlives each launch, so each launch has keys of its own.
        store = dist.PrefixStore(f"launch-{order['id']}", next(dist.rendezvous("env://"))[0])
    else:
        store = dist.FileStore(str(Path(order["folder"], "store")), world_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)

    result = pkgutil.resolve_name(order["function"])(device, **order["arguments"])
    Path(order["folder"], f"{rank}.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    turns.pass_on()


if __name__ == "__main__":
    _run_rank(json.loads(sys.argv[1]))
    os._exit(0)  # Unloading torch would take most of a second.
