"""Turning a sharded model into a plain one again."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, nn

from sharded.functions.lookup import plain_module, state_of
from sharded.module import meta_tensors
from sharded.module.wrapping import replace_parameters
from sharded.recompute import undo_recompute
from sharded.runtime import Model, attach
from sharded.runtime.long_context import chunking, offloading
from sharded.tensor import ShardedParameter, extensions, packed, restore_parameter


def unwrap(model: nn.Module) -> nn.Module:
    """The plain module again, whole on every rank and with no hook left. Every rank must call this.

    Example:
        module = sharded.unwrap(model)
    """
    module = plain_module(model, "unwrap")
    make_plain(state_of(model, "unwrap"))
    for inner in getattr(model, "_recomputed", ()):
        undo_recompute(inner)
    return module


def make_plain(model: Model, to_meta: Collection[Tensor] = ()) -> None:
    """Make the parameters and their gradients whole and plain again. All ranks call this.

    The tensors in `to_meta` are not gathered, but put on the meta device.
    """
    model.coordinator.together("sharded.unwrap", model.id)
    for param in model.params:
        if param.grad is not None:
            param.grad.require_reduced("unwrap")
    model.retire(
        "This model has been unwrapped. Use the module that sharded.unwrap returned, and run its forward again."
    )
    dtensors, to_meta_ids = {}, set(map(id, to_meta))
    for tensor in to_meta:
        if not isinstance(tensor, ShardedParameter):
            meta_tensors.make_uninitialized(tensor, "meta")
    for index, param in enumerate(model.params):
        spec, grad = param.spec, param.grad
        if id(param) in to_meta_ids:
            whole, whole_grad = torch.empty_strided(spec.shape, spec.strides, dtype=param.dtype, device="meta"), []
        else:
            # Clones, since a gathered buffer may have padding.
            shards = [one for one in (param, grad) if one is not None]
            whole, *whole_grad = [model.coordinator.run(spec.gather(one.local)).clone() for one in shards]
        if index in model.blueprint.parallel:
            whole, *whole_grad = [
                model.as_used(index, spec.part.take(t).clone() if spec.part else t) for t in (whole, *whole_grad)
            ]
            param = nn.Parameter(whole, param.requires_grad)  # type: ignore[assignment]
            dtensors[id(model.params[index])] = param
        else:
            restore_parameter(param, whole)
        param.grad = whole_grad[0] if whole_grad else None
        extensions.put_together(param)
    for module in model.tree.alive().values():
        if dtensors:
            replace_parameters(module, dtensors)
        if attach.table_of(module) is not None:
            remove_hooks(module)
        packed.put_together(module)


def remove_hooks(module: nn.Module) -> None:
    """Take all that wrapping has put on this one module off it."""
    chunking.uninstall(module)
    offloading.uninstall(module)
    attach.detach(module)
