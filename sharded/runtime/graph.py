"""The node that a gather leaves in the autograd graph.

Its backward is the unit's post-backward hook. It lives exactly as long as the graph, so `retain_graph`, several
forwards and recomputation need no counting.
"""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.runtime.gradients import requires_grad
from sharded.runtime.unit import Source, Unit, Whole

if TYPE_CHECKING:
    from sharded.runtime.model import Model

_NUMBERS = itertools.count()


class Ticket:
    """What one forward leaves for its backward. Only its graph holds it."""

    def __init__(self, model: Model, name: str) -> None:
        self.model, self.name, self.number = model, name, next(_NUMBERS)
        self.nodes: list[weakref.ref[Any]] = []
        self.kept: dict[int, Whole] = {}  # By the id of the node, or of the unit, that they are kept for.
        self.looked_up: list[Whole] = []  # Kept only for further forwards, until the backward begins.
        self.latest: tuple[int, Whole] | None = None  # While the forward runs: the unit that it last bound.
        self.saved_last: list[Source] = []  # The weights that the forward has saved since it last bound a unit.

    def due(self) -> list[Model]:
        """The models that the running backward will produce gradients for, through this forward."""
        self.nodes = [reference for reference in self.nodes if reference() is not None]
        models: dict[int, Model] = {}
        for reference in self.nodes:
            node = reference()
            if node is not None and node.job.model.id not in models and torch_internals.will_execute(node):
                models[node.job.model.id] = node.job.model
        return list(models.values())


class Job(NamedTuple):
    model: Model
    unit: Unit
    positions: list[int]  # Of the parameters that the node is for.
    exact: bool
    ticket: Ticket | None


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, wholes: list[Tensor], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.job = job
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, wholes))

    @staticmethod
    @torch_internals.left_alone
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.job.model.engine.passes.backward.receive(ctx, grads)
        return (None,) * (len(grads) + 2)


def connect(model: Model, unit: Unit, wholes: dict[int, Tensor], exact: bool, ticket: Ticket | None) -> Any:
    """Replace the wholes (by position) of trainable parameters with tensors that lead to them. Returns the node."""
    with torch_internals.without_torch_function():
        positions = [at for at in wholes if requires_grad(unit.params[at])]
        if not positions:
            return None
        job = Job(model, unit, positions, exact, ticket)
        params = map(unit.params.__getitem__, positions)
        outputs = torch_internals.apply_function(Gather, job, list(map(wholes.__getitem__, positions)), *params)
    wholes.update(zip(positions, outputs, strict=True))
    node = outputs[0].grad_fn
    if ticket is not None:
        ticket.nodes.append(weakref.ref(node))
    return node
