"""The stand-in for `Accelerator` and its subclasses."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn

from sharded.errors import ShardedError
from sharded.integrations import common, overrides
from sharded.integrations.accelerate import ShardedAccelerator
from sharded.integrations.sharder import Sharding, options_in
from sharded.integrations.stand_ins import ddp, joining
from sharded.integrations.stand_ins.session import current
from sharded.integrations.stand_ins.settings import Translation, deepspeed, fsdp
from sharded.integrations.stand_ins.settings.translation import PRECISIONS, refusal

_DEFAULT_CLIPPING = 1.0  # What accelerate makes of "auto".


@functools.cache
def stand_in_for(cls: type) -> type:
    if issubclass(cls, StandIn):
        return cls
    if cls in (Accelerator, ShardedAccelerator):
        return StandIn
    return type(cls.__name__, (cls, StandIn), {"__module__": cls.__module__})


class StandIn(ShardedAccelerator):
    """Beyond `ShardedAccelerator`, it takes settings for FSDP and DeepSpeed, and otherwise hands back a "DDP"."""

    def __init__(self, *args: Any, sharding: Sharding = None, **kwargs: Any) -> None:
        session, given = current(), inspect.signature(Accelerator.__init__).bind(self, *args, **kwargs).arguments
        del given["self"]
        session.has_accelerator = True
        session.take_environment()
        if (plugin := given.pop("fsdp_plugin", None)) is not None:
            session.take(_of_fsdp_plugin(plugin))
        for plugin in filter(None, [given.pop("deepspeed_plugin", None), given.pop("deepspeed_plugins", None)]):
            if isinstance(plugin, dict):
                raise refusal("Accelerator", "deepspeed_plugins", sorted(plugin), "Pass one plugin, for all models.")
            session.take(deepspeed.translate(plugin.deepspeed_config, "The DeepSpeedPlugin"))
        self._translation = translation = session.translation
        self._deepspeed = None if translation is None else translation.deepspeed
        if translation is not None and self._deepspeed is not None:
            precision = deepspeed.precision_of(self._deepspeed, translation.source)
            given["mixed_precision"] = given.get("mixed_precision") or precision
            steps = self._deepspeed.get("gradient_accumulation_steps")
            if isinstance(steps, int) and given.get("gradient_accumulation_plugin") is None:
                given["gradient_accumulation_steps"] = steps
        precision = str(given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION"))
        implied = _of_handlers(given.get("kwargs_handlers") or ()) | options_in(sharding)
        self._options, self._gradient_norm = session.options_for_trainer(implied, precision), None
        super().__init__(**given, sharding=self._options)

    @overrides(Accelerator)
    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if isinstance(model, ddp.DistributedDataParallel):
            return model
        is_engine = self._translation is not None and self._translation.is_engine
        if is_engine and self._options.get("param_dtype") is not None and not evaluation_mode:
            common.widen_what_trains(model)  # Both engines keep float32 weights under mixed precision.
        if self._deepspeed is not None:
            self._follow_deepspeed(self._deepspeed)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        if not common.is_sharded(model):
            return prepared
        current().announce("Accelerator", self._options)
        # Names in the state dict of what the script gets back begin with `module.`, except under FSDP.
        is_fsdp = is_engine and self._deepspeed is None
        trains = not evaluation_mode and any(param.requires_grad for param in model.parameters())
        if is_fsdp or not trains or not self.use_distributed:
            return prepared
        wrapped = ddp.DistributedDataParallel(common.inner_module(prepared))
        vars(wrapped)["_is_accelerate_prepared"] = True
        return wrapped

    @overrides(Accelerator)
    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        if not isinstance(model, ddp.DistributedDataParallel):
            return super().no_sync(model)
        if not self._is_accumulating:
            return model.no_sync()  # type: ignore[no-any-return]
        model.reducer.stop_waiting()
        return super().no_sync(model.module)

    @contextlib.contextmanager
    @overrides(Accelerator)
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        models = [one for one in joinables if isinstance(one, ddp.DistributedDataParallel)]
        if not any(isinstance(one, nn.Module) and common.is_sharded(one) for one in joinables):
            with Accelerator.join_uneven_inputs(self, joinables, even_batches):
                yield
            return
        with super().join_uneven_inputs([] if models else joinables, even_batches):
            with joining.Join(models) if models else contextlib.nullcontext():
                yield

    # DeepSpeed accumulates and clips by its config, whatever the script says.

    def _follow_deepspeed(self, config: dict[str, Any]) -> None:
        assert self._translation is not None
        for name in "optimizer", "scheduler":
            if name in config:
                cure = f"Remove it, and have the script make its {name}, as it does without DeepSpeed."
                raise refusal(self._translation.source, name, config[name], cure)
        if isinstance(steps := config.get("gradient_accumulation_steps"), int):
            self.gradient_accumulation_steps = steps

    def _clipping(self) -> float | None:
        limit = (self._deepspeed or {}).get("gradient_clipping")
        return _DEFAULT_CLIPPING if limit == "auto" else limit

    @overrides(Accelerator)
    def backward(self, loss: Any, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        if (limit := self._clipping()) and self.sync_gradients:
            params = [param for model in self._models for param in model.parameters()]
            self._gradient_norm = super().clip_grad_norm_(params, limit)

    @overrides(Accelerator)
    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return super().clip_grad_norm_(*args, **kwargs) if self._clipping() is None else self._gradient_norm


def _of_handlers(handlers: Any) -> dict[str, Any]:
    hooks = [one.comm_hook.value for one in handlers if isinstance(one, DistributedDataParallelKwargs)]
    if not hooks or hooks == ["no"]:
        return {}
    if hooks[0] not in PRECISIONS:
        raise refusal("DistributedDataParallelKwargs", "comm_hook", hooks[0], "Leave it out, or choose bf16.")
    return {"reduce_dtype": PRECISIONS[hooks[0]]}


def _of_fsdp_plugin(plugin: Any) -> Translation:
    if plugin.param_init_fn is not None and not plugin.sync_module_states:
        raise ShardedError("The FSDP plugin has a param_init_fn. Remove it, and fill the model with --init.")
    offload = plugin.cpu_offload  # A switch, FSDP1's `CPUOffload`, or FSDP2's policy, which is None when it is off.
    settings = {name: getattr(plugin, name, None) for name in fsdp.NAMES if name != "auto_wrap_policy"}
    settings["cpu_offload"] = getattr(offload, "offload_params", hasattr(offload, "pin_memory") or offload is True)
    found = fsdp.translate(settings, "The FSDP plugin")
    return found.then(Translation(found.source, fsdp.types_of(plugin.mixed_precision_policy)))
