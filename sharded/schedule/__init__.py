"""What all ranks do next: plans and meetings, as a pure state machine that knows nothing of torch.

Ranks must issue the same collectives in the same order, but need not run the same code. A rank *serves* a collective
that only others need: it joins a gather and drops the result, or joins a reduce with zeros.
"""

from sharded.schedule.machine import Drop, Effect, LeftPlan, Meet, Schedule, Start, Steps
from sharded.schedule.plans import (
    ADVANCE_REDUCES,
    END_OF_EXCHANGE,
    EXCHANGES,
    GATHERS,
    GROUP_EXCHANGE,
    REDUCES,
    Batch,
    Entry,
    Key,
    Plan,
    batch_limit,
)
from sharded.schedule.reports import NON_RANK_TOPICS, Report, merge, name_ranks, partners, ranks_in
from sharded.schedule.requests import (
    ARRIVAL,
    BACKWARDS,
    COMPARISON,
    GRADIENT_READ,
    OPTIONAL,
    READS,
    SHARD_READ,
    UNNAMED_READ,
    Disagreement,
    Request,
    requests_in,
)

__all__ = [
    "ADVANCE_REDUCES",
    "ARRIVAL",
    "BACKWARDS",
    "COMPARISON",
    "END_OF_EXCHANGE",
    "EXCHANGES",
    "GATHERS",
    "GRADIENT_READ",
    "GROUP_EXCHANGE",
    "NON_RANK_TOPICS",
    "OPTIONAL",
    "READS",
    "REDUCES",
    "SHARD_READ",
    "UNNAMED_READ",
    "Batch",
    "Disagreement",
    "Drop",
    "Effect",
    "Entry",
    "Key",
    "LeftPlan",
    "Meet",
    "Plan",
    "Report",
    "Request",
    "Schedule",
    "Start",
    "Steps",
    "batch_limit",
    "merge",
    "name_ranks",
    "partners",
    "ranks_in",
    "requests_in",
]
