"""`param_dtype`: which weights keep their own type, and casting inputs where they meet the others.

Note [Where an input is cast]
    A model's own code gets its inputs as they were given, since rounding would spoil labels and timesteps. They are
    cast at two places:

    a layer        by a hook, to the type of that layer's weights
    an operator    that cannot mix types, such as a product with a weight that no layer applies. Operators are watched
                   only during a call that was given a floating-point tensor of another type.

    While operators are watched, only torch's own layers have their inputs cast. Any other may compute with an input
    before that meets a weight, as a Fourier embedding does with timesteps.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from sharded import torch_internals, trees
from sharded.layout import is_pretrained
from sharded.runtime.weights import Weight
from sharded.tensor import ShardedParameter

# Weights that keep their own type


def declared_float32(root: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    """The weights and buffers that models of transformers and diffusers keep in float32 when the rest is `dtype`."""
    found: list[Tensor] = []
    for module in root.modules():
        if (pattern := _declared_pattern(module, dtype)) is not None:
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if tensor.is_floating_point() and pattern.search(name.replace("base_layer.", "")):
                    found.append(tensor)
    return found


def _declared_pattern(module: nn.Module, dtype: torch.dtype) -> re.Pattern[str] | None:
    # Not `getattr`, which PEFT's wrappers pass on to the model inside them.
    names = list(inspect.getattr_static(module, "_keep_in_fp32_modules", None) or ())
    if not is_pretrained(module):  # diffusers matches whole parts of a name.
        patterns = [rf"(^|\.){re.escape(name)}(\.|$)" for name in names]
    else:  # In transformers the first list is about range, of which bfloat16 has enough.
        strict = inspect.getattr_static(module, "_keep_in_fp32_modules_strict", None) or ()
        patterns = [name.replace("*", ".*") for name in (*strict, *(names if dtype == torch.float16 else ()))]
    return re.compile("|".join(patterns)) if patterns and dtype.itemsize < 4 else None


def keep_in_float32(root: nn.Module, dtype: torch.dtype) -> None:
    """Widen what the model declares as float32, before it is given its values."""
    for tensor in declared_float32(root, dtype):
        tensor.data = tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_declared(
    root: nn.Module, params: Sequence[Tensor], types: Sequence[torch.dtype | None]
) -> list[torch.dtype | None]:
    """The compute types of `params`, with None for those that the model declares as float32."""
    kept = {(id(tensor), dtype) for dtype in set(types) if dtype for tensor in declared_float32(root, dtype)}
    return [None if (id(param), dtype) in kept else dtype for param, dtype in zip(params, types, strict=True)]


# Casting at layers


class CastInputs:
    """A forward pre-hook."""

    is_torchs = True  # Whether the layer is one of torch's own, or of a subclass.

    def __init__(self, dtype: torch.dtype, is_torchs: bool) -> None:
        self.dtype, self.is_torchs = dtype, is_torchs

    @torch_internals.never_compiled
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args and not (kwargs or args[1:]) and type(args[0]) is Tensor and args[0].dtype is self.dtype:
            return None  # As for nearly every layer.
        if not self.is_torchs and getattr(_thread, "dtype", None) is self.dtype:
            return None
        # One by one, since the compiler can trace the walk of a tensor, but not that of a tuple.
        args = tuple([trees.map_leaves(value, Tensor, self._cast) for value in args])
        return args, {name: trees.map_leaves(value, Tensor, self._cast) for name, value in kwargs.items()}

    def _cast(self, tensor: Tensor, _: str) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor


def hooks_for(root: nn.Module, types: Mapping[int, torch.dtype]) -> Iterator[tuple[nn.Module, CastInputs]]:
    """For each layer, whose type may differ from its neighbour's. `types` is by parameter id."""
    # A model that declares float32 parts passes float32 through its own layers on purpose: T5 has activations that
    # float16 cannot hold. And the root's own code is the one that gets the labels.
    declaring = [one for one in root.modules() if any(_declared_pattern(one, dtype) for dtype in set(types.values()))]
    casting_itself = {id(root)} | {id(inner) for module in declaring for inner in module.modules()}
    for module in root.modules():
        # Two kinds of module compute with their weights themselves although they have children.
        is_layer = isinstance(module, nn.MultiheadAttention) or parametrize.is_parametrized(module)
        is_layer = is_layer or next(module.children(), None) is None
        if is_layer and (id(module) not in casting_itself or is_layer_of_torch(module)):
            params = [param for param in module.parameters() if id(param) in types]
            if dtype := most_common_type(params, [types[id(param)] for param in params]):
                yield module, CastInputs(dtype, is_layer_of_torch(module))


def is_layer_of_torch(module: nn.Module) -> bool:
    return any(kind is not nn.Module and kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__)


def most_common_type(params: Sequence[Tensor], types: Sequence[torch.dtype | None]) -> torch.dtype | None:
    """By the number of elements."""
    sizes = Counter[torch.dtype]()
    for param, dtype in zip(params, types, strict=True):
        if dtype is not None:
            sizes[dtype] += param.numel()
    return sizes.most_common(1)[0][0] if sizes else None


# Casting at operators


def _operators(names: str) -> frozenset[Any]:
    owners = torch, Tensor, F, torch.linalg
    return frozenset(getattr(owner, name) for owner in owners for name in names.split() if hasattr(owner, name))


_IN_THE_COMPUTE_TYPE = _operators(
    """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner addmm addbmm baddbmm addmv einsum
    tensordot multi_dot vecdot grouped_mm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    layer_norm group_norm rms_norm prelu embedding_bag scaled_dot_product_attention multi_head_attention_forward"""
)
# These take labels and coordinates, which must not be rounded.
_IN_THE_WIDER_TYPE = _operators(
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    cross_entropy nll_loss grid_sample cdist cross lerp allclose isclose complex polar solve lstsq"""
)
_IN_THE_FIRST_TYPE = _operators(
    """__setitem__ index_put index_put_ index_add index_add_ index_copy index_copy_ scatter scatter_ scatter_add
    scatter_add_ scatter_reduce scatter_reduce_ masked_scatter masked_scatter_ lerp_ addmm_ baddbmm_"""
)
_CAST = _IN_THE_COMPUTE_TYPE | _IN_THE_WIDER_TYPE | _IN_THE_FIRST_TYPE
_thread = threading.local()  # Its `dtype` is that of the innermost `CastOperands`.


class CastOperands(TorchFunctionMode):
    """Gives one type to the operands of an operator that cannot mix the compute type with another."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __enter__(self) -> None:
        self._before, _thread.dtype = getattr(_thread, "dtype", None), self.dtype
        super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        _thread.dtype = self._before
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _CAST:
            return func(*args, **kwargs)
        found = [dtype for value in (*args, *kwargs.values()) for dtype in self._types_in(value)]
        others = [dtype for dtype in found if dtype != self.dtype]
        if not others or self.dtype not in found or "out" in kwargs:
            return func(*args, **kwargs)
        dtype = self.dtype
        if func in _IN_THE_WIDER_TYPE:
            dtype = torch.promote_types(dtype, others[0])
        elif func in _IN_THE_FIRST_TYPE:
            dtype = found[0]
        return func(*[_cast(one, dtype) for one in args], **{name: _cast(one, dtype) for name, one in kwargs.items()})

    def _types_in(self, value: Any) -> list[torch.dtype]:
        if type(value) in (list, tuple):
            return [dtype for one in value for dtype in self._types_in(one)]
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return []
        return [self.dtype if isinstance(value, ShardedParameter) else value.dtype]  # An operator gets its whole.


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_cast(one, dtype) for one in value])
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def cast_beside_weights(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a custom function. If operators are watched and it is given a weight, they get one type."""
    dtype = getattr(_thread, "dtype", None)
    if dtype is None or not any(type(one) is Weight and one.dtype is dtype for one in args):
        return args
    return tuple(one if isinstance(one, nn.Parameter) else _cast(one, dtype) for one in args)


def has_other_type(inputs: Any, dtype: torch.dtype) -> bool:
    return any(tensor.dtype is not dtype and tensor.is_floating_point() for tensor in trees.leaves(inputs, Tensor))


def as_now() -> contextlib.AbstractContextManager[None]:
    """A context in which operands are cast as they are at this moment, for a recomputation."""
    dtype = getattr(_thread, "dtype", None)
    return contextlib.nullcontext() if dtype is None else CastOperands(dtype)
