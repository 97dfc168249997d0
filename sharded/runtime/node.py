"""The node that a gather leaves in the autograd graph.

Its backward receives the unit's whole gradients. It lives exactly as long as the graph, so `retain_graph`, several
forwards and recomputation need no counting.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.runtime.state import ModelState
from sharded.runtime.unit import Unit, requires_grad
from sharded.runtime.wholes import ForwardRecord

Receive = Callable[[Any, list[Tensor | None]], None]  # Is given a node and its gradients, whose list it may empty.
OUTDATED_GRAPH = "The model has been given new parameters since this forward. Run the forward again."


@dataclass(slots=True)
class Gathered:
    """What a node is for."""

    model: ModelState
    unit: Unit
    positions: list[int]  # Of the parameters in the unit.
    exact: bool  # Whether the wholes are in the shards' own type.
    record: ForwardRecord | None
    receive: Receive
    number: int = field(default_factory=itertools.count().__next__)  # In the order in which they are made.


class GatherNode(torch.autograd.Function):
    # Where torch has this, the gradients come in one list, and autograd keeps none. Each is then freed once packed.
    boxed_grads_call = hasattr(torch.autograd.Function, "boxed_grads_call")

    @staticmethod
    def forward(ctx: Any, gathered: Gathered, wholes: list[Tensor], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.gathered = gathered
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, wholes))

    @staticmethod
    @torch_internals.never_compiled
    def backward(ctx: Any, *grads: Any) -> tuple[None, ...]:
        ctx.gathered.receive(ctx, grads[0] if GatherNode.boxed_grads_call else list(grads))
        return (None,) * (len(ctx.gathered.positions) + 2)


# `GatherNode.apply`, without its search of each argument for tensors that have escaped from `torch.func`.
_apply = super(torch_internals.FUNCTION_BASE, GatherNode).apply


def connect(gathered: Gathered, wholes: dict[int, Tensor]) -> Any:
    """Replace the wholes (by position) of trainable parameters with tensors that lead to them. Returns the node."""
    params = gathered.unit.params
    with torch_internals.without_torch_function():
        gathered.positions = trainable = [at for at in wholes if requires_grad(params[at])]
        if not trainable:
            return None
        outputs = _apply(gathered, [wholes[at] for at in trainable], *[params[at] for at in trainable])
    wholes.update(zip(gathered.positions, outputs, strict=True))
    if gathered.record is not None:
        gathered.record.nodes.append(weakref.ref(outputs[0].grad_fn))
    return outputs[0].grad_fn
