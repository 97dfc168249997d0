"""Weights that say how they are gathered, by the `fsdp_pre_all_gather` and `fsdp_post_all_gather` of their class.

Such a weight is sharded as the plain tensor that it wraps, and its rows are wrapped again for each gather.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.comm import GatherItem, Stages
from sharded.layout import Cut
from sharded.tensor.packed import inner_tensors

EXTENSION = "sharded_extension"  # An attribute of the parameter.
_REST = "sharded_gathered"  # Of the first tensor that was gathered for it: the others, and the metadata.


def is_extended(param: Tensor) -> bool:
    if not (hasattr(param, "fsdp_pre_all_gather") and hasattr(param, "fsdp_post_all_gather") and param.dim()):
        return False
    if type(param).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return True
    inner = list(inner_tensors(param).values()) if hasattr(param, "__tensor_flatten__") else []
    return len(inner) == 1 and type(inner[0]) in (Tensor, nn.Parameter) and inner[0].shape == param.shape


@dataclass
class Extension:
    kind: Any
    inner: str | None  # The name of the tensor that it wraps, if it is a wrapper.
    context: Any
    mesh: Any  # Of the ranks that hold the rows.

    def wrapped(self, plain: Tensor) -> Any:
        if self.inner is not None:
            return self.kind.__tensor_unflatten__({self.inner: plain}, self.context, plain.shape, plain.stride())
        vars(tensor := plain.as_subclass(self.kind)).update(self.context)
        return tensor

    def gather(self, param: Any, dtype: torch.dtype, sizes: list[int], wrap: Callable[[Tensor], Any]) -> Stages[Tensor]:
        """The first tensor that travels, which carries the rest. Their bytes are added to `sizes`.

        `wrap` puts the rows in the weight's class, as `wrapped` does.
        """
        cut, placement = param.spec.cut, param.spec.placement
        rows, each = param.local.detach().to(placement.device), -(-cut.shape[0] // cut.size)
        if len(rows) < each:
            rows = torch.cat([rows, rows.new_zeros(each - len(rows), *rows.shape[1:])])
        hook = wrap(rows).fsdp_pre_all_gather
        if len(inspect.signature(hook).parameters) == 1:
            inputs, metadata = hook(self.mesh)
        else:
            from torch.distributed.fsdp import MixedPrecisionPolicy

            policy = MixedPrecisionPolicy(param_dtype=dtype)
            inputs, metadata = hook(self.mesh, torch.Size(cut.shape), cut.strides, None, policy)
        inputs = [torch.atleast_1d(one).contiguous() for one in inputs]
        cuts = [Cut((cut.size * len(one), *one.shape[1:]), cut.size) for one in inputs]
        items = tuple(GatherItem(own, one.dtype, one.dtype) for own, one in zip(cuts, inputs, strict=True))
        sizes += [cut.size * one.nbytes for one in inputs]
        lengths = [cut.shape[0] if len(one) == each else cut.size * len(one) for one in inputs]  # Without padding.
        outputs = yield from placement.gather(items, inputs)
        first, *others = (one[:length].detach() for one, length in zip(outputs, lengths, strict=True))
        vars(first)[_REST] = others, metadata
        return first  # type: ignore[no-any-return]

    def finish(self, first: Tensor, dtype: torch.dtype) -> Tensor:
        """What the model computes with. A rank that has read alone has the plain whole, as the plain model has."""
        if _REST not in vars(first):
            return self.wrapped(first)  # type: ignore[no-any-return]
        others, metadata = vars(first)[_REST]
        receiver = self.wrapped(first.new_empty((0,) * first.dim(), dtype=dtype))
        return receiver.fsdp_post_all_gather((first, *others), metadata, dtype)[0]  # type: ignore[no-any-return]


def take_apart(weights: Sequence[Any], mesh: Any) -> None:
    """Each stays the same object, and becomes a plain parameter."""
    for weight in weights:
        if hasattr(weight, "__tensor_flatten__"):
            (inner,), context = weight.__tensor_flatten__()
            plain = getattr(weight, inner)
        else:
            inner, context, plain = None, dict(vars(weight)), weight.as_subclass(Tensor)
        extension, former = (
            Extension(type(weight), inner, context, mesh),
            nn.Parameter(plain.detach(), weight.requires_grad),
        )
        torch_internals.swap_contents(weight, former)
        vars(former).update(vars(weight))
        vars(weight).clear()
        vars(weight)[EXTENSION] = extension


def put_together(param: Any) -> None:
    """Undo that, for a parameter that is whole again."""
    if (extension := vars(param).pop(EXTENSION, None)) is not None:
        weight = nn.Parameter(extension.wrapped(param.detach()), param.requires_grad)
        grad, param.grad = param.grad, None
        torch_internals.swap_contents(param, weight)
        vars(param).update(vars(weight))
        param.grad = grad


def cut_for(param: Tensor, size: int) -> Cut:
    """Its class expects rows of dimension 0."""
    return Cut(tuple(param.shape), size) if EXTENSION in vars(param) else Cut.of(param, size)
