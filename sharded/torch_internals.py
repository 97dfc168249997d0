"""Every private API of torch that the library uses. A new torch release is checked here first."""

from __future__ import annotations

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree

_C: Any = torch._C
T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

# Tensor subclasses

FakeTensor = fake_tensor.FakeTensor
without_fake_tensors: Any = fake_tensor.unset_fake_temporarily
DispatchMode = _python_dispatch.TorchDispatchMode
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
TensorBase: Any = _C.TensorBase
map_tensors: Any = _pytree.tree_map_only
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
_make_wrapper: Any = Tensor._make_wrapper_subclass
_DENSE = torch.strided


def make_wrapper(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int],
    like: Tensor,
    offset: int | None = None,
    requires_grad: bool = False,
) -> T:
    """A tensor with a shape but no memory, whose operators go to `cls.__torch_dispatch__`."""
    # Keywords would take a third longer, and there is a call for every gradient.
    wrapper: T = _make_wrapper(cls, shape, strides, offset, None, like.dtype, _DENSE, like.device, False, requires_grad)
    return wrapper


def copy_lazy_signs(source: Tensor, target: Tensor) -> None:
    """Mark `target` as conjugated or negated where `source` is."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


@contextlib.contextmanager
def heeding_lazy_signs() -> Iterator[None]:
    """Inside `__torch_dispatch__` those marks are ignored, also those that a kernel such as `pinv` sets for itself."""
    exclude = _C._SetExcludeDispatchKeyGuard
    with exclude(_C.DispatchKey.Conjugate, False), exclude(_C.DispatchKey.Negative, False):
        yield


def become(tensor: Tensor, other: Tensor) -> None:
    """Exchange the class and contents of two tensors, but not their attributes or identity.

    `torch.utils.swap_tensors` refuses tensors with weak references, which every RNN keeps to its weights.
    """
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def allow_foreach(cls: type[Tensor]) -> None:
    """Let optimizers and clipping choose their foreach path for this type."""
    _optimizer._foreach_supported_types.append(cls)
    _foreach_utils._foreach_supported_types.append(cls)


def when_loading_optimizer_state(convert: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Have `optimizer.load_state_dict` take `convert(param, value)` for each tensor, before it moves it to the device.

    The public hooks are set on one optimizer at a time, and the library first hears of an optimizer when it steps.
    """
    kind: Any = _optimizer.Optimizer
    process = kind._process_value_according_to_param_policy

    def converting(param: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        return process(param, convert(param, value), *args, **kwargs)

    kind._process_value_according_to_param_policy = staticmethod(converting)


def schema_of(operator: Any) -> Any:
    return operator._schema


def hooks_of(param: Tensor) -> tuple[Any, Any]:
    """A plain tensor's gradient hooks and post-accumulate hooks: two ordered dicts, or None."""
    return param._backward_hooks, param._post_accumulate_grad_hooks


def set_hooks(param: Any, hooks: Any, post_accumulate_hooks: Any) -> None:
    param._backward_hooks = hooks or None
    param._post_accumulate_grad_hooks = post_accumulate_hooks or None


version_of: Callable[[Tensor], int] = attrgetter("_version")


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


# Lists of tensors, each in one call and on a GPU in one kernel

# The tensors' elements, one after the other.
concatenate_flat: Callable[[list[Tensor]], Tensor] = _C._nn.flatten_dense_tensors


def pack_by_rank(tensors: list[Tensor], size: int, out: Tensor) -> None:
    """Fill row r of `out` with chunk r of each tensor's dimension 0, padded with zeros."""
    torch._chunk_cat(tensors, 0, size, out=out)


norms: Any = torch._foreach_norm
copy_each: Any = torch._foreach_copy_
divide_each: Any = torch._foreach_div_

# Storage


def most_holders_of(storages: Sequence[torch.UntypedStorage]) -> int:
    """The most tensors that use any one of these storages."""
    return int(max(map(_C._storage_Use_Count, map(_HANDLE, storages)))) - 1


_HANDLE = attrgetter("_cdata")
# Where a tensor's storage begins. Unlike `data_ptr`, asking does not count as a write.
data_address: Callable[[Tensor], int] = _C._data_address


def checkpoint_offset(tensor: Tensor) -> int | None:
    """For a tensor that `torch.load` mapped to the meta device: where its storage begins in the file."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def watch_for_writes(tensor: Tensor) -> None:
    """Mark the storage copy-on-write. Nothing else shares it, so the first write clears the mark and copies nothing."""
    torch._lazy_clone(tensor)


# False once anything has asked for a writable pointer, through `.data` too. That need not have changed a value.
is_unwritten: Callable[[Tensor], bool] = _C._is_cow_tensor

# Autograd

# In this context a view is a tensor in its own right, which is quicker to make, and edits are not counted.
below_autograd: Callable[[], contextlib.AbstractContextManager[None]] = _C._AutoDispatchBelowADInplaceOrView
# Whether a gradient is zeros with no memory behind them, as that of `sgn` is.
is_bare_zeros: Callable[[Tensor], bool] = TensorBase._is_zerotensor
current_graph_task: Callable[[], int] = _C._current_graph_task_id
# Raises RuntimeError for a leaf whose gradient `torch.autograd.grad` is to return.
will_execute: Callable[[Any], bool] = _C._will_engine_execute_node
# True only if no running backward was told which gradients to compute, so that all its nodes are executed.
executes_everything: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def apply_function(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply`, without its search for tensors that have escaped from `torch.func`, if none is running."""
    if _C._are_functorch_transforms_active():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward has finished. If that fails, the callback is dropped unrun."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The innermost pack and unpack hooks."""
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


may_push_saved_tensor_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


def belongs_to_recomputation(thing: object) -> bool:
    """Whether a hook or a mode was put there by `torch.utils.checkpoint`."""
    return getattr(thing, "__module__", None) == "torch.utils.checkpoint"


class Offstage:
    """A context for the library's own operators: no autograd, autocast or inference mode.

    They are also hidden from a selective recomputation policy, which expects the same operators both times.
    """

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._guards: list[Any] = [_C._DisableAutocast()] if _C._is_any_autocast_enabled() else []
        if torch.is_inference_mode_enabled():
            self._guards.insert(0, torch.inference_mode(False))
        if _C._len_torch_dispatch_stack() and belongs_to_recomputation(_python_dispatch._get_current_dispatch_mode()):
            self._guards.append(_python_dispatch._pop_mode_temporarily())
        for guard in self._guards:
            guard.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        _C._set_grad_enabled(self._grad)


# Modules


parameter_table: Callable[[Any], Any] = attrgetter("_parameters")


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module.__dict__["_parameters"] = table


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")


# The library's hooks have the same keys on every module. The compiler guards on a hook's key, and with the unique
# ones that `register_forward_hook` gives out it would compile each block anew.
_CALL_HOOKS, _INPUT_HOOK = -1, -2


def call_before(module: nn.Module, hook: Callable[..., None]) -> None:
    """It goes ahead of the other hooks."""
    module._forward_pre_hooks[_CALL_HOOKS] = hook
    module._forward_pre_hooks.move_to_end(_CALL_HOOKS, last=False)  # type: ignore[attr-defined]


def call_nothing_before(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_CALL_HOOKS, None)


def call_after(module: nn.Module, hook: Callable[..., None]) -> None:
    """It runs even if the forward raises, and already for a call whose pre-hook adds it."""
    module._forward_hooks[_CALL_HOOKS] = hook
    module._forward_hooks_always_called[_CALL_HOOKS] = True


def add_input_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """A forward pre-hook that is given the keyword arguments too."""
    module._forward_pre_hooks[_INPUT_HOOK] = hook
    module._forward_pre_hooks_with_kwargs[_INPUT_HOOK] = True


def remove_hooks(module: nn.Module) -> None:
    for key in (_CALL_HOOKS, _INPUT_HOOK):
        module._forward_pre_hooks.pop(key, None)
        module._forward_pre_hooks_with_kwargs.pop(key, None)
        module._forward_hooks.pop(key, None)
        module._forward_hooks_always_called.pop(key, None)


def refresh_rnn_weights(rnn: Any, weights: dict[str, Any]) -> None:
    """Point an RNN's private list of weights at these, without flattening them. Its forward looks up the rest."""
    if rnn is not None:
        flat = [weights.get(name) for name in rnn._flat_weights_names]
        # The RNN reads all of its attributes again if one of them is not what its reference leads to.
        rnn.__dict__["_flat_weights"] = flat
        rnn.__dict__["_flat_weight_refs"] = [weakref.ref(rnn if weight is None else weight) for weight in flat]


# Compiler and profiler

is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


# `torch.compiler.disable`, without importing the compiler until the function is first called.
uncompiled: Callable[[Any], Any] = torch._disable_dynamo


def left_alone(function: F) -> F:
    """Keep the compiler from picking up a callback, and what it calls, when torch calls it from uncompiled code.

    This marks the function's code, and so costs nothing at a call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def compile_in_use() -> bool:
    """Whether this process has called `torch.compile`."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(callable(backend) for backend in frames.cached_backends.values())


def under_compiler() -> bool:
    """Whether this code is being compiled, or was called by a compiled function."""
    if torch.compiler.is_compiling():
        return True
    frames = traceback.walk_stack(sys._getframe()) if compile_in_use() else ()
    return any(frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" for frame, _ in frames)


# Fake tensors

# What an operator on a fake tensor raises if its result, or the result's shape, depends on values.
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def fake_tensors() -> Any:
    """A context in which new tensors have shapes, types and devices, but no memory."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def init_fake_group(size: int) -> None:
    """Make a default group in which this process is rank zero of `size`, and collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


# Process groups


def gloo_group(store: Any, rank: int, size: int, timeout: Any) -> Any:
    """A gloo group that torch's registry knows nothing of, so ranks outside it need not take part in making it."""
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def gather_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
    if isinstance(outputs[0], FakeTensor):  # There is nothing to move, and no fake kernel.
        return []
    if isinstance(group, dist.ProcessGroup):
        method = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
        return [method(outputs, inputs)]
    return [group._allgather_base(output, input) for output, input in zip(outputs, inputs, strict=True)]


def reduce_scatter_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
    if isinstance(outputs[0], FakeTensor):
        return []
    if isinstance(group, dist.ProcessGroup):
        method = getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
        return [method(outputs, inputs, dist.ReduceScatterOptions())]
    return [group._reduce_scatter_base(output, input) for output, input in zip(outputs, inputs, strict=True)]
