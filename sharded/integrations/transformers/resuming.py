"""A resumed `Trainer` goes on from the first sample that it has not seen, on any number of ranks.

`Trainer` works its place in the data out from the number of steps, which is right only while the global batch stays
the same. So a checkpoint notes the loader's position, and the steps that are left are counted from there.
"""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from sharded.errors import LoadError
from sharded.integrations import overrides
from sharded.integrations.accelerate import loaders

FILE_NAME = "data_position.json"


@dataclass
class _Rest:
    """The epoch that a run resumes in. Its steps are numbered as if all had the present global batch."""

    epoch: int
    loader: Any  # None if the epoch starts from its beginning.
    batches_done: int = 0
    batches_left: int = 0


class Resuming(Trainer):
    _checkpoint: str | None = None
    _loader: Any = None
    _rest: _Rest | None = None

    @overrides(Trainer)
    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint, self._rest = kwargs.get("resume_from_checkpoint"), None
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._loader = self._rest = None

    @overrides(Trainer)
    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save and loaders.is_followed(self._loader):
            values = {"global_batch": self.get_total_train_batch_size(self.args), "ranks": self.args.world_size}
            Path(output_dir, FILE_NAME).write_text(json.dumps(values | dataclasses.asdict(self._loader.position)))

    @overrides(Trainer)
    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        self._loader = dataloader
        if self._checkpoint is None or not Path(self._checkpoint, TRAINER_STATE_NAME).is_file():
            return values
        state = TrainerState.load_from_json(str(Path(self._checkpoint, TRAINER_STATE_NAME)))
        position = self._saved_position(Path(self._checkpoint), state, dataloader)
        if position is None or args.ignore_data_skip:
            return values

        epochs, steps_per_epoch, *others, max_steps = values
        accumulation, steps_to_go = args.gradient_accumulation_steps, max(max_steps - state.global_step, 0)
        self._rest = rest = _rest_of(dataloader, position, accumulation, steps_to_go)
        if not has_length(dataloader):
            return values
        steps_left = steps_per_epoch if rest.loader is None else math.ceil(rest.batches_left / accumulation)
        if args.max_steps > 0:
            epochs = rest.epoch + (steps_to_go > 0) + math.ceil(max(steps_to_go - steps_left, 0) / steps_per_epoch)
        else:
            max_steps = state.global_step + max(steps_left + max_steps - (rest.epoch + 1) * steps_per_epoch, 0)
            epochs = epochs if max_steps > state.global_step else min(epochs, rest.epoch)
        return epochs, steps_per_epoch, *others, max_steps

    def _saved_position(self, folder: Path, state: TrainerState, loader: Any) -> loaders.Position | None:
        """None if `Trainer`'s own count is all there is. This also says if the global batch has changed."""
        ranks, batch = self.args.world_size, self.get_total_train_batch_size(self.args)
        if (folder / FILE_NAME).exists():
            try:
                values = json.loads((folder / FILE_NAME).read_bytes())
                old_ranks, old_batch = values.pop("ranks"), values.pop("global_batch")
                position: loaders.Position | None = loaders.Position(**values)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise LoadError(f"{folder / FILE_NAME} is damaged: {error!r}. Delete it, and resume again.") from error
        else:
            old_ranks = len(list(folder.glob("rng_state*.pth"))) or ranks
            groups = ranks // loaders.ranks_per_batch(loader)
            position, old_batch = _position_from_steps(state, loader, old_ranks, groups, batch, self.args)
        if not loaders.is_followed(loader):
            position = None
        if old_batch != batch and self.args.should_save:
            place = "Training goes on from the first sample that it has not seen."
            if position is None or self.args.ignore_data_skip:
                place = "Only the number of steps says where it goes on, so samples repeat or are left out."
            warnings.warn(
                f"The global batch has changed from {old_batch} samples on {old_ranks} ranks to {batch} on {ranks}. "
                f"{place} To keep the batch, change gradient_accumulation_steps or per_device_train_batch_size.",
                stacklevel=2,
            )
        return position

    @overrides(Trainer)
    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        stock: tuple[int, int] = super()._init_training_state(*args, **kwargs)
        return stock if self._rest is None else (self._rest.epoch, self._rest.batches_done)

    @overrides(Trainer)
    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if (rest := self._rest) is not None and rest.loader is not None and kwargs["epoch"] == rest.epoch:
            batches = rest.batches_done + rest.batches_left
            steps = math.ceil(batches / self.args.gradient_accumulation_steps)
            kwargs |= {"train_dataloader": rest.loader, "steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        elif loaders.is_followed(loader := kwargs["train_dataloader"]):
            loader.set_epoch(kwargs["epoch"])  # Before any batches are skipped.
        return super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    @overrides(Trainer)
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._rest is not None:
            return dataloader
        return loaders.skipping(dataloader, num_batches)


def _rest_of(loader: Any, position: loaders.Position, accumulation: int, steps_to_go: int) -> _Rest:
    if position.is_finished:
        return _Rest(position.epoch + 1, None)
    rest = loaders.rest_of(loader, position)
    if not has_length(loader):
        steps_done = position.seen // (rest.start.batch * accumulation)
        return _Rest(position.epoch, rest, steps_done * accumulation, steps_to_go * accumulation)
    left = len(rest) - rest.skip_batches  # Of an iterable dataset, the length includes the batches that are skipped.
    if left <= 0:
        return _Rest(position.epoch + 1, None)
    return _Rest(position.epoch, rest, (len(loader) - left) // accumulation * accumulation, left)


def _position_from_steps(
    state: TrainerState, loader: Any, old_ranks: int, ranks: int, batch: int, args: TrainingArguments
) -> tuple[loaders.Position | None, int]:
    """For a checkpoint that notes no position, such as a stock `Trainer`'s. Returns its global batch too."""
    old_size = old_ranks * (state.train_batch_size or args.train_batch_size)
    if old_size == ranks * args.train_batch_size:
        return None, batch
    is_sized = bool(has_length(loader))
    if not (loaders.is_followed(loader) and is_sized and loader.position.repeats == 1 and state.epoch):
        return None, old_size * args.gradient_accumulation_steps
    samples = loader.total_dataset_length / old_size
    per_epoch = math.floor(samples) if args.dataloader_drop_last else math.ceil(samples)
    epoch, batches = divmod(round(state.epoch * per_epoch), per_epoch)
    accumulation = math.ceil((epoch * per_epoch + batches) / state.global_step)
    return loaders.Position(old_size, epoch=epoch, batches=batches), old_size * accumulation
