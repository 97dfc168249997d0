"""What happens before the step of any optimizer that holds shards. There is no optimizer wrapper."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.runtime import gradients
from sharded.tensor import Shard, ShardedParameter
from sharded.tensor.stepping import stand_in_for

if TYPE_CHECKING:
    from sharded.runtime.model import Model

# For each optimizer, how many shards it held when its state was last made to fit.
_FITTED: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def note_replaced(param: Tensor, name: str) -> None:
    """`param` is no longer part of its model, so an optimizer that holds it would train nothing."""
    vars(param)["sharded_replaced"] = name


@torch_internals.left_alone
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    shards = [param for param in params if type(param) is ShardedParameter]
    for param in params if len(shards) < len(params) else ():
        if name := vars(param).get("sharded_replaced"):
            raise ShardedError(
                f"This optimizer holds {name} as it was before wrapping. A tensor-parallel parameter is replaced when "
                "it is sharded, so make the optimizer after ShardedModule."
            )
    owners: Any = {reference() for reference in {param.cell.owner for param in shards} if reference is not None}
    models: list[Model] = sorted(owners - {None}, key=lambda model: model.id)
    # A closure runs its backward after this point.
    if not (kwargs.get("closure") or any(args[1:])):
        for model in (*models, *gradients.UNAVERAGED):
            _require_reduced(model, params)
    for engine in dict.fromkeys(model.engine for model in models):
        own = [model for model in models if model.engine is engine]
        engine.timeout = own[0].options.timeout
        engine.together("step", tuple(model.id for model in own), static=own[0].options.static)
    for model in models:
        model.steps += 1
        model.was_read = False  # That meeting stands for the one before a write.
        model.forget_wholes()
    if _FITTED.get(optimizer, 0) != len(shards):
        _FITTED[optimizer] = len(shards)
        _fit_state(optimizer)
    stand_in = stand_in_for(optimizer) if shards else None
    return None if stand_in is None else ((stand_in, *args[1:]), kwargs)


def _require_reduced(model: Model, params: list[Tensor]) -> None:
    if not model.unreduced and not model.put_off and not model.unaveraged:
        return
    held = set(map(id, params))
    for index in (*model.unreduced, *model.put_off):
        if id(param := model.params[index]) in held and param.grad is not None:
            param.grad.require_reduced("optimizer.step()")
    for index, (name, whole) in enumerate(model.blueprint.ignored.items()):
        if model.unaveraged >> index & 1 and id(whole) in held and whole.grad is not None:
            raise ShardedError(
                f"The gradient of {name} is still unreduced, so optimizer.step() cannot use it: its last backward ran "
                "under no_sync(). Run the last backward of each step outside no_sync()."
            )


def _fit_state(optimizer: Optimizer) -> None:
    """Cut state that was made before wrapping, and gather state whose parameter is whole again."""
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        state = optimizer.state.get(param, {})
        for key, value in state.items():
            whole_again = isinstance(value, Shard) and not isinstance(param, Shard)
            state[key] = value.full_tensor() if whole_again else _cut_like(param, value)


def _cut_like(param: Tensor, value: Any) -> Any:
    if isinstance(param, Shard) and type(value) is Tensor and value.dim() and value.shape == param.shape:
        return param.as_shard(value)
    return value


torch_internals.when_loading_optimizer_state(_cut_like)
register_optimizer_step_pre_hook(_before_step)
