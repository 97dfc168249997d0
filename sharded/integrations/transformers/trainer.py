"""`shard_trainer`.

A trainer sees the user's own model, whose parameters are shards, and drives it through a `ShardedAccelerator`. A
subclass of `Trainer` gets one class on each side:

    _Above       runs before its constructor, which may load models by name and add adapters
    the subclass
    _Below       takes the place of `Trainer`'s own work: the accelerator, saving and loading
    Trainer
"""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import Seq2SeqTrainer, Trainer, TrainerCallback, TrainingArguments

import sharded
from sharded.integrations import common, overrides
from sharded.integrations.accelerate import ShardedAccelerator
from sharded.integrations.logs import ReportInLogs
from sharded.integrations.sharder import Sharder, Sharding, keeping_whole
from sharded.integrations.transformers import engines, streaming
from sharded.integrations.transformers.checkpoints import Checkpointing
from sharded.integrations.transformers.groups import CountingGroups
from sharded.integrations.transformers.resuming import Resuming

_REFUSED = {
    "fsdp": "The model is sharded here. Remove fsdp and deepspeed from the arguments, or use `sharded run`.",
    "deepspeed": "The model is sharded here. Remove fsdp and deepspeed from the arguments, or use `sharded run`.",
    "use_transformers_continuous_batching": "It runs the model on a thread of its own. Leave it out.",
}

_DOCSTRING = """A drop-in for `{name}` that shards its models. `sharding` holds the options of `ShardedModule`.

Example:
    trainer = Sharded{name}(model, args=arguments, train_dataset=rows, sharding={{"recompute": True}})
    trainer.train()
"""


@functools.cache
def shard_trainer(cls: type) -> Any:
    """The sharded form of `Trainer` or of any subclass, such as TRL's. Every rank must call its methods.

    It takes the same arguments, and `sharding`: the options of `ShardedModule`, and `writers`, `readers` and
    `background` for checkpoints. A model may be plain or a `ShardedModule`. One that the trainer loads by name streams
    into shards.

    Example:
        trainer = shard_trainer(SFTTrainer)(name, config, train_dataset=rows, sharding={"stage": 2})
        trainer.train()
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise TypeError(f"shard_trainer takes a subclass of transformers.Trainer, not {cls!r}. Pass the class itself.")
    if issubclass(cls, _Above):
        return cls
    bases = (_Above, _Below) if cls is Trainer else (_Above, cls, _Below)
    about = {"__module__": __name__, "__doc__": _DOCSTRING.format(name=cls.__name__)}
    return type(f"Sharded{cls.__name__}", bases, about)


class _BeginningReports(TrainerCallback):
    def __init__(self, logs: ReportInLogs) -> None:
        self._logs = logs

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """After the resume, whose time is no part of a step."""
        self._logs.begin(kwargs["model"])


class _Below(Checkpointing, Resuming, CountingGroups):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with streaming.loading_as_usual():  # `Trainer` calls the user's callbacks, which may load on one rank.
            super().__init__(*args, **kwargs)
        if self._sharder.logs.is_on:
            self.add_callback(_BeginningReports(self._sharder.logs))

    @overrides(Trainer)
    def add_callback(self, callback: Any) -> None:
        with streaming.loading_as_usual():
            super().add_callback(callback)

    @overrides(Trainer)
    def create_accelerator_and_postprocess(self) -> None:
        _check(self.args, self._in_background, self._has_own_layout())
        super().create_accelerator_and_postprocess()
        ShardedAccelerator.adopt(self.accelerator, self._sharder)
        as_objects = self.args.eval_use_gather_object  # `Trainer` has kept the method of the stock accelerator.
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, use_gather_object=as_objects)
        if self.model is not None:
            self._sharder.shard(self.model)

    @overrides(Trainer)
    def call_model_init(self, trial: Any = None) -> Any:
        with streaming.loading_into_shards(self._sharder):
            return self._sharder.shard(super().call_model_init(trial))

    @overrides(Trainer)
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # Only a log of training steps has that key.
            logs.update(self._sharder.logs.scalars(self._module))
        super().log(logs, *args, **kwargs)

    @staticmethod
    @overrides(Trainer)
    def get_optimizer_cls_and_kwargs(args: TrainingArguments, model: Any = None) -> tuple[Any, Any]:
        """The optimizers with kernels of their own run on each rank's rows."""
        cls, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
        if getattr(cls, "__module__", "").startswith(("bitsandbytes.", "torchao.")):
            with contextlib.suppress(ValueError):  # One that needs wholes gathers them.
                cls = sharded.optim.elementwise(cls)
        return cls, options

    @overrides(Trainer)
    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The shards are where they belong, which with offload is not the device."""


if TYPE_CHECKING:
    _Base = _Below
else:
    _Base = object


class _Above(_Base):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        """In `class Mine(DPOTrainer, ShardedTrainer)`, the other trainer would run first, and misjudge a wrapper."""
        super().__init_subclass__(**kwargs)
        if _Above not in cls.__bases__:
            bases: Any = cls.__bases__
            cls.__bases__ = tuple(shard_trainer(one) if Trainer in one.__mro__ else one for one in bases)

    def __init__(self, *args: Any, sharding: Sharding = None, **kwargs: Any) -> None:
        self._sharder = Sharder(sharding)
        self._load_failure: Exception | None = None
        args, kwargs = tuple(map(_unwrapped, args)), {name: _unwrapped(value) for name, value in kwargs.items()}
        if isinstance(model := kwargs.get("model", args[0] if args else None), nn.Module) and common.is_sharded(model):
            self._sharder.follow(model)
        for arguments in (one for one in (*args, *kwargs.values()) if isinstance(one, TrainingArguments)):
            _check(arguments, self._in_background, self._has_own_layout())  # Before a large model is loaded.
            self._sharder.take_defaults(arguments.ddp_timeout, arguments.ddp_broadcast_buffers)
        with streaming.loading_into_shards(self._sharder):
            super().__init__(*args, **kwargs)
        if getattr(self.args, "use_vllm", False):
            engines.connect_vllm(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and self._in_background:  # The folder with the last step may be unfinished.
            resume_from_checkpoint = str(sharded.latest(self.args.output_dir or ".") or "") or True
        self._load_failure = None
        result = super().train(resume_from_checkpoint, *args, **kwargs)
        self._sharder.checkpoints.finish()
        if self._load_failure is not None:  # A trainer may have only logged it, and kept the last weights as the best.
            raise self._load_failure
        return result

    @overrides(Trainer)
    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        try:
            with streaming.loading_into_shards(self._sharder):  # A trainer may load a second model, to copy from.
                super()._load_from_checkpoint(*args, **kwargs)
        except Exception as error:
            self._load_failure = error
            raise

    # Trainers generate in these two, and with the user's own module rather than its wrapper.

    @overrides(Trainer)
    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        with keeping_whole(self._module):
            return super()._prepare_inputs(*args, **kwargs)

    @overrides(Trainer)
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with keeping_whole(self._module):
            return super().prediction_step(*args, **kwargs)


def _unwrapped(value: Any) -> Any:
    """Trainers ask for a model's class, as in `isinstance(model, PeftModel)`. Reward models come in a list."""
    if isinstance(value, list) and any(isinstance(one, sharded.ShardedModule) for one in value):
        return [common.inner_module(one) for one in value]
    if type(value) is dict and any(isinstance(one, sharded.ShardedModule) for one in value.values()):  # Teachers.
        return {name: common.inner_module(one) for name, one in value.items()}
    return common.inner_module(value)


def _check(args: TrainingArguments, in_background: bool, has_own_layout: bool) -> None:
    for name, cure in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"A sharded trainer cannot use {name}. {cure}")
    if in_background and (args.save_total_limit == 1 or args.push_to_hub):
        raise ValueError(
            "With background=True, Trainer would delete the last complete checkpoint, or upload the new one, while "
            "that is still being written. Pass save_total_limit=2 or more, and push after training."
        )
    if in_background and has_own_layout:
        raise ValueError("This trainer writes its folders itself, so not in the background. Leave background out.")
    if "://" in str(args.output_dir):
        raise ValueError("Trainer writes only to local folders. Mount the bucket, or upload from output_dir.")
    if args.n_gpu > 1:
        raise ValueError("A sharded trainer runs one process for each GPU. Start the script with torchrun.")


ShardedTrainer = shard_trainer(Trainer)
ShardedSeq2SeqTrainer = shard_trainer(Seq2SeqTrainer)
