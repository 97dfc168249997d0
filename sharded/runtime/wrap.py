"""Turning a plain model into a sharded one, and back."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.comm import in_bundles
from sharded.comm.world import hash_of
from sharded.errors import DesyncError, ShardedError
from sharded.layout import Cut, Part, UnitLayout
from sharded.runtime import attach, blanks, casting, optimizers, plain
from sharded.runtime.engine import Engine
from sharded.runtime.model import Blueprint, Model
from sharded.runtime.options import Options
from sharded.schedule import name_ranks
from sharded.tensor import Placement, ShardedParameter, Spec, Traits, restore_parameter, shard_parameter
from sharded.tensor.interchange import is_dtensor


@dataclass
class Request:
    """A checked request to wrap `module`."""

    module: nn.Module
    options: Options
    params: dict[str, nn.Parameter]  # Those to shard.
    ignored: dict[str, nn.Parameter]
    layouts: list[UnitLayout]
    compute_types: list[torch.dtype | None]
    input_types: dict[str, torch.dtype]  # By parameter: what the inputs of its layer are cast to.
    # The names of what is on the meta device. `wrap` replaces them with rank zero's, whose values count.
    blank: list[str] = field(default_factory=list)


def engine_of(module: nn.Module) -> Engine | None:
    model = attach.model_of(module)
    return None if model is None else model.engine


def wrap(request: Request, placement: Placement) -> Model:
    """Shard the parameters in place, with rank zero's values, or blank where it has none. All ranks call this."""
    module, options, device = request.module, request.options, placement.device
    engine: Engine = placement.referee  # type: ignore[assignment]
    engine.timeout = options.timeout
    engine.together("wrap")
    lineage = _require_same_model(engine, _outline(request))
    valueless = _agree_on_blanks(engine, request)
    # All ranks are here, so this is the time to connect.
    for members in (None, *placement.grid):
        engine.world.transport(device, engine.timeout, members)

    parallel = {at: (p.device_mesh, p.placements) for at, p in enumerate(request.params.values()) if is_dtensor(p)}  # type: ignore[attr-defined]
    params = _shard_all(request, engine, placement)
    received = [blanks.make_room(module, name, device) for name in sorted(valueless - request.params.keys())]
    _move_whole_tensors(module, list(request.ignored.values()), device)
    whole = list({id(t): t for t in (*module.buffers(), *request.ignored.values(), *received)}.values())
    plain.broadcast(engine, device, [t for t in whole if type(t) in (Tensor, nn.Parameter) and plain.is_dense(t)])

    tree = attach.Tree(module)
    blueprint = Blueprint(options, params, request.layouts, request.compute_types, request.ignored, tree, parallel)
    engine.wrapped += 1
    model = Model(blueprint, placement, engine.wrapped, lineage)
    tree.attach(model)
    for number, layout in enumerate(request.layouts):
        table: Any = attach.table_of(module.get_submodule(layout.anchor))
        table.units += (number,)
    by_name = dict(zip(request.params, params, strict=True)) | request.ignored
    casting.cast_inputs(module, {id(by_name[name]): kind for name, kind in request.input_types.items()})
    for unit in model.units:
        for rnn in unit.rnns:
            torch_internals.refresh_rnn_weights(rnn(), torch_internals.parameter_table(rnn()))
    return model


def _agree_on_blanks(engine: Engine, request: Request) -> set[str]:
    """Make rank zero's blanks the request's. Returns the names that are on the meta device on any rank."""
    answers = engine.exchange(request.blank)
    request.blank = answers[0]
    # By `id`, since ranks that answered alike share one list.
    names = {name for answer in {id(answer): answer for answer in answers}.values() for name in answer}
    for name in sorted(names.difference(request.blank)):
        if is_dtensor(request.params.get(name)):
            raise ShardedError(
                f"{name} is tensor-parallel, and on the meta device on some ranks, but rank 0 has the values of its "
                "own part only. Build it on the meta device on all ranks, and pass init=."
            )
    return names


def _shard_all(request: Request, engine: Engine, placement: Placement) -> list[ShardedParameter]:
    """A bundle at a time, so that each whole is freed as soon as it has been cut."""
    home = torch.device("cpu") if request.options.offload else placement.device
    names = {id(param): name for name, param in request.params.items()}
    shards: dict[int, ShardedParameter] = {}
    blank = set(request.blank)
    dense = {name: param for name, param in request.params.items() if not is_dtensor(param)}
    for bundle in in_bundles([param for name, param in dense.items() if name not in blank]):
        for param in bundle:
            if param.is_meta:
                blanks.make_blank(param, home, keep_strides=True)
        grads = {id(param): param.grad for param in bundle if param.grad is not None}
        plain.broadcast(engine, placement.device, bundle)
        plain.average(engine, placement.device, list(grads.values()))
        for param in bundle:
            spec = Spec(placement, Cut.of(param, placement.size), Traits(names[id(param)], request.options.static))
            shards[id(param)] = shard_parameter(param, spec.copy_rows(param, home), spec)  # type: ignore[arg-type]
            param.grad = grads.get(id(param))
    for name, param in request.params.items():
        if is_dtensor(param):
            shards[id(param)] = _shard_part(param, Traits(name, request.options.static), placement, home, name in blank)
        elif name in blank:
            spec = Spec(placement, Cut.of(param, placement.size), Traits(name, request.options.static))
            shards[id(param)] = shard_parameter(param, blanks.blank_rows(spec, param.dtype, home), spec)
    _replace(request.module, shards)
    return [shards[id(param)] for param in request.params.values()]


def _shard_part(param: Any, traits: Traits, placement: Placement, home: torch.device, blank: bool) -> ShardedParameter:
    """Cut a tensor-parallel parameter further. A `DTensor` cannot change its class, so this makes a new parameter."""
    engine: Any = placement.referee
    mesh, (how,) = param.device_mesh, param.placements
    local = param.detach().to_local().contiguous()
    part = Part(tuple(param.shape), how.dim, mesh.get_local_rank(), mesh.size()) if how.is_shard() else None
    spec = Spec(placement, Cut(tuple(local.shape), placement.size), traits._replace(part=part))
    optimizers.note_replaced(param, traits.name)
    if blank:
        return ShardedParameter(blanks.blank_rows(spec, param.dtype, home), spec, param.requires_grad)
    for members in (placement.holders, placement.grid.replicas) if part else (None,):
        plain.broadcast(engine, placement.device, [local], members)
    return ShardedParameter(spec.own(spec.cut.take(local, placement.rank), home), spec, param.requires_grad)


def _replace(module: nn.Module, params: Mapping[int, Any]) -> None:
    for owner in module.modules():
        table = torch_internals.parameter_table(owner)
        for key, param in list(table.items()):
            if id(param) in params:
                table[key] = params[id(param)]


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
        form = f", {tensor.placements}" if is_dtensor(tensor) else ", channels last" * Cut.of(tensor, 1).channels_last  # type: ignore[attr-defined]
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


def unwrap(model: Model, blank: Collection[Tensor] = ()) -> None:
    """Make the parameters and their gradients whole and plain again, and `blank` meta tensors. All ranks call this."""
    model.engine.together("sharded.unwrap", model.id)
    for param in model.params:
        if param.grad is not None:
            param.grad.require_reduced("unwrap")
    model.forget_wholes()
    for handle in model.hook_handles:
        handle.remove()
    parallel, valueless = {}, set(map(id, blank))
    for tensor in blank:
        if not isinstance(tensor, ShardedParameter):
            blanks.make_blank(tensor, "meta")
    for index, param in enumerate(model.params):
        spec, grad = param.spec, param.grad
        if id(param) in valueless:
            whole, whole_grad = torch.empty_strided(spec.shape, spec.strides, dtype=param.dtype, device="meta"), []
        else:
            # Clones, since a gathered buffer may have padding, and belongs to the pool.
            whole, *whole_grad = [
                model.placement.gather(one.local, spec).clone().to(model.placement.device)
                for one in (param, grad)
                if one is not None
            ]
        param.cell.owner = None
        if index in model.blueprint.parallel:
            whole, *whole_grad = [
                model.as_used(index, spec.part.take(t).clone() if spec.part else t) for t in (whole, *whole_grad)
            ]
            param = parallel[id(model.params[index])] = nn.Parameter(whole, param.requires_grad)  # type: ignore[assignment]
        else:
            restore_parameter(param, whole)
        param.grad = whole_grad[0] if whole_grad else None
    for _, module in model.tree.alive() if parallel else ():
        _replace(module, parallel)
    model.tree.detach()
    del model.engine.models[model.id]
    model.problem = (
        "This model has been unwrapped. Use the module that sharded.unwrap returned, and run its forward again."
    )
