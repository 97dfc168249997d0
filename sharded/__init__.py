"""Sharded data-parallel training for PyTorch that gives the plain model's result."""

from sharded import optim
from sharded.checkpoint import Loaded, SaveFuture, export, latest, load, save
from sharded.checkpoint import initializing as _initializing  # noqa: F401  (serves init=path)
from sharded.comm import Job, init
from sharded.errors import DesyncError, LoadError, SaveError, ShardedError
from sharded.functions import (
    Stats,
    Summary,
    all_reduce,
    full,
    full_state_dict,
    gathered,
    iter_full,
    offloaded,
    stats,
    summary,
    unwrap,
)
from sharded.module import ShardedModule
from sharded.recompute import recompute
from sharded.tensor import Shard

__version__ = "0.1.0"

__all__ = [
    "DesyncError",
    "Job",
    "LoadError",
    "Loaded",
    "SaveError",
    "SaveFuture",
    "Shard",
    "ShardedError",
    "ShardedModule",
    "Stats",
    "Summary",
    "all_reduce",
    "export",
    "full",
    "full_state_dict",
    "gathered",
    "init",
    "iter_full",
    "latest",
    "load",
    "offloaded",
    "optim",
    "recompute",
    "save",
    "stats",
    "summary",
    "unwrap",
]
