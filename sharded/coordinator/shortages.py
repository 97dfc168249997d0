"""Which ranks have just run out of memory, so that the errors that follow on the others can name them."""

from __future__ import annotations

from sharded.comm import World, in_thread
from sharded.schedule import name_ranks

TOPIC = "out of memory"
_THREADS = 16
_SEE_THERE = "The error there says what would help."


class Shortages:
    """A rank that runs out tells all the others at once. It may catch the error and go on, so that is all it does."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._steps = 0  # Of any optimizer. All ranks count alike.
        self._ran_out_after: dict[int, int] = {}  # By rank: a count of steps.

    def tell_all(self) -> None:
        rank, steps = self._world.rank, self._steps
        others = [other for other in range(self._world.size) if other != rank and not self._world.alone]

        def tell(ranks: list[int]) -> None:
            for other in ranks:
                self._world.channel.ask(other, (TOPIC, rank, steps))

        self.hear(rank, steps)
        for share in [in_thread(tell, others[at::_THREADS]) for at in range(min(_THREADS, len(others)))]:
            share.result()

    def hear(self, rank: int, steps: int) -> None:
        """Also on the service thread."""
        self._ran_out_after[rank] = steps

    def begin_step(self) -> None:
        """All ranks have come to another step, so those that had run out have got over it."""
        self._steps += 1

    def before(self, reason: str) -> str:
        """The message of an error, led by what may be its cause."""
        ranks = [rank for rank, steps in dict(self._ran_out_after).items() if steps >= self._steps]
        if not ranks or _SEE_THERE in reason:  # Another rank has passed this reason on.
            return reason
        return f"{name_ranks(ranks)} ran out of memory. {_SEE_THERE} {reason}"
