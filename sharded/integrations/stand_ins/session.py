"""One `sharded run`: the options in force, what has been replaced, and what rank zero prints."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

import sharded
from sharded.errors import ShardedError
from sharded.integrations import common
from sharded.integrations.stand_ins import flags
from sharded.integrations.stand_ins.settings import Translation, files
from sharded.layout import format_bytes
from sharded.reporting import Reporter
from sharded.runtime import model_of
from sharded.runtime.patches import serve_before_collectives
from sharded.torch_internals import never_compiled

_STAND_INS = "DistributedDataParallel, fairscale's wrappers, an Accelerator, a Trainer or a Lightning strategy"


class Session:
    """`options` are the user's, from flags and files. They win over any that follow from the script's own settings."""

    active: Session | None = None

    def __init__(self, options: Mapping[str, Any], report_every: int | None = None) -> None:
        self.options, self._report_every = dict(options), report_every
        self.translation: Translation | None = None  # Of the script's settings for FSDP or DeepSpeed.
        self.group_timeout: float | None = None  # If the script has chosen one.
        self.optimizers: list[weakref.ref[Optimizer]] = []  # In the order of their making.
        self.scalers: list[weakref.ref[GradScaler]] = []  # The same. Its position names a scaler to other ranks.
        self.join: Any = None  # The `Join` that the script is in.
        self._said: set[str] = set()
        self._first_class: type | None = None
        self.has_replaced = self._has_checked = self._has_stepped_shards = False
        self.has_accelerator = False
        self._reporter, self._last_step = Reporter(), 0
        self.patches = contextlib.ExitStack()  # All that is in force for this run.

    # Options

    def take(self, translation: Translation) -> None:
        self.translation = translation if self.translation is None else self.translation.then(translation)

    def take_environment(self) -> None:
        """What `accelerate launch` or the script has set there. It goes, or accelerate would start that engine."""
        if (translation := files.take_environment(os.environ)) is not None:
            self.take(translation)

    def options_for_trainer(self, implied: Mapping[str, Any], precision: str | None = None) -> dict[str, Any]:
        """`implied` follow from the script's arguments. `precision` is the trainer's mixed precision."""
        translated = {} if self.translation is None else self.translation.options_under(precision)
        options = {**translated, **implied, **self.options}
        options.setdefault("stock_files", not {"writers", "background"} & options.keys())
        return options

    def shard(
        self, module: nn.Module, replaced: str, implied: Mapping[str, Any], is_part: bool = False
    ) -> sharded.ShardedModule:
        """Wrap a model for a loop of the script's own. `replaced` names what the script has called.

        Selectors are for the first model and others of its class, as under a trainer, and for all that `is_part`.
        """
        options = self.options_for_trainer(implied)
        options = {name: value for name, value in options.items() if name not in common.CheckpointOptions.NAMES}
        if options.get("context_parallel", 1) != 1:
            raise ShardedError(
                f"context_parallel needs neighbouring ranks to take the same batch, but a script that calls {replaced} "
                "deals out its data itself. Leave the option out. Or edit the script: wrap the model in ShardedModule, "
                "and give its sampler the rank and the size from sharded.data_ranks(model)."
            )
        self._first_class = self._first_class or type(module)
        if type(module) is not self._first_class and not is_part:
            options = {name: value for name, value in options.items() if not _selects(name, value)}
        if self.group_timeout is not None:  # Ours is the shorter, so that our error comes first.
            options.setdefault("timeout", 0.9 * self.group_timeout)
        model = sharded.ShardedModule(module, **options)
        state = model_of(model.module)
        assert state is not None
        if state.coordinator.size == dist.get_world_size() > 1 and not state.options.static:
            serve_before_collectives(state, state.coordinator)
        self.announce(replaced, options)
        return model

    # What rank zero prints

    def announce(self, replaced: str, options: Mapping[str, Any]) -> None:
        self.has_replaced = True
        hidden = ("device", "process_group", "stock_files", "report")
        shown = {name: value for name, value in options.items() if name not in hidden or name in self.options}
        self.say(f"{replaced} is replaced by its sharded form.")
        if self.translation is not None:
            self.say(f"{self.translation.source} is translated to options.")
        self.say(f"options: {flags.as_words({'stage': 3} | shown)}")

    def say(self, line: str) -> None:
        """Each line comes once, and on the error stream, so that the script's output stays as it is."""
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
        if rank == 0 and line not in self._said:
            print(f"sharded run: {line}", file=sys.stderr, flush=True)
        self._said.add(line)

    def finish(self) -> int:
        """The exit status of a script that has run to its end. It is 1 if that has trained with nothing sharded."""
        if self.has_replaced or self._has_stepped_shards:
            return 0
        self.say(f"nothing was sharded: in this process no model came to {_STAND_INS}.")
        return int(self._has_checked)

    # Hooks on the steps of all optimizers

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers = [*(one for one in self.optimizers if one() is not None), weakref.ref(optimizer)]

    def note_scaler(self, scaler: GradScaler) -> None:
        self.scalers.append(weakref.ref(scaler))

    @never_compiled
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._has_checked:
            self._require_something_sharded(optimizer)
            self._has_checked = True
        if not self._has_stepped_shards and _shards(optimizer):
            self._has_stepped_shards = True  # Only now, so that it runs after the library's hook, which ends a step.
            self.patches.enter_context(register_optimizer_step_post_hook(self._after_step))
        if self.join is not None:
            self.join.before_step(optimizer, has_closure=any(map(callable, (*args[1:], kwargs.get("closure")))))

    def _require_something_sharded(self, optimizer: Optimizer) -> None:
        if self.has_replaced:
            return
        if self.has_accelerator and not _shards(optimizer):  # It may train a small model of its own first.
            self.say("an optimizer has stepped, but the Accelerator has prepared no model, so nothing is sharded yet.")
            return
        if not _shards(optimizer):
            raise ShardedError(
                f"Nothing was sharded before the first optimizer step: the script has not used {_STAND_INS}. If it "
                "does so only in a job of several ranks, start it with torchrun. Otherwise wrap the model in "
                "sharded.ShardedModule, and run the script without `sharded run`."
            )
        if self.options:
            raise ShardedError(
                f"The script wraps its model in ShardedModule itself, so {flags.as_words(self.options)} would have no "
                "effect. Pass the options there, and run the script without `sharded run`."
            )

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self._last_step and self._report_every is None:
            return
        model = next(filter(None, (shard.owner() for shard in _shards(optimizer))), None)
        if model is None or model.progress.ended == self._last_step:  # Two optimizers after one backward are one step.
            return
        is_first, self._last_step = not self._last_step, model.progress.ended
        if is_first:
            self._say_bytes(optimizer)
        if self._report_every is None or model.coordinator.rank or (module := model.tree.alive().get("")) is None:
            return
        if (is_first or self._last_step % self._report_every == 0) and (report := self._reporter.report(module)).steps:
            print(report, file=sys.stderr, flush=True)

    def _say_bytes(self, optimizer: Optimizer) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        models = {model for shard in _shards(optimizer) if (model := shard.owner()) is not None}
        held = {id(param): param for model in models for param in (*model.params, *model.ignored)}
        weights = list((held | {id(param): param for param in params}).values())
        kinds = {
            "weights": weights,
            "gradients": [param.grad for param in weights if param.grad is not None],
            "optimizer": [
                one for state in optimizer.state.values() for one in state.values() if isinstance(one, Tensor)
            ],
        }
        whole = sum(tensor.numel() * tensor.element_size() for tensors in kinds.values() for tensor in tensors)
        own = {kind: _own_bytes(tensors) for kind, tensors in kinds.items()}
        parts = ", ".join(f"{kind} {format_bytes(count)}" for kind, count in own.items())
        self.say(
            f"a rank's state was {format_bytes(whole)} unsharded, and is {format_bytes(sum(own.values()))} now "
            f"({sum(own.values()) / max(whole, 1):.1%}): {parts}."
        )


def current() -> Session:
    if Session.active is None:
        raise ShardedError("This object stands in for another under `sharded run`, and cannot be made without it.")
    return Session.active


def _selects(name: str, value: Any) -> bool:
    return name == "init" or (flags.all_flags()[name].is_selector and not isinstance(value, bool))


def _shards(optimizer: Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"] if isinstance(param, sharded.Shard)]


def _own_bytes(tensors: Iterable[Any]) -> int:
    rows = (tensor.local if isinstance(tensor, sharded.Shard) else tensor for tensor in tensors)
    return sum(one.numel() * one.element_size() for one in rows)
