"""What takes the place of the forward of a head or a layer under `chunk_tokens=`. A pickled model names it here."""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.runtime.long_context import chunks, logits, tokenwise
from sharded.runtime.long_context.tokenwise import Obstacle, Output
from sharded.runtime.model import Model
from sharded.runtime.table import table_of
from sharded.runtime.weights import Weight

_MAX_ANSWERS = 8
_PLAIN = Tensor, torch_internals.FakeTensor


class Role(enum.Enum):
    HEAD = enum.auto()
    LAYER = enum.auto()  # It takes one tensor.
    EXPERTS = enum.auto()  # It takes tokens, their choices and those choices' weights. The router is outside it.


class ChunkedForward:
    def __init__(
        self, module: nn.Module, role: Role, remember: chunks.Remember, replaced: Callable[..., Any] | None
    ) -> None:
        self._module = weakref.ref(module)  # The module owns this object.
        self.role, self._remember = role, remember
        self.replaced = replaced  # A forward that someone else had put on the instance.
        self.__name__ = "forward"
        self._answers: dict[Any, Output | Obstacle] = {}  # Of the probes so far, by what they may depend on.
        self._mixes = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module: Any = self._module()
        return self.replaced or type(module).forward.__get__(module)

    def __reduce__(self) -> Any:
        return ChunkedForward, (self._module(), self.role, self._remember, self.replaced)

    @torch_internals.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(*args, **kwargs)
        return self._call(*args, **kwargs)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        model, forward = getattr(table_of(module), "model", None), self.__wrapped__
        size = None if model is None else model.options.chunk_tokens
        if model is None or size is None or kwargs or not self._takes_in_chunks(args, size):
            return forward(*args, **kwargs)
        with chunks.holding_weights(model, module):
            answer = self._probe(model, module, args[0])
            if isinstance(answer, Obstacle):
                if answer is not Obstacle.MIXES or self.role is Role.HEAD:
                    what = f"chunk_tokens= gives {chunks.name_of(module)}, and any layer like it, all tokens at once"
                    chunks.warn(model, f"{what}: {answer.value}.", key=f"{self.role} {answer}")
                return forward(*args)
            moment = chunks.Moment(model, module, self._remember)
            if self.role is not Role.HEAD:
                return _in_chunks(moment, forward, args, size)
            is_linear = type(module) is nn.Linear and self.replaced is None and type(module.weight) in (Weight, *_PLAIN)
            is_linear = is_linear and module.weight.dtype is args[0].dtype
            return logits.defer(logits.HeadCall(moment, forward, args[0], size, is_linear), args[0], answer)

    def _takes_in_chunks(self, args: tuple[Any, ...], size: int) -> bool:
        if self._mixes or tokenwise.is_probing() or len(args) != (3 if self.role is Role.EXPERTS else 1):
            return False
        if torch_internals.in_func_transform() or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return False
        if not all(type(one) in _PLAIN and one.layout is torch.strided and not one.is_nested for one in args):
            return False
        tokens = args[0]
        if not tokens.is_floating_point() or tokens.dim() not in (2, 3) or math.prod(tokens.shape[:-1]) <= size:
            return False
        if self.role is Role.HEAD:
            return not _is_in_a_custom_function()
        return all(one.shape[:-1] == tokens.shape[:-1] for one in args)

    def _probe(self, model: Model, module: nn.Module, tokens: Tensor) -> Output | Obstacle:
        modules, kind = list(module.modules()), tokens.device.type
        if tokenwise.has_hooks(modules[1:]):
            return Obstacle.HAS_HOOKS
        if self.role is Role.EXPERTS:  # transformers lays down what they compute, for the sake of its own kernels.
            return Output(tokens.shape[-1], tokens.dtype)
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = model.id, tokens.dtype, tokens.shape[-1], autocast, tokenwise.settings_of(modules)
        if key not in self._answers:
            if len(self._answers) >= _MAX_ANSWERS:
                self._answers.clear()
            with self._remember(modules).restored():
                answer = tokenwise.probe(self.__wrapped__, modules, tokens)
            self._answers[key], self._mixes = answer, answer is Obstacle.MIXES
        return self._answers[key]


def _in_chunks(moment: chunks.Moment, forward: Callable[..., Tensor], args: tuple[Tensor, ...], size: int) -> Tensor:
    in_front = args[0].shape[:-1]

    def run(*rows: Tensor) -> Tensor:
        with moment.restored():
            return forward(*rows) if len(in_front) == 1 else forward(rows[0].unsqueeze(0)).squeeze(0)

    return torch.unflatten(chunks.in_chunks(run, [one.flatten(0, -2) for one in args], size), 0, in_front)


def _is_in_a_custom_function() -> bool:
    """Such as a reentrant checkpoint, which hands the result to autograd itself, and so needs real logits."""
    hooks = torch_internals.saved_tensor_hooks(False)
    is_recomputed = hooks is not None and torch_internals.belongs_to_recomputation(hooks[0])
    return torch_internals.in_custom_forward() or (torch_internals.in_backward() and not is_recomputed)


def install(module: nn.Module, role: Role, remember: chunks.Remember) -> None:
    """Under a recomputing forward, which must stay on top."""
    holder, key = vars(module), "forward"
    while getattr(holder.get(key), "runs_again", False):
        holder, key = vars(holder[key]), "replaced"
    holder[key] = ChunkedForward(module, role, remember, holder.get(key))


def uninstall(module: nn.Module) -> None:
    holder, key = vars(module), "forward"
    while not isinstance(forward := holder.get(key), ChunkedForward):
        if not hasattr(forward, "replaced"):
            return
        holder, key = vars(forward), "replaced"
    holder[key] = forward.replaced
    if vars(module)["forward"] is None:
        del vars(module)["forward"]
