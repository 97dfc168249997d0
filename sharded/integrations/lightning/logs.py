"""`ShardedStrategy(report=True)`."""

from __future__ import annotations

from typing import Any

import lightning.pytorch as pl

from sharded.integrations.logs import ReportInLogs


class ReportCallback(pl.Callback):
    """Gives the report's figures to the trainer's loggers, every `log_every_n_steps` optimizer steps."""

    def __init__(self, logs: ReportInLogs) -> None:
        self._logs, self._logged_at = logs, 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._logged_at = trainer.global_step
        self._logs.begin(pl_module)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any) -> None:
        every, step = trainer.log_every_n_steps, trainer.global_step  # type: ignore[attr-defined]
        if not every or step // every == self._logged_at // every:
            return
        self._logged_at = step
        if scalars := self._logs.scalars(pl_module):
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step=step - 1)  # Lightning numbers a step's logs from zero.
