"""Averaging reduced rows among the replicas that hold the same rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharded.runtime import plain
from sharded.runtime.gradients import PUT_OFF, zeros_like

if TYPE_CHECKING:
    from sharded.runtime.model import Model


def put_off_bits(model: Model) -> int:
    """The parameters whose gradient still holds only this replica's sum."""
    grads = ((index, model.params[index].grad) for index in model.put_off)
    return sum(1 << index for index, grad in grads if grad is not None and grad.cell.unreduced is not None)


def average(model: Model, aside: dict[int, Tensor], got: int, put_off: int, now: bool) -> None:
    """Average the rows that a backward has put `aside`, and the gradients in `put_off`; or only those that hooks await.

    The part of a gradient that was averaged before is the same on all replicas, so averaging it again does no harm.
    """
    due = [aside[i] for i in sorted(aside) if got >> i & 1 and (now or any(model.params[i].gradient_hooks))]
    if now:
        model.put_off -= {index for index in model.put_off if put_off >> index & 1}
        for index, param in enumerate(model.params):
            if put_off >> index & 1:
                param.grad = zeros_like(param) if param.grad is None else param.grad
                if param.grad.cell.unreduced is PUT_OFF:
                    param.grad.cell.unreduced = None
                due.append(param.grad.local)
    with torch.no_grad():
        plain.average(model.engine, model.placement.device, due, model.placement.grid.replicas)


def mark_put_off(model: Model, got: int) -> None:
    """Until the replicas' sum, any use of these gradients is an error."""
    for index, param in enumerate(model.params):
        if got >> index & 1 and param.grad is not None and not any(param.gradient_hooks):
            model.put_off.add(index)
            param.grad.cell.unreduced = PUT_OFF
