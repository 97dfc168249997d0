"""Turning a plain model into a sharded one, and back."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.comm import in_bundles
from sharded.comm.world import hash_of
from sharded.errors import DesyncError
from sharded.layout import Cut, UnitLayout
from sharded.runtime import attach, plain
from sharded.runtime.engine import Engine
from sharded.runtime.model import Blueprint, Model
from sharded.runtime.options import Options
from sharded.schedule import name_ranks
from sharded.tensor import Placement, ShardedParameter, Spec, restore_parameter, shard_parameter


@dataclass
class Request:
    """A checked request to wrap `module`."""

    module: nn.Module
    options: Options
    params: dict[str, nn.Parameter]  # Those to shard.
    ignored: dict[str, nn.Parameter]
    layouts: list[UnitLayout]
    compute_types: list[torch.dtype | None]


def engine_of(module: nn.Module) -> Engine | None:
    model = attach.model_of(module)
    return None if model is None else model.engine


def wrap(request: Request, engine: Engine, device: torch.device) -> Model:
    """Shard the parameters in place, with rank zero's values. All ranks call this."""
    module, options = request.module, request.options
    engine.timeout = options.timeout
    engine.together("wrap")
    lineage = _require_same_model(engine, _outline(request))
    placement = engine.placement(device)
    _ = placement.exchange  # All ranks are here, so this is the time to connect.

    params = _shard_all(request, engine, placement)
    _move_whole_tensors(module, list(request.ignored.values()), device)
    whole = [*module.buffers(), *request.ignored.values()]
    plain.broadcast(engine, device, [t for t in whole if type(t) in (Tensor, nn.Parameter) and plain.is_dense(t)])

    tree = attach.Tree(module)
    blueprint = Blueprint(options, params, request.layouts, request.compute_types, request.ignored, tree)
    engine.wrapped += 1
    model = Model(blueprint, placement, engine.wrapped, lineage)
    tree.attach(model)
    for number, layout in enumerate(request.layouts):
        table: Any = attach.table_of(module.get_submodule(layout.anchor))
        table.units += (number,)
    for unit in model.units:
        for rnn in unit.rnns:
            torch_internals.refresh_rnn_weights(rnn(), torch_internals.parameter_table(rnn()))
    return model


def _shard_all(request: Request, engine: Engine, placement: Placement) -> list[ShardedParameter]:
    """A bundle at a time, so that each whole is freed as soon as it has been cut."""
    names = {id(param): name for name, param in request.params.items()}
    params: Any = list(request.params.values())
    for bundle in in_bundles(params):
        grads = {id(param): param.grad for param in bundle if param.grad is not None}
        plain.broadcast(engine, placement.device, bundle)
        plain.average(engine, placement.device, list(grads.values()))
        for param in bundle:
            spec = Spec(placement, Cut.of(param, placement.size), names[id(param)], request.options.static)
            shard_parameter(param, spec.copy_rows(param, placement.device), spec).grad = grads.get(id(param))  # type: ignore[arg-type]
    return params  # type: ignore[no-any-return]


def _move_whole_tensors(module: nn.Module, ignored: Sequence[nn.Parameter], device: torch.device) -> None:
    moved: dict[int, Tensor] = {}
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.device != device:
                setattr(owner, name, moved.setdefault(id(buffer), buffer.to(device)))
    for param in ignored:
        if param.device != device:
            param.data = param.to(device).data


def _outline(request: Request) -> dict[str, str]:
    """What must be the same on all ranks."""

    def describe(tensor: Tensor) -> str:
        form = ", channels last" * Cut.of(tensor, 1).channels_last
        return f"{list(tensor.shape)} {tensor.dtype}{form}"

    outline = {name: describe(buffer) for name, buffer in request.module.named_buffers()}
    outline |= {name: f"{describe(param)}, ignored" for name, param in request.ignored.items()}
    params = list(request.params.items())
    for layout in request.layouts:
        for index in layout.members:
            name, param = params[index]
            compute = f", computed in {request.compute_types[index]}" * bool(request.compute_types[index])
            gradient = ", with a gradient" * (param.grad is not None)
            outline[name] = f"{describe(param)}{compute}{gradient} (number {index}, in unit {layout.name})"
    return outline | {f"{key}=": str(value) for key, value in vars(request.options).items() if key != "timeout"}


def _require_same_model(engine: Engine, outline: dict[str, str]) -> str:
    """Returns a name for the model that all ranks share, and no other job does."""
    answers = engine.exchange((hash_of(list(outline.items())), os.urandom(8).hex() if engine.rank == 0 else ""))
    others = [rank for rank, answer in enumerate(answers) if answer[0] != answers[0][0]]
    if not others:
        return str(answers[0][1])
    outlines = engine.exchange(outline if engine.rank in (0, others[0]) else None)
    first, other = outlines[0], outlines[others[0]]
    names = [name for name in (*first, *other) if (name in first) != (name in other)]
    name = next(iter(names or [name for name in first if first[name] != other[name]]), "the order of the buffers")
    raise DesyncError(
        f"The model on {name_ranks(others)} differs from rank 0's: {name} is {first.get(name, 'missing')} on rank 0, "
        f"but {other.get(name, 'missing')} on rank {others[0]}. Build and wrap the same model on every rank."
    )


def unwrap(model: Model) -> None:
    """Make the parameters and their gradients whole and plain again. All ranks call this."""
    model.engine.together("sharded.unwrap", model.id)
    for param in model.params:
        if param.grad is not None:
            param.grad.require_reduced("unwrap")
    model.forget_wholes()
    for handle in model.hook_handles:
        handle.remove()
    for param in model.params:
        cut, grad = param.spec.cut, param.grad
        whole = model.placement.gather(param.local, cut)
        whole_grad = None if grad is None else model.placement.gather(grad.local, cut)
        param.cell.owner = None
        # Clones, since a gathered buffer may have padding, and belongs to the pool.
        restore_parameter(param, whole.clone())
        param.grad = None if whole_grad is None else whole_grad.clone()
    model.tree.detach()
    del model.engine.models[model.id]
    model.problem = (
        "This model has been unwrapped. Use the module that sharded.unwrap returned, and run its forward again."
    )
