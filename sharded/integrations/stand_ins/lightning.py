"""What becomes of the strategy that Lightning's `Trainer` or `Fabric` is given, or chooses.

The package `lightning` gets `ShardedStrategy`. Its twins `pytorch_lightning` and `lightning_fabric` have classes of
their own, so they get their "ddp", which then meets the stand-in for `DistributedDataParallel`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from sharded.errors import ShardedError
from sharded.integrations.stand_ins import ddp
from sharded.integrations.stand_ins.session import current
from sharded.integrations.stand_ins.settings import Translation, deepspeed, fsdp
from sharded.integrations.stand_ins.settings.translation import refusal

_CURE = "Start it with `torchrun --nproc-per-node=N -m sharded run ...` or with srun, with devices=N."


def choose_strategy(connector: Any) -> None:
    """Is called once Lightning knows the devices and the cluster, and before it builds its strategy."""
    package = type(connector).__module__.partition(".connector")[0].removesuffix(".trainer")
    strategies, strategy = importlib.import_module(f"{package}.strategies"), connector._strategy_flag
    if isinstance(strategy, str) and strategy.startswith("deepspeed"):  # Building that one needs DeepSpeed.
        translation, implied = _of_deepspeed_name(strategy), dict[str, Any]()
    else:
        if isinstance(strategy, str) and strategy.startswith(("ddp", "fsdp")):
            strategy = (getattr(strategies, "StrategyRegistry", None) or strategies.STRATEGY_REGISTRY).get(strategy)
        if type(strategy) is strategies.DDPStrategy:
            translation, implied = None, _of_ddp(strategy)
        elif type(strategy) is strategies.FSDPStrategy:
            translation, implied = _of_fsdp(strategy), {}
        elif type(strategy) is strategies.DeepSpeedStrategy:
            translation, implied = _of_deepspeed(strategy.config or {}), {}
        else:  # One device, or a subclass, which meets the other stand-ins.
            return
    ranks = len(connector._parallel_devices) * connector._num_nodes_flag
    if ranks > 1 and not connector.cluster_environment.creates_processes_externally:
        raise ShardedError(f"Lightning would start the other ranks itself, and nothing would be sharded there. {_CURE}")
    session = current()
    if translation is not None:
        session.take(translation)
    if not package.startswith("lightning."):
        if translation is not None:
            connector._strategy_flag = _initializing_later(strategies.DDPStrategy, on_meta=False)()
        return
    if (timeout := getattr(strategy, "_timeout", None)) is not None:
        implied["timeout"] = 0.9 * timeout.total_seconds()
    options, ours = session.options_for_trainer(implied), importlib.import_module("sharded.integrations.lightning")
    kind = ours.ShardedFabricStrategy if package == "lightning.fabric" else ours.ShardedStrategy
    if type(strategy) is strategies.FSDPStrategy:
        kind = _initializing_later(kind, on_meta=True)
    connector._strategy_flag = kind(process_group_backend=getattr(strategy, "process_group_backend", None), **options)
    connector._strategy_flag._timeout = timeout or connector._strategy_flag._timeout
    session.announce(f"Lightning's {strategy if isinstance(strategy, str) else type(strategy).__name__}", options)


@functools.cache
def _initializing_later(base: type, on_meta: bool) -> Any:
    """Under FSDP, `init_module(empty_init=True)` builds on the meta device, and setting up runs the initializers.

    DDP's strategy would leave the memory as it finds it. Without `on_meta`, the initializers run at once.
    """
    name = "module_init_context" if hasattr(base, "module_init_context") else "tensor_init_context"  # Fabric, Trainer.

    @contextlib.contextmanager
    def init_context(self: Any, empty_init: bool | None = None) -> Iterator[None]:
        with getattr(base, name)(self, False):
            with torch.device("meta") if empty_init and on_meta else contextlib.nullcontext():
                yield

    return type(base.__name__, (base,), {name: init_context})


def _of_ddp(strategy: Any) -> dict[str, Any]:
    if strategy._start_method != "popen":
        raise ShardedError(f"Lightning's start_method {strategy._start_method!r} starts the ranks itself. {_CURE}")
    implied: dict[str, Any] = {}
    if False in (strategy._ddp_kwargs.get("broadcast_buffers"), strategy._ddp_kwargs.get("forward_sync_buffers")):
        implied["sync_buffers"] = False
    if (hook := getattr(strategy, "_ddp_comm_hook", None)) is not None:
        implied["reduce_dtype"] = ddp.reduce_dtype_of((strategy._ddp_comm_wrapper or (lambda same: same))(hook))
    return implied


def _of_fsdp(strategy: Any) -> Translation:
    given = strategy.kwargs if hasattr(strategy, "kwargs") else strategy._fsdp_kwargs  # Trainer's, or Fabric's.
    source = "Lightning's FSDPStrategy"
    for name in "param_init_fn", "process_group":
        if given.get(name) is not None:
            raise refusal(source, name, given[name])
    settings = {
        "sharding_strategy": strategy.sharding_strategy,
        "cpu_offload": strategy.cpu_offload.offload_params,
        "activation_checkpointing": bool(strategy._activation_checkpointing_kwargs),
        "ignored_modules": given.get("ignored_modules") or given.get("ignored_states"),
        "state_dict_type": strategy._state_dict_type,
    }
    options = fsdp.translate(settings, source).options | fsdp.types_of(strategy.mixed_precision)
    if isinstance(policy := given.get("auto_wrap_policy"), ModuleWrapPolicy):
        options["units"] = _wrapped_by(policy)
    if isinstance(mesh := given.get("device_mesh"), tuple):
        options["shard_size"] = mesh[1]
    return Translation(source, options)


def _wrapped_by(policy: ModuleWrapPolicy) -> Any:
    def auto_wrap_policy(name: str, module: Any) -> bool:
        return bool(policy(module, False, nonwrapped_numel=0))

    return auto_wrap_policy


def _of_deepspeed_name(name: str) -> Translation:
    """Such as "deepspeed_stage_3_offload"."""
    device = "nvme" if "nvme" in name else "cpu" if "offload" in name else None
    zero = {"stage": 3 if "stage_3" in name else 2, "offload_optimizer": {"device": device}}
    return deepspeed.translate({"zero_optimization": zero}, f"Lightning's strategy {name}")


def _of_deepspeed(config: dict[str, Any]) -> Translation:
    source = "Lightning's DeepSpeedStrategy"
    for name in "optimizer", "scheduler", "gradient_clipping":
        if config.get(name):
            raise refusal(source, name, config[name], "Remove it, and set it in the module or the trainer.")
    return deepspeed.translate(config, source)
