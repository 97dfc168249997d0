"""`Muon`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.functions import full
from sharded.optim import redistribute
from sharded.tensor.optimizers import explaining_out_of_memory


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with its arguments, state and result, but each matrix is orthogonalized on only one rank.

    A matrix that is not sharded, or that tensor parallelism has split, is orthogonalized on every rank.

    Example:
        matrices = [weight for weight in model.parameters() if weight.ndim == 2]
        optimizer = sharded.optim.Muon(matrices, lr=0.02)
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with explaining_out_of_memory(self):
            self._step_groups()
        return loss

    def _step_groups(self) -> None:
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if any(param.dim() != 2 or param.is_complex() or param.grad.is_sparse for param in params):
                raise ValueError("Muon takes real matrices with dense gradients. Give the other parameters to AdamW.")
            orthogonalize = functools.partial(_orthogonalize, group=group)
            for param in params:
                if not redistribute.can_redistribute(param):
                    _apply_update(param, orthogonalize(full(self._direction(param, group))), group)
            for batch in redistribute.rounds(list(filter(redistribute.can_redistribute, params)), _cost):
                directions: Any = [self._direction(param, group) for param in batch]
                for param, update in zip(batch, redistribute.apply_to_wholes(directions, orthogonalize), strict=True):
                    _apply_update(param, update, group)

    def _direction(self, param: Any, group: dict[str, Any]) -> Tensor:
        """Advance the momentum, and return the matrix to orthogonalize.

        The iteration runs in bfloat16, so casting here, before the matrix is sent, loses nothing.
        """
        state = self.state[param]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(param.grad)
        momentum = state["momentum_buffer"].lerp_(param.grad, 1 - group["momentum"])
        direction: Tensor = param.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        return direction.bfloat16()


def _orthogonalize(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """The Newton-Schulz iteration, with the same operations as torch's: bfloat16 magnifies any change in rounding."""
    linear, cubic, quintic = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


def _apply_update(param: Tensor, update: Tensor, group: dict[str, Any]) -> None:
    rows, columns = param.shape
    if group["adjust_lr_fn"] == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = math.sqrt(max(1, rows / columns))
    rate = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
    param.mul_(1 - rate * group["weight_decay"])
    param.add_(update, alpha=-float(rate * scale))


def _cost(matrix: Tensor) -> int:
    return matrix.numel() * min(matrix.shape)
