"""Joining the job that torchrun, Slurm or MPI started."""

from __future__ import annotations

import atexit
import os
import re
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sharded import torch_internals
from sharded.comm import devices, groups
from sharded.comm.roll_call import Absent, roll_call
from sharded.comm.service import naming_the_limit
from sharded.errors import ShardedError

_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
# The default groups for which this rank has selected its device. That is done once for each.
_SELECTED: weakref.WeakSet[Any] = weakref.WeakSet()
# For each launcher, the variables that hold the world size, the rank, and the rank on its node.
_LAUNCHERS = {
    "torchrun": ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    "Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MVAPICH": ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    # Only `srun` sets the step's size. A batch script has SLURM_NTASKS too, but is a single process.
    "Slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    "MPI": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
}


@dataclass(frozen=True)
class Job:
    """This process's place in the job.

    Example:
        job = sharded.init()
        print(job.rank, job.world_size, job.device)
    """

    rank: int
    world_size: int
    device: torch.device


@dataclass(frozen=True)
class _Launch:
    launcher: str
    size: int
    rank: int


def init(device: torch.device | str | int | None = None) -> Job:
    """Make the default process group, unless there is one, and select this rank's device.

    Works under torchrun, Slurm's `srun` and `mpirun`. Under plain `python` it makes a world of one. Without `device`,
    a rank keeps the accelerator that it has selected, or else takes that of its place on the host.

    Example:
        job = sharded.init()
        mine = batch.chunk(job.world_size)[job.rank].to(job.device)
    """
    asked = None if device is None else torch.device(device)
    if dist.is_initialized():
        return Job(dist.get_rank(), dist.get_world_size(), device_for(dist.group.WORLD, asked))
    launch = _find_launch()
    rank, size = (launch.rank, launch.size) if launch else (0, 1)
    store, kind, chosen = _store(launch), devices.accelerator_type(), torch.device("cpu")
    if kind is not None and (asked is None or asked.type == kind):
        chosen = devices.select(kind, _local_rank(rank, size), store, None if asked is None else asked.index)
    backend = "gloo" if kind is None else f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"
    # Beside an accelerator, gloo is there only for the user. It would connect every pair of ranks, used or not.
    is_lazy = kind is not None and _LAZY_GLOO not in os.environ
    if is_lazy:
        os.environ[_LAZY_GLOO] = "1"
    try:
        with naming_the_limit():
            bound = None if chosen.type == "cpu" else chosen
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=bound)
    finally:
        if is_lazy:
            del os.environ[_LAZY_GLOO]
    atexit.register(_destroy, os.getpid())
    return Job(rank, size, chosen)


def device_for(group: Any, asked: torch.device | None = None) -> torch.device:
    """This rank's accelerator if `group` has a backend made for it, else the CPU."""
    default: Any = dist.group.WORLD
    kind = devices.accelerator_type()
    if kind is None or (asked is not None and asked.type != kind):
        return asked or torch.device("cpu")
    if asked is None and groups.backend_for(group, torch.device(kind)) in (None, "gloo"):
        return torch.device("cpu")
    candidates = asked, group.bound_device_id, default.bound_device_id
    index = next((device.index for device in candidates if device is not None and device.index is not None), None)
    if default in _SELECTED:
        return torch.device(kind, torch.accelerator.current_device_index() if index is None else index)
    _SELECTED.add(default)
    return devices.select(kind, _local_rank(default.rank(), default.size()), default.get_group_store(), index)


def _local_rank(rank: int, size: int) -> int:
    """This rank's place on its host.

    The variables of MPI and Slurm count only if they describe a job of this `size`. Processes that one launched
    process has spawned inherit its variables, which then describe a smaller job.
    """
    for launcher, (size_name, _, local_name) in _LAUNCHERS.items():
        sizes = [os.environ.get(size_name)]
        if launcher == "Slurm":
            sizes.append(os.environ.get("SLURM_NTASKS"))
        describes_this_job = launcher == "torchrun" or str(size) in sizes
        if describes_this_job and os.environ.get(local_name, "").isdecimal():
            return int(os.environ[local_name])
    return rank


def _find_launch() -> _Launch | None:
    variables = dict(os.environ)
    if "SLURM_STEP_ID" in variables or "MASTER_ADDR" in variables:
        variables.setdefault("SLURM_STEP_NUM_TASKS", variables.get("SLURM_NTASKS", "1"))
    for launcher, (size, rank, _) in _LAUNCHERS.items():
        if variables.get(size, "1") == "1" and not (launcher == "torchrun" and size in variables):
            continue
        try:
            found = _Launch(launcher, int(variables[size]), int(variables[rank]))
        except (KeyError, ValueError):
            found = None
        if variables[size] == "1" or (found is not None and 0 <= found.rank < found.size):
            return found
        raise ShardedError(
            f"{size}={variables[size]} says that {launcher} started this process, but {rank}={variables.get(rank)} is "
            f"not one of its ranks. Start the job with torchrun, or unset {size} to run alone."
        )
    if "PMIX_RANK" in variables and not any(size in variables for size, _, _ in _LAUNCHERS.values()):
        raise ShardedError(
            "An MPI launcher started this process, but does not say how many ranks there are. "
            "Export WORLD_SIZE, RANK, MASTER_ADDR and MASTER_PORT to every rank, or start the job with torchrun."
        )
    return None


def export_torchrun_variables() -> None:
    """Under `srun` or `mpirun`, set what torchrun would, for a script that reads those variables itself."""
    if (launch := _find_launch()) is None or launch.launcher == "torchrun" or launch.size == 1:
        return
    _default_to_slurms_address(launch)
    # Slurm may show each task only its own GPU, and scripts take LOCAL_RANK for the index of theirs.
    has_one_device = re.fullmatch(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    local_rank = 0 if has_one_device else _local_rank(launch.rank, launch.size)
    os.environ.setdefault("LOCAL_RANK", str(local_rank))
    os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.size))


def _default_to_slurms_address(launch: _Launch) -> None:
    nodes = os.environ.get("SLURM_STEP_NODELIST", os.environ.get("SLURM_NODELIST"))
    if launch.launcher == "Slurm" and nodes:
        os.environ.setdefault("MASTER_ADDR", _first_host(nodes))
        job, step = (int(os.environ.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        os.environ.setdefault("MASTER_PORT", str(20000 + (job * 7 + step) % 10000))


def _store(launch: _Launch | None) -> dist.Store:
    if launch is None or launch.size == 1:
        return dist.HashStore()
    _default_to_slurms_address(launch)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ShardedError(
            f"{launch.launcher} started this process as rank {launch.rank} of {launch.size}, but the ranks cannot find "
            f"each other without {' and '.join(missing)}. Export MASTER_ADDR (rank zero's host) and MASTER_PORT "
            "(a free port there) to every rank, or start the job with torchrun."
        )
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size))
    return _for_this_attempt(store, launch)


def _for_this_attempt(store: Any, launch: _Launch) -> dist.Store:
    """A part of the store that is new, since after a restart torchrun's still has the addresses of dead ranks."""
    try:
        timeout = store.timeout.total_seconds()
        name, _ = roll_call(dist.PrefixStore("sharded", store), launch.rank, launch.size, None, timeout)
    except Absent as absent:
        raise ShardedError(f"The job of {launch.size} ranks has started without {absent}. See their logs.") from None
    return dist.PrefixStore(name, store)


def _first_host(nodes: str) -> str:
    """The first name in a Slurm host list such as "gpu[07-12,15],login"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _destroy(pid: int) -> None:
    if os.getpid() != pid or not dist.is_initialized():
        return
    if getattr(sys, "last_value", None) is not None:  # The process is ending because of an exception.
        groups.abort(torch_internals.listed_groups())
    with groups.aborted_if_stuck(torch_internals.listed_groups()):
        dist.destroy_process_group()
