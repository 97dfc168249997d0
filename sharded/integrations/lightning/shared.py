"""What the strategies for `Trainer` and `Fabric` do alike."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

import sharded
from sharded.checkpoint.format.locations import location
from sharded.integrations import common
from sharded.integrations.logs import ReportInLogs
from sharded.module import following

_LIGHTNING_ARGUMENTS = ("accelerator", "parallel_devices", "cluster_environment", "process_group_backend")
_KEY = "lightning"
PARAM_DTYPE = "ShardedStrategy(param_dtype={})"


class ServeBeforeCollectives:
    """A mixin for strategies, which calls `serve_until_all_arrive` before each of Lightning's collectives.

    A rank that is still running the model needs the others for its gathers, so the job would hang if they entered the
    collective at once.
    """

    _sharded: nn.Module | None = None  # Of several, any will do: models on one group are served together.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._serve_others()
        super().barrier(*args, **kwargs)  # type: ignore[misc]

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        self._serve_others()
        return super().broadcast(*args, **kwargs)  # type: ignore[misc]

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        self._serve_others()
        return super().all_gather(*args, **kwargs)  # type: ignore[misc]

    def _serve_others(self) -> None:
        if self._sharded is not None and common.is_sharded(self._sharded):  # The user may have unwrapped it.
            common.serve_until_all_arrive(self._sharded)


class SamplingByGroups:
    """A mixin for strategies. Lightning's samplers give one batch to the ranks that split its tokens or its layers."""

    _options: dict[str, Any]
    _sharded: nn.Module | None
    _has_dealt_to_ranks = False  # Whether a loader has been set up with no tensor-parallel model in sight.

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self._sharded is not None and is_tensor_parallel(self._sharded):
            rank, size = sharded.data_ranks(self._sharded)
            return {"num_replicas": size, "rank": rank}
        self._has_dealt_to_ranks = True
        stock, size = super().distributed_sampler_kwargs, self._options.get("context_parallel", 1)  # type: ignore[misc]
        for model in () if self._sharded is None else following.models_in(self._sharded):
            size = model.options.context_parallel  # The user may have wrapped it.
        return {"num_replicas": max(stock["num_replicas"] // size, 1), "rank": stock["rank"] // size}


def is_tensor_parallel(module: nn.Module) -> bool:
    return any(model.blueprint.parallel for model in following.models_in(module))


def split_options(
    options: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Any], common.CheckpointOptions, ReportInLogs]:
    """Lightning's arguments, those of `ShardedModule`, those for checkpoints, and that for logs."""
    sharding_options = {name: value for name, value in options.items() if name not in _LIGHTNING_ARGUMENTS}
    lightning_options = {name: value for name, value in options.items() if name in _LIGHTNING_ARGUMENTS}
    checkpoints, logs = common.CheckpointOptions(sharding_options), ReportInLogs(sharding_options)
    return lightning_options, common.checked_options(sharding_options, "ShardedStrategy"), checkpoints, logs


def shard(module: nn.Module, device: torch.device, options: Mapping[str, Any]) -> nn.Module:
    """Wrap `module`, unless an earlier trainer or the user has. The whole model never goes to the device."""
    model = module if common.is_sharded(module) else sharded.ShardedModule(module, **{"device": device, **options})
    for part in module.modules():
        if next(part.parameters(), None) is None:
            part.to(device)  # A metric keeps tensors that are no buffers.
    _update_properties(module, device=device)
    return model


@contextlib.contextmanager
def init_context(options: Mapping[str, Any]) -> Iterator[None]:
    """Build a model in host memory, not on the device as Lightning would. With `init=`, parameters get no memory."""
    with torch.device("cpu"), contextlib.nullcontext() if options.get("init") is None else common.parameters_on_meta():
        yield


def is_single_file(strategy: Any, path: Any) -> bool:
    """Whether rank zero finds a file of Lightning's own there. If it cannot look, the load will say why."""
    try:
        found = strategy.is_global_zero and location(path).is_file()
    except OSError:
        found = False
    return bool(strategy.broadcast(found))


def on_host(state: Any, *, keep: bool) -> Any:
    """`state` with each shard gathered into host memory, one at a time.

    Every rank calls this. Those without `keep` take part in the gathers, and get None in place of each tensor.
    """

    def whole(tensor: Tensor) -> Tensor | None:
        with torch.no_grad():
            value = sharded.full(tensor).detach()
        return value.to("cpu", copy=True) if keep else None

    return apply_to_collection(state, sharded.Shard, whole)


def as_extra(state: Any, *, keep: bool) -> dict[str, bytes]:
    """Hyperparameters and callbacks may hold any object, so this part is stored as Lightning itself stores it."""
    state, buffer = on_host(state, keep=keep), io.BytesIO()
    if keep:
        torch.save(state, buffer)
    return {_KEY: buffer.getvalue()}


def from_extra(extra: Any, weights_only: bool | None) -> dict[str, Any] | None:
    """What `as_extra` stored. As in Lightning, torch runs pickled code only if the user has asked for that."""
    if not isinstance(extra, dict) or _KEY not in extra:
        return None
    state: dict[str, Any] = torch.load(io.BytesIO(extra[_KEY]), map_location="cpu", weights_only=weights_only)
    return state
