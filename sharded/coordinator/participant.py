"""What a coordinator asks of each wrapped model on its process group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from sharded.comm import Transfer
from sharded.schedule import Batch, Entry, Report, Request

Statement = tuple[object, ...]  # One entry of a report. Its first element is its topic.


class Participant(Protocol):
    id: int  # The same on all ranks.
    unique_name: str  # Likewise, and it stays when the model is given new parameters.

    @property
    def steps(self) -> int:
        """How many optimizer steps have changed it."""

    @property
    def is_lone(self) -> bool:
        """Whether it is a copy that only some ranks have made. The others cannot serve its gathers."""

    def statements(self, request: Request | None) -> list[Statement]:
        """What this rank says of the model at a meeting to which it brings `request`."""

    def hear_every_meeting(self, merged: Report) -> None:
        """The ranks have exchanged their statements, in a pass or outside. Nothing has been started since."""

    def hear(self, merged: Report, before_write: bool) -> None:
        """The ranks have met outside a pass. This may raise `Disagreement`, which it then does on all."""

    def start(self, batch: Batch) -> Transfer[Any] | None:
        """Issue a batch of the plan, whether this rank needs it or only serves it. None if it is over already."""

    def read_alone(self, entry: Entry) -> list[Tensor]:
        """The wholes of a gather that the other ranks are not there for."""

    def begin_backward(self, merged: Report, capturing: bool) -> None:
        """A pass has opened that may reduce. `capturing` is for `torch.autograd.grad`, which leaves `.grad` alone."""

    def finish_backward(self) -> Report:
        """Hand in the last gradients, and return what this rank says of them at the closing meeting."""

    def end_pass(self, merged: Report) -> Callable[[], None] | None:
        """All transfers are over. What is returned runs once all models have ended the pass, and may start another."""

    def require_reduced(self, params: list[Tensor]) -> None:
        """Raise if the gradient of one of these is still this rank's own. An optimizer is about to step them."""

    def drop_gradients(self) -> None:
        """The open backward has failed, on this rank or another."""

    def abandon_backward(self) -> None:
        """Close the pass of a backward that has raised, if autograd has not said so yet."""

    def start_over(self) -> None:
        """All ranks have learnt of a disagreement. Forget the counts that they compare."""

    def is_in_use(self) -> bool:
        """Whether any thread is in a forward or a backward of the models on this process group."""

    def measure(self) -> tuple[int, dict[str, int]]:
        """The number of its last step, and its counts and bytes for `sharded.report`. Any thread may ask."""

    def explain_memory(self) -> str:
        """What the device holds, and what would help, for an out-of-memory error."""

    def fits(self, entry: Entry) -> bool:
        """Whether an entry of a stored plan is one of this model's."""

    def name_of(self, entry: Entry) -> str:
        """What an entry moves, for errors."""
