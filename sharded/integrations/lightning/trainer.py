"""The strategy for Lightning's `Trainer`.

Steps are called on the user's own module, in which each call of a layer gathers what it needs. So a step may run
backwards and optimizers of its own, as manual optimization does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.strategies.strategy import Strategy as FabricStrategy
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

import sharded
from sharded.checkpoint.format.locations import location
from sharded.integrations import common, overrides
from sharded.integrations.lightning import shared
from sharded.integrations.lightning.fabric import ShardedFabricStrategy
from sharded.integrations.lightning.logs import ReportCallback


class ShardedStrategy(shared.ServeBeforeCollectives, shared.SamplingByGroups, DDPStrategy):
    """`Trainer(strategy=ShardedStrategy(**options))`, or the same for `Fabric`.

    `options` are those of `ShardedModule`; `writers`, `readers` and `background` for checkpoints; and Lightning's
    `accelerator`, `parallel_devices`, `cluster_environment` and `process_group_backend`.

    Example:
        trainer = lightning.Trainer(strategy=ShardedStrategy(recompute=True), devices=8)
        trainer.fit(module, loader)
    """

    strategy_name = "sharded"
    _precision = None  # Fabric reads this before it sets `precision`.

    def __init__(self, **options: Any) -> None:
        self._arguments = options
        lightning_options, self._options, self._checkpoints, self._logs = shared.split_options(options)
        super().__init__(**lightning_options)
        self._resumed: str | None = None
        self._to_remove: list[Any] = []

    def _convert_to_fabric_strategy(self, precision: Any) -> None:
        """Turn this object into a `ShardedFabricStrategy`.

        Fabric's strategies have the same method names as Trainer's with other meanings, so one class cannot be both.
        """
        arguments = self._arguments | {"accelerator": self.accelerator}
        vars(self).clear()
        strategy: Any = self
        strategy.__class__ = ShardedFabricStrategy
        strategy.__init__(**arguments)
        strategy.precision = precision

    precision = property(fset=_convert_to_fabric_strategy)  # Only Fabric sets this, before it uses a strategy.

    @overrides(DDPStrategy)
    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._shard()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            if self._logs.is_on and not any(isinstance(one, ReportCallback) for one in callbacks):
                callbacks.append(ReportCallback(self._logs))
        self.setup_precision_plugin()

    def _shard(self) -> pl.LightningModule:
        module = self.lightning_module
        assert module is not None
        if is_plain := not common.is_sharded(module):
            if self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
        if is_plain or self._sharded is None or common.inner_module(self._sharded) is not module:
            self._sharded = shared.shard(module, self.root_device, self._options)
            common.advise_param_dtype(module, self.precision_plugin.precision, shared.PARAM_DTYPE)
        return module

    @contextlib.contextmanager
    @overrides(DDPStrategy)
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().tensor_init_context(empty_init), shared.init_context(self._options):
            yield

    @contextlib.contextmanager
    @overrides(DDPStrategy)
    def block_backward_sync(self) -> Iterator[None]:
        with common.accumulating(self._sharded):
            yield

    @overrides(DDPStrategy)
    def teardown(self) -> None:
        """The module stays sharded and in place, for a later `validate`, `save_checkpoint` or `sharded.export`."""
        self._finish_saving()
        for part in self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io:
            if part is not None:
                part.teardown()

    @overrides(DDPStrategy)
    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self._serve_others()
        return super().reduce(*args, **kwargs)

    @overrides(DDPStrategy)
    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The shards themselves. That costs no memory, and shows which entries `on_save_checkpoint` has replaced."""
        return dict(self._shard().state_dict(keep_vars=True))

    @overrides(DDPStrategy)
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Write a folder with `sharded.save`, which takes `storage_options`.

        With a "format" among them, they go to `sharded.export`. The format "lightning" is Lightning's single file.
        """
        path, module, options = str(filepath), self._shard(), dict(storage_options or {})
        self._finish_saving()
        if options.get("format") == "lightning" or (self._checkpoints.stock_files and not options):
            super().save_checkpoint(shared.on_host(checkpoint, keep=self.is_global_zero), path)
        elif "format" in options:
            sharded.export(path, module, **options)
        else:
            self._save_folder(dict(checkpoint), path, module, self._checkpoints.saving | options)

    @overrides(DDPStrategy)
    def remove_checkpoint(self, filepath: Any) -> None:
        """Lightning deletes an old checkpoint as soon as it has asked for a new one, which may not be complete yet."""
        self._to_remove.append(filepath)
        if self._checkpoints.pending is None:
            self._finish_saving()

    def _finish_saving(self) -> None:
        paths, self._to_remove = self._to_remove, []
        self._checkpoints.finish()
        for path in paths:
            super().remove_checkpoint(path)

    def _save_folder(self, checkpoint: dict[str, Any], path: str, module: nn.Module, options: dict[str, Any]) -> None:
        live, entries = self.lightning_module_state_dict(), checkpoint.get("state_dict", {})
        unchanged = {name for name, value in entries.items() if name in live and value is live[name]}
        checkpoint["state_dict"] = {name: value for name, value in entries.items() if name not in unchanged}
        checkpoint["sharded_entries"] = sorted(unchanged)
        if not entries:
            options.setdefault("only", [])
        elif unchanged and unchanged != set(live):
            options.setdefault("only", lambda name, _: name in unchanged)
        optimizers = None
        if checkpoint.get("optimizer_states"):
            optimizers, checkpoint["optimizer_states"] = self._named_optimizers(), []
        extra = shared.as_extra(checkpoint, keep=self.is_global_zero)
        self._checkpoints.pending = sharded.save(path, module, optimizers, extra, **options)

    @overrides(DDPStrategy)
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path, module = str(checkpoint_path), self._shard()
        if shared.is_single_file(self, path):  # Lightning's single file. Its whole tensors are cut as they load.
            self._resumed = None
            return super().load_checkpoint(path, weights_only)
        # The hook may yet add or delete entries, and Lightning checks the names after it.
        strict = module.strict_loading and not is_overridden("on_load_checkpoint", module)
        loaded = sharded.load(path, module, strict=strict, **self._checkpoints.loading)
        checkpoint = shared.from_extra(loaded.extra, weights_only)
        if checkpoint is None:
            raise sharded.LoadError(
                f"{location(path)} was not saved by a Trainer, and has no training state. Only its weights were "
                "loaded. To start from them, use sharded.load on the module, and leave ckpt_path out."
            )
        # Lightning shows this to `on_load_checkpoint` and then loads it, which for these entries changes nothing.
        # Those that the module lacks were not read, and are there only for a strict load to refuse.
        live, saved = self.lightning_module_state_dict(), checkpoint.pop("sharded_entries")
        checkpoint["state_dict"] |= {name: live.get(name) for name in saved if name in live or module.strict_loading}
        self._resumed = path
        return checkpoint

    @overrides(DDPStrategy)
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # The optimizers are loaded here, and not with the weights, since a callback may add parameter groups in
        # between.
        module = self._shard()
        if self._resumed is None:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)
        elif self.optimizers:
            options = {"strict": module.strict_loading, "weights": False, **self._checkpoints.loading}
            sharded.load(self._resumed, module, self._named_optimizers(), **options)
            # That load also restored each rank's own buffers and extra state, which overwrote any that
            # `on_load_checkpoint` had replaced. So those are loaded again.
            parameters = dict(module.named_parameters(remove_duplicate=False))
            others = {name: value for name, value in checkpoint["state_dict"].items() if name not in parameters}
            module.load_state_dict(others, strict=False)

    def _named_optimizers(self) -> Any:
        named = {str(index): optimizer for index, optimizer in enumerate(self.optimizers)}
        return named["0"] if len(named) == 1 else named


FabricStrategy.register(ShardedStrategy)  # Fabric refuses a strategy that is no instance of its own base class.
