"""The command line of `sharded check`, and its table."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import sharded
from sharded.checking import loops, timing
from sharded.comm.devices import host_name
from sharded.comm.groups import backend_for
from sharded.comm.roll_call import Absent, roll_call
from sharded.comm.route import find_route
from sharded.layout import format_bytes

Row = tuple[str, str, bool | None]  # What, the result, and whether it is right, if it is a check.
SAME_LOSS = 0.02  # Relative. Systems that differ by more have not done the same work.
_PATIENCE_SECONDS = 240.0


def add_check(commands: Any) -> None:
    summary = "hold training loops against the plain model on this job's devices, and time a step beside FSDP2"
    description = f"{summary[0].upper()}{summary[1:]}. Start it as your jobs are: torchrun ... -m sharded check"
    parser = commands.add_parser("check", help=summary, description=description)
    parser.add_argument("--folder", type=Path, help="where rank zero tries a checkpoint (default: a temporary folder)")
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    job, rows = sharded.init(), list[Row]()
    try:
        rows += _setting(job)
        with _scratch_folder(options.folder, job) as folder:
            for name, loop in loops.LOOPS.items():
                with _doing(name, rows, job):
                    rows.append((name, *_outcome(loop, job, folder)))
        rows += _device_memory(job)
        if not options.no_timing:
            with _doing("timing", rows, job):
                rows += _timings(job)
            if len(set(hosts := _gather(host_name(), job))) > 1:
                with _doing("timing across nodes", rows, job):
                    rows += _timings_across_nodes(job, hosts)
    finally:
        if job.rank == 0:
            print(_table(rows), flush=True)
    # The launcher ends all ranks once one has failed, so none leaves before rank zero has printed.
    dist.barrier()
    return int(any(is_right is False for _, _, is_right in rows))


def _outcome(loop: loops.Loop, job: sharded.Job, folder: Path) -> tuple[str, bool | None]:
    if loop.needs is not None and not all(_gather(importlib.util.find_spec(loop.needs) is not None, job)):
        return f"left out, since {loop.needs} is not installed", None
    found = loops.difference(loop, job, folder)
    return f"{found:.1e} from the plain model, limit {loop.limit:.0e}", found <= loop.limit


def _device_memory(job: sharded.Job) -> list[Row]:
    """Of the fullest device, now that the loops have connected every kind of collective."""
    if job.device.type == "cpu":
        return []
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(job.device)
    room, total = min(map(tuple, _gather([free + torch.accelerator.memory_reserved(job.device), total], job)))
    outside = f"{format_bytes(total - room)} lie outside torch's allocator"
    return [("device memory", f"{format_bytes(room)} of {format_bytes(total)} are free for tensors; {outside}", None)]


@contextlib.contextmanager
def _doing(name: str, rows: list[Row], job: sharded.Job) -> Iterator[None]:
    """An error ends the check, since the ranks may be out of step."""
    if job.rank == 0:
        print(f"sharded check: {name}", file=sys.stderr, flush=True)
    try:
        yield
    except Exception as error:
        rows.append((name, " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:300], False))
        raise


@contextlib.contextmanager
def _scratch_folder(parent: Path | None, job: sharded.Job) -> Iterator[Path]:
    """Rank zero's. The others only need its name."""
    with contextlib.ExitStack() as stack:
        made = None if job.rank else stack.enter_context(tempfile.TemporaryDirectory(prefix="sharded-", dir=parent))
        yield Path(_gather(made, job)[0])


def _gather(own: Any, job: sharded.Job) -> list[Any]:
    """Through the store, so that the table can name the hardware where no collective works."""
    default: Any = dist.group.WORLD
    store = dist.PrefixStore("sharded/check", default.get_group_store())
    try:
        return roll_call(store, job.rank, job.world_size, own, _PATIENCE_SECONDS)[1]
    except Absent as absent:
        raise sharded.DesyncError(f"The check cannot go on without {absent}. See its log.") from None


def _setting(job: sharded.Job) -> list[Row]:
    kind, group = job.device.type, dist.group.WORLD
    assert group is not None
    backend = str(backend_for(group, job.device))
    name = f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
    versions = [f"sharded {sharded.__version__}", f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    if kind != "cpu":
        name = torch.get_device_module(kind).get_device_name(job.device)
    if backend == "nccl":
        versions += [f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"]
        versions += [f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    hosts, names, software = zip(*_gather([platform.node(), name, ", ".join(versions)], job), strict=True)
    return [
        ("job", f"{job.world_size} ranks on {len(set(hosts))} host(s), over {backend}", None),
        ("hardware", ", ".join(f"{names.count(one)} x {one}" for one in dict.fromkeys(names)), None),
        ("system", platform.platform(), None),
        *(("versions", one, None) for one in dict.fromkeys(software)),
    ]


def _timings(job: sharded.Job) -> list[Row]:
    work = timing.workload_for(job.device)
    found, compute = timing.time_all(timing.SYSTEMS, work, job), str(work.compute).removeprefix("torch.")
    about = f"Llama's shape, {work.shape.layers} x {work.shape.width}, {compute}, {work.tokens} tokens a rank"
    ours, theirs = found.values()
    return [
        ("timed model", about, None),
        *((system, _speed(one, work, job), None) for system, one in found.items()),
        ("speed / FSDP2's", f"{theirs.seconds / ours.seconds:.2f}", None),
        ("last loss", f"{ours.loss:.4f}, and {theirs.loss:.4f} under FSDP2", _have_same_loss(ours, theirs)),
    ]


def _timings_across_nodes(job: sharded.Job, hosts: list[object]) -> list[Row]:
    hops = find_route(tuple(range(job.world_size)), hosts, job.rank, widens=False).hops
    work = timing.workload_for(job.device)._replace(micro_batches=timing.MICRO_BATCHES_ACROSS_NODES, steps=2)
    found = timing.time_all(timing.systems_across_nodes(None if hops is None else len(hops.node)), work, job)
    first = next(iter(found.values()))
    return [
        ("across nodes", f"the same model, with {work.micro_batches} micro-batches a step", None),
        *((system, _speed(one, work, job), _have_same_loss(one, first)) for system, one in found.items()),
    ]


def _speed(found: timing.Timing, work: timing.Workload, job: sharded.Job) -> str:
    peak = "" if found.peak_bytes is None else f", peak {format_bytes(found.peak_bytes)}"
    rate = work.tokens * work.micro_batches * job.world_size / found.seconds
    return f"{found.seconds * 1e3:.1f} ms a step, {rate:,.0f} tokens/s{peak}"


def _have_same_loss(ours: timing.Timing, theirs: timing.Timing) -> bool:
    return abs(ours.loss - theirs.loss) <= SAME_LOSS * max(theirs.loss, 1)


def _table(rows: list[Row]) -> str:
    """In Markdown, for a bug report."""
    verdicts = {None: "", True: "ok", False: "FAILED"}
    cells = [("sharded check", "result", "status"), *((name, text, verdicts[right]) for name, text, right in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [list(map(str.ljust, row, widths)) for row in cells]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
