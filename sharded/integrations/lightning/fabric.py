"""The strategy for Lightning Fabric."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from torch.optim import Optimizer

import sharded
from sharded.checkpoint.format.locations import location
from sharded.integrations import common, overrides
from sharded.integrations.lightning import shared

Filters = dict[str, Callable[[str, Any], bool]]


class _NoSyncControl(_BackwardSyncControl):
    @overrides(_BackwardSyncControl)
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return common.accumulating(module if enabled else None)


class ShardedFabricStrategy(shared.ServeBeforeCollectives, shared.SamplingByGroups, DDPStrategy):
    """What a `ShardedStrategy` turns into when `Fabric` takes it. Subclass this one to change it.

    Example:
        fabric = lightning.Fabric(strategy=ShardedFabricStrategy(stage=2), devices=8)
        fabric.launch()
    """

    def __init__(self, **options: Any) -> None:
        lightning_options, self._options, self._checkpoints, logs = shared.split_options(options)
        if logs.is_on:
            raise ValueError(
                "Under Fabric the loop is yours, so report=True has no log to join. Leave it out, and call "
                "fabric.log_dict(sharded.report(model).scalars()) on rank zero."
            )
        super().__init__(**lightning_options)
        self._backward_sync_control = _NoSyncControl()

    @contextlib.contextmanager
    @overrides(DDPStrategy)
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().module_init_context(empty_init), shared.init_context(self._options):
            yield

    @overrides(DDPStrategy)
    def module_to_device(self, module: nn.Module) -> None:
        """Fabric calls this before `setup_module`, which puts only the shards on the device."""

    @overrides(DDPStrategy)
    def setup_module(self, module: nn.Module) -> Any:
        self._sharded = shared.shard(module, self.root_device, self._options)
        if self._has_dealt_to_ranks and shared.is_tensor_parallel(module):
            raise ValueError(
                "The ranks that share a tensor-parallel layer need the same batch, but a loader has been set up before "
                "this model, which gives each rank its own. Call fabric.setup before fabric.setup_dataloaders."
            )
        common.advise_param_dtype(module, self.precision.precision, shared.PARAM_DTYPE)
        return self._sharded

    @overrides(DDPStrategy)
    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        self._serve_others()
        return super().all_reduce(*args, **kwargs)

    @overrides(DDPStrategy)
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Filters | None = None
    ) -> None:
        """Write a folder with `sharded.save`. A filter for an optimizer is not supported."""
        if self._checkpoints.stock_files:
            whole = shared.on_host(
                self._convert_stateful_objects_in_state(state, filter or {}), keep=self.is_global_zero
            )
            super().save_checkpoint(path, whole, storage_options)
            return
        models, optimizers = _models_and_optimizers(state)
        filters = filter or {}
        if not models or filters.keys() & optimizers.keys():
            raise ValueError("fabric.save needs a model in its state, and takes no filter for an optimizer.")
        rest = {name: value for name, value in state.items() if name not in models and name not in optimizers}
        extra = shared.as_extra(self._convert_stateful_objects_in_state(rest, filters), keep=self.is_global_zero)
        only = {name: filters[name] for name in models if name in filters}
        sharded.save(path, models, optimizers or None, extra, only=only, **self._checkpoints.saving)

    @overrides(DDPStrategy)
    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load into `state`, and return the saved values that it has no name for, models and optimizers aside."""
        if shared.is_single_file(self, path):  # Fabric's single file. Its whole tensors are cut as they load.
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module):
            sharded.load(path, state, strict=strict, **self._checkpoints.loading)
            return {}
        models, optimizers = _models_and_optimizers(state if isinstance(state, dict) else {})
        if not models:
            raise ValueError(
                f"{location(path)} loads straight into shards. Pass a state with the model: {{'model': model}}."
            )
        loaded = sharded.load(path, models, optimizers or None, strict=strict, **self._checkpoints.loading)
        rest = shared.from_extra(loaded.extra, weights_only) or {}
        for name in [name for name in state if name not in models and name not in optimizers]:
            if name not in rest:
                if strict:
                    raise KeyError(
                        f"{location(path)} holds no {name!r}. Leave it out of the state, or pass strict=False."
                    )
            elif hasattr(state[name], "load_state_dict"):
                state[name].load_state_dict(rest.pop(name))
            else:
                state[name] = rest.pop(name)
        return rest


def _models_and_optimizers(state: dict[str, Any]) -> tuple[dict[str, nn.Module], dict[str, Optimizer]]:
    models = {name: value for name, value in state.items() if isinstance(value, nn.Module)}
    return models, {name: value for name, value in state.items() if isinstance(value, Optimizer)}
