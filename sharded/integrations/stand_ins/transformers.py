"""The stand-in for `Trainer` and its subclasses, and what becomes of the arguments `fsdp` and `deepspeed`."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import sharded
from sharded.integrations import common
from sharded.integrations.stand_ins.session import current
from sharded.integrations.stand_ins.settings import Translation, deepspeed, fsdp, training
from sharded.module import text

if TYPE_CHECKING:
    from sharded.integrations.transformers.checkpoints import Checkpointing as _Base
else:
    _Base = object

# What a Trainer under FSDP saves, with a full state dict and with a sharded one.
_FSDP_WEIGHTS, _FSDP_OPTIMIZER = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"), ("optimizer.bin", "optimizer_0")


def take_settings(args: Any) -> None:
    """Take them out of `TrainingArguments` before it looks at them. The script then runs as it does under DDP."""
    session = current()
    session.take_environment()
    if args.fsdp:
        session.take(fsdp.from_arguments(args.fsdp, _mapping(args.fsdp_config, "fsdp_config"), "The argument fsdp"))
    if args.deepspeed:
        is_file = not isinstance(args.deepspeed, dict) and os.path.exists(args.deepspeed)
        source = f"The DeepSpeed config {args.deepspeed}" if is_file else "The DeepSpeed config"
        session.take(deepspeed.translate(_mapping(args.deepspeed, "deepspeed"), source))
    args.fsdp = args.fsdp_config = args.deepspeed = None


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, str) and value.startswith("{"):
        return dict(text.parse(value, f"The argument {name}"))
    return text.read_file(value) if isinstance(value, (str, os.PathLike)) else dict(value or {})


@functools.cache
def stand_in_for(cls: Any) -> Any:
    from sharded.integrations.transformers import shard_trainer  # Not for a script that only makes the arguments.

    if issubclass(cls, StandIn):
        return cls
    return type(cls.__name__, (StandIn, shard_trainer(cls)), {"__module__": cls.__module__})


class StandIn(_Base):
    """Comes above a sharded trainer. It supplies the options, and does what DeepSpeed's config leaves to a trainer."""

    def __init__(self, *args: Any, sharding: Any = None, **kwargs: Any) -> None:
        from transformers import TrainingArguments

        from sharded.integrations.sharder import options_in

        session = current()
        arguments = next((one for one in (*args, *kwargs.values()) if isinstance(one, TrainingArguments)), None)
        precision = os.environ.get("ACCELERATE_MIXED_PRECISION") if arguments is None else arguments.mixed_precision
        options = shown = session.options_for_trainer(options_in(sharding), precision)
        model = kwargs.get("model", args[0] if args else None)
        if isinstance(model, nn.Module) and common.is_sharded(model) and (session.has_replaced or not session.options):
            options = {name: value for name, value in options.items() if name in common.CheckpointOptions.NAMES}
        self._translation: Translation | None = session.translation
        self._deepspeed = (self._translation and self._translation.deepspeed) or {}
        if arguments is not None:  # Before a large model is loaded.
            self._require_agreement(arguments, shown.get("context_parallel", 1))
        super().__init__(*args, sharding=options, **kwargs)  # type: ignore[call-arg]
        self._require_agreement(self.args, shown.get("context_parallel", 1))
        if self._translation is not None and self._translation.is_engine and shown.get("param_dtype") is not None:
            common.widen_what_trains(self._module)  # Both engines keep float32 weights under mixed precision.
        session.announce(type(self).__name__.removeprefix("Sharded"), shown)

    # DeepSpeed's config

    @property
    def _source(self) -> str:
        return "" if self._translation is None else self._translation.source

    def _require_agreement(self, args: Any, ranks_per_batch: int) -> None:
        """As `Trainer` does under DeepSpeed: a value other than "auto" must be the one in the arguments."""
        config, micro, steps = self._deepspeed, args.per_device_train_batch_size, args.gradient_accumulation_steps
        pairs = {
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": steps,
            "train_batch_size": micro * steps * args.world_size // ranks_per_batch,
            "gradient_clipping": args.max_grad_norm,
        }
        given = {name: config.get(name) for name in pairs}
        for name in "bf16", "fp16":
            pairs[f"{name}.enabled"] = args.mixed_precision == name
            given[f"{name}.enabled"] = (config.get(name) or {}).get("enabled")
        for name, value in given.items():
            if value not in (None, "auto") and value != pairs[name]:
                raise ValueError(
                    f"{self._source} sets {name} to {value!r}, but the trainer's arguments come to {pairs[name]!r}. "
                    'Write "auto" there, or make them agree.'
                )
        for part in ("optimizer", "scheduler"):
            if part in config:
                training.settings_of(config, part, _automatic(args, 1), self._source)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if "optimizer" not in self._deepspeed:
            return super().create_optimizer(*args, **kwargs)
        if self.optimizer is None:
            kind, settings = training.settings_of(self._deepspeed, "optimizer", _automatic(self.args, 1), self._source)
            params = [param for param in self._module.parameters() if param.requires_grad]
            self.optimizer = training.make_optimizer(kind, settings, params)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if "scheduler" not in self._deepspeed:
            return super().create_scheduler(num_training_steps, optimizer)
        if self.lr_scheduler is None:
            auto = _automatic(self.args, num_training_steps)
            kind, settings = training.settings_of(self._deepspeed, "scheduler", auto, self._source)
            self.lr_scheduler = training.make_scheduler(kind, settings, optimizer or self._optimizer)
            self._created_lr_scheduler = True
        return self.lr_scheduler

    # Checkpoints from before

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        folder = Path(resume_from_checkpoint)
        weights = _first_of(folder, _FSDP_WEIGHTS)
        if weights is None or any(folder.glob("*model*.safetensors")):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            sharded.load(weights, self._module, **self._sharder.checkpoints.loading)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and any(Path(checkpoint).glob("global_step*/*optim_states.pt")):
            raise sharded.LoadError(
                f"{checkpoint} holds its optimizer's state in DeepSpeed's own partitions, which cannot be read here. "
                "To go on from its weights with a new optimizer, pass the folder as the model, and do not resume."
            )
        if checkpoint is None or (state := _first_of(Path(checkpoint), _FSDP_OPTIMIZER)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        sharded.load(state, self._module, self._optimizer, weights=False, **self._sharder.checkpoints.loading)
        if self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))


def _first_of(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _automatic(args: Any, steps: int) -> dict[str, Any]:
    """What `Trainer` writes in the place of "auto"."""
    return {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "warmup_min_lr": 0.0,
        "warmup_max_lr": args.learning_rate,
        "warmup_num_steps": max(1, args.get_warmup_steps(steps)),
        "total_num_steps": steps,
    }
