"""Moving a model's state to host memory for a while, so that something else can use the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sharded.functions.lookup import state_of
from sharded.tensor import Shard


@contextlib.contextmanager
def offloaded(model: nn.Module, optimizer: Optimizer | None = None) -> Iterator[None]:
    """Keep the model's weights, gradients and buffers, and the optimizer's state, in host memory during the context.

    Nothing is sent. The model cannot be called meanwhile, but `iter_full` can read it.

    Example:
        with sharded.offloaded(model, optimizer):
            samples = engine.generate(prompts)  # Another model has the device to itself.
    """
    state = state_of(model, "offloaded")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"sharded.offloaded takes an optimizer or None, not a {type(optimizer).__name__}.")
    params = [*state.params, *state.ignored]
    held = [*params, *(param.grad for param in params), *model.buffers()]
    held += [value for entry in (optimizer.state.values() if optimizer else ()) for value in entry.values()]
    held += [shard.alias_state.unreduced for shard in held if isinstance(shard, Shard)]
    held += state.node_cache.tensors() if state.node_cache else []
    tensors = [one.local if isinstance(one, Shard) else one for one in held if isinstance(one, Tensor)]
    original_devices = {
        id(tensor): (tensor, tensor.device) for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)
    }
    was_offloaded, state.offloaded = state.offloaded, True
    try:
        state.wholes.invalidate()
        state.versions.move_on()
        for tensor, _ in original_devices.values():
            tensor.data = tensor.data.cpu()
        if state.placement.device.type != "cpu":
            torch.accelerator.empty_cache()
        yield
    finally:
        for tensor, device in original_devices.values():
            tensor.data = tensor.data.to(device)
        state.offloaded = was_offloaded
