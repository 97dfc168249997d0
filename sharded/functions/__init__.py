"""What can be done with a wrapped model. These are functions, so that they shadow no name of the user's model."""

from sharded.functions.divergence import detect_nonfinite, grad_norms
from sharded.functions.offloading import offloaded
from sharded.functions.reports import Stats, Summary, UnitSummary, stats, summary
from sharded.functions.values import all_reduce, data_ranks, on_rank_zero
from sharded.functions.wholes import full, full_state_dict, gathered, iter_full

__all__ = [
    "Stats",
    "Summary",
    "UnitSummary",
    "all_reduce",
    "data_ranks",
    "detect_nonfinite",
    "full",
    "full_state_dict",
    "gathered",
    "grad_norms",
    "iter_full",
    "offloaded",
    "on_rank_zero",
    "stats",
    "summary",
]
