"""Weights that autograd saves are kept as a reference, and gathered again when the backward unpacks them.

No hook is put on a model's outputs, so they may be of any type, and may be edited in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import graph

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.runtime.adapters import ADAPTED, SavedSum
from sharded.runtime.compiled import RecomputingCasts
from sharded.runtime.node import OUTDATED_GRAPH
from sharded.runtime.state import ModelState
from sharded.runtime.unit import MARK, Unit
from sharded.runtime.weights import Weight, WeightView
from sharded.runtime.wholes import ForwardRecord
from sharded.tensor import packed
from sharded.tensor.interchange import is_dtensor
from sharded.torch_internals import base_of, version_of

_EDITED = "one of the variables needed for gradient computation has been modified by an inplace operation"
_PLAIN, _STRIDED = (Tensor, Weight, WeightView, torch_internals.FakeTensor), torch.strided
# The classes of autograd's nodes that can have made a weight, a cast of one, or a stack of experts with its adapter.
_NO_NODE, _GATHER, _CAST, _SUM = "NoneType", "GatherNodeBackward", "ToCopyBackward0", "BaddbmmBackward0"


class Provenance(NamedTuple):
    """What is needed to gather a unit's wholes again."""

    model: weakref.ref[ModelState]
    model_id: int  # It changes when the model is laid out anew.
    unit: int
    exact: bool
    generation: int
    cast: torch.dtype | None = None


def mark(model: ModelState, unit: Unit, wholes: Mapping[int, Tensor], exact: bool) -> None:
    """Note on each whole's storage how to gather it again. `wholes` is keyed by position in the unit."""
    provenance = Provenance(weakref.ref(model), model.id, unit.number, exact, model.versions.generation)
    storages = {at: whole.untyped_storage() for at, whole in wholes.items()}
    for at, storage in storages.items():
        setattr(storage, MARK, (provenance, at, version_of(wholes[at])))
    model.aliases.follow(storages.values())


@dataclass(slots=True)
class Reference:
    """A view of a whole weight."""

    model: ModelState
    provenance: Provenance
    at: int
    version: int  # Of the parameter.
    dtype: torch.dtype
    geometry: tuple[Any, Any, Any]  # Size, strides and offset.
    record: ForwardRecord | None
    parallel: Any = None  # If it was saved as a `DTensor`: its class, mesh, placements, shape and strides.

    def restore(self) -> Tensor:
        if self.provenance.model_id != self.model.id:
            raise ShardedError(OUTDATED_GRAPH)
        unit, provenance = self.model.units[self.provenance.unit], self.provenance
        if (param := unit.params[self.at]).alias_state.tracked_edits != self.version:
            raise RuntimeError(f"{_EDITED}: {param.spec.name} has changed since the forward. Step after the backward.")
        # Once one of a unit's weights has been unpacked, the unit is in the window, and the others need no lock.
        recent, is_known = self.model.wholes.recent.get(unit), self.record is not None and self.record.in_backward
        if recent is not None and is_known and not provenance.exact and (tensors := recent.tensors):
            if recent.streams:
                recent.share_with_current_stream()
            whole = tensors[self.at]
        else:
            whole = self.model.saved_weight(unit, self.at, provenance.exact, self.record)
        if self.at in unit.extended and whole.dtype is not self.dtype and provenance.cast is None:
            raise ShardedError(f"{param.spec.name} needs all ranks for its gather. Run this inside `model.join()`.")
        whole = whole if provenance.cast is None else whole.to(provenance.cast)
        if whole.dtype is self.dtype:
            view = whole.as_strided(*self.geometry)
        else:
            size, strides, offset = self.geometry
            view = whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage(), offset, size, strides)
        if self.parallel is None:
            return view
        kind, mesh, placements, shape, strides = self.parallel
        with torch.no_grad():
            return kind.from_local(view, mesh, placements, shape=shape, stride=strides)  # type: ignore[no-any-return]


class Composite:
    """A saved tensor subclass that is made of wholes, as a quantized weight is. Each part is saved on its own."""

    def __init__(self, tensor: Any, hooks: graph.saved_tensors_hooks, record: ForwardRecord | None) -> None:
        self._kind, self._unpack = type(tensor), hooks.unpack_hook
        self._parts = {}
        for name, part in packed.inner_tensors(tensor).items():
            found = None
            # A subclass takes views below autograd, so their versions begin at zero, whatever the whole's is.
            if _is_marked(part) and not version_of(part):
                found = _refer(part, getattr(part.untyped_storage(), MARK), record)
            self._parts[name] = found or hooks.pack_hook(part)
        self._rest = tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride()

    def restore(self) -> Any:
        parts = {name: self._unpack(part) for name, part in self._parts.items()}
        return self._kind.__tensor_unflatten__(parts, *self._rest)


def _is_marked(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and hasattr(tensor.untyped_storage(), MARK)


class SavingHooks(graph.saved_tensors_hooks):
    """Save weights as references. Other tensors go to the `outer` hooks, which were in force before."""

    def __init__(self, record: ForwardRecord | None, outer: tuple[Any, Any] | None) -> None:
        def pack(tensor: Tensor) -> Any:
            version, counted = version_of(tensor), None
            if type(tensor) not in _PLAIN:
                if is_dtensor(tensor) and (found := _refer_to_part(tensor, record)):
                    return found
                if packed.is_composite(tensor) and any(map(_is_marked, packed.inner_tensors(tensor).values())):
                    return Composite(tensor, SavingHooks(record, outer), record)
            elif tensor.layout is _STRIDED:
                base: Any = tensor if (viewed := base_of(tensor)) is None else viewed
                made_by = type(base.grad_fn).__name__
                if made_by in (_NO_NODE, _GATHER, _CAST):
                    marked = _mark_of_cast(base) if made_by == _CAST else getattr(tensor.untyped_storage(), MARK, None)
                    # A mark holds the whole's version when it was gathered. One that has been edited since is saved.
                    if marked is not None and marked[2] == version and (found := _refer(tensor, marked, record)):
                        return found
                if made_by in (_NO_NODE, _SUM) and _is_adapted_stack(tensor, base, version):
                    return SavedSum(tensor, SavingHooks(record, outer))
                if record is not None and record.activations is not None and not isinstance(base, nn.Parameter):
                    counted = record.activations.hold(tensor)
            if outer is not None:
                return outer[0](tensor), None, counted
            # Detached, since a node that holds its own output would never be freed.
            return tensor.detach() if tensor.requires_grad else tensor, version, counted

        def unpack(saved: Any) -> Any:
            if type(saved) in (Reference, Composite, SavedSum):
                return saved.restore()
            value, version, _ = saved
            if outer is not None:
                return outer[1](value)
            if version_of(value) != version:  # Hooks turn off autograd's own check.
                raise edited(value.dtype, value.shape, version_of(value), version)
            return value

        vars(pack).update(outer=outer, record=record, saves_weights=True)
        torch_internals.hide_from_selective_recomputation(pack, outer)
        super().__init__(torch_internals.never_compiled(pack), torch_internals.never_compiled(unpack))


def edited(dtype: torch.dtype, shape: Iterable[int], version: int, expected: int) -> RuntimeError:
    """Autograd's error for a saved tensor that has been edited."""
    return RuntimeError(
        f"{_EDITED}: a {dtype} tensor of shape {list(shape)} is at version {version}; expected version {expected} "
        "instead. Use an operator that is not in place."
    )


def are_ours(hooks: tuple[Any, Any]) -> bool:
    """Whether this pair of saved-tensor hooks is that of a `SavingHooks`."""
    return getattr(hooks[0], "saves_weights", False)


def contexts_for(model: ModelState, record: ForwardRecord | None, units: Iterable[Unit] = ()) -> list[Any]:
    """The contexts in which the model's code runs when autograd is on and these units are whole.

    Inside a recomputation that is nothing. Its own hooks keep no tensors, and must see the same ones in both runs.
    """
    outer = torch_internals.saved_tensor_hooks(False)
    ours = outer is not None and are_ours(outer)
    if outer is not None and not ours and torch_internals.belongs_to_recomputation(outer[0]):
        return []
    contexts: list[Any] = [] if ours else [SavingHooks(record, outer)]
    autocast = torch.is_autocast_enabled(model.placement.device_type)
    if autocast:
        contexts.append(RecomputingCasts())
    has_int8 = any(torch.int8 in packing.types for unit in units for packing, _ in unit.packed.values())
    if has_int8 or (autocast and not all(param.requires_grad for unit in units for param in unit.params)):
        contexts.append(_CastWatcher())  # type: ignore[no-untyped-call]
    return contexts


def _is_adapted_stack(tensor: Tensor, base: Tensor, version: int) -> bool:
    return (
        hasattr(tensor.untyped_storage(), ADAPTED) and not version and tensor.dtype is base.dtype and tensor.numel() > 0
    )


def _refer(tensor: Tensor, marked: Any, record: ForwardRecord | None) -> Reference | None:
    provenance, at, _ = marked
    model = provenance.model()
    if model is None or provenance.generation != model.versions.generation or provenance.model_id != model.id:
        return None
    unit = model.units[provenance.unit]
    if unit.compute_types[at].is_complex and (tensor.is_conj() or tensor.is_neg()):
        return None
    if record is not None and not provenance.exact:
        record.saved_since[unit] = model.wholes
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return Reference(model, provenance, at, unit.params[at].alias_state.tracked_edits, tensor.dtype, geometry, record)


def _refer_to_part(tensor: Any, record: ForwardRecord | None) -> Reference | None:
    with torch.no_grad():
        local = tensor.to_local()
    marked = getattr(local.untyped_storage(), MARK, None) if type(local) in _PLAIN else None
    # A `DTensor` takes views below autograd, so its local tensor has a version of its own, which says nothing.
    reference = None if marked is None else _refer(local, marked, record)
    if reference is not None:
        reference.parallel = type(tensor), tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
    return reference


def _mark_of_cast(base: Tensor) -> Any:
    """Under autocast, autograd saves a cast of the weight. The cast's node says which weight that is."""
    node, output = base.grad_fn.next_functions[0]  # type: ignore[union-attr]
    if type(node).__name__ != _GATHER:
        return None
    gathered = node.gathered  # type: ignore[union-attr]
    model, unit, at = gathered.model, gathered.unit, gathered.positions[output]
    if (
        at in unit.extended
        or base.device != model.placement.device
        or base.stride() != unit.params[at].spec.cut.strides
    ):
        return None
    return (
        Provenance(weakref.ref(model), model.id, unit.number, gathered.exact, model.versions.generation, base.dtype),
        at,
        0,
    )


class _CastWatcher(torch_internals.DispatchMode):
    """Marks the casts that autocast or an int8 layer makes of frozen weights. Those have no node to go by."""

    supports_higher_order_operators = True  # Such as flex attention.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, the compiler would leave blocks uncompiled."""
        return True

    @torch_internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and type(args[0]) in _PLAIN and args[0].layout is _STRIDED:
            weight = args[0]
            provenance, at, version = getattr(weight.untyped_storage(), MARK, (None, 0, 0))
            if provenance is None or provenance.cast is not None or (model := provenance.model()) is None:
                return result
            cut = model.units[provenance.unit].params[at].spec.cut
            entire = (weight.numel(), weight.storage_offset(), weight.stride()) == (cut.numel, 0, result.stride())
            if entire and result.device == weight.device and version_of(weight) == version:
                setattr(result.untyped_storage(), MARK, (provenance._replace(cast=result.dtype), at, 0))
        return result
