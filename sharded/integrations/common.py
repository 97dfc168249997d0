"""What the integrations have in common."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import sharded
from sharded.checkpoint.format.in_place import InPlace
from sharded.checkpoint.format.locations import Url, location
from sharded.functions import on_rank_zero
from sharded.functions.lookup import state_of
from sharded.integrations.logs import ReportInLogs
from sharded.module import arguments, foreign, meshes, text
from sharded.module.wrapper import option_names
from sharded.runtime import Options
from sharded.runtime.experts import forward_of
from sharded.tensor import Placement

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# By accelerate's names and Lightning's.
_AUTOCAST_TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


class CheckpointOptions:
    """The options of `sharded.save` and `sharded.load` that a trainer takes among those of `ShardedModule`."""

    NAMES = ("writers", "readers", "background", "stock_files")

    def __init__(self, options: dict[str, Any]) -> None:
        """Takes its own out of `options`."""
        # Whether to write the trainer's own files, which open without this library. Rank zero then holds all the state.
        self.stock_files: bool = options.pop("stock_files", False)
        self.saving: dict[str, Any] = {name: options.pop(name) for name in ("writers", "background") if name in options}
        self.loading: dict[str, Any] = {name: options.pop(name) for name in ("readers",) if name in options}
        self.pending: Future[Any] | None = None
        if self.stock_files and self.saving:
            raise ValueError(f"stock_files=True cannot save with {min(self.saving)}=. Pass only one of them.")

    def finish(self) -> None:
        """Wait for the background save, if there is one, and raise its failure."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()


def wrapper_options() -> list[str]:
    return list(option_names())


def placement_for(options: Mapping[str, Any]) -> Placement:
    """The ranks and the device that `ShardedModule` takes with these options, for work that comes before wrapping."""
    nothing = arguments.check(nn.Module(), Options(shard_size=options.get("shard_size")), None, None, None)
    group, mesh = meshes.from_text(options.get("process_group"), options.get("mesh"), options.get("device"))
    placement = arguments.find_placement(nothing, group, mesh, options.get("device"))
    if "timeout" in options:
        placement.coordinator.timeout = Options(timeout=options["timeout"]).timeout
    return placement


def checked_options(options: Mapping[str, Any], caller: str) -> dict[str, Any]:
    """Options for `ShardedModule`. A wrong name is refused now, and not once a large model has been built."""
    foreign.refuse_unknown(options, [*wrapper_options(), *CheckpointOptions.NAMES, ReportInLogs.NAME], caller)
    return text.with_types(options)


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(parameter, sharded.Shard) for parameter in module.parameters())


def widen_what_trains(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.dtype.itemsize < 4:
            parameter.data = parameter.to(torch.float32)


def inner_module(model: nn.Module) -> Any:
    return model.module if isinstance(model, sharded.ShardedModule) else model


def with_children(module: nn.Module, change: Callable[[nn.Module], nn.Module]) -> Any:
    """A module with the same attributes and parameters, and with each child changed. The original stays as it is."""
    if not module._modules:
        return module
    duplicate = object.__new__(type(module))
    children = {name: change(child) for name, child in module._modules.items() if child is not None}
    vars(duplicate).update(vars(module), _modules=children)
    return duplicate


def plain_optimizer(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrappers."""
    while isinstance(optimizer, importlib.import_module("accelerate.optimizer").AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def loose_parameters(models: Iterable[nn.Module], optimizers: Iterable[Any]) -> dict[str, nn.Module]:
    """What the optimizers train besides the models, such as a loss's weights. A checkpoint needs their names."""
    known = {id(parameter) for model in models for parameter in model.parameters()}
    trained = {id(one): one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]}
    holder = nn.Module()
    for index, parameter in enumerate(one for key, one in trained.items() if key not in known):
        holder.register_buffer(str(index), parameter)
    return {"loose": holder} if next(holder.buffers(), None) is not None else {}


def parameters_on_meta() -> AbstractContextManager[Any]:
    """A context in which new parameters go to the meta device.

    Unlike `torch.device("meta")`, it keeps the values of buffers and of a metric's state, which constructors compute
    and no checkpoint may hold.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # A parameter that is already on the meta device is being tied to a second name, and must stay the same object.
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(to_meta)


def accumulating(model: nn.Module | None) -> AbstractContextManager[None]:
    """The context for all but the last micro-batch of a step.

    Stage 3 goes on reducing each one, since a rank has no room for whole gradients. So does a model with
    `experts=`, whose experts would otherwise be gathered. Only the sums over replicas and across nodes wait then.
    """
    if not isinstance(model, sharded.ShardedModule):
        return nullcontext()
    has_experts = any(forward_of(module) is not None for module in model.modules())
    return model.no_sync(replicas_only=has_experts or sharded.summary(model).stage == 3)


def serve_until_all_arrive(model: nn.Module) -> None:
    """A barrier that serves the gathers of ranks which are still running the model.

    Call it before a trainer's own collective. A rank that is blocked in one serves nobody, so the job would hang.
    """
    sharded.all_reduce(model, 0)


def write_into(folder: str | os.PathLike[str], model: nn.Module, write: Callable[[Path], None]) -> None:
    """Have rank zero `write` a scratch folder, and move its files into `folder`, which may hold other things.

    Every rank calls this, and returns once the files are there or raises `SaveError`.
    """

    target = location(folder)

    def work() -> None:
        if isinstance(target, Url):
            with contextlib.closing(InPlace(target)) as staging:
                write(staging.scratch / "files")
                for file in filter(Path.is_file, (staging.scratch / "files").rglob("*")):
                    staging.upload(file, target / file.relative_to(staging.scratch / "files").as_posix())
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            write(Path(scratch, "new"))
            move_files(Path(scratch, "new"), Path(folder))

    on_rank_zero(model, f"Writing {target}", sharded.SaveError, work)


def move_files(source: Path, target: Path) -> None:
    names = {file.name for file in source.iterdir()}
    for name in names:
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, dirs_exist_ok=True)
        else:
            (source / name).replace(target / name)
    if any(map(_WEIGHT_FILE.fullmatch, names)):
        # from_pretrained would prefer an earlier single file to new numbered ones.
        for file in target.iterdir():
            if _WEIGHT_FILE.fullmatch(file.name) and file.name not in names:
                file.unlink()


def advise_param_dtype(module: nn.Module, precision: str, option: str) -> bool:
    """Warn if `precision` is autocast and most weights travel in float32. `option` has a `{}` for the type to pass.

    Gathering the narrow type unasked would change results: models leave autocast, and read `weight.dtype`.
    """
    if (narrow := _AUTOCAST_TYPES.get(precision)) is None:
        return False
    model = state_of(module, "prepare")
    if model.placement.size == 1 or any(model.blueprint.compute_types):
        return False
    wide = sum(param.numel() for param in model.params if param.dtype == torch.float32)
    if 2 * wide <= sum(param.numel() for param in model.params):
        return False
    if model.placement.rank == 0:
        warnings.warn(
            f"{precision} is autocast, as under DDP, so the weights still travel in float32. To halve that, pass "
            f"{option.format(narrow)}, or param_dtype= where the model is wrapped.",
            stacklevel=3,
        )
    return True
