"""A view of a shard that does not keep its rows apart, such as `p[0]`, `p.T` or `p.view(-1)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.tensor.shard import ActsAsWhole, Shard


class ShardView(ActsAsWhole):
    """Holds no data. A use gathers `source` and takes the view then, and an edit is written back to `source`."""

    source: Shard
    cut_out: Callable[[Tensor], Tensor]  # From the whole of `source` to this view.
    outline: Tensor  # The same view of a tensor on the meta device.

    def __new__(cls, source: Shard, cut_out: Callable[[Tensor], Tensor], outline: Tensor) -> ShardView:
        with torch.inference_mode(source.local.is_inference()):
            like = source.local.new_empty(0, dtype=outline.dtype)
            self = torch_internals.make_wrapper(
                cls, outline.shape, outline.stride(), like, int(outline.storage_offset())
            )
        torch_internals.copy_lazy_signs(outline, self)
        self.source, self.cut_out, self.outline = source, cut_out, outline
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    def full_tensor(self) -> Tensor:
        return self.cut_out(self.source.full_tensor())

    @property
    def data(self) -> Tensor:
        source: Any = self.source.data
        return ShardView(source, self.cut_out, self.outline)

    @data.setter
    def data(self, value: Tensor) -> None:
        raise AttributeError("A view of a shard cannot be given other data. Use copy_() to change its values.")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"ShardView(shape={list(self.outline.shape)}, of {self.source.spec.name}; sharded.full() gives its value)"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A view of a shard cannot be pickled. Pickle sharded.full(view) instead.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return ShardView(self.source.__deepcopy__(memo), self.cut_out, self.outline)


def view_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a view operator, without communication."""
    base, *rest = args
    if isinstance(base, ShardView):
        source, before, outline = base.source, base.cut_out, base.outline
    else:
        source, before = base.alias(), _itself
        outline = torch.empty_strided(base.spec.shape, base.spec.strides, dtype=base.local.dtype, device="meta")
    result = func(outline, *rest, **kwargs)
    if isinstance(result, Tensor):
        if result.dtype == outline.dtype and _looks_the_same(result, outline) and isinstance(base, Shard):
            return source
        return ShardView(source, lambda whole: func(before(whole), *rest, **kwargs), result)

    def part(index: int) -> Callable[[Tensor], Tensor]:
        return lambda whole: func(before(whole), *rest, **kwargs)[index]

    return [ShardView(source, part(index), one) for index, one in enumerate(result)]


def _itself(whole: Tensor) -> Tensor:
    return whole


def _looks_the_same(one: Tensor, other: Tensor) -> bool:
    plain = not (one.is_conj() or one.is_neg() or one.storage_offset())
    return plain and one.shape == other.shape and one.stride() == other.stride()
