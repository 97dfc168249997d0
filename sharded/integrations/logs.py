"""`report=True`: the main figures of `sharded.report` in a trainer's own logs."""

from __future__ import annotations

from typing import Any

from torch import nn

from sharded.functions.lookup import state_of
from sharded.reporting import Reporter


class ReportInLogs:
    """Only rank zero asks for the figures, since only its logs are written."""

    NAME = "report"

    def __init__(self, options: dict[str, Any]) -> None:
        """Takes its own option out of `options`."""
        self.is_on = options.pop(self.NAME, False)
        if not isinstance(self.is_on, bool):
            raise TypeError(f"report={self.is_on!r} is not a switch. Pass True, and the figures join each log.")
        self._reporter = Reporter()

    def begin(self, module: nn.Module) -> None:
        """The next figures cover the time from now on, or from the end of the last step if there was one."""
        self._reporter = Reporter()
        self.scalars(module)

    def scalars(self, module: nn.Module) -> dict[str, float]:
        """For the steps since the last call. Empty if there were none."""
        if not self.is_on or state_of(module, "report").coordinator.rank != 0:
            return {}
        return self._reporter.report(module).scalars()
