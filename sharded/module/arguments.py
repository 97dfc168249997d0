"""Checking the wrapper's arguments, before anything is changed or sent."""

from __future__ import annotations

import gc
import itertools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sharded import optional, torch_internals
from sharded.comm.launch import device_for, init
from sharded.coordinator import coordinator_for
from sharded.errors import ShardedError
from sharded.layout import Selector, UnitLayout, find_units, has_forward, select_modules, select_names
from sharded.module import meshes, meta_tensors
from sharded.module.wrapping import WrapConfig
from sharded.recompute import is_recomputed
from sharded.runtime import Model, Options, adapters, casting, model_of
from sharded.runtime.experts import CONVENTION, is_from_transformers, misfit
from sharded.runtime.long_context import chunking
from sharded.tensor import ActsAsWhole, Placement, Shard, extensions, packed
from sharded.tensor.interchange import is_dtensor

ParamDtype = torch.dtype | Callable[[str], torch.dtype | None] | None


def check(
    module: nn.Module,
    options: Options,
    units: Selector | None,
    ignore: Selector | None,
    param_dtype: ParamDtype,
    experts: bool | Selector | None = None,
    ranks: Collection[int] | None = None,
) -> WrapConfig:
    """`ranks` are those that are to share the model. Parts of it that are sharded over other ranks stay as they are."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"ShardedModule wraps a torch.nn.Module, not a {type(module).__name__}. Pass the model itself.")
    apart = _models_on_other_ranks(module, ranks)
    earlier = _models_to_take_over(module, apart)
    names = set() if ignore is None or ignore in ([], ()) else select_names(module, ignore, "ignore")
    theirs = {id(param) for model in apart for param in (*model.params, *model.ignored)}
    own = {name: param for name, param in module.named_parameters() if id(param) not in theirs}
    params = {name: param for name, param in own.items() if name not in names}
    ignored = {name: param for name, param in own.items() if name in names}
    _require_shardable(module, params)
    _require_no_shared_memory(module, params)
    chosen = None if units is None else select_modules(module, units, "units")
    if chosen == []:
        raise ValueError("units= is empty, so it matches nothing. Pass classes, modules or name globs, or None.")
    with_experts = _modules_of_experts(module, experts, params)
    layouts = find_units(module, list(params.values()), chosen, with_experts)
    types = _compute_types(module, params, param_dtype)
    inputs = {name: kind or params[name].dtype for name, kind in types.items()} if options.cast_inputs else {}
    if inputs:
        inputs |= _input_types_of_ignored(module, ignored)
    config = WrapConfig(module, options, params, ignored, layouts, [types.get(name) for name in params], inputs)
    config.experts = with_experts
    _require_units_fit_budget(config)
    if options.chunk_tokens is not None:
        chunking.require_something_to_chunk(module)
    config.meta_names, config.earlier = meta_tensors.names_on_meta(module), earlier
    for name in (name for name, param in ignored.items() if isinstance(param, Shard)):
        raise ValueError(
            f"{name} is a shard already, so ignore= cannot leave it whole. Call sharded.unwrap(model) first."
        )
    return config


def _modules_of_experts(module: nn.Module, experts: Any, params: dict[str, nn.Parameter]) -> list[nn.Module]:
    if experts is None or experts is False:
        return []
    if experts is True and not any(is_from_transformers(*named) for named in module.named_modules()):
        raise ValueError(
            f"experts=True finds none of transformers' modules of stacked experts. Pass a selector. {CONVENTION}"
        )
    chosen = select_modules(module, is_from_transformers if experts is True else experts, "experts")
    holders = Counter(id(param) for inner in module.modules() for param in inner.parameters(recurse=False))
    shardable, names = set(map(id, params.values())), {id(inner): name for name, inner in module.named_modules()}
    for inner in chosen:
        problem = misfit(inner)
        if any(holders[id(one)] > 1 or id(one) not in shardable or is_dtensor(one) for one in inner.parameters()):
            problem = problem or "a parameter of it is tied to another module, ignored, or tensor-parallel"
        if is_recomputed(inner):
            problem = problem or "it is recomputed already, which only recompute= may ask for"
        if problem is not None:
            raise ValueError(f"experts= cannot take {names[id(inner)] or 'the model'}: {problem}. {CONVENTION}")
    return chosen


def _compute_types(module: nn.Module, params: dict[str, nn.Parameter], param_dtype: ParamDtype) -> dict[str, Any]:
    """For the parameters that take part in mixed precision, the compute type, or None for their own."""
    if param_dtype is None:
        return {}
    # A normalization kernel needs its weights in the type of its running statistics, which are not cast. It takes its
    # input in either type, so such a layer is left out of mixed precision.
    with_statistics = [inner for inner in module.modules() if getattr(inner, "track_running_stats", False)]
    exempt = {id(param) for inner in with_statistics for param in inner.parameters(recurse=False)}
    types = {}
    for name, param in params.items():
        kind = param_dtype(name) if callable(param_dtype) else param_dtype
        require_float("param_dtype", kind)
        if param.is_floating_point() and id(param) not in exempt and not packed.is_part(param):
            types[name] = kind
    return dict(
        zip(types, casting.without_declared(module, [params[name] for name in types], [*types.values()]), strict=True)
    )


def _input_types_of_ignored(module: nn.Module, ignored: dict[str, nn.Parameter]) -> dict[str, torch.dtype]:
    """The type to which the inputs of each ignored parameter's layer are cast.

    An ignored parameter keeps its own type, so its layer needs inputs of that type. Quantized layers take inputs of any
    type, and are left out.
    """
    types = {}
    for name, param in ignored.items():
        layer = module.get_submodule(name.rpartition(".")[0])
        if all(one.is_floating_point() and one.element_size() > 1 for one in layer.parameters(recurse=False)):
            types[name] = param.dtype
    return types


def _require_units_fit_budget(config: WrapConfig) -> None:
    budget, params = config.options.memory_budget, list(config.params.values())
    sizes = [
        0
        if packed.is_quantized(param)
        else param.numel() * (kind or param.dtype).itemsize  # Its parts are yet to come.
        for param, kind in zip(params, config.compute_types, strict=True)
    ]
    largest, name = max(
        ((sum(sizes[i] for i in unit.members), unit.name) for unit in _gathered(config)), default=(0, "")
    )
    if budget is not None and budget < largest:
        raise ValueError(
            f"memory_budget={budget} cannot hold the unit {name}. Pass at least {largest} bytes, smaller units, "
            "or None to keep no more than stage 3 must."
        )


def _gathered(config: WrapConfig) -> list[UnitLayout]:
    experts = set(map(id, config.experts))
    return [unit for unit in config.layouts if id(config.module.get_submodule(unit.anchor)) not in experts]


def require_float(argument: str, kind: object) -> None:
    if kind is not None and not (isinstance(kind, torch.dtype) and kind.is_floating_point):
        raise TypeError(f"{argument}= gave {kind!r}. Pass a floating-point type such as torch.bfloat16, or None.")


def _models_on_other_ranks(module: nn.Module, ranks: Collection[int] | None) -> list[Model]:
    """Such as experts that the user has split, whose weights differ from rank to rank."""
    found = dict.fromkeys(filter(None, map(model_of, module.modules()))) if ranks is not None else {}
    found = {one: None for one in found if not one.blueprint.parallel}
    return [one for one in found if one is not model_of(module) and {*one.coordinator.world.ranks} != {*(ranks or ())}]


def ranks_of(group: Any, mesh: Any) -> list[int] | None:
    """None if they are yet to be known, or the arguments are wrong."""
    if isinstance(mesh, dist.DeviceMesh):
        with torch_internals.without_fake_tensors():
            return mesh.mesh.flatten().tolist()
    group = dist.group.WORLD if group is None else group
    return dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else None


def _models_to_take_over(module: nn.Module, apart: list[Model]) -> list[Model]:
    """The wrapped models that are inside `module` with all their parts."""
    modules = {name: inner for name, inner in module.named_modules() if model_of(inner) not in apart}
    found = dict.fromkeys(filter(None, map(model_of, modules.values())))
    inside = set(map(id, modules.values()))
    if any(id(model.tree.alive().get("")) not in inside for model in found):
        gc.collect()  # A copy of one part, as PEFT makes, is a model whose other modules are garbage.
    earlier = [model for model in found if _is_inside(model, inside)]
    for name, inner in modules.items():
        if optional.is_subclass(type(inner), "torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel"):
            raise ValueError(
                f"{name or 'The module'} is sharded already, by fully_shard or FSDP. Remove those calls, and pass the "
                "plain module. units= takes the modules that they were called on."
            )
        shards = [
            p for p in inner.parameters(recurse=False) if isinstance(p, Shard) and p.owner() not in (None, *earlier)
        ]
        if shards or model_of(inner) not in (None, *earlier):
            what = f"{name!r}" if name else "This module"
            holding = f" (it holds the shard {shards[0].spec.name})" if shards else ""
            raise ValueError(
                f"{what} is already wrapped{holding}. Wrap the outermost module once, and pass units= to choose its "
                "parts; or call sharded.unwrap(model) first."
            )
        scripted = isinstance(inner, torch.jit.ScriptModule) and (not name or any(True for _ in inner.parameters()))
        if scripted or isinstance(inner, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            raise ValueError(
                f"{name or 'The module'} is already wrapped in a {type(inner).__name__}. Pass the plain module instead."
            )
    return earlier


def _is_inside(model: Model, modules: set[int]) -> bool:
    alive = model.tree.alive()
    return id(alive[""]) in modules if "" in alive else modules.issuperset(map(id, alive.values()))


def _require_shardable(module: nn.Module, params: dict[str, nn.Parameter]) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ShardedError(
                f"{name} belongs to a lazy module, and has no shape yet. Run one forward before wrapping."
            )
        known = type(tensor) in (torch.Tensor, nn.Parameter, torch_internals.FakeTensor)
        if tensor.is_meta and name not in params and not (known and tensor.layout is torch.strided):
            raise ShardedError(
                f"{name} is a {type(tensor).__name__} on the meta device, which init= cannot fill. "
                "Give it its values before wrapping."
            )
    for name, param in params.items():
        known = (
            type(param) in (nn.Parameter, torch_internals.FakeTensor)
            or is_dtensor(param)
            or isinstance(param, ActsAsWhole)
            or (packed.is_quantized(param) and not param.is_meta)
            or extensions.is_extended(param)
        )
        if not known or param.layout is not torch.strided:
            raise ShardedError(
                f"{name} is a {type(param).__name__} of layout {param.layout}, which cannot be cut into rows. "
                f"Pass ignore=[{name!r}] to leave it whole."
            )
    for name, inner in module.named_modules():
        if isinstance(inner, (nn.Embedding, nn.EmbeddingBag)) and inner.sparse and inner.weight.requires_grad:
            weight = f"{name}.weight".lstrip(".")
            raise ShardedError(
                f"{weight} has sparse gradients, which cannot be averaged. Pass sparse=False to its layer."
            )


def _require_no_shared_memory(module: nn.Module, params: dict[str, nn.Parameter]) -> None:
    """Refuse tensors that are tied by sharing memory. Each shard gets its own, which would silently untie them."""
    spans = []
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.data_ptr():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            if last + 1 == tensor.numel():  # Strided views may interleave without sharing an element.
                spans.append((str(tensor.device), tensor.data_ptr(), tensor.numel() * tensor.element_size(), name))
    for (device, start, size, name), (other_device, other_start, _, other) in itertools.pairwise(sorted(spans)):
        if device == other_device and other_start < start + size and (name in params or other in params):
            raise ShardedError(
                f"{name} and {other} share memory, and would stop sharing it as shards. "
                "Tie weights as one parameter, as in `head.weight = embed.weight`, or give each a clone."
            )


def modules_to_recompute(config: WrapConfig, recompute: bool | Selector) -> list[nn.Module]:
    module = config.module
    if recompute is False or recompute is None:
        return []
    if recompute is not True:
        chosen = select_modules(module, recompute, "recompute")
    else:
        # The innermost units. Recomputing one that calls others would bring all their activations back at once.
        anchors = {layout.anchor for layout in _gathered(config)}
        outer = {name[:at] for name in anchors for at, letter in enumerate(name) if letter == "."}
        outer |= {""} if len(anchors) > 1 else set()
        chosen = [module.get_submodule(name) for name in sorted(anchors - outer)]
    return [one for one in adapters.with_their_wrappers(module, chosen) if not is_recomputed(one) and has_forward(one)]


def modules_under_the_budget(config: WrapConfig, recomputed: list[nn.Module]) -> list[nn.Module]:
    """The innermost units, but for those that are in, or hold, a module that is always recomputed."""
    if config.options.activation_budget is None:
        return []
    always = [*recomputed, *filter(is_recomputed, config.module.modules())]
    covered = {id(inner) for module in always for inner in module.modules()}
    return [one for one in modules_to_recompute(config, True) if covered.isdisjoint(map(id, one.modules()))]


def take_subclasses_apart(config: WrapConfig, placement: Placement, group: Any, mesh: Any) -> bool:
    """Returns whether there were any. The model then has other parameters, and must be checked again."""
    quantized = list(filter(packed.is_quantized, config.params.values()))
    extended = [one for one in config.params.values() if extensions.is_extended(one) and not packed.is_quantized(one)]
    packed.take_apart(config.module, quantized, placement.device)
    if extended:
        with torch_internals.without_fake_tensors():
            group = group or dist.group.WORLD
            if mesh is None and len(placement.grid.replicas) > 1:
                mesh = meshes.mesh_like(placement, group)
            mesh = mesh or dist.DeviceMesh.from_group(group, placement.device.type)
            extensions.take_apart(extended, mesh["shard"] if mesh.ndim > 1 else mesh)
    return bool(quantized or extended)


def find_placement(config: WrapConfig, group: Any, mesh: Any, device: Any) -> Placement:
    if mesh is not None:
        meshes.check_mesh(mesh, group, config.options.shard_size)
    tp_mesh = meshes.tensor_parallel_mesh(config.params, mesh)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"process_group={group!r} is not a process group that this rank is in. Pass one from "
            "torch.distributed.new_group, on its ranks only, or None for the default group."
        )
    try:
        device = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a device. Pass one such as 'cpu' or 'cuda:0', or None.") from error
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is not None and device.type not in ("cpu", accelerator and accelerator.type):
        raise ValueError(f"device={str(device)!r} is not available here. Pass None to use what this rank has.")
    ranks = grid = None
    if mesh is not None:
        group, ranks, grid = meshes.group_and_grid(mesh, tp_mesh)
        device = device or torch.device(mesh.device_type)
    elif device is None:
        devices = (param.device for param in config.params.values())
        device = next((one for one in devices if one.type not in ("cpu", "meta")), None)
    if group is None and not dist.is_initialized():
        init(device)
    group = dist.group.WORLD if group is None else group
    if config.options.shard_size is not None:
        grid = meshes.grid_for(config.options.shard_size, group)
    device = device_for(group, device)
    coordinator = coordinator_for(group, ranks)
    coordinator.world.check_device(device)
    return Placement.of(coordinator, torch.device("cpu") if device.type == "cpu" else device, grid)
