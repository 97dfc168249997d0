"""The stand-ins for fairscale's wrappers and its scaler. `zero.py` has `OSS`. Nothing here imports fairscale."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import sharded
from sharded.errors import ShardedError
from sharded.integrations.stand_ins.ddp import keeping_buffers
from sharded.integrations.stand_ins.session import current
from sharded.module.wrapper import wrapper_of

# The modules that `FullyShardedDataParallel` has wrapped, with their compute types. Each becomes a unit.
_WRAPPED: weakref.WeakKeyDictionary[nn.Module, torch.dtype | None] = weakref.WeakKeyDictionary()


def _place(module: nn.Module, group: Any) -> dict[str, Any]:
    own_group = {} if group in (None, dist.group.WORLD) else {"process_group": group}
    first = next(module.parameters(), None)
    is_plain = first is not None and not isinstance(first, sharded.Shard)
    return own_group | ({"device": first.device} if first is not None and is_plain else {})


class ShardedDataParallel(nn.Module):
    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: Any,
        process_group: Any = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 2**23,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
    ) -> None:
        super().__init__()
        implied = _place(module, process_group) | {"stage": 2, "sync_buffers": bool(broadcast_buffers)}
        if reduce_fp16:
            implied["reduce_dtype"] = torch.float16
        with contextlib.nullcontext() if sync_models_at_startup else keeping_buffers(module):
            current().shard(module, "fairscale's ShardedDataParallel", implied)
        self.module, self._group = module, process_group

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return wrapper_of(self.module).no_sync()

    def sync_buffers(self, blocking: bool = False) -> None:
        for buffer in self.module.buffers():
            dist.broadcast(buffer.data, group=self._group, group_src=0)

    def refresh_trainable(self) -> None:
        """There is nothing to do: `requires_grad` is read at each forward."""

    def reduce(self) -> None:
        """There is nothing to do: each backward outside `no_sync()` has reduced."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class FullyShardedDataParallel(sharded.ShardedModule):
    """Each call shards at once, so a model that is wrapped block by block is never whole. The outermost takes over."""

    stock_signature: inspect.Signature  # Of fairscale's class. It is set when that is replaced.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = self.stock_signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        module, group = given["module"], given["process_group"] or dist.group.WORLD
        implied = _place(module, group)
        implied.update(stage=3 if given["reshard_after_forward"] else 2, sync_buffers=False)
        if given["compute_device"] is not None:
            implied["device"] = given["compute_device"]
        elif implied.get("device") == torch.device(
            "cpu"
        ):  # fairscale computes on the GPU wherever the model was built.
            del implied["device"]
        if given["mixed_precision"]:
            implied["param_dtype"] = given["compute_dtype"] or torch.float16
        if given["move_params_to_cpu"] or given["cpu_offload"]:
            implied["offload"] = True
        inner = [one for one in module.modules() if one in _WRAPPED and one is not module]
        _require_one_type(inner, implied.get("param_dtype"))
        if inner:
            implied["units"] = _has_a_wrapper
        with keeping_buffers(module):
            model = current().shard(module, "fairscale's FullyShardedDataParallel", implied, is_part=True)
        _WRAPPED[module] = implied.get("param_dtype")
        self._stand_for(module, model._recomputed)
        vars(self).update(rank=dist.get_rank(group), world_size=dist.get_world_size(group))
        vars(self).update(mixed_precision=given["mixed_precision"], move_params_to_cpu="offload" in implied)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def summon_full_params(
        self, recurse: bool = True, volatile: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """A shard acts as the whole tensor at any time, so nothing needs gathering."""
        return contextlib.nullcontext()

    def local_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The same as `state_dict`, so each rank that saves it writes the whole model."""
        return self.state_dict(*args, **kwargs)

    def load_local_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        if any("flat_param" in name for name in state_dict):
            raise sharded.LoadError(
                "This is one rank's flat buffer from fairscale's local_state_dict(). Nothing was loaded. Put the "
                "ranks' files together with fairscale's consolidate_shard_weights, and load that."
            )
        return self.load_state_dict(state_dict, strict)

    def gather_full_optim_state_dict(self, optim: Optimizer, **ignored: Any) -> dict[str, Any] | None:
        """In fairscale's form: parameters are numbered wrapper by wrapper, and only rank zero gets the result."""
        if self.rank != 0:
            return None
        params, saved = self._in_fairscales_order(), optim.state_dict()
        if len(saved["param_groups"]) != 1:
            raise ShardedError("fairscale's full optimizer state has one parameter group. Save optim.state_dict().")
        return {
            "state": {at: dict(optim.state[param]) for at, (param, _) in enumerate(params) if param in optim.state},
            "param_groups": [saved["param_groups"][0] | {"params": list(range(len(params)))}],
            "param_id_map": {at: wrapper for at, (_, wrapper) in enumerate(params)},
            "uncollected_local_ids": [],
        }

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: dict[str, Any]) -> dict[str, Any]:
        """For an optimizer of `parameters()`. It cuts the whole tensors as it loads them."""
        numbers = {id(param): at for at, (param, _) in enumerate(self._in_fairscales_order())}
        group = full_optim_state_dict["param_groups"][0] | {"params": [numbers[id(one)] for one in self.parameters()]}
        state = {at: dict(entry) for at, entry in full_optim_state_dict["state"].items()}
        for entry in state.values():
            entry.update({key: value[0] for key, value in entry.items() if isinstance(value, list)})  # One a rank.
        return {"state": state, "param_groups": [group]}

    def _in_fairscales_order(self) -> list[tuple[nn.Parameter, int]]:
        """Each parameter, with the number of the innermost wrapper that holds it. Empty wrappers have no number."""
        wrapped = [one for one in self.module.modules() if one in _WRAPPED]
        holder = {id(param): at for at, one in enumerate(wrapped) for param in one.parameters()}
        numbers = {at: number for number, at in enumerate(sorted(set(holder.values())))}
        return sorted(((param, numbers[holder[id(param)]]) for param in self.parameters()), key=lambda pair: pair[1])


def _has_a_wrapper(name: str, module: nn.Module) -> bool:
    return bool(name) and module in _WRAPPED


def _require_one_type(inner: list[nn.Module], dtype: torch.dtype | None) -> None:
    """Layers with running statistics are exempt, since they keep their own type anyway."""
    for module in inner:
        if _WRAPPED[module] != dtype and not getattr(module, "track_running_stats", False):
            raise ShardedError(
                f"A {type(module).__name__} is wrapped with another mixed_precision than the model around it. Give all "
                'wrappers the same, and choose types by name, as in --param-dtype \'{"head.*": fp32, "*": fp16}\'.'
            )


class ShardedGradScaler(torch.amp.GradScaler):
    """Torch's own scaler checks shards on all ranks."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: Any = None,
    ) -> None:
        device = torch.accelerator.current_accelerator(check_available=True)
        settings = init_scale, growth_factor, backoff_factor, growth_interval
        super().__init__("cpu" if device is None else device.type, *settings, enabled=enabled and device is not None)
