"""Joining the job that torchrun, Slurm or MPI started."""

from __future__ import annotations

import atexit
import os
import re
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sharded.errors import ShardedError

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
    """This process's place in the job."""

    rank: int
    world_size: int
    device: torch.device


@dataclass(frozen=True)
class _Launch:
    launcher: str
    size: int
    rank: int
    local_rank: int | None


def init() -> Job:
    """Make the default process group, unless there is one, and select this rank's device.

    Works under torchrun, Slurm's `srun` and `mpirun`. Under plain `python` it makes a world of one.
    """
    if dist.is_initialized():
        return Job(dist.get_rank(), dist.get_world_size(), default_device(dist.group.WORLD))
    launch = _find_launch()
    device = _select_accelerator(launch) or torch.device("cpu")
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        # The library's groups run beside the user's. This makes the same order of issue enough to rule out deadlock.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    rank, size = (launch.rank, launch.size) if launch else (0, 1)
    dist.init_process_group(backend, store=_store(launch), rank=rank, world_size=size)
    atexit.register(_destroy, os.getpid())
    return Job(rank, size, device)


def default_device(group: dist.ProcessGroup | None) -> torch.device:
    """This rank's accelerator if `group` has a backend made for it, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (group is not None and backend_for(group, accelerator) in (None, "gloo")):
        return torch.device("cpu")
    return _select_accelerator(_find_launch()) or torch.device("cpu")


def backend_for(group: dist.ProcessGroup, device: torch.device) -> str | None:
    pairs = (pair.partition(":") for pair in str(dist.get_backend_config(group)).split(","))
    return {kind: backend for kind, _, backend in pairs}.get(device.type)


def _select_accelerator(launch: _Launch | None) -> torch.device | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return None
    # A device that the user has selected stays selected.
    if launch is not None and torch.accelerator.current_device_index() == 0:
        local_rank = launch.rank if launch.local_rank is None else launch.local_rank
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _find_launch() -> _Launch | None:
    variables = dict(os.environ)
    if "SLURM_STEP_ID" in variables or "MASTER_ADDR" in variables:
        variables.setdefault("SLURM_STEP_NUM_TASKS", variables.get("SLURM_NTASKS", "1"))
    for launcher, (size, rank, local_rank) in _LAUNCHERS.items():
        if variables.get(size, "1") == "1" and not (launcher == "torchrun" and size in variables):
            continue
        try:
            local = int(variables[local_rank]) if local_rank in variables else None
            found = _Launch(launcher, int(variables[size]), int(variables[rank]), local)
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


def _store(launch: _Launch | None) -> dist.Store:
    if launch is None or launch.size == 1:
        return dist.HashStore()
    if launch.launcher == "Slurm" and (
        nodes := os.environ.get("SLURM_STEP_NODELIST", os.environ.get("SLURM_NODELIST"))
    ):
        os.environ.setdefault("MASTER_ADDR", _first_host(nodes))
        job, step = (int(os.environ.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        os.environ.setdefault("MASTER_PORT", str(20000 + (job * 7 + step) % 10000))
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ShardedError(
            f"{launch.launcher} started this process as rank {launch.rank} of {launch.size}, but the ranks cannot find "
            f"each other without {' and '.join(missing)}. Export MASTER_ADDR (rank zero's host) and MASTER_PORT "
            "(a free port there) to every rank, or start the job with torchrun."
        )
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size))
    # torchrun keeps its store across restarts, with the addresses of the ranks that have died.
    return dist.PrefixStore(_fresh_prefix(store, launch), store)


def _fresh_prefix(store: Any, launch: _Launch) -> str:
    """A prefix that rank zero picks, and hands to each rank in answer to a question that only this attempt asks.

    Counting restarts will not do: each node of torchrun has a count of its own.
    """
    nonce = os.urandom(8).hex()
    if launch.rank:
        store.set(f"sharded/question/{launch.rank}", nonce)
        prefix: str = store.get(f"sharded/answer/{nonce}").decode()
        store.set(f"{prefix}/heard/{launch.rank}", "")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    waiting = set(range(1, launch.size))
    while waiting := {rank for rank in waiting if not store.check([f"{nonce}/heard/{rank}"])}:
        if time.monotonic() > deadline:
            raise ShardedError(f"Ranks {sorted(waiting)} of {launch.size} have not started. See their logs.")
        for rank in waiting:
            if store.check([f"sharded/question/{rank}"]):
                store.set(f"sharded/answer/{store.get(f'sharded/question/{rank}').decode()}", nonce)
        time.sleep(0.005)
    return nonce


def _first_host(nodes: str) -> str:
    """The first name in a Slurm host list such as "gpu[07-12,15],login"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _destroy(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized():
        dist.destroy_process_group()
