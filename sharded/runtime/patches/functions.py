"""A custom `autograd.Function` gets the whole of each parameter that it is handed, as an operator does."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sharded.errors import ShardedError
from sharded.runtime import aliases, casting
from sharded.runtime.deferred import Deferred
from sharded.runtime.patches.mechanism import replaced
from sharded.runtime.unit import MARK
from sharded.runtime.weights import parameter_of, stand_for, take_aliases
from sharded.tensor import PARAMETER_TYPES, ShardedParameter
from sharded.tensor.packed import scales_of, with_scales
from sharded.tensor.parameter import whole_for_autograd
from sharded.torch_internals import HOLDER_OF_APPLY, is_unwritten, never_compiled, version_of, watch_for_writes


@contextlib.contextmanager
def wholes_for_functions() -> Iterator[None]:
    with replaced(HOLDER_OF_APPLY, "apply", _applying), replaced(BackwardCFunction, "saved_tensors", _unpacking):
        yield


def _applying(stock: Any) -> Any:
    @never_compiled
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = stock.__get__(None, _saving_its_weight(cls) if _is_4bit_product(cls, args) else cls)
        if any(isinstance(one, Deferred) for one in args):
            args = tuple(one.whole() if isinstance(one, Deferred) else one for one in args)
        args = casting.cast_beside_weights(args)
        params = {id(one): one for one in args if type(one) in PARAMETER_TYPES and one.owner() is not None}
        if not params:
            return run(*args, **kwargs)
        owner = next(iter(params.values())).owner()
        wholes = {key: whole_for_autograd(param) for key, param in params.items()}
        versions: dict[int, int] = {}
        if not owner.is_running():  # Inside a pass, the runtime itself looks out for edits.
            versions = {key: _watch(params[key], whole) for key, whole in wholes.items() if _can_be_edited(whole)}
        with owner.saved_tensor_hooks():
            result = run(*(wholes.get(id(one), one) for one in args), **kwargs)
        for key, version in versions.items():
            _write_back(params[key], wholes[key], version)
        return result

    return classmethod(apply)


def _is_4bit_product(cls: type, args: tuple[Any, ...]) -> bool:
    """Whether it is that of bitsandbytes, on a gathered weight."""
    functions = sys.modules.get("bitsandbytes.autograd._functions")
    if functions is None or cls is not getattr(functions, "MatMul4Bit", None):
        return False
    return hasattr(args[1].untyped_storage(), MARK)


@functools.cache
def _saving_its_weight(stock: Any) -> Any:
    """bitsandbytes' product keeps its weight as attributes, where no hook sees it. Every unit would stay whole."""

    class Saving4Bit(stock):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            output = stock.forward(ctx, *args)
            if getattr(ctx, "tensors", (None, None))[1] is not None:
                ctx.save_for_backward(ctx.tensors[1], *scales_of(ctx.state))
                ctx.tensors, ctx.state = None, with_scales(ctx.state, [None, None])
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if getattr(ctx, "tensors", ()) is not None:
                return stock.backward(ctx, *grads)
            (weight, *scales), bare = ctx.saved_tensors, ctx.state
            ctx.tensors, ctx.state = (None, weight), with_scales(bare, scales)
            try:
                return stock.backward(ctx, *grads)
            finally:
                ctx.tensors, ctx.state = None, bare

    return Saving4Bit


def _can_be_edited(whole: Tensor) -> bool:
    return type(whole) is Tensor and not whole.is_inference() and whole.numel() > 0


def _watch(param: ShardedParameter, whole: Tensor) -> int:
    """Returns the whole's version."""
    watch_for_writes(whole.detach())
    stand_for(whole, param)
    return version_of(whole)


def _write_back(param: ShardedParameter, whole: Tensor, version: int) -> None:
    if is_unwritten(whole) or whole.untyped_storage() is param.local.untyped_storage():
        return
    if version_of(whole) != version or any(map(version_of, take_aliases(whole))):
        aliases.exempt(whole.untyped_storage())
        param.data.copy_(whole.detach())
    # On a GPU every custom kernel takes a pointer, and comparing would make the host wait at each step.
    elif whole.is_cpu and not torch.allclose(param.spec.take(whole.detach()), param.local, 0, 0, equal_nan=True):
        raise ShardedError(
            f"An autograd.Function outside the model has edited {param.spec.name} through a pointer, which does not "
            "reach the weight. Edit it with torch's operators, or call the function inside the forward."
        )


def _unpacking(stock: Any) -> property:
    @never_compiled
    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        """Autograd unpacks a saved weight as a new object, which gets the parameter's attributes and `.grad` here."""
        tensors: tuple[Any, ...] = stock.__get__(ctx)
        for tensor in tensors:
            if type(tensor) is not Tensor or tensor.layout is not torch.strided:
                continue
            if (param := parameter_of(tensor)) is not None:
                stand_for(tensor, param)
            elif not tensor.requires_grad and (param := _frozen_parameter_of(tensor)) is not None:
                vars(tensor).update(param.user_attributes())
        return tensors

    return property(saved_tensors)


def _frozen_parameter_of(tensor: Tensor) -> ShardedParameter | None:
    try:
        provenance, at, _ = getattr(tensor.untyped_storage(), MARK)
    except (AttributeError, RuntimeError):  # It is no weight, or has no storage.
        return None
    model = provenance.model()
    param = model.units[provenance.unit].params[at] if model is not None and model.id == provenance.model_id else None
    return param if param is not None and tensor.shape == param.spec.cut.shape else None
