"""Tensors that every rank holds whole: buffers, ignored parameters, and the user's metrics.

The ranks must have agreed to each of these calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import torch_internals
from sharded.comm import Transfer, in_bundles

if TYPE_CHECKING:
    from sharded.runtime.engine import Engine
    from sharded.runtime.model import Model


Members = tuple[int, ...] | None  # Ranks of the world; None is all of them.


def broadcast(engine: Engine, device: torch.device, tensors: Sequence[Tensor], members: Members = None) -> None:
    """Give `tensors` the values of the first of `members`."""
    _in_place(engine, device, tensors, None, members)


def all_reduce(
    engine: Engine, device: torch.device, tensors: Sequence[Tensor], op: Any, members: Members = None
) -> None:
    _in_place(engine, device, tensors, op, members)


def average(engine: Engine, device: torch.device, tensors: Sequence[Tensor], members: Members = None) -> None:
    for tensor in tensors:
        tensor.data.div_(engine.size if members is None else len(members))
    all_reduce(engine, device, tensors, dist.ReduceOp.SUM, members)


def _in_place(engine: Engine, device: torch.device, tensors: Sequence[Tensor], op: Any, members: Members) -> None:
    transport = engine.world.transport(device, engine.timeout, members)
    if transport.size == 1:
        return
    with torch_internals.Offstage():
        for bundle in in_bundles([tensor for tensor in tensors if tensor.numel()]):
            flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bundle])
            works = transport.broadcast(flat) if op is None else transport.all_reduce(flat, op)
            engine.wait(Transfer(transport, works, list))
            if op is None and transport.rank == 0:
                continue
            for tensor, part in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
                # Through `.data`: an earlier forward may have saved a buffer, and its backward must still run.
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(part.view(tensor.shape))


def sync_buffers(model: Model, number: int) -> None:
    """Broadcast the buffers of the model's `number`th module.

    One whose shape or type differs between ranks is a cache that each has grown for itself, and is left alone.
    """
    engine, references = model.engine, list(model.tree.modules.values())
    module = references[number]() if number < len(references) else None
    buffers = {} if module is None else dict(module.named_buffers())
    outlines = {(name, tuple(t.shape), str(t.dtype)) for name, t in buffers.items() if is_dense(t)}
    if not engine.is_settled():
        tally = engine.meet({("buffers", tuple(sorted(outlines))): engine.schedule.me})
        outlines.intersection_update(*(statement[1] for statement in tally))
    broadcast(engine, model.placement.device, [buffers[name] for name, _, _ in sorted(outlines)])


def is_dense(buffer: Tensor) -> bool:
    if buffer.layout is not torch.strided or buffer.is_meta or buffer.is_quantized:
        return False
    # An expanded tensor cannot be written to.
    return all(stride or size < 2 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))


def average_ignored(model: Model, bits: int) -> None:
    """Average the gradients of the ignored parameters in `bits`. What earlier backwards left is the same on all."""
    params = [param for index, param in enumerate(model.ignored) if bits >> index & 1]
    for param in params:
        if param.grad is None:
            param.grad = torch.zeros_like(param)
    average(model.engine, model.placement.device, [param.grad for param in params if param.grad is not None])


def average_if_any(model: Model, grad: Tensor | None, param: Tensor) -> Tensor | None:
    """The average of each rank's own gradient for an ignored parameter, or None if no rank has one."""
    if not any(model.engine.exchange(grad is not None)):
        return None
    total = torch.zeros_like(param) if grad is None else grad.clone()
    average(model.engine, model.placement.device, [total])
    return total
