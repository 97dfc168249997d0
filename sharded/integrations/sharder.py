"""The models that an accelerator or a trainer is given, or loads, and how each comes to be sharded."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate import PartialState
from torch import nn

import sharded
from sharded.functions.lookup import plain_module, state_of
from sharded.integrations import common
from sharded.integrations.logs import ReportInLogs
from sharded.module import following, text
from sharded.module.wrapper import wrapper_of
from sharded.runtime import Options, model_of
from sharded.runtime.experts import is_from_transformers
from sharded.runtime.patches import serve_before_collectives
from sharded.tensor import Placement

# These name the parts of one model, and would match nothing in another.
_SELECTORS = ("units", "ignore", "recompute", "init", "experts")
Sharding = Mapping[str, Any] | str | os.PathLike[str] | None  # Options, or the path of a file of them.


def options_in(sharding: Sharding) -> dict[str, Any]:
    return text.read_file(sharding) if isinstance(sharding, (str, os.PathLike)) else dict(sharding or {})


class Sharder:
    """`sharding` holds the options of `ShardedModule`, and `writers`, `readers` and `background` for checkpoints."""

    def __init__(self, sharding: Sharding) -> None:
        self.checkpoints = common.CheckpointOptions(options := options_in(sharding))
        self.logs = ReportInLogs(options)
        self.options = common.checked_options(options, "sharding=")
        self._defaults: dict[str, Any] = {}
        # How many ranks share a batch. A model that the user has wrapped may raise it.
        self.group_size = Options(context_parallel=self.options.get("context_parallel", 1)).context_parallel
        self.is_tensor_parallel = False  # Whether any of the models is.
        self._first_class: type | None = None
        self._followed: following.Settings | None = None

    def take_defaults(self, group_timeout: float | None, broadcast_buffers: bool | None) -> None:
        """From what the script has set for DDP. Our timeout is the shorter, so that our error comes first."""
        if group_timeout is not None:
            self._defaults["timeout"] = 0.9 * group_timeout
        if broadcast_buffers is not None:
            self._defaults["sync_buffers"] = broadcast_buffers

    def follow(self, model: nn.Module) -> None:
        """Shard further models as the user has sharded this one. A reference must compute as its policy does."""
        self.refuse_options()
        self._followed = following.Settings.of(following.models_in(model)[0])

    def note_groups_of(self, model: nn.Module) -> None:
        self.group_size = max([self.group_size, *(one.options.context_parallel for one in following.models_in(model))])

    def refuse_options(self) -> None:
        if self.options:
            raise ValueError("This model is sharded already, so sharding= has no effect. Pass its options there.")

    @property
    def param_dtype(self) -> Any:
        return self._followed.param_dtype if self._followed else self.options.get("param_dtype")

    def placement(self) -> Placement:
        """That of the next model."""
        if self._followed is not None:
            return self._followed.placement
        return common.placement_for({"device": PartialState().device, **self._defaults, **self.options})

    def shard(self, model: nn.Module, **forced: Any) -> Any:
        """Shard whatever is not sharded yet, in place, and return the user's own module."""
        module = plain_module(model, "ShardedModule")
        if following.models_in(module):
            following.wrap_the_rest(module)
        elif self._followed is not None:
            self._followed.wrap(module, **forced)
        else:
            sharded.ShardedModule(module, **self._options_for(module) | forced)
        state = state_of(module, "ShardedModule")
        self.note_groups_of(module)
        self.is_tensor_parallel |= bool(state.blueprint.parallel)
        if (size := state.coordinator.size) != (processes := PartialState().num_processes):
            raise ValueError(
                f"The model is sharded over {size} ranks, but its data would be dealt out to {processes}. Use the "
                "default process group. On CPUs, pass use_cpu=True to a trainer, or cpu=True to an accelerator."
            )
        if size > 1 and not state.options.static:  # With `static`, no rank runs the model alone.
            serve_before_collectives(state, state.coordinator)
        return module

    def _options_for(self, module: nn.Module) -> dict[str, Any]:
        self._first_class = self._first_class or type(module)
        options = {"device": PartialState().device, **self._defaults, **self.options}
        if type(module) is self._first_class:
            return options
        if not any(is_from_transformers(*named) for named in module.named_modules()):
            options.pop("experts", None)
        return {name: value for name, value in options.items() if name not in _SELECTORS or isinstance(value, bool)}


def sharded_wrapper(model: nn.Module) -> sharded.ShardedModule | None:
    """A wrapper of `model`, which may be compiled or wrapped itself. None if it is not sharded."""
    module = plain_module(model, "ShardedModule")
    return None if model_of(module) is None else wrapper_of(module)


def keeping_whole(model: nn.Module) -> AbstractContextManager[None]:
    """A context for many calls, as in generation. It keeps the units that `ShardedModule` keeps through `generate`."""
    state = model_of(plain_module(model, "ShardedModule"))
    return nullcontext() if state is None else state.wholes.pinning(state.units_to_pin())
