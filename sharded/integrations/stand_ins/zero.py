"""The stand-ins for optimizers that give each parameter to one rank. On shards, any optimizer's state is sharded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sharded.errors import ShardedError
from sharded.integrations.stand_ins.session import current


class _Unpartitioned(Optimizer):
    """It becomes the optimizer that it is asked to wrap, so that scalers, schedulers and hooks reach that one."""

    def _become(self, optimizer: Optimizer, group: Any, replaced: str) -> None:
        kinds: Any = type(self), type(optimizer)
        self.__class__ = _combined(*kinds)
        vars(self).update(vars(optimizer))
        self.process_group = self.group = group or dist.group.WORLD
        self.rank, self.world_size = dist.get_rank(self.group), dist.get_world_size(self.group)
        current().note_optimizer(self)
        current().say(f"{replaced} is replaced by {type(optimizer).__name__}, whose state is sharded.")

    @property
    def optim(self) -> Optimizer:
        return self

    def consolidate_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to do: any rank can save `state_dict()`, whose shards act as whole tensors."""


@functools.cache
def _combined(stand_in: type, wrapped: type) -> Any:
    return type(stand_in.__name__, (stand_in, wrapped), {})


class ZeroRedundancyOptimizer(_Unpartitioned):
    def __init__(
        self,
        params: Any,
        optimizer_class: Callable[..., Optimizer],
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise ShardedError(
                "overlap_with_ddp=True steps inside DDP's hook, which a sharded model does not have. Leave it and its "
                "hook out, and call optimizer.step()."
            )
        self._become(optimizer_class(params, **defaults), process_group, "ZeroRedundancyOptimizer")


class OSS(_Unpartitioned):
    """fairscale's."""

    def __init__(
        self,
        params: Any,
        optim: Callable[..., Optimizer] = torch.optim.SGD,
        group: Any = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **default: Any,
    ) -> None:
        if broadcast_fp16:
            raise ShardedError(
                "broadcast_fp16=True rounds the weights after each step, and has no match. Leave it out. To send and "
                "compute in 16 bits, pass --param-dtype."
            )
        self._become(optim(params, **default), group, "fairscale's OSS")

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        return super().state_dict()

    def clip_grad_norm(
        self, max_norm: float, norm_type: float = 2.0, filter_params_fn: Callable[[Any], Any] | None = None
    ) -> Tensor:
        """As in fairscale, the filter chooses what counts towards the norm, and all gradients are scaled."""
        params = [param for group in self.param_groups for param in group["params"]]
        if filter_params_fn is None:
            return nn.utils.clip_grad_norm_(params, max_norm, norm_type)
        counted = [param.grad for param in filter_params_fn(params) if param.grad is not None]
        norm = nn.utils.get_total_norm(counted, norm_type)
        nn.utils.clip_grads_with_norm_(params, max_norm, norm)
        return norm

    def refresh_trainable(self) -> None:
        """There is nothing to do: `requires_grad` is read at each forward."""
