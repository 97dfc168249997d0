"""Runs one measurement on fresh ranks, so that none inherits another's caches, heap or peak memory.

Under plain python, this process starts all the ranks. Under torchrun, each of torchrun's processes starts one.
"""

from __future__ import annotations

import contextlib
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
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 1800
_launches = 0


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


def launch(function: str, ranks: int, device: str, **arguments: Any) -> Any:
    """Call `function(device, **arguments)`, named as "module:name", on fresh ranks. Returns the first one's result."""
    global _launches
    _launches += 1
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        order = {"function": function, "arguments": arguments, "device": device, "folder": folder, "id": _launches}
        # A request to terminate must unwind this block too, or the ranks would run on.
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, handler)
        children = []
        for place in _places(ranks):
            command = [sys.executable, "-m", "benchmarks.launch", json.dumps(order)]
            environment = {"OMP_NUM_THREADS": "1", **os.environ, **place}
            log = stack.enter_context(Path(folder, f"{place['RANK']}.log").open("w"))
            child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            stack.enter_context(child)
            stack.callback(child.kill)
            children.append(child)

        if problem := _wait(children):
            logs = "\n".join(f"--- rank {log.stem}\n{log.read_text()}" for log in sorted(Path(folder).glob("*.log")))
            raise SystemExit(f"{logs}\n{function} {problem}, given {arguments}.")
        return json.loads(min(Path(folder).glob("*.json")).read_text())


def _places(ranks: int) -> list[dict[str, str]]:
    if under_torchrun():
        return [{"RANK": os.environ["RANK"]}]
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    return [{"RANK": str(rank), "LOCAL_RANK": str(rank), **shared} for rank in range(ranks)]


def _wait(children: list[subprocess.Popen]) -> str | None:
    """Wait until all have ended or one has failed, and say what went wrong."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        codes = [child.poll() for child in children]
        if any(codes):
            return f"ended with status {next(filter(None, codes))}"
        if None not in codes:
            return None
        time.sleep(0.2)
    return f"did not end within {TIMEOUT_SECONDS} s"


def _run_rank(order: dict[str, Any]) -> None:
    # Imported here because a child's peak resident memory starts from its parent's.
    import torch
    import torch.distributed as dist

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if order["device"] == "cuda" or (order["device"] == "auto" and has_gpus):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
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
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(json.loads(sys.argv[1]))
