"""Asking every rank for its totals. No rank has to take part: its service thread answers."""

from __future__ import annotations

import time
from typing import NamedTuple

from sharded.comm import in_thread
from sharded.coordinator.step_log import NO_MODEL, NOT_YET, Totals
from sharded.runtime import Model

# How long a rank is asked again: while its device finishes the step, while it finishes wrapping, and while it is mute.
_PATIENCE = {NOT_YET: 60.0, NO_MODEL: 5.0, None: 5.0}
_THREADS, _FIRST_PAUSE, _LONGEST_PAUSE = 16, 0.0005, 0.05


class Answer(NamedTuple):
    host: str
    totals: list[Totals]  # Of the recent steps, the last one last.


def ranks_of(model: Model) -> list[int]:
    coordinator = model.coordinator
    return [coordinator.rank] if coordinator.world.alone or model.is_lone else list(range(coordinator.size))


def collect(model: Model, step: int) -> dict[int, Answer]:
    """The totals up to that step, of each rank that gives them. This rank has ended the step."""
    start, own = time.monotonic(), model.coordinator.rank
    others = [rank for rank in ranks_of(model) if rank != own]

    def ask_all(ranks: list[int]) -> dict[int, Answer | None]:
        return {rank: _ask(model, rank, step, start) for rank in ranks}

    shares = [in_thread(ask_all, others[at::_THREADS]) for at in range(min(_THREADS, len(others)))]
    answers = ask_all([own])
    for share in shares:
        answers |= share.result()
    return {rank: answer for rank, answer in sorted(answers.items()) if answer is not None}


def _ask(model: Model, rank: int, step: int, start: float) -> Answer | None:
    coordinator, question, pause = model.coordinator, ("steps", model.unique_name, step), _FIRST_PAUSE
    while True:
        if rank == coordinator.rank:
            reply, _ = coordinator.answer(*question)
        else:
            reply = coordinator.world.channel.ask(rank, question)
        host, totals = reply or ("", None)
        if isinstance(totals, list):
            return Answer(host, [Totals(*one) for one in totals]) if totals else None
        if coordinator.broken is not None or time.monotonic() - start > min(_PATIENCE[totals], model.options.timeout):
            return None
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
