"""The stand-in for `DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as Stock

import sharded
from sharded.errors import ShardedError
from sharded.functions.lookup import plain_module, state_of
from sharded.integrations.stand_ins import joining
from sharded.integrations.stand_ins.session import current
from sharded.module.wrapper import wrapper_of
from sharded.runtime import inputs, model_of

_NAME = "DistributedDataParallel"
_FOR_THE_REAL_MODEL = ("mixed_precision", "device_mesh", "delay_all_reduce_named_params", "param_to_hook_all_reduce")
_TYPES_OF_HOOKS = {
    default_hooks.allreduce_hook: None,
    default_hooks.fp16_compress_hook: torch.float16,
    default_hooks.bf16_compress_hook: torch.bfloat16,
}


class Reducer:
    """In the place of DDP's own. It keeps DDP's rule of which backwards average.

    DDP decides that at the forward: a backward averages if, since the last one that did, a forward has run with
    `require_backward_grad_sync`. `ShardedModule.no_sync` decides at the backward, so it is kept open here meanwhile.
    """

    def __init__(self, module: nn.Module, implied: dict[str, Any]) -> None:
        self.module, self.implied = module, implied
        self._unsynced: contextlib.ExitStack | None = None
        self._reduces_when_prepared: int | None = None
        state_of(module, _NAME).versions.shows_own_sums = True

    def prepare_for_backward(self, outputs: Any = ()) -> None:
        """Lightning and accelerate call this too, to have the next backward average."""
        self._reduces_when_prepared = self._reduces()
        self.stop_waiting()

    def stop_waiting(self) -> None:
        if self._unsynced is not None:
            self._unsynced.close()
            self._unsynced = None

    def note_forward_without_sync(self) -> None:
        if self._unsynced is None and self._reduces() != self._reduces_when_prepared:
            self._unsynced = contextlib.ExitStack()
            self._unsynced.enter_context(wrapper_of(self.module).no_sync())

    def _reduces(self) -> int:
        return state_of(self.module, _NAME).counts.reduces.total()

    def _rebuild_buckets(self) -> bool:
        """Subclasses with a forward of their own call this."""
        return False


class DistributedDataParallel(Stock):
    """A sharded model with DDP's arguments, attributes and names."""

    reducer: Any
    process_group: Any

    @functools.wraps(Stock.__init__)  # type: ignore[misc]
    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(Stock.__init__).bind(self, module, *args, **kwargs).arguments
        first = next(module.parameters(), None)
        if first is None or not any(param.requires_grad for param in module.parameters()):
            raise RuntimeError(
                f"{_NAME} is not needed when a module doesn't have any parameter that requires a gradient."
            )
        device = first.placement.device if isinstance(first, sharded.Shard) else first.device
        # DDP's own constructor checks the arguments and sets every attribute, for a model of one number.
        own = {name: value for name, value in given.items() if name not in ("self", "module", *_FOR_THE_REAL_MODEL)}
        if (mesh := given.get("device_mesh")) is not None:
            own["process_group"] = mesh.get_group()
        own["init_sync"] = False
        super().__init__(nn.ParameterList([torch.zeros(1, device=device)]), **own)
        self._modules["module"] = module  # Not as an attribute: a hook refuses DDP around a model that is sharded.

        implied: dict[str, Any] = {"device": device}
        if mesh is not None:
            implied["mesh"] = mesh
        elif self.process_group is not dist.group.WORLD:
            implied["process_group"] = self.process_group
        if (types := given.get("mixed_precision")) is not None:
            implied |= {"param_dtype": types.param_dtype, "reduce_dtype": types.reduce_dtype}
        syncs_at_forward = given.get("forward_sync_buffers", None)
        keeps_own_buffers = syncs_at_forward is None and given.get("broadcast_buffers") not in (None, True)
        keeps_own_buffers |= _ignores_all_buffers(module)
        if keeps_own_buffers or syncs_at_forward is False:
            implied["sync_buffers"] = False
        with keeping_buffers(module) if keeps_own_buffers else contextlib.nullcontext():
            self._shard(implied)

    def _shard(self, implied: dict[str, Any]) -> None:
        module = plain_module(self.module, _NAME)
        if model_of(module) is None:
            current().shard(module, _NAME, implied)
        self.reducer = Reducer(module, implied)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.process_group, self.logger = dist.group.WORLD, None
        self._shard({"sync_buffers": bool(state["broadcast_buffers"])})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_dynamo_compiling()
        prepare = torch.compiler.disable(self._before_forward) if is_compiling else self._before_forward
        args, kwargs = prepare(args, kwargs)
        return self.module(*args, **kwargs)

    def _before_forward(self, args: Any, kwargs: Any) -> Any:
        if (join := current().join) is not None:
            join.before_forward(self)
        if torch.is_grad_enabled() and self.require_backward_grad_sync:
            self.reducer.prepare_for_backward()
        elif torch.is_grad_enabled():
            self.reducer.note_forward_without_sync()
        if not self.device_ids:
            return args, kwargs
        return inputs.moved_to(torch.device(self.device_type, self.device_ids[0]), (args, kwargs), offload=True)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Torch's hooks that send float16 or bfloat16 set `reduce_dtype`. Any other is refused."""
        dtype = reduce_dtype_of(hook)
        if isinstance(state, dist.ProcessGroup) and state is not self.process_group:
            raise ShardedError("This hook averages over another group than its model's. Pass None as its state.")
        if dtype is not None:
            self.reducer.stop_waiting()
            self.reducer.implied["reduce_dtype"] = dtype
            current().shard(self.reducer.module, _NAME, self.reducer.implied)
            self.reducer = Reducer(self.reducer.module, self.reducer.implied)

    def _set_static_graph(self) -> None:
        """Scripts call this to use recomputation under DDP. A sharded model needs no such promise."""

    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Any:
        options = {"divide_by_initial_world_size": divide_by_initial_world_size}
        return joining.Join([self], enable, throw_on_early_termination, **options)


DistributedDataParallel.__module__ = Stock.__module__  # A pickle then names torch's class.


def reduce_dtype_of(hook: Any) -> torch.dtype | None:
    if hook not in _TYPES_OF_HOOKS:
        raise ShardedError(
            f"The communication hook {getattr(hook, '__name__', hook)} works on DDP's whole gradients, and a sharded "
            "model has no match for it. Leave it out, or use torch's bf16_compress_hook or fp16_compress_hook."
        )
    return _TYPES_OF_HOOKS[hook]


def compressing(hook: Any, stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For `fp16_compress_wrapper` and its like. Around the plain average they do what `hook` does."""
    return functools.wraps(stock)(lambda inner: hook if inner is default_hooks.allreduce_hook else stock(inner))


@contextlib.contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """Each rank keeps its own through wrapping, which gives all of them rank zero's."""
    own = {name: buffer.clone() for name, buffer in module.named_buffers() if not buffer.is_meta}
    yield
    with torch.no_grad():
        for name, value in own.items():
            module.get_buffer(name).copy_(value)


def _ignores_all_buffers(module: nn.Module) -> bool:
    """A script can name tensors that DDP leaves to each rank. Only for all buffers together is there a match."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    buffers, params = dict(module.named_buffers()).keys(), dict(module.named_parameters()).keys()
    if (names := ignored & params) or (buffers - ignored and (names := ignored & buffers)):
        raise ShardedError(
            f"{min(names)} is in _ddp_params_and_buffers_to_ignore, so each rank would keep its own, but a sharded "
            "model has one value of it. Take it off that list, or out of the module that DistributedDataParallel wraps."
        )
    return bool(ignored & buffers)
