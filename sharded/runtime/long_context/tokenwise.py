"""Trying whether a layer treats each token by itself, so that it may be given a few at a time.

The first try watches the layer's operators, which needs no values: tokens must stay in front, and be neither summed nor
chosen among. The second holds a call on many tokens against calls on parts of them. One token is NaN in it, which shows
mixing even behind a weight that starts as zeros.
"""

from __future__ import annotations

import enum
import itertools
import random
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sharded import rng, torch_internals, trees
from sharded.errors import ShardedError
from sharded.isolation import Isolated

_PRIMES = 37, 41, 43, 47, 53, 59, 61, 67  # Numbers of tokens that can be told from a layer's own sizes.
_ROUTING = {"topk", "argmax", "argmin", "sort", "argsort", "nonzero"}
_CONSTANTS = bool, int, float, str
# Relative to the whole output. That of float32 leaves room for TF32.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 5e-3}
_TOLERANCE_OF_OTHER_TYPES = 5e-2
_thread = threading.local()


class Obstacle(enum.Enum):
    """Why a layer must take all its tokens at once."""

    MIXES = "it does not treat each token by itself"
    IS_RANDOM = "it draws random numbers, as dropout does, and chunks would draw other ones. Set its dropout to 0"
    KEEPS = "its forward changes or keeps something besides its result, and would do so for each chunk"
    HAS_HOOKS = "a module inside it has hooks, which would be given chunks. Remove them"


class Output(NamedTuple):
    """What a layer makes of one token."""

    width: int
    dtype: torch.dtype


class _Found(Exception):
    pass


def settings_of(modules: Sequence[nn.Module]) -> tuple[Any, ...]:
    """What a probe's answer may depend on: the mode, the rate of dropout, the active adapters, and the like."""
    found: list[Any] = list(map(type, modules))
    for module in modules:
        for value in vars(module).values():
            items = value if type(value) is list else [value]
            found += [item for item in items if type(item) in _CONSTANTS]
    return tuple(found)


def has_hooks(modules: Sequence[nn.Module]) -> bool:
    """Other than the library's own."""
    hooks = itertools.chain.from_iterable(map(torch_internals.call_hooks_of, modules))
    return any(not str(getattr(hook, "__module__", "")).startswith("sharded.") for hook in hooks)


def is_probing() -> bool:
    """If so, the layers inside the probed one are to take their tokens as they come."""
    return getattr(_thread, "is_probing", False)


def probe(forward: Callable[..., Any], modules: Sequence[nn.Module], like: Tensor) -> Output | Obstacle:
    """`modules` are the layer and those in it, whose state the caller puts back. `like` is the input of a real call."""
    sizes = {size for param in modules[0].parameters() for size in param.shape} | {like.shape[-1]}
    count = next((prime for prime in _PRIMES if all(size % prime for size in sizes if size)), _PRIMES[-1])
    kind, generators = like.device.type, [(one, rng.state_of(one)) for one in (random, np.random)]
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
    _thread.is_probing = True
    try:
        with Isolated(), autocast, torch.no_grad():
            output = _watch(forward, like, count)
            settings = settings_of(modules)  # Only now, since a layer may set itself up in its first call.
            _watch(forward, like, count)
            if not all(rng.is_in_state(*pair) for pair in generators):
                return Obstacle.IS_RANDOM
            if settings_of(modules) != settings:
                return Obstacle.KEEPS
            has_values = not isinstance(like, torch_internals.FakeTensor)
            return Obstacle.MIXES if has_values and not _agrees_in_parts(forward, like, count) else output
    except _Found as found:
        return Obstacle(found.args[0])
    except (torch.OutOfMemoryError, ShardedError):
        raise
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):  # It needs a certain number of tokens.
        return Obstacle.MIXES
    finally:
        _thread.is_probing = False
        for pair in generators:
            rng.set_state(*pair)


def _watch(forward: Callable[..., Any], like: Tensor, count: int) -> Output:
    tokens, watcher = like.new_ones(*[1] * (like.dim() - 2), count, like.shape[-1]), _Watcher(count)
    with watcher:
        result = forward(tokens)
    if type(result) is not type(tokens) or result.shape[:-1] != tokens.shape[:-1]:
        raise _Found(Obstacle.MIXES)
    output = Output(result.shape[-1], result.dtype)
    del result
    if any(storage() is not None for storage in watcher.with_tokens):
        raise _Found(Obstacle.KEEPS)
    return output


class _Watcher(torch_internals.DispatchMode):
    """Stops a layer at the first operator that stands in the way, before that has drawn or changed anything."""

    def __init__(self, count: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._made = count, set[int]()
        self.with_tokens: list[weakref.ref[Any]] = []  # The new storages that hold something for each token.

    @torch_internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # A fake tensor is asked for its device.
            return func(*args, **(kwargs or {}))
        name, operands = func.overloadpacket.__name__, trees.leaves((args, kwargs), Tensor)
        if "attention" in name or name in _ROUTING or "c10d" in func.namespace:
            raise _Found(Obstacle.MIXES)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _Found(Obstacle.IS_RANDOM)
        if name.endswith("_") and operands and id(operands[0].untyped_storage()) not in self._made:
            raise _Found(Obstacle.KEEPS)
        result = func(*args, **(kwargs or {}))
        results = trees.leaves(result, Tensor)
        has_tokens = any(self._count in operand.shape for operand in operands)
        if has_tokens and not (results and all(map(self._has_tokens_in_front, results))):
            raise _Found(Obstacle.MIXES)
        if not has_tokens and name == "arange" and self._count in result.shape:  # Positions.
            raise _Found(Obstacle.MIXES)
        for tensor in results:
            if not func.is_view and tensor.layout is torch.strided:
                self._made.add(id(tensor.untyped_storage()))
                if has_tokens:
                    self.with_tokens.append(weakref.ref(tensor.untyped_storage()))
        return result

    def _has_tokens_in_front(self, tensor: Tensor) -> bool:
        sizes = [size for size in tensor.shape if size != 1]
        return not tensor.numel() or (sizes[:1] == [self._count] and self._count not in sizes[1:])


def _agrees_in_parts(forward: Callable[..., Any], like: Tensor, count: int) -> bool:
    values = torch.randn(2 * count, like.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
    tokens, ones = values.to(like), [1] * (like.dim() - 2)

    def as_samples(rows: Tensor) -> Tensor:
        return rows.view(*ones[1:], 2, count, -1) if ones else rows

    whole = forward(as_samples(tokens)).flatten(0, -2).double()
    parts = [forward(part.view(*ones, *part.shape)) for part in tokens.split([count + 3, 1, count - 4])]
    error = (torch.cat(parts, -2).flatten(0, -2) - whole).norm()
    if not error <= _TOLERANCES.get(parts[0].dtype, _TOLERANCE_OF_OTHER_TYPES) * whole.norm():
        return False
    tokens[count // 2] = torch.nan
    spoiled = forward(as_samples(tokens)).flatten(0, -2).isnan().any(-1)
    spoiled[count // 2] = False
    return not spoiled.any()
