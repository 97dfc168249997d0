"""What happens around the step of one of torch's optimizers. The shard's operators do the rest."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharded import trees
from sharded.coordinator import Coordinator, all_coordinators
from sharded.errors import ShardedError
from sharded.tensor import advice, versions
from sharded.tensor.parameter import PARAMETER_TYPES
from sharded.tensor.shard import Shard
from sharded.tensor.versions import Owner

_REPLACED = "sharded_replaced"
_OWNER = attrgetter("alias_state.owner")
# For each optimizer that has stepped: its number of shards when `_match_state_to_params` last ran.
_SHARD_COUNTS: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_ON_ALL_CORES: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # For the length of their step.


def note_replaced(param: Tensor, name: str) -> None:
    """`param` is no longer part of its model, so an optimizer that holds it would train nothing."""
    vars(param)[_REPLACED] = name


def stepped() -> list[Optimizer]:
    """The optimizers that have begun a step while there were shards."""
    return list(_SHARD_COUNTS)


@contextlib.contextmanager
def explaining_out_of_memory(optimizer: Optimizer) -> Iterator[None]:
    """Around a step that computes on plain tensors. An error in a shard's own operator is explained there."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        shards = [param for param in _parameters(optimizer.param_groups) if type(param) in PARAMETER_TYPES]
        for coordinator in _models_of(shards):
            coordinator.note_if_out_of_memory(error)
        raise


def before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the step's arguments, of which the first is the optimizer."""
    params = _parameters(optimizer.param_groups)
    shards = [param for param in params if type(param) in PARAMETER_TYPES]
    if len(shards) < len(params):
        _refuse_replaced(params)
    advice.before_step(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:  # Otherwise the backward has yet to run, so the gradients cannot be checked here.
        for coordinator in all_coordinators():
            for participant in list(coordinator.models.values()):
                participant.require_reduced(params)
    by_coordinator = _models_of(shards)
    with contextlib.ExitStack() as locks:  # No other thread's forward may begin between the meeting and the step.
        for coordinator, models in by_coordinator.items():
            locks.enter_context(coordinator.door.lock)
            models[0].versions.meet_for_step(models)
        versions.begin_step(optimizer, [model for models in by_coordinator.values() for model in models])
    _use_all_cores_if_offloaded(optimizer, by_coordinator)
    if _SHARD_COUNTS.setdefault(optimizer, 0) != len(shards):
        _SHARD_COUNTS[optimizer] = len(shards)
        _match_state_to_params(optimizer)
    if not shards or not callable(closure):
        return args, kwargs
    closure = _outside_the_step(optimizer, closure)
    return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": closure})


def after_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if optimizer in _ON_ALL_CORES:
        _ON_ALL_CORES.remove(optimizer)
        torch.set_num_threads(1)
    shards = [param for param in _parameters(optimizer.param_groups) if type(param) in PARAMETER_TYPES]
    advice.after_step(optimizer, args, kwargs)
    versions.end_step(optimizer, [model for models in _models_of(shards).values() for model in models])


def _refuse_replaced(params: list[Tensor]) -> None:
    for param in params:
        if name := vars(param).get(_REPLACED):
            raise ShardedError(
                f"This optimizer holds {name} as it was before wrapping. A tensor-parallel parameter is replaced when "
                "it is sharded, so make the optimizer after ShardedModule."
            )


def _models_of(shards: list[Shard]) -> dict[Coordinator, list[Owner]]:
    """In one order on all ranks, or those of overlapping groups would wait for each other in a circle."""
    owners = (reference() for reference in set(map(_OWNER, shards)) if reference is not None)
    models: list[Owner] = [model for model in owners if model is not None]
    found: dict[Coordinator, list[Owner]] = {}
    for model in sorted(models, key=attrgetter("versions.coordinator.world.ranks", "versions.name")):
        found.setdefault(model.versions.coordinator, []).append(model)
    return found


def _use_all_cores_if_offloaded(optimizer: Optimizer, by_coordinator: dict[Coordinator, list[Owner]]) -> None:
    """torchrun gives each rank one thread, which is right only while the device does the work."""
    for coordinator, models in by_coordinator.items():
        if torch.get_num_threads() == 1 and any(model.has_shards_on_host() for model in models):
            _ON_ALL_CORES.add(optimizer)
            torch.set_num_threads(coordinator.world.cores)


def _outside_the_step(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(closure, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        with versions.outside_the_step(optimizer):
            return closure(*args, **kwargs)

    return run


def _match_state_to_params(optimizer: Optimizer) -> None:
    """Cut state that was made before wrapping, and gather state whose parameter is whole again.

    Under offload the parameter has also changed its device, and the state follows it.
    """
    for group in optimizer.param_groups:
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for key, value in state.items():
                if isinstance(value, Shard) and not isinstance(param, Shard):
                    state[key] = value.full_tensor().to(param.device)
                elif key == "step" and isinstance(value, Tensor) and (group.get("fused") or group.get("capturable")):
                    state[key] = value.to(param.device)
                else:
                    state[key] = _cut_like(param, value)


def cut_loaded_state(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
    """Cut whole state into shards as it is loaded, before torch would move all of it to the device."""
    params = dict(zip(_parameters(loaded["param_groups"]), _parameters(optimizer.param_groups), strict=False))

    def cut(key: Any, state: Any) -> Any:
        return trees.map_leaves(state, Tensor, lambda value, _: _cut_like(params.get(key), value))

    return {**loaded, "state": {key: cut(key, state) for key, state in loaded["state"].items()}}


def _cut_like(param: Tensor | None, value: Any) -> Any:
    if isinstance(param, Shard) and type(value) is Tensor and value.dim() and value.shape == param.shape:
        return param.as_shard(value)
    return value


def _parameters(groups: list[dict[str, Any]]) -> list[Any]:
    return [param for group in groups for param in group["params"]]
