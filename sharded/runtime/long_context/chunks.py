"""Running a function on a few tokens at a time. Each chunk keeps only its inputs, and runs again in the backward."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sharded.runtime import casting
from sharded.runtime.model import Model
from sharded.runtime.table import table_of
from sharded.tensor import Shard
from sharded.torch_internals import version_of

# Makes a record of modules, whose `restored()` is a context in which they are as they were. It comes from `recompute`,
# which lies above this folder.
Remember = Callable[[list[nn.Module]], Any]


class Moment:
    """A module as one of its calls found it: its attributes, its weights, and the types that it was to compute in."""

    def __init__(self, model: Model, module: nn.Module, remember: Remember) -> None:
        self.model, self.module = model, module
        self._state, self._casting = remember(list(module.modules())), casting.as_now()
        kind = model.placement.device_type
        self.uses_autocast = torch.is_autocast_enabled(kind)
        self._autocast = functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind), self.uses_autocast)
        self._params = list(module.parameters())
        self._edits, self._tracked_edits = self._count("edits"), self._count("tracked_edits")

    def _count(self, counter: str) -> list[int]:
        return [
            getattr(one.alias_state, counter) if isinstance(one, Shard) else version_of(one) for one in self._params
        ]

    def have_weights_changed(self) -> bool:
        return self._count("edits") != self._edits

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        if self._count("tracked_edits") != self._tracked_edits:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: the "
                f"weights of {name_of(self.module)} have changed since the forward. Step after the backward."
            )
        with self._state.restored(), self._autocast(), self._casting:
            yield


def name_of(module: nn.Module) -> str:
    return getattr(table_of(module), "name", "") or "the model"


def warn(model: Model, message: str, key: str | None = None) -> None:
    """Once for each model and `key`, which is the message unless it is given."""
    if (key or message) not in model.warned:
        model.warned.add(key or message)
        warnings.warn(message, stacklevel=1)


def units_in(module: nn.Module) -> list[int]:
    """Those that a call of it gathers, or the calls that it makes."""
    tables = [table for table in map(table_of, module.modules()) if table is not None]
    return [number for table in tables if not table.has_experts for number in table.units]


@contextlib.contextmanager
def holding_weights(model: Model, module: nn.Module) -> Iterator[None]:
    """A call of the module, in which its units are gathered once for all chunks, and get one node in the graph."""
    name = name_of(module)
    model.forward.take_turn(model, module, name)
    depth = len(model.forward.calls)
    try:
        try:
            model.forward.enter(model, module, name, units_in(module))
        finally:
            model.forward.end_turn()
        yield
    finally:
        model.forward.unwind(depth)


def in_chunks(function: Callable[..., Tensor], tensors: Sequence[Tensor], size: int | list[int]) -> Tensor:
    """`function(*tensors)`, where dimension 0 of each of those and of the result is the tokens."""
    chunks = zip(*(tensor.split(size) for tensor in tensors), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([function(*chunk) for chunk in chunks])
    results, inputs = [], set()
    for chunk in chunks:
        results.append(checkpoint(function, *chunk, use_reentrant=False, preserve_rng_state=False))
        inputs |= {tensor.grad_fn for tensor in chunk}
    _sum_gradients_in_float32(results, inputs)
    return torch.cat(results)


def _sum_gradients_in_float32(results: list[Tensor], inputs: set[Any]) -> None:
    """Autograd would add up the chunks' gradients of a 16-bit weight in its own type, and round after each chunk."""
    uses: dict[tuple[Any, int], list[tuple[Any, int]]] = defaultdict(list)  # By a gather's node, and its output.
    seen, due = {None, *inputs}, [result.grad_fn for result in results]
    while due:
        if (node := due.pop()) is None or node in seen:
            continue
        seen.add(node)
        for at, (below, output) in enumerate(node.next_functions):
            if (gathered := getattr(below, "gathered", None)) is None:
                due.append(below)
            elif gathered.unit.compute_types[gathered.positions[output]].itemsize < 4:
                uses[below, output].append((node, at))
    for places in uses.values():
        total = _Sum(len(places))
        for number, (node, at) in enumerate(places):
            node.register_hook(functools.partial(total.take, number, at))


class _Sum:
    """Takes one weight's gradient from each node that uses it, and gives the last of those the sum in its place."""

    def __init__(self, count: int) -> None:
        self._count, self._arrived = count, set[int]()
        self._total: Tensor | None = None
        self._dtype = torch.float32

    def take(self, number: int, at: int, grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        if number in self._arrived:  # An earlier backward has failed on its way.
            self._arrived, self._total = set(), None
        self._arrived.add(number)
        if (grad := grads[at]) is not None:
            self._total, self._dtype = grad.float() if self._total is None else self._total.add_(grad), grad.dtype
        given = None
        if len(self._arrived) == self._count:
            given = None if self._total is None else self._total.to(self._dtype)
            self._arrived, self._total = set(), None
        return (*grads[:at], given, *grads[at + 1 :])
