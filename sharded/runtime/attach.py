"""What is put on the user's modules: two hooks, and a parameter table whose entries resolve to whole weights."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.tensor import ShardedParameter
from sharded.torch_internals import left_alone

if TYPE_CHECKING:
    from sharded.runtime.model import Model


class Table(dict[str, Any]):
    """Takes the place of a module's dict of parameters.

    Iteration, which `parameters()` and `state_dict()` use, gives the shards. Lookup, which `module.weight` uses,
    gives the whole while the model runs.
    """

    model: Model
    name = ""
    units: tuple[int, ...] = ()  # Those that a call of this module gathers.
    is_part = False  # Neither the root nor a unit's module: its hook matters only if it is called on its own.

    @left_alone
    def __getitem__(self, key: str) -> Any:
        value = dict.__getitem__(self, key)
        if type(value) is ShardedParameter:
            model: Any = value.owner()
            if model is not None and model.engine.passes.resolves():
                return model.engine.passes.resolve(model, value.cell.index)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if dict.get(self, key) is not value and "model" in vars(self) and "tree" in vars(self.model):
            self.model.tree.shape = None
        dict.__setitem__(self, key, value)

    def __reduce__(self) -> Any:
        return Table, (dict(self.items()),), vars(self)


def table_of(module: nn.Module) -> Table | None:
    table = torch_internals.parameter_table(module)
    return table if isinstance(table, Table) else None


def model_of(module: nn.Module) -> Model | None:
    """The state of the wrapped model that `module` is, or is part of."""
    table = table_of(module)
    if table is None:
        return None
    if table.model.problem is not None:
        raise ShardedError(table.model.problem)
    return table.model


def _enter(module: nn.Module, args: Any) -> None:
    table = torch_internals.parameter_table(module)
    if table.model.problem is not None:
        raise ShardedError(table.model.problem)
    table.model.engine.passes.enter(module, table)


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    model = torch_internals.parameter_table(module).model
    if model.problem is None:
        model.engine.passes.leave(module)


# Under torch.compile, units are gathered at their edge, outside the compiled region. Inside it, hooks do nothing.


@left_alone
def _enter_unit(module: nn.Module, args: Any) -> None:
    (_enter_uncompiled if torch.compiler.is_compiling() else _enter)(module, args)


@left_alone
def _leave_unit(module: nn.Module, args: Any, output: Any) -> None:
    (_leave_uncompiled if torch.compiler.is_compiling() else _leave)(module, args, output)


@left_alone
def _enter_part(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and not _is_inside(module):
        torch_internals.call_after(module, _leave_part)  # Most parts are never called on their own, and are spared it.
        _enter(module, args)


@left_alone
def _leave_part(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and not _is_inside(module):
        _leave(module, args, output)


def _is_inside(part: nn.Module) -> bool:
    """Whether the call of another module encloses this one, which then has nothing to do. Most calls are such."""
    table = torch_internals.parameter_table(part)
    if table.units or table.model.problem is not None:
        return False
    frames = table.model.engine.passes.frames
    return bool(frames) and frames[0].module is not part


_enter_uncompiled, _leave_uncompiled = torch_internals.uncompiled(_enter), torch_internals.uncompiled(_leave)


class Tree:
    """The modules of a wrapped model, held weakly. It notices when they are rearranged."""

    def __init__(self, root: nn.Module) -> None:
        self._adopt(dict(root.named_modules()))

    def _adopt(self, modules: dict[str, nn.Module]) -> None:
        self.modules = {name: weakref.ref(module) for name, module in modules.items()}
        self.shape: list[int] | None = None  # The children of every module, as last seen.
        self.strangers: dict[str, weakref.ref[nn.Parameter]] = {}  # Parameters that came after wrapping.
        self.buffered: set[str] = set()  # Modules with buffers in or below them.
        self._parts: list[weakref.ref[nn.Module]] = []

    def alive(self) -> Iterator[tuple[str, nn.Module]]:
        return ((name, module) for name, reference in self.modules.items() if (module := reference()) is not None)

    def refresh(self, model: Model) -> None:
        """Take in changes to the modules, and refuse parameters that would train without being averaged."""
        if self.shape != self._shape():
            self.attach(model)
        for name, reference in self.strangers.items():
            if (param := reference()) is not None and param.requires_grad:
                raise ShardedError(
                    f"{name} was added or replaced after the model was wrapped, so its gradient would not be averaged. "
                    "Build the whole model first, or call sharded.unwrap(model), change it, and wrap it again."
                )

    def _shape(self) -> list[int]:
        modules = [module for reference in self.modules.values() if (module := reference()) is not None]
        return [id(child) for children in map(torch_internals.child_table, modules) for child in children.values()]

    def attach(self, model: Model) -> None:
        root = self.modules[""]() if "" in self.modules else None
        self._adopt(dict(self.alive() if root is None else root.named_modules()))
        ignored = {id(param) for param in model.ignored}
        edges = {"", *(layout.anchor for layout in model.blueprint.layouts)}
        for unit in model.units:
            unit.places, unit.rnns = [], []
        for name, module in self.alive():
            if isinstance(module, torch.jit.ScriptModule):
                continue  # It has no parameters, and takes no hooks.
            table = table_of(module) or _install(module, model, name in edges)
            if table.model is not model:
                continue  # Another wrapped model, kept as an attribute of this one.
            table.name = name
            if table.is_part:
                self._parts.append(weakref.ref(module))
            if next(module.buffers(), None) is not None:
                self.buffered.add(name)
            for key, param in table.items():
                if isinstance(param, ShardedParameter) and param.owner() is model:
                    unit, at = model.place[param.cell.index]
                    unit.places.append((weakref.ref(module), key, at))
                    if isinstance(module, nn.RNNBase) and weakref.ref(module) not in unit.rnns:
                        unit.rnns.append(weakref.ref(module))
                elif (
                    type(param) is not ShardedParameter and isinstance(param, nn.Parameter) and id(param) not in ignored
                ):
                    self.strangers[f"{name}.{key}".lstrip(".")] = weakref.ref(param)
        self.shape = self._shape()

    def mute_parts(self) -> list[nn.Module]:
        """Unhook the parts for a call of the root. Torch has a much shorter way to call a module with no hooks."""
        parts = [module for reference in self._parts if (module := reference()) is not None]
        for part in parts:
            torch_internals.call_nothing_before(part)
        return parts

    @staticmethod
    def unmute(parts: list[nn.Module]) -> None:
        for part in parts:
            torch_internals.call_before(part, _enter_part)

    def detach(self) -> None:
        for _, module in self.alive():
            if table_of(module) is not None:
                _uninstall(module)

    def __getstate__(self) -> dict[str, nn.Module]:
        return dict(self.alive())

    def __setstate__(self, modules: dict[str, nn.Module]) -> None:
        self._adopt(modules)  # They are not filled in yet. The first call attaches them.


def _install(module: nn.Module, model: Model, is_edge: bool) -> Table:
    table = Table(torch_internals.parameter_table(module))
    table.model, table.is_part = model, not is_edge
    torch_internals.set_parameter_table(module, table)
    torch_internals.call_before(module, _enter_unit if is_edge else _enter_part)
    if is_edge:
        torch_internals.call_after(module, _leave_unit)
    return table


def _uninstall(module: nn.Module) -> None:
    torch_internals.set_parameter_table(module, dict(torch_internals.parameter_table(module).items()))
    torch_internals.remove_hooks(module)


def weightless_copy(module: nn.Module) -> nn.Module:
    """A plain copy with its parameters on the meta device and its buffers on the CPU."""
    memo: dict[int, Any] = {}
    for param in module.parameters():
        outline = torch.empty(param.shape, dtype=param.dtype, device="meta")
        memo[id(param)] = nn.Parameter(outline, param.requires_grad)
    for buffer in module.buffers():
        memo[id(buffer)] = buffer.detach().to("cpu", copy=True)
    for inner in module.modules():
        if (table := table_of(inner)) is not None:
            memo[id(table)] = {key: None if param is None else memo[id(param)] for key, param in table.items()}
        # Such as the weight that the older weight_norm leaves behind, which deepcopy refuses.
        memo.update({id(v): v.detach().cpu() for v in vars(inner).values() if type(v) is Tensor and not v.is_leaf})
    duplicate = copy.deepcopy(next(module.modules()), memo)
    for inner in duplicate.modules():
        torch_internals.remove_hooks(inner)
    return duplicate
