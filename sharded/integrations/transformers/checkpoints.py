"""How a sharded `Trainer` saves and loads.

A `checkpoint-N` folder is one of our checkpoints, beside `Trainer`'s small files. A subclass that lays out its own
folder, in `_save`, keeps that layout, and the optimizer's state is then a checkpoint in a subfolder.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

import sharded
from sharded.checkpoint.saving import start_save
from sharded.functions import on_rank_zero
from sharded.integrations import common, merging, overrides
from sharded.integrations.sharder import Sharder
from sharded.integrations.transformers import streaming

_OPTIMIZER_FOLDER = "sharded-optimizer"
_REFUSAL = (
    "The optimizer state of this checkpoint is in the format of the sharded library, which a stock Trainer cannot "
    "read. Resume with sharded.integrations.transformers.shard_trainer(YourTrainer), which also runs in one process"
)


class _Refusal:
    """Is saved as `optimizer.pt`. Without that file, a stock `Trainer` would resume with a fresh optimizer, in silence.

    A device is among the few things that `torch.load` builds by default, and its error repeats the text.
    """

    def __reduce__(self) -> Any:
        return torch.device, (_REFUSAL,)


class Checkpointing(Trainer):
    """Comes right above `Trainer`, so that a subclass's own methods still run, and end in these."""

    _sharder: Sharder

    @overrides(Trainer)
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write what `from_pretrained` opens: the model, or the adapter of a PEFT model. Every rank calls this."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if self._has_own_layout():
            common.write_into(folder, self._module, self._write_own_layout)
        else:
            has_weights = self._write_with_manifest(folder, _internal_call)
            common.write_into(folder, self._module, lambda scratch: self._write(scratch, weights=not has_weights))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _write_with_manifest(self, folder: Path, is_checkpoint: bool) -> bool:
        checkpoints = self._sharder.checkpoints
        if checkpoints.stock_files:
            if self.args.should_save and _is_ours(folder):
                (folder / "manifest.json").unlink()  # New weights under it would count as damaged.
            return False
        if is_checkpoint:
            optimizer = None if self.args.save_only_model or self._optimizer_is_apart() else self._optimizer
            options: dict[str, Any] = {"only": "trainable" if self._peft() else None, **checkpoints.saving}
            checkpoints.finish()
            checkpoints.pending = start_save(folder, self._module, optimizer, in_place=self._in_background, **options)
            return True
        if not self._peft() and sharded.all_reduce(self._module, self.args.should_save and _is_ours(folder), "any"):
            sharded.export(folder, self._module)  # New weights under the old manifest would count as damaged.
            return True
        return False

    def _write(self, folder: Path, *, weights: bool) -> None:
        if peft := self._peft():
            peft.write_adapter(folder, self._module)
        elif weights:
            streaming.export_files(folder, self._module)
        folder.mkdir(exist_ok=True)
        if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _write_own_layout(self, folder: Path) -> None:
        with streaming.saving_from_shards():
            self._save(str(folder))

    @overrides(Trainer)
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._sharder.checkpoints.stock_files:
            save = functools.partial(super()._save_optimizer_and_scheduler, output_dir)
            on_rank_zero(self._module, f"Writing {output_dir}", sharded.SaveError, save)
            if self.args.should_save and self.args.process_index:  # With `save_on_each_node`.
                save()
            return
        if self._optimizer_is_apart():
            writers = self._sharder.checkpoints.saving.get("writers", 1)
            sharded.save(
                Path(output_dir, _OPTIMIZER_FOLDER), self._trained(), self._optimizer, only=[], writers=writers
            )
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(_Refusal(), Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    @overrides(Trainer)
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._sharder.checkpoints.finish()
        if peft := self._peft():
            peft.load_adapters(resume_from_checkpoint, self._module)
        else:
            sharded.load(resume_from_checkpoint, self._module, **self._sharder.checkpoints.loading)

    @overrides(Trainer)
    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    @overrides(Trainer)
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _holds_our_optimizer(Path(checkpoint)):
            # The stock Trainer saved whole state, which is cut into shards as it loads.
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        options = self._sharder.checkpoints.loading
        if (apart := Path(checkpoint, _OPTIMIZER_FOLDER)).exists():
            sharded.load(apart, self._trained(), self._optimizer, weights=False, **options)
        else:  # A PEFT model may train more than its adapter's files hold.
            sharded.load(checkpoint, self._module, self._optimizer, weights=bool(self._peft()), **options)
        if self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _has_own_layout(self) -> bool:
        return type(self)._save is not Trainer._save

    def _optimizer_is_apart(self) -> bool:
        return self._has_own_layout() or len(self._trained()) > 1

    def _trained(self) -> dict[str, nn.Module]:
        return {"model": self._module, **common.loose_parameters([self._module], filter(None, [self._optimizer]))}

    @property
    def _in_background(self) -> bool:
        return bool(self._sharder.checkpoints.saving.get("background"))

    @property
    def _module(self) -> Any:
        return self.model

    @property
    def _optimizer(self) -> Any:
        return common.plain_optimizer(self.optimizer)

    def _peft(self) -> Any:
        """The integration with PEFT, if the model has adapters."""
        if merging.has_adapters(self._module):
            return importlib.import_module("sharded.integrations.peft")
        return None


def _is_ours(folder: Path) -> bool:
    """Whether `sharded.save` or `sharded.export` wrote this folder. Other tools have manifests too."""
    try:
        return b'"sharded-checkpoint"' in (folder / "manifest.json").read_bytes()
    except OSError:
        return False


def _holds_our_optimizer(folder: Path) -> bool:
    if not (folder / OPTIMIZER_NAME).exists():
        return (folder / SCHEDULER_NAME).exists()
    with (folder / OPTIMIZER_NAME).open("rb") as file:
        return b"format of the sharded library" in file.read(4096)
