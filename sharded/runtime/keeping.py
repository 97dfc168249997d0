"""Which wholes a forward's ticket keeps for its backward.

    stage 2          all, but an embedding that was only looked up goes as the backward begins
    memory_budget    the latest that fit
    stage 3          those last used

Any other that the backward needs is gathered again, so a wrong guess costs time and changes no result.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn

from sharded.runtime import saved

if TYPE_CHECKING:
    from sharded.runtime.binding import Binding
    from sharded.runtime.graph import Ticket
    from sharded.runtime.model import Model


def keeps_only_the_last(model: Model) -> bool:
    return model.options.stage == 3 and model.options.memory_budget is None


def keep(ticket: Ticket, binding: Binding, caller: nn.Module | None, tickets: Iterable[Ticket]) -> None:
    """For a unit that the forward has just bound, at a call of `caller` or else at a read from outside the unit."""
    model = binding.model
    ticket.saved_last.clear()
    if keeps_only_the_last(model):
        ticket.latest = binding.key, binding.whole
    elif (budget := model.options.memory_budget) is not None:
        ticket.kept[binding.key] = binding.whole
        _fit(model, tickets, budget)
    elif caller is not None and _only_looks_up(caller):
        ticket.looked_up.append(binding.whole)
    else:
        ticket.kept[binding.key] = binding.whole


def keep_last_used(ticket: Ticket) -> None:
    """The end of a forward is the start of its backward: its last unit, and any saved since, as a tied head is."""
    kept, latest, ticket.latest = ticket.kept, ticket.latest, None
    if latest is not None:
        kept.setdefault(*latest)
    for source in ticket.saved_last:
        if (model := source.model()) is not None and keeps_only_the_last(model) and not source.exact:
            unit, _ = model.place[source.number]
            if (whole := unit.whole()) is not None and whole not in kept.values():
                kept[id(unit)] = whole


def _fit(model: Model, tickets: Iterable[Ticket], budget: int) -> None:
    """The oldest go first, since the backward comes to them last."""
    in_order = sorted(tickets, key=lambda ticket: ticket.number)
    kept = [(ticket, key, one) for ticket in in_order for key, one in ticket.kept.items() if one.model == model.id]
    for ticket, key, one in reversed(kept):
        budget -= one.size
        if budget < 0:
            del ticket.kept[key]


def _only_looks_up(module: nn.Module) -> bool:
    """A lookup's gradient needs no more than the table's shape, unless the lookup is going to be recomputed."""
    stock = type(module).forward is nn.Embedding.forward and "forward" not in vars(module)
    return stock and torch.is_grad_enabled() and saved.is_saving()
