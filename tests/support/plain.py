"""The judge: a plain model on each rank, with gradients averaged after each backward. It never imports `sharded`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def mean_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    return sum_over_ranks(tensor) / dist.get_world_size()


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """One exchange, which for small tensors is several times quicker than gloo's ring."""
    rank, world = dist.get_rank(), dist.get_world_size()
    own = tensor.detach().cpu().contiguous()
    parts = [own if peer == rank else torch.empty_like(own) for peer in range(world)]
    peers = [peer for peer in range(world) if peer != rank]
    for work in [dist.irecv(parts[peer], peer) for peer in peers] + [dist.isend(own, peer) for peer in peers]:
        work.wait()
    return sum(parts).to(tensor.device)


def average(parameters: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Average gradients. A missing one counts as zero, and stays `None` where no rank has one."""
    present = sum_over_ranks(torch.tensor([grad is not None for grad in grads], dtype=torch.int64))
    means: list[torch.Tensor | None] = [None] * len(grads)
    by_dtype: dict[torch.dtype, dict[int, torch.Tensor]] = {}
    for index in present.nonzero().flatten().tolist():
        grad = torch.zeros_like(parameters[index]) if grads[index] is None else grads[index].to_dense()
        by_dtype.setdefault(grad.dtype, {})[index] = grad
    for group in by_dtype.values():
        flat = mean_over_ranks(torch.cat([grad.reshape(-1) for grad in group.values()]))
        for index, piece in zip(group, flat.split([grad.numel() for grad in group.values()]), strict=True):
            means[index] = torch.empty_like(parameters[index]).copy_(piece.view(parameters[index].shape))
    return means


def _take_from_rank_zero(tensors: Iterator[torch.Tensor]) -> None:
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor.data)  # `.data`, as a graph may have saved this buffer.
    for group in by_dtype.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in group]).cpu()
        dist.broadcast(flat, 0)
        for tensor, piece in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


class Plain(nn.Module):
    """The surface of `ShardedModule` over a model that stays whole.

    Buffers follow DDP's rule in calls of the whole model, so ranks must make those calls alike if it has buffers.
    """

    def __init__(self, module: nn.Module, *, sync_buffers: bool = True) -> None:
        super().__init__()
        self.module = module
        self.syncing = True
        self.joining = False
        self._buffers_may_differ = True
        _take_from_rank_zero(module.parameters())
        _take_from_rank_zero(module.buffers())
        if sync_buffers and any(True for _ in module.buffers()):
            module.register_forward_pre_hook(self._sync_buffers)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any):
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any):
        return self.module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any):
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any):
        return self.module.load_state_dict(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before

    @contextlib.contextmanager
    def join(self, timeout: float | None = None) -> Iterator[None]:
        self.joining = True
        yield
        self.joining = False
        while self._any_rank_is_in_backward(this_one=False):
            self._average_gradients()

    def after_backward(self) -> None:
        if not self.syncing:
            return
        if self.joining:
            self._any_rank_is_in_backward(this_one=True)
        self._average_gradients()

    def _any_rank_is_in_backward(self, *, this_one: bool) -> bool:
        return bool(sum_over_ranks(torch.tensor(int(this_one))))

    def _average_gradients(self) -> None:
        # What earlier backwards left in `.grad` is the same on all ranks, so averaging it again changes nothing.
        parameters = list(self.parameters())
        for parameter, mean in zip(parameters, average(parameters, [p.grad for p in parameters]), strict=True):
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = mean
            else:
                parameter.grad.detach().copy_(mean)

    def _sync_buffers(self, module: nn.Module, args: tuple) -> None:
        if torch.is_grad_enabled() or self._buffers_may_differ:
            _take_from_rank_zero(module.buffers())
        self._buffers_may_differ = torch.is_grad_enabled()
