"""Logits that are not computed until something needs them all at once.

The head returns a tensor that has a shape and no memory, and holds the head's input. Scaling, capping, casting,
reshaping and slicing give another such tensor. `cross_entropy` and `argmax` run the head in chunks. Any other use
computes the whole logits as the plain model did, so the code between a head and its loss need not be known here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import torch_internals, trees
from sharded.errors import ShardedError
from sharded.runtime.deferred import Deferred
from sharded.runtime.long_context import chunks
from sharded.runtime.long_context.tokenwise import Output

Step = Callable[[Tensor], Tensor]


def _functions(names: str) -> frozenset[Any]:
    return frozenset(getattr(one, name) for one in (torch, Tensor) for name in names.split() if hasattr(one, name))


_ATTRIBUTES = "shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"
_DESCRIBING = _functions("size dim ndimension numel nelement __len__ element_size is_floating_point is_complex") | {
    getattr(Tensor, name).__get__ for name in _ATTRIBUTES
}
_ELEMENTWISE = _functions(
    """add sub mul div true_divide neg tanh sigmoid clamp clip __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __truediv__ __neg__ float double half bfloat16 to type"""
)
_RESHAPING = _functions("view reshape flatten unflatten squeeze unsqueeze contiguous")
_ARGMAX = _functions("argmax")
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class HeadCall:
    """One call of a head, which all the logits that are derived from its result share."""

    def __init__(self, moment: chunks.Moment, forward: Step, hidden: Tensor, size: int, is_linear: bool) -> None:
        self.moment, self.forward, self.size, self.is_linear = moment, forward, size, is_linear
        self.derived: list[weakref.ref[DeferredLogits]] = []  # In the order in which they were made.
        self.has_loss = False
        self._hidden, self._version = hidden, None if hidden.is_inference() else torch_internals.version_of(hidden)

    @contextlib.contextmanager
    def running(self, differentiable: bool) -> Iterator[None]:
        model, name = self.moment.model, chunks.name_of(self.moment.module)
        is_edited = self._version is not None and torch_internals.version_of(self._hidden) != self._version
        if model.problem is not None or is_edited or self.moment.have_weights_changed():
            raise ShardedError(
                f"chunk_tokens= computes logits only when they are used, and the weights or the input of {name} have "
                "changed since that forward. Use the logits before optimizer.step(), or keep what you need of them "
                "then, such as logits.argmax(-1) or logits.detach()."
            )
        mode = torch.inference_mode(False) if differentiable else contextlib.nullcontext()
        with mode, torch.set_grad_enabled(differentiable), chunks.holding_weights(model, self.moment.module):
            yield

    def logits_of(self, rows: Tensor) -> Tensor:
        with self.moment.restored():
            return self.forward(rows)


@dataclass(frozen=True)
class _Recipe:
    """These logits are the `steps` applied to the head's result for `rows`, which has their shape but for the last."""

    call: HeadCall
    rows: Tensor
    steps: tuple[Step, ...]
    differentiable: bool
    make_whole: Callable[[], Tensor] = field(repr=False)  # As the plain model did, from the logits before these.

    def of_chunk(self, rows: Tensor) -> Tensor:
        logits = self.call.logits_of(rows)
        for step in self.steps:
            logits = step(logits)
        return logits

    def in_chunks(self, function: Callable[..., Tensor], *others: Tensor) -> Tensor:
        """`function(logits, *others)`, for logits of the shape [tokens, classes]."""
        tensors = self.rows.reshape(-1, self.rows.shape[-1]), *others
        return chunks.in_chunks(lambda rows, *rest: function(self.of_chunk(rows), *rest), tensors, self.call.size)


class DeferredLogits(Deferred):
    """Its state is a recipe, or the whole logits once they have been computed, or why they cannot be."""

    _state: _Recipe | Tensor | str

    @staticmethod
    def __new__(cls, state: _Recipe | str, shape: Any, dtype: torch.dtype, device: torch.device) -> DeferredLogits:
        self: DeferredLogits = torch_internals.make_wrapper(cls, shape, dtype=dtype, device=device)
        self._state = state
        if isinstance(state, _Recipe):
            state.call.derived.append(weakref.ref(self))
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def has_loss(self) -> bool:
        """Whether a loss has been taken from the same call of the head."""
        return not isinstance(self._state, _Recipe) or self._state.call.has_loss

    def whole(self) -> Tensor:
        """All that are derived from the same call become whole too, so that an edit in place reaches only its views."""
        if isinstance(self._state, _Recipe):
            for logits in [reference() for reference in self._state.call.derived]:
                if logits is not None:
                    logits._compute()
        if isinstance(self._state, str):
            raise ShardedError(self._state)
        assert isinstance(self._state, Tensor)
        return self._state

    def _compute(self) -> None:
        if isinstance(recipe := self._state, _Recipe):
            with torch.set_grad_enabled(recipe.differentiable):
                self._state = recipe.make_whole()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._state) if isinstance(self._state, Tensor) else f"DeferredLogits({list(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch_internals.without_torch_function():
                return func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_apply)(func, args, kwargs or {})
        return _apply(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise ShardedError(
            f"chunk_tokens= has deferred these logits, and {func} was given them in a way that has no gradient. "
            "Pass logits.clone(), which computes them."
        )


def defer(call: HeadCall, hidden: Tensor, output: Output) -> DeferredLogits:
    differentiable = torch.is_grad_enabled()

    def make_whole() -> Tensor:
        with call.running(differentiable):
            return call.logits_of(hidden)

    recipe = _Recipe(call, hidden, (), differentiable, make_whole)
    return DeferredLogits(recipe, (*hidden.shape[:-1], output.width), output.dtype, hidden.device)


def made_whole(tree: Any) -> Any:
    return trees.map_leaves(tree, DeferredLogits, lambda logits, _: logits.whole())


def _apply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    logits = args[0] if args and type(args[0]) is DeferredLogits else None
    if logits is not None and isinstance(logits._state, str) and func is Tensor.float:
        return DeferredLogits(logits._state, logits.shape, torch.float32, logits.device)
    if logits is not None and isinstance(recipe := logits._state, _Recipe):
        if (result := _without_the_whole(logits, recipe, func, args[1:], kwargs)) is not None:
            return result
        if recipe.call.moment.model.is_running():
            chunks.warn(
                recipe.call.moment.model,
                f"chunk_tokens= cannot apply {getattr(func, '__name__', func)} to a part of the logits, so the model's "
                "forward computes them whole. Only scaling, capping, casting, reshaping and slicing may come between "
                "the head and F.cross_entropy.",
            )
    args, kwargs = made_whole((tuple(args), kwargs))
    return func(*args, **kwargs)


def _without_the_whole(logits: DeferredLogits, recipe: _Recipe, func: Any, rest: Any, kwargs: dict[str, Any]) -> Any:
    """`func(logits, *rest, **kwargs)`, or None if that needs the whole logits."""
    if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
        trained = [recipe.rows, *recipe.call.moment.module.parameters()]
        return recipe.differentiable and any(tensor.requires_grad for tensor in trained)
    if func is F.cross_entropy:
        return _cross_entropy(logits, recipe, _CROSS_ENTROPY.bind(logits, *rest, **kwargs))
    if func in _ARGMAX and (*rest, *kwargs.values()) in ((-1,), (logits.dim() - 1,)) and "keepdim" not in kwargs:
        with recipe.call.running(differentiable=False):
            return recipe.in_chunks(lambda chunk: chunk.argmax(-1)).view(logits.shape[:-1])

    def step(tensor: Tensor) -> Tensor:
        return func(tensor, *rest, **kwargs)  # type: ignore[no-any-return]

    rows, steps, width, dtype = recipe.rows, recipe.steps, logits.shape[-1], logits.dtype
    has_constants_only = not trees.leaves((rest, kwargs), Tensor)
    if func in _ELEMENTWISE and has_constants_only:
        result = step(empty := torch.empty(0, dtype=dtype, device=logits.device))
        if result is empty:
            return logits
        if not isinstance(result, Tensor) or result.device != empty.device or not result.is_floating_point():
            return None
        steps, dtype = (*steps, step), result.dtype
    elif func in _RESHAPING and has_constants_only:
        result = step(torch.empty(logits.shape, dtype=dtype, device="meta"))
        if result.shape[-1:] != (width,) or result.dtype is not dtype:
            return None
        rows = rows.reshape(*result.shape[:-1], rows.shape[-1])
    elif func is Tensor.__getitem__ and (index := _split_index(rest[0], logits.dim())) is not None:
        of_tokens, of_classes = index
        rows = rows[of_tokens]
        if of_classes != slice(None):
            steps, width = (*steps, lambda chunk: chunk[..., of_classes]), len(range(width)[of_classes])
    else:
        return None
    differentiable = recipe.differentiable and torch.is_grad_enabled()
    derived = replace(recipe, rows=rows, steps=steps, differentiable=differentiable)
    derived = replace(derived, make_whole=lambda: step(logits._state))  # type: ignore[arg-type]
    return DeferredLogits(derived, (*rows.shape[:-1], width), dtype, logits.device)


def _split_index(index: Any, dims: int) -> tuple[Any, slice] | None:
    """An index as one for the tokens and one for the classes, if it can be taken apart."""
    if isinstance(index, Tensor):
        return (index, slice(None)) if index.dtype is torch.bool and index.dim() < dims else None
    items = list(index) if type(index) is tuple else [index]
    if not all(type(item) in (int, slice) or item is ... for item in items):
        return None
    at = items.index(...) if ... in items else len(items)
    before, after = items[:at], items[at + 1 :]
    *of_tokens, of_classes = before + [slice(None)] * (dims - len(before) - len(after)) + after
    return (tuple(of_tokens), of_classes) if type(of_classes) is slice and len(of_tokens) == dims - 1 else None


def _cross_entropy(logits: DeferredLogits, recipe: _Recipe, bound: inspect.BoundArguments) -> Tensor | None:
    bound.apply_defaults()
    given, call = bound.arguments, recipe.call
    target, ignored, smoothing = given["target"], given["ignore_index"], given["label_smoothing"]
    has_classes = logits.dim() == 2 and target.shape == logits.shape[:1] and target.dtype is torch.int64
    has_weights_or_old_options = any(given[name] is not None for name in ("weight", "size_average", "reduce"))
    if not has_classes or has_weights_or_old_options or given["reduction"] not in ("mean", "sum", "none"):
        return None
    if not math.prod(logits.shape):
        return None
    options = {"ignore_index": ignored, "reduction": "none"}
    with call.running(recipe.differentiable and torch.is_grad_enabled()):
        if _is_for_torch(recipe, logits.dtype) and not smoothing:
            losses = _linear_cross_entropy(recipe, target, options)
        else:
            losses = recipe.in_chunks(functools.partial(F.cross_entropy, label_smoothing=smoothing, **options), target)
    call.has_loss = True
    if given["reduction"] == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total if given["reduction"] == "sum" else total / (target != ignored).sum()).to(losses.dtype)


def _is_for_torch(recipe: _Recipe, dtype: torch.dtype) -> bool:
    """Whether torch has a chunked loss that gives the same result. For 16-bit logits it would round the loss too."""
    moment = recipe.call.moment
    if not hasattr(nn, "LinearCrossEntropyOptions") or not recipe.call.is_linear or recipe.steps or dtype.itemsize < 4:
        return False
    return not moment.uses_autocast and not torch.is_autocast_enabled(moment.model.placement.device_type)


def _linear_cross_entropy(recipe: _Recipe, target: Tensor, options: dict[str, Any]) -> Tensor:
    head: Any = recipe.call.moment.module
    chunking = nn.LinearCrossEntropyOptions(batch_chunk_size=recipe.call.size, chunking_method=None)
    losses = F.linear_cross_entropy(
        recipe.rows, head.weight, target, linear_bias=head.bias, options=chunking, **options
    )
    # A mean over no labels gives each loss an infinite gradient. `cross_entropy` drops it, but this would make it NaN.
    return losses.masked_fill(target == options["ignore_index"], 0)
