"""Under `context_parallel=K`, a `Trainer` counts each group of K ranks as one process."""

from __future__ import annotations

import functools
from typing import Any

from transformers import Trainer

from sharded.integrations import overrides
from sharded.integrations.sharder import Sharder


class CountingGroups(Trainer):
    _sharder: Sharder

    @overrides(Trainer)
    def get_tp_size(self) -> int:
        """This is how trainers ask for the number of ranks that share a batch, to scale a loss and a batch's size."""
        return super().get_tp_size() * self._sharder.group_size

    @overrides(Trainer)
    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if count is None or self.args.average_tokens_across_devices:
            return count
        return count * self._sharder.group_size  # `Trainer` has divided it, although it is this rank's own.

    @overrides(Trainer)
    def _track_num_input_tokens(self, *args: Any, **kwargs: Any) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(*args, **kwargs)  # type: ignore[no-untyped-call]
        added = self.state.num_input_tokens_seen - before
        self.state.num_input_tokens_seen = before + added // self._sharder.group_size

    @overrides(Trainer)
    def floating_point_ops(self, *args: Any, **kwargs: Any) -> int:
        return super().floating_point_ops(*args, **kwargs) // self._sharder.group_size

    @overrides(Trainer)
    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        if (size := self._sharder.group_size) > 1 and self.args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(
                'train_sampling_strategy="batch_rebalance" gives each rank a batch of its own, but under '
                "context_parallel= a group shares one. Choose another strategy."
            )
        loader = super()._get_dataloader(*args, **kwargs)
        seeding = loader.worker_init_fn
        if size > 1 and isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            seeding.keywords["rank"] = self.args.process_index // size  # Workers may draw for a batch.
        return loader
