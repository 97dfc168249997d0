"""All that `sharded run` replaces.

A library is changed only once the script imports it, so a script pays for none that it does not use, and may still set
environment variables before its imports.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded.errors import ShardedError
from sharded.integrations.stand_ins import ddp, fairscale, joining, pickles, zero
from sharded.integrations.stand_ins.session import Session, current
from sharded.runtime.patches.mechanism import replaced
from sharded.runtime.patches.scripts import after_import, constructed_as

Wrap = Callable[[Any], Any]  # From what stands in a module or a class to what takes its place.
_KEPT: list[object] = []


def install(session: Session) -> None:
    """For the rest of the process."""
    _KEPT.append(context := standing_in(session))
    context.__enter__()


@contextlib.contextmanager
def standing_in(session: Session) -> Iterator[None]:
    with session.patches as stack:
        stack.callback(setattr, Session, "active", None)
        Session.active = session
        stack.enter_context(register_optimizer_step_pre_hook(session.before_step))
        for modules, name, wrap in _replacements():
            stack.enter_context(after_import(modules.split()[0], functools.partial(_replacing, modules, name, wrap)))
        for module, name, file in _CONSTRUCTED:
            stack.enter_context(after_import(module, functools.partial(_constructing, name, file)))
        yield


def _replacements() -> list[tuple[str, str, Wrap]]:
    """The modules that export a name, the name, and what to make of it. Importing the first imports the others."""
    hooks, parallel = default_hooks.__name__, "fairscale.nn.data_parallel"
    check, lightning = "_check_strategy_and_fallback", _after("lightning", "choose_strategy")
    return [
        ("torch", "save", pickles.saving_plain_models),
        ("torch.optim", "Optimizer.__init__", functools.partial(_noting, Session.note_optimizer)),
        ("torch.amp", "GradScaler.__init__", functools.partial(_noting, Session.note_scaler)),
        ("torch.distributed", "init_process_group", _noting_timeout),
        ("torch.multiprocessing", "spawn", _refusing_to_launch),
        ("torch.multiprocessing", "start_processes", _refusing_to_launch),
        (
            "torch.nn.parallel torch.nn.parallel.distributed",
            "DistributedDataParallel",
            _by(ddp.DistributedDataParallel),
        ),
        ("torch.distributed.algorithms torch.distributed.algorithms.join", "Join", _by(joining.Join)),
        ("torch.nn.utils torch.nn.utils.clip_grad", "clip_grad_norm_", joining.announcing_clipping),
        ("torch.nn.utils torch.nn.utils.clip_grad", "clip_grad_value_", joining.announcing_clipping),
        (hooks, "fp16_compress_wrapper", functools.partial(ddp.compressing, default_hooks.fp16_compress_hook)),
        (hooks, "bf16_compress_wrapper", functools.partial(ddp.compressing, default_hooks.bf16_compress_hook)),
        (
            "torch.distributed.optim torch.distributed.optim.zero_redundancy_optimizer",
            "ZeroRedundancyOptimizer",
            _by(zero.ZeroRedundancyOptimizer),
        ),
        ("torch.distributed.fsdp", "fully_shard", _refusing_fully_shard),
        ("torch.distributed.fsdp", "FullyShardedDataParallel.__init__", _refusing_fsdp1),
        ("fairscale.optim fairscale.optim.oss", "OSS", _by(zero.OSS)),
        ("fairscale.optim.grad_scaler", "ShardedGradScaler", _by(fairscale.ShardedGradScaler)),
        (f"fairscale.nn {parallel} {parallel}.sharded_ddp", "ShardedDataParallel", _by(fairscale.ShardedDataParallel)),
        (
            f"fairscale.nn {parallel} {parallel}.fully_sharded_data_parallel",
            "FullyShardedDataParallel",
            _fairscale_fsdp,
        ),
        ("transformers.training_args", "TrainingArguments.__post_init__", _after("transformers", "take_settings")),
        *(
            (f"{package}.trainer.connectors.accelerator_connector", f"_AcceleratorConnector.{check}", lightning)
            for package in ("lightning.pytorch", "pytorch_lightning")
        ),
        ("lightning.fabric.connector", f"_Connector.{check}", lightning),
        ("lightning_fabric.connector", f"_Connector.{check}", lightning),
    ]


# Classes whose instances, and those of their subclasses, are made from the `stand_in_for` of a file of this folder.
_CONSTRUCTED = [
    ("accelerate.accelerator", "Accelerator", "accelerate"),
    ("transformers.trainer", "Trainer", "transformers"),
]


@contextlib.contextmanager
def _replacing(modules: str, name: str, wrap: Wrap, first: ModuleType) -> Iterator[None]:
    class_name, _, attribute = name.rpartition(".")
    with contextlib.ExitStack() as stack:
        for module in first, *(sys.modules[other] for other in modules.split()[1:]):
            stack.enter_context(replaced(getattr(module, class_name) if class_name else module, attribute, wrap))
        yield


def _constructing(name: str, file: str, module: ModuleType) -> contextlib.AbstractContextManager[None]:
    return constructed_as(getattr(module, name), lambda cls: _sibling(file).stand_in_for(cls))


def _sibling(file: str) -> Any:
    return importlib.import_module(f"{__package__}.{file}")


def _by(stand_in: type) -> Wrap:
    return lambda stock: stand_in


def _after(file: str, function: str) -> Wrap:
    """The stock method runs after that function has been given its object."""

    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            getattr(_sibling(file), function)(self)
            return stock(self, *args, **kwargs)

        return method

    return wrap


def _fairscale_fsdp(stock: type) -> type:
    fairscale.FullyShardedDataParallel.stock_signature = inspect.signature(stock)
    return fairscale.FullyShardedDataParallel


def _noting(note: Callable[[Session, Any], None], stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        note(current(), self)

    return init


def _noting_timeout(stock: Callable[..., None]) -> Callable[..., None]:
    """A script that lets its ranks wait for hours, while one evaluates, must not meet the wrapper's own limit."""

    @functools.wraps(stock)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if (timeout := inspect.signature(stock).bind(*args, **kwargs).arguments.get("timeout")) is not None:
            current().group_timeout = min(timeout.total_seconds(), 10**8)

    return init_process_group


def _refusing_to_launch(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if dist.is_initialized():  # A rank may start helpers.
            return stock(*args, **kwargs)
        raise ShardedError(
            f"The script starts its ranks itself, with torch.multiprocessing.{stock.__name__}, and nothing would be "
            "sharded in them. Have it call its function once, with the rank from LOCAL_RANK, and start it with "
            "`torchrun --nproc-per-node=N -m sharded run ...`."
        )

    return launch


def _refusing(what: str, edit: str) -> Wrap:
    def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def refuse(*args: Any, **kwargs: Any) -> Any:
            raise ShardedError(
                f"`sharded run` cannot stand in for {what}, since the rest of such a script works on FSDP's own "
                f"tensors. {edit} Then run it without `sharded run`. docs/moving-over.md has each option's match."
            )

        return refuse

    return wrap


_refusing_fully_shard = _refusing(
    "fully_shard", "Remove each call of it, and write `model = sharded.ShardedModule(model)` in place of the last."
)
_refusing_fsdp1 = _refusing(
    "FullyShardedDataParallel", "Write `model = sharded.ShardedModule(model)` here, and save with sharded.save."
)
