"""The end of a backward: what a rank tells the closing meeting, and what it does with the tally."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from sharded.errors import DesyncError
from sharded.runtime import gradients, plain, replicas
from sharded.runtime.gradients import Ledger
from sharded.schedule import Ballot, name_ranks, ranks_in
from sharded.tensor import Shard, ShardedParameter

if TYPE_CHECKING:
    from sharded.runtime.engine import Engine
    from sharded.runtime.model import Model

# Topics whose bits are parameters of a model, not ranks.
ABOUT_PARAMETERS = ("got", "owed", "ignored")


def hand_in_the_rest(engine: Engine, ledger: Ledger) -> Ballot:
    """Reduce what earlier backwards left unreduced, and return this rank's facts."""
    facts: Ballot = {}
    for number, model in [] if ledger.capturing else sorted(engine.models.items()):
        if not model.syncing:
            continue
        for unit in gradients.units_with_unreduced(model):
            due = [at for at, p in enumerate(unit.params) if p.requires_grad or unit.members[at] in model.unreduced]
            engine.reduce(model, unit, dict.fromkeys(due))
        own = [
            index
            for index, param in enumerate(model.ignored)
            if model.unaveraged >> index & 1 and param.grad is not None
        ]
        model.unaveraged = 0
        facts["ignored", number] = sum(1 << index for index in own)
        facts["owed", number] = replicas.put_off_bits(model)
        facts["put off", number] = 0 if model.syncing_replicas else engine.schedule.me
    facts |= {("got", number): bits for number, bits in ledger.got.items()}
    return {statement: bits for statement, bits in facts.items() if bits}


def deliver(ledger: Ledger, tally: Ballot, models: Mapping[int, Model]) -> list[tuple[ShardedParameter, Shard]]:
    """Add the reduced gradients to `.grad`; or, for `torch.autograd.grad`, return them."""
    if failed := tally.get(("failed",)):
        raise DesyncError(
            f"The backward raised on {name_ranks(ranks_in(failed))}, so these gradients are incomplete. "
            "See the error there. To go on, catch it on every rank and call zero_grad()."
        )
    replicated = [model for _, model in sorted(models.items()) if len(model.placement.grid.replicas) > 1]
    putting_off = [model for model in replicated if ("put off", model.id) in tally]
    for model in replicated:
        got, owed = tally.get(("got", model.id), 0), tally.get(("owed", model.id), 0)
        if got or owed:
            replicas.average(model, ledger.aside.get(model, {}), got, owed, now=model not in putting_off)
    if ledger.capturing:
        return list(ledger.results(tally))
    for number in sorted(statement[1] for statement in tally if statement[0] == "ignored"):
        plain.average_ignored(models[number], tally["ignored", number])
    ledger.deliver(tally)
    for model in putting_off:
        replicas.mark_put_off(model, tally.get(("got", model.id), 0))
    return []
