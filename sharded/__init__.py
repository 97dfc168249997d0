"""Sharded data-parallel training for PyTorch that gives the plain model's result."""

from sharded import optim
from sharded.checkpoint import Loaded, SaveFuture, latest, load, save
from sharded.comm import Job, init
from sharded.errors import DesyncError, LoadError, NonfiniteError, SaveError, ShardedError
from sharded.export import export
from sharded.functions import (
    Stats,
    Summary,
    all_reduce,
    data_ranks,
    detect_nonfinite,
    full,
    full_state_dict,
    gathered,
    grad_norms,
    iter_full,
    offloaded,
    stats,
    summary,
)
from sharded.module import ShardedModule, unwrap
from sharded.recompute import recompute
from sharded.reporting import Report, report
from sharded.runtime.long_context.heads import split_attention
from sharded.tensor import Shard

__version__ = "0.3.0"

__all__ = [
    "DesyncError",
    "Job",
    "LoadError",
    "Loaded",
    "NonfiniteError",
    "Report",
    "SaveError",
    "SaveFuture",
    "Shard",
    "ShardedError",
    "ShardedModule",
    "Stats",
    "Summary",
    "all_reduce",
    "data_ranks",
    "detect_nonfinite",
    "export",
    "full",
    "full_state_dict",
    "gathered",
    "grad_norms",
    "init",
    "iter_full",
    "latest",
    "load",
    "offloaded",
    "optim",
    "recompute",
    "report",
    "save",
    "split_attention",
    "stats",
    "summary",
    "unwrap",
]
