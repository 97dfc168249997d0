"""What is put on the user's modules: hooks, and a parameter table whose entries resolve to whole weights.

A pickled model names `Table`, `Tree` and the hooks here.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.runtime import adapters, casting, changes, compiled, experts, four_bit, inputs, patches
from sharded.runtime.long_context import parallel
from sharded.runtime.model import Model
from sharded.runtime.table import Table, table_of
from sharded.runtime.tree import Tree
from sharded.runtime.weights import Weight
from sharded.tensor import Params4bit, Shard, ShardedParameter, packed
from sharded.torch_internals import in_func_transform, never_compiled, outside_func_transforms, parameter_table

__all__ = ["Table", "Tree", "attach", "detach", "follow_changes", "model_of", "table_of"]

# The hooks have the same keys on every module. The compiler guards on a hook's key, and with the unique ones that
# torch gives out it would compile each block anew.
_CALL_HOOKS, _INPUT_HOOK = -1, -2
_MODEL = "sharded_model"  # The attribute of a state dict's entry.


def model_of(module: nn.Module) -> Model | None:
    """The wrapped model that `module` is, or is part of."""
    if (table := table_of(module)) is None:
        return None
    model: Model = table.model
    if model.problem is not None:
        raise ShardedError(model.problem)
    return model


def attach(model: Model, input_types: Mapping[int, torch.dtype] | None = None) -> None:
    """Give each module its table and hooks, unless it has them, and tell the units where their parameters are.

    `input_types` comes only with a new layout. Without one, a module that takes a unit's place gathers nothing.
    """
    modules, ignored = model.tree.read_again(), set(map(id, model.ignored))
    anchored: dict[str, tuple[int, ...]] = {}
    for unit, layout in zip(model.units, model.blueprint.layouts, strict=True):
        unit.places, unit.rnns = [], ()
        if input_types is not None:
            anchored[layout.anchor] = (*anchored.get(layout.anchor, ()), unit.number)
    usual = casting.most_common_type(model.params, model.blueprint.compute_types) if model.options.cast_inputs else None
    for name, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            continue  # It has no parameters, and takes no hooks.
        if (table := table_of(module)) is not None and table.model is not model:
            continue  # Another wrapped model, kept as an attribute of this one.
        if table is None or input_types is not None:
            table = _install(module, model, name, anchored)
            table.is_new = input_types is None
        if table.units:
            model.tree.laid_out.add(module)
        table.name, table.compute_type = name, usual
        adapters.install(module)
        for key, param in table.items():
            if isinstance(param, ShardedParameter) and param.owner() is model:
                _note_place(model, module, table, key)
            elif _needs_sharding(param) and id(param) not in ignored:
                model.tree.new_parameters[f"{name}.{key}".lstrip(".")] = weakref.ref(param)
                model.tree.has_lent_parameters |= table.is_lent(key, param)
    if input_types:
        for module, hook in casting.hooks_for(modules[""], input_types):
            handle: Any = module.register_forward_pre_hook(hook, with_kwargs=True)
            if _INPUT_HOOK in handle.hooks_dict_ref():  # A module that has one keeps it.
                handle.remove()
            else:
                _set_key(handle, _INPUT_HOOK)


def _note_place(model: Model, module: nn.Module, table: Table, key: str) -> None:
    """Tell a unit that one of its parameters is this attribute of `module`."""
    param = dict.__getitem__(table, key)
    unit, at = model.places[param.alias_state.index]
    unit.places.append((weakref.ref(module), key, at))
    table.note_registered(key, param)
    if (packing := vars(param).get(packed.PACKING)) is not None:
        parts = [dict.__getitem__(table, part) for part in packing.names(key)]
        unit.packed[at] = packing, [model.places[part.alias_state.index][1] for part in parts]
    if isinstance(param, Params4bit):
        vars(module)["__deepcopy__"] = four_bit.LayerCopier(module, detach)
    if isinstance(module, nn.RNNBase):
        unit.rnns = weakref.WeakSet([*unit.rnns, module])
        vars(module)["flatten_parameters"] = _leave_apart


def _needs_sharding(param: object) -> bool:
    if isinstance(param, ShardedParameter):
        return param.owner() is None
    return isinstance(param, nn.Parameter) and not isinstance(param, Weight)


def follow_changes(model: Model, must_shard: bool) -> None:
    """Take in new modules and parameters. With `must_shard`, all ranks must be doing the same."""
    if model.tree.has_changed():
        attach(model)
    if model.tree.new_parameters and changes.is_due(model, must_shard):
        tables = {id(module): table_of(module) for module in model.tree.alive().values()}
        anchors = {key: bool(table.units) for key, table in tables.items() if table is not None and not table.is_new}
        input_types = changes.shard_new_parameters(model, anchors)
        for module in model.tree.laid_out:  # Also those that have been taken out, whose units' numbers are outdated.
            if (table := table_of(module)) is not None and table.model is model:
                table.units = ()
        attach(model, input_types)


def _install(module: nn.Module, model: Model, name: str, anchored: dict[str, tuple[int, ...]]) -> Table:
    if (table := table_of(module)) is None:
        table = Table(parameter_table(module))
    is_unit = not name or name in anchored
    table.model, table.units = model, anchored.get(name, ())
    table.has_experts = experts.forward_of(module) is not None and model.placement.size > 1
    torch_internals.set_parameter_table(module, table)
    entering = module.register_forward_pre_hook(_enter_unit if is_unit else _enter_part, with_kwargs=True)
    _set_key(entering, _CALL_HOOKS, first=True)
    if is_unit:
        _set_key(module.register_forward_hook(_leave_unit, always_call=True), _CALL_HOOKS)
    if not name:
        _set_key(module.register_state_dict_pre_hook(_before_state_dict), _CALL_HOOKS)
        _set_key(module.register_state_dict_post_hook(_after_state_dict), _CALL_HOOKS)
    return table


def detach(module: nn.Module) -> None:
    """Take all that off one module."""
    torch_internals.set_parameter_table(module, dict(parameter_table(module).items()))
    vars(module).pop("flatten_parameters", None)
    vars(module).pop("__deepcopy__", None)
    adapters.uninstall(module)
    experts.uninstall(module)
    parallel.uninstall(module)
    for register in (
        module.register_forward_pre_hook,
        module.register_forward_hook,
        module.register_state_dict_pre_hook,
        module.register_state_dict_post_hook,
    ):
        handle = register(lambda *_: None)  # Torch gives no other way to a module's hooks.
        for key in handle.id, _CALL_HOOKS, _INPUT_HOOK:
            handle.id = key
            handle.remove()


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if (table := table_of(module)) is not None and table.model.problem is None:
        patches.prepare_for_state_dicts(table.model.placement)


def _after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A rank reads a weight alone through its model. The entries hold that, since they may outlive the module."""
    if (table := table_of(module)) is None:
        return
    model = table.model
    for entry in state.values():
        if type(entry) is Shard and entry.owner() is model:
            vars(entry)[_MODEL] = lambda: model  # In a function, which a deep copy of the attributes leaves alone.


def _set_key(handle: Any, key: int, first: bool = False) -> None:
    for hooks in (reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)):
        if handle.id in hooks:
            hooks[key] = hooks.pop(handle.id)
            if first:  # Not by `move_to_end`, whose order the compiler of torch 2.11 does not follow.
                for other in list(hooks)[:-1]:
                    hooks[other] = hooks.pop(other)


def _leave_apart() -> None:
    """In the place of an RNN's `flatten_parameters`, which would move the wholes into one storage."""


def _enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Returns other arguments for the call, or None. The hooks of a model from an older pickle get no `kwargs`."""
    if in_func_transform():  # The weights are constants to it, as a plain model's are.
        with outside_func_transforms():
            _enter(module, (), None)
        return None
    table = parameter_table(module)
    if (model := table.model).problem is not None:
        raise ShardedError(model.problem)
    model.forward.take_turn(model, module, table.name)
    try:
        return _begin_call(model, module, table, (args, kwargs))
    finally:
        model.forward.end_turn()


def _begin_call(model: Model, module: nn.Module, table: Table, arguments: tuple[Any, Any]) -> Any:
    moved, is_outermost = None, not model.forward.calls or not table.name
    if is_outermost and not model.forward.backward.in_progress():
        follow_changes(model, must_shard=torch.is_grad_enabled())
        if model.coordinator.step_log.stopwatch is not None and torch.is_grad_enabled():
            model.progress.count_tokens(arguments[0], arguments[1] or {})
        if model.placement.device_type != "cpu" and model.options.cast_inputs and arguments[1] is not None:
            moved = inputs.moved_to(model.placement.device, arguments, model.options.offload)
    model.forward.enter(model, module, table.name, () if table.has_experts else table.units)
    if is_outermost and table.compute_type is not None and casting.has_other_type(arguments, table.compute_type):
        operands = casting.CastOperands(table.compute_type)  # See Note [Where an input is cast].
        operands.__enter__()
        model.forward.calls[-1].contexts.append(operands)
    return moved


def _leave(module: nn.Module, has_output: bool = True) -> None:
    if in_func_transform():
        with outside_func_transforms():
            return _leave(module, has_output)
    if (model := parameter_table(module).model).problem is None:
        if not has_output:  # Torch also runs the hook while it handles the forward's error.
            model.coordinator.note_if_out_of_memory(sys.exc_info()[1])
        model.forward.leave(module)


# Under torch.compile, units are gathered at their edge, outside the compiled region.


@never_compiled
def _enter_unit(module: nn.Module, args: Any, kwargs: Any = None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_enter_compiled)(module, args, kwargs)
    if torch_internals.compiled_call_of(module) is not None:  # After `module.compile()`, the hooks are not traced.
        return _enter_compiled(module, args, kwargs)
    return _enter(module, args, kwargs)


def _enter_compiled(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if parameter_table(module).model.placement.size > 1 and torch_internals.cuda_graphs_in_use():
        compiled.warn_of_cuda_graphs()
    return _enter(module, args, kwargs)


@never_compiled
def _leave_unit(module: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_leave)(module)
    else:
        _leave(module, has_output=output is not None)


# The hooks of any other module matter only if it is called on its own. Inside a compiled region they do nothing.


@never_compiled
def _enter_part(module: nn.Module, args: Any, kwargs: Any = None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return None
    model = parameter_table(module).model
    if model.problem is not None or not model.forward.calls or model.forward.calls[0].module is module:
        # Most are never called on their own, and are spared the second hook.
        _set_key(module.register_forward_hook(_leave_part, always_call=True), _CALL_HOOKS)
        return _enter(module, args, kwargs)
    if model.placement.device_type != "cpu":
        model.forward.share_with_current_stream()
    return None


@never_compiled
def _leave_part(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _leave(module, has_output=output is not None)  # Which ends nothing unless the first hook began a call.
