"""Turning a plain model into a sharded one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.comm import only
from sharded.coordinator import Coordinator, collectives, require_same
from sharded.errors import ShardedError
from sharded.layout import Cut, Part, UnitLayout
from sharded.module import meta_tensors
from sharded.runtime import Blueprint, Model, Options, attach, experts
from sharded.runtime.long_context import chunking, offloading, parallel
from sharded.runtime.tree import Tree
from sharded.tensor import ParamInfo, Placement, ShardedParameter, Spec, adopting, optimizers, packed, shard_parameter
from sharded.tensor.extensions import cut_for
from sharded.tensor.interchange import is_dtensor

_OWN_TO_EACH_RANK = ("timeout", "activation_budget")


@dataclass
class WrapConfig:
    """How `module` is to be wrapped. The arguments have been checked."""

    module: nn.Module
    options: Options
    params: dict[str, nn.Parameter]  # Those to shard.
    ignored: dict[str, nn.Parameter]
    layouts: list[UnitLayout]
    compute_types: list[torch.dtype | None]
    input_types: dict[str, torch.dtype]  # By a parameter's name: the type that its layer's inputs are cast to.
    # The tensors that are on the meta device. `wrap` replaces this list with rank zero's, since the model starts from
    # rank zero's values.
    meta_names: list[str] = field(default_factory=list)
    experts: list[nn.Module] = field(default_factory=list)
    earlier: list[Model] = field(default_factory=list)  # Wrapped models inside `module`, which this one takes over.


def wrap(config: WrapConfig, placement: Placement) -> Model:
    """Shard the parameters in place, with rank zero's values. All ranks call this.

    A tensor that is on the meta device on rank zero gets uninitialized memory, for `init=` to fill.
    """
    module, options, device = config.module, config.options, placement.device
    coordinator = placement.coordinator
    parallel.check(module, options.context_parallel, coordinator.size)
    coordinator.timeout = options.timeout
    coordinator.together("wrap")
    unique_name = require_same(coordinator, _fingerprint(config), "Build and wrap the same model on every rank.")
    meta_on_any_rank = _agree_on_meta_names(coordinator, config)
    # Making a transport needs all of its ranks, which are known to be together at this point.
    for members in (None, *placement.grid):
        coordinator.world.transport(device, coordinator.timeout, members)
    coordinator.world.route(device, coordinator.timeout, placement.holders)

    tensor_parallel = {
        index: (param.device_mesh, param.placements)  # type: ignore[attr-defined]
        for index, param in enumerate(config.params.values())
        if is_dtensor(param)
    }
    for earlier in config.earlier:
        tensor_parallel |= _take_over(earlier, config)
    params, former = _shard_all(config, placement)
    received = [
        meta_tensors.materialize(module, name, device) for name in sorted(meta_on_any_rank - config.params.keys())
    ]
    collectives.move_whole_tensors(module, list(config.ignored.values()), device)
    own_buffers = [one for inner in module.modules() if attach.table_of(inner) is None for one in inner.buffers(False)]
    packings = (vars(param).get(packed.PACKING) for param in params)
    own_buffers += [constant for packing in filter(None, packings) for constant in packing.constants()]
    whole = list({id(t): t for t in (*own_buffers, *config.ignored.values(), *received)}.values())
    collectives.broadcast(
        coordinator, device, [t for t in whole if type(t) in (Tensor, nn.Parameter) and collectives.can_broadcast(t)]
    )

    for inner in config.experts:
        experts.install(inner)
    tree = Tree(module)
    blueprint = Blueprint(options, params, config.layouts, config.compute_types, config.ignored, tree, tensor_parallel)
    coordinator.wrapped += 1
    model = Model(blueprint, placement, coordinator.wrapped, unique_name)
    model.watch_former_memory(former)
    _connect(model, bool(config.experts))
    by_name = dict(zip(config.params, params, strict=True)) | config.ignored
    attach.attach(model, {id(by_name[name]): kind for name, kind in config.input_types.items()})
    parallel.install(module, model)
    return model


def _connect(model: Model, has_experts: bool) -> None:
    """Make the model's other transports now, and have them take their memory before activations fill the device."""
    placement, route = model.placement, model.placement.route
    if model.node_cache is not None:
        placement.transport(route.neighbours)
    if model.node_cache is not None or any(unit.reduces_narrow for unit in model.units):
        for members in route.hops or ():
            placement.transport(members)
    for members in [placement.holders] * has_experts + model.all_to_all_groups():
        model.coordinator.run(only(placement.transport(members).connect_all_to_all()))


def _agree_on_meta_names(coordinator: Coordinator, config: WrapConfig) -> set[str]:
    """Set `config.meta_names` to rank zero's. Returns the names that are on the meta device on any rank."""
    answers = coordinator.exchange(config.meta_names)
    config.meta_names = answers[0]
    # Ranks that gave the same answer share one list object, so going by `id` reads each distinct answer once.
    names = {name for answer in {id(answer): answer for answer in answers}.values() for name in answer}
    for name in sorted(names.difference(config.meta_names)):
        if is_dtensor(config.params.get(name)):
            raise ShardedError(
                f"{name} is tensor-parallel, and on the meta device on some ranks, but rank 0 has the values of its "
                "own part only. Build it on the meta device on all ranks, and pass init=."
            )
    return names


def _take_over(earlier: Model, config: WrapConfig) -> dict[int, Any]:
    """End a wrapped model, but leave its shards as they are. Returns the tensor-parallel ones, by new position."""
    positions = {id(param): at for at, param in enumerate(config.params.values())}
    held = {id(earlier.params[index]): how for index, how in earlier.blueprint.parallel.items()}
    earlier.retire("This model has been wrapped again. Run its forward again.")
    for module in earlier.tree.alive().values():
        if (table := attach.table_of(module)) is not None and table.model is earlier:
            chunking.uninstall(module)
            offloading.uninstall(module)
            attach.detach(module)
    return {positions[key]: how for key, how in held.items() if key in positions}


def _shard_all(config: WrapConfig, placement: Placement) -> tuple[list[Any], list[adopting.FormerMemory]]:
    """Broadcast and cut the parameters a few at a time, so that each whole is freed as soon as it has been cut."""
    shard_device = torch.device("cpu") if config.options.offload else placement.device
    infos = {id(param): ParamInfo(name, config.options.static) for name, param in config.params.items()}
    shards: dict[int, ShardedParameter] = {}
    on_meta, former = set(config.meta_names), []
    dense = {name: param for name, param in config.params.items() if not is_dtensor(param)}
    for bucket in collectives.in_buckets([param for name, param in dense.items() if name not in on_meta]):
        for param in bucket:
            if param.is_meta:
                meta_tensors.make_uninitialized(param, shard_device, keep_strides=True)
        former += adopting.shard_together(bucket, infos, placement, shard_device)
    for name, param in config.params.items():
        if is_dtensor(param):
            shards[id(param)] = _shard_part(
                param, ParamInfo(name, config.options.static), placement, shard_device, name in on_meta
            )
        elif name in on_meta:
            spec = Spec(placement, cut_for(param, placement.size), ParamInfo(name, config.options.static))
            shards[id(param)] = shard_parameter(
                param, meta_tensors.uninitialized_rows(spec, param.dtype, shard_device), spec
            )
    replace_parameters(config.module, shards)
    return [shards.get(id(param), param) for param in config.params.values()], former


def _shard_part(
    param: Any, info: ParamInfo, placement: Placement, shard_device: torch.device, on_meta: bool
) -> ShardedParameter:
    """Cut a tensor-parallel parameter further. A `DTensor` cannot change its class, so this makes a new parameter."""
    coordinator = placement.coordinator
    mesh, (how,) = param.device_mesh, param.placements
    local = param.detach().to_local().contiguous()
    part = Part(tuple(param.shape), how.dim, mesh.get_local_rank(), mesh.size()) if how.is_shard() else None
    cut = part.cut(placement.size) if part else Cut.of(local, placement.size)
    spec = Spec(placement, cut, info._replace(part=part))
    optimizers.note_replaced(param, info.name)
    if on_meta:
        return ShardedParameter(
            meta_tensors.uninitialized_rows(spec, param.dtype, shard_device), spec, param.requires_grad
        )
    for members in (placement.holders, placement.grid.replicas) if part else (None,):
        collectives.broadcast(coordinator, placement.device, [local], members)
    return ShardedParameter(
        spec.copy_to_local(spec.cut.take(local, placement.rank), shard_device), spec, param.requires_grad
    )


def replace_parameters(module: nn.Module, params: Mapping[int, Any]) -> None:
    for owner in module.modules():
        table = torch_internals.parameter_table(owner)
        for key, param in list(table.items()):
            if id(param) in params:
                table[key] = params[id(param)]


def _fingerprint(config: WrapConfig) -> dict[str, str]:
    """A description of each tensor and option that must be the same on all ranks."""

    def describe(tensor: Any) -> str:
        form = f", {tensor.placements}" if is_dtensor(tensor) else ", channels last" * Cut.of(tensor, 1).channels_last
        return f"{list(tensor.shape)} {tensor.dtype}{form}"

    fingerprint = {name: describe(buffer) for name, buffer in config.module.named_buffers()}
    fingerprint |= {name: f"{describe(param)}, ignored" for name, param in config.ignored.items()}
    params = list(config.params.items())
    for layout in config.layouts:
        for index in layout.members:
            name, param = params[index]
            compute = f", computed in {config.compute_types[index]}" * bool(config.compute_types[index])
            gradient = ", with a gradient" * (param.grad is not None)
            fingerprint[name] = f"{describe(param)}{compute}{gradient} (number {index}, in unit {layout.name})"
    chosen = set(map(id, config.experts))
    fingerprint["experts="] = str([name for name, inner in config.module.named_modules() if id(inner) in chosen])
    return fingerprint | {
        f"{key}=": str(value) for key, value in vars(config.options).items() if key not in _OWN_TO_EACH_RANK
    }
