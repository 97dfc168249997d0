"""What a rank's memory holds, by the kinds that `sharded plan` forecasts. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, cast

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from sharded import trees
from sharded.layout import format_bytes
from sharded.runtime.host_memory import HOST_MEMORY
from sharded.runtime.state import ModelState
from sharded.tensor import Shard, optimizers, packed

LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "gathered": "gathered",
    "activations": "activations",
    "node_cache": "node_cache",
    "other_models": "other wrapped models",
    "cached": "cached by torch, unused",
    "outside": "outside torch's allocator",
    "free": "free",
    "offloaded": "offloaded to the host",
}
_SHOWN_IF_ANY = ("node_cache", "other_models", "offloaded")


def usage(device: torch.device) -> dict[str, int]:
    """The bytes in use now and at their peak, and how often the allocator had to empty its cache and try again.

    A CPU has no allocator to ask, so there all of the process's resident memory counts.
    """
    if device.type == "cpu":
        resident = psutil.Process().memory_info().rss
        return {"allocated": resident, "reserved": resident, "peak": resident, "allocator_retries": 0}
    stats = torch.accelerator.memory_stats(device.index)
    return {
        "allocated": stats.get("allocated_bytes.all.current", 0),
        "reserved": stats.get("reserved_bytes.all.current", 0),
        "peak": stats.get("allocated_bytes.all.peak", 0),
        "allocator_retries": stats.get("num_alloc_retries", 0),
    }


def split(model: ModelState, optimizer: Optimizer | None = None) -> dict[str, int]:
    """The bytes of each kind in `LABELS`, now. All but "offloaded" add up to the device's capacity.

    Optimizers that have stepped are known without being passed. "activations" is whatever else torch has allocated.
    """
    device, coordinator = model.placement.device, model.coordinator
    known = {*optimizers.stepped(), *([] if optimizer is None else [optimizer])}
    sizes, seen = dict.fromkeys(LABELS, 0), set[int]()
    others = [cast(ModelState, other) for other in list(coordinator.models.values()) if other is not cast(Any, model)]
    for one in model, *others:
        for kind, tensors in _held_by(one, known).items():
            for tensor in _plain(tensors):
                if id(tensor) in seen:
                    continue
                seen.add(id(tensor))
                if tensor.device.type == device.type:
                    sizes[kind if one is model else "other_models"] += tensor.nbytes
                elif tensor.is_cpu:
                    sizes["offloaded"] += tensor.nbytes
    if model.placement.size > 1:
        sizes["gathered"] += coordinator.in_flight.gathered_bytes()
    sizes["offloaded"] += HOST_MEMORY.held
    used = usage(device)
    sizes["activations"] = max(0, used["allocated"] - (sum(sizes.values()) - sizes["offloaded"]))
    sizes["cached"] = used["reserved"] - used["allocated"]
    if device.type == "cpu":
        host = psutil.virtual_memory()
        sizes["free"], capacity = host.available, host.total
    else:
        sizes["free"], capacity = torch.accelerator.get_memory_info(device.index)
    sizes["outside"] = max(0, capacity - sizes["free"] - used["reserved"])
    return sizes


def note_if_fullest(model: ModelState) -> None:
    """After a training forward. The split takes a look at each tensor, so it is made only at a new high."""
    if (allocated := usage(model.placement.device)["allocated"]) > model.progress.most_allocated:
        model.progress.fullest, model.progress.most_allocated = split(model), allocated


def rows(*splits: dict[str, int]) -> list[tuple[str, ...]]:
    """For a table with a column for each split: each kind's label and sizes."""
    kinds = [kind for kind in LABELS if kind not in _SHOWN_IF_ANY or any(sizes[kind] for sizes in splits)]
    return [(LABELS[kind], *(format_bytes(sizes[kind]) for sizes in splits)) for kind in kinds]


def unreduced_sums(model: ModelState) -> list[Tensor]:
    """The whole gradients that backwards under `no_sync` have added up."""
    gradients = [param.gradient for param in model.params if param.gradient is not None]
    return [total for gradient in gradients if (total := gradient.alias_state.unreduced) is not None]


def computes_in_full_precision(model: ModelState) -> bool:
    """Whether most of the model does, so that `param_dtype=` would halve its traffic."""
    sizes = [
        (dtype, param.numel())
        for unit in model.units
        for dtype, param in zip(unit.compute_types, unit.params, strict=True)
    ]
    wide = sum(size for dtype, size in sizes if dtype.is_floating_point and dtype.itemsize > 2)
    return 2 * wide > sum(size for _, size in sizes)


def is_recomputed(model: ModelState) -> bool:
    """Whether some module is, by this library or by transformers. A call of torch's `checkpoint` cannot be seen."""
    return any(
        getattr(vars(module).get("forward"), "runs_again", False) or vars(module).get("gradient_checkpointing") is True
        for module in model.tree.alive().values()
    )


def _held_by(model: ModelState, known: Iterable[Optimizer]) -> dict[str, list[Any]]:
    params = [*model.params, *model.ignored]
    root, ids = model.tree.alive().get(""), set(map(id, params))
    gradients = [*(param.gradient for param in model.params), *model.versions.dropped_gradients()]
    states = [state for one in known for param, state in list(one.state.items()) if id(param) in ids]
    return {
        "weights": [*params, *(() if root is None else root.buffers())],
        "gradients": [
            *gradients,
            *unreduced_sums(model),
            *(param.grad for param in model.ignored),
            *model.gradients.held(),
        ],
        "optimizer": [tensor for tensor in trees.leaves(states, Tensor) if tensor.dim()],
        "gathered": [one for whole in model.wholes.held() for one in whole.tensors],
        "node_cache": [] if model.node_cache is None else model.node_cache.tensors(),
    }


def _plain(tensors: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that hold the memory: a shard's rows, and the parts of a subclass such as 8-bit optimizer state."""
    for tensor in tensors:
        if isinstance(tensor, Shard):
            yield from _plain([tensor.local])
        elif tensor is not None and packed.is_composite(tensor):
            yield from _plain(packed.inner_tensors(tensor).values())
        elif tensor is not None and tensor.layout is torch.strided:
            yield tensor
