"""Finding out why a run diverges."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from sharded.functions.lookup import plain_module, state_of
from sharded.tensor import Shard, reductions


def detect_nonfinite(model: nn.Module) -> AbstractContextManager[None]:
    """A context in which a gradient with a NaN or an infinity makes `backward()` raise `NonfiniteError` on all ranks.

    Each rank looks at its own gradients before they are averaged, so the error names the ranks that made the value,
    and the first parameter that the backward gave one. The host waits for the device once in each backward.

    Example:
        with sharded.detect_nonfinite(model):
            model(batch).loss.backward()
    """
    return state_of(model, "detect_nonfinite").nonfinite.turned_on()


def grad_norms(model: nn.Module, norm_type: float = 2.0) -> dict[str, Tensor]:
    """The norm of each parameter's gradient by its name, with one collective for all. Every rank should call this.

    The norms stay on the device, so the host does not wait, and under `offload` all are on the CPU. Parameters without
    a gradient are left out.

    Example:
        norms = sharded.grad_norms(model)
        largest = max(norms, key=norms.get)
    """
    state_of(model, "grad_norms")
    if isinstance(norm_type, bool) or not isinstance(norm_type, (int, float)):
        raise TypeError(f"norm_type={norm_type!r} is not a number. Pass one such as 2, or float('inf').")
    params = plain_module(model, "grad_norms").named_parameters()
    grads = {name: param.grad for name, param in params if param.grad is not None}
    groups: dict[object, dict[str, Shard]] = {}
    norms: dict[str, Tensor] = {}
    with torch.no_grad():
        for name, grad in grads.items():
            if isinstance(grad, Shard):
                groups.setdefault((grad.placement, grad.local.device), {})[name] = grad
            else:
                norms[name] = torch.linalg.vector_norm(grad, norm_type)
        for shards in groups.values():
            types = {shard.dtype for shard in shards.values()}
            dtype = functools.reduce(torch.promote_types, types) if len(types) > 1 else None
            norms |= zip(shards, reductions.norms(list(shards.values()), norm_type, dtype), strict=True)
    # Under offload, only the parameters in `ignore=` have their gradients on the device.
    is_on_host = any(norm.is_cpu for norm in norms.values())
    return {name: norms[name].cpu() if is_on_host else norms[name] for name in grads}
