"""Weights that autograd saves are kept as a reference, and gathered again when the backward unpacks them.

Nothing hangs on a model's outputs, so neither their type nor edits to them can matter.
"""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.runtime.graph import Ticket
from sharded.runtime.unit import Source, mark_source, source_of
from sharded.tensor.interchange import is_dtensor
from sharded.torch_internals import version_of

if TYPE_CHECKING:
    from sharded.runtime.model import Model

_EDITED = "one of the variables needed for gradient computation has been modified by an inplace operation"


@dataclass(slots=True)
class Reference:
    """A view of a whole weight."""

    model: Model
    source: Source
    version: int
    dtype: torch.dtype
    size: torch.Size
    strides: tuple[int, ...]
    offset: Any
    ticket: Ticket | None
    parallel: Any = None  # If it was saved as a `DTensor`: its class, mesh, placements, shape and strides.

    def restore(self) -> Tensor:
        model, source = self.model, self.source
        if model.stamp != source.stamp and (param := model.params[source.number]).cell.version != self.version:
            raise RuntimeError(f"{_EDITED}: {param.spec.name} has changed since the forward. Step after the backward.")
        whole = model.engine.passes.unpack(model, source.number, source.exact, self.ticket)
        if source.cast is not None:
            whole = whole.to(source.cast)
        size, strides, offset = self.size, self.strides, self.offset
        if whole.dtype is not self.dtype:
            view = whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage(), offset, size, strides)
        elif strides == (1,) and size == whole.shape and not offset:
            view = whole
        else:
            view = whole.as_strided(size, strides, offset)
        if self.parallel is None:
            return view
        kind, mesh, placements, shape, strides = self.parallel
        with torch.no_grad():
            return kind.from_local(view, mesh, placements, shape=shape, stride=strides)  # type: ignore[no-any-return]


class Saver(torch.autograd.graph.saved_tensors_hooks):
    """Saved-tensor hooks that take the weights, and leave other tensors to the hooks that were there before."""

    def __init__(self, ticket: Ticket | None, outer: tuple[Any, Any] | None) -> None:
        uncast = None if ticket is None else ticket.model.only_compute_type

        def pack(tensor: Tensor) -> Any:
            version = version_of(tensor)
            if type(tensor) not in _PLAIN:
                if is_dtensor(tensor) and (found := _refer_to_part(tensor, ticket)):
                    return found
            elif tensor.layout is _DENSE:
                source = source_of(tensor) or (tensor.dtype is not uncast and _source_of_cast(tensor))
                if source and source.version == version and (found := _reference(tensor, source, ticket)):
                    return found
            if outer is not None:
                return outer[0](tensor), None
            # Without its node, which would hold its own output for ever.
            return tensor.detach() if tensor.requires_grad else tensor, version

        def unpack(saved: Any) -> Any:
            if type(saved) is Reference:
                return saved.restore()
            value, version = saved
            if outer is not None:
                return outer[1](value)
            if version_of(value) != version:  # Hooks turn off autograd's own check.
                raise _edited(value, version)
            return value

        super().__init__(torch_internals.left_alone(pack), torch_internals.left_alone(unpack))


_PLAIN = (Tensor, torch_internals.FakeTensor)
_DENSE = torch.strided


def is_saving() -> bool:
    """Whether the innermost hooks are these."""
    hooks = torch_internals.saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == __name__


def saver(ticket: Ticket | None) -> contextlib.AbstractContextManager[None] | None:
    """The hooks to push now, if any.

    Nothing goes over those of a recomputation: it saves no tensors anyway, and must see the same ones both times.
    """
    outer = torch_internals.saved_tensor_hooks()
    if outer is not None and (is_saving() or torch_internals.belongs_to_recomputation(outer[0])):
        return None
    return Saver(ticket, outer) if torch_internals.may_push_saved_tensor_hooks() else None


def _edited(tensor: Tensor, expected: int) -> RuntimeError:
    return RuntimeError(
        f"{_EDITED}: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version {version_of(tensor)}; "
        f"expected version {expected} instead. Use an operator that is not in place."
    )


def _reference(tensor: Tensor, source: Source, ticket: Ticket | None) -> Reference | None:
    model = source.model()
    if model is None or source.stamp != model.stamp or tensor.is_conj() or tensor.is_neg():
        return None
    version = model.params[source.number].cell.version
    if ticket is not None:
        ticket.saved_last.append(source)
    return Reference(
        model, source, version, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), ticket
    )


def _refer_to_part(tensor: Any, ticket: Ticket | None) -> Reference | None:
    with torch.no_grad():
        local = tensor.to_local()
    source = source_of(local) if type(local) in _PLAIN else None
    # A `DTensor` takes views below autograd, so its local tensor has a count of edits of its own.
    reference = source and _reference(local, source, ticket)
    if reference:
        reference.parallel = type(tensor), tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
    return reference


def _source_of_cast(tensor: Tensor) -> Source | None:
    """Autocast saves its copy of a weight, and the graph says of which."""
    base = torch_internals.base_of(tensor)
    cast = base.grad_fn
    if type(cast).__name__ != "ToCopyBackward0":
        return None
    node, output = cast.next_functions[0]  # type: ignore[union-attr]
    job = getattr(node, "job", None)
    if job is None:
        return None
    model, index = job.model, job.unit.members[job.positions[output]]
    if base.device != model.placement.device or base.stride() != model.params[index].spec.cut.strides:
        return None
    return Source(weakref.ref(model), index, job.exact, model.stamp, 0, base.dtype)


class CastWatcher(torch_internals.DispatchMode):
    """Marks autocast's copies of frozen weights, of which the graph says nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and type(args[0]) in _PLAIN and args[0].layout is torch.strided:
            weight, source = args[0], source_of(args[0])
            if source is None or source.cast is not None or (model := source.model()) is None:
                return result
            cut = model.params[source.number].spec.cut
            entire = (weight.shape, weight.stride(), result.stride()) == (cut.shape, cut.strides, cut.strides)
            if entire and result.device == weight.device and version_of(weight) == source.version:
                mark_source(result, source._replace(version=0, cast=result.dtype))
        return result
