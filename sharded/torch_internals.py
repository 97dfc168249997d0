"""Every private API of torch that the library uses. A new torch release is checked here first."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch import config as aot_config
from torch._functorch import pyfunctorch
from torch._guards import CompileContext
from torch._subclasses import fake_tensor
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils, _python_dispatch
from torch.utils.module_tracker import ModuleTracker

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

# Tensor subclasses

DispatchMode = _python_dispatch.TorchDispatchMode
current_dispatch_mode: Callable[[], Any] = _python_dispatch._get_current_dispatch_mode
without_current_mode: Callable[[], Any] = _python_dispatch._pop_mode_temporarily
without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
# (class, shape, strides, offset, memory format, type, layout, device, pinned, requires_grad) -> a tensor with no
# memory, whose operators go to the class's `__torch_dispatch__`.
make_wrapper: Any = Tensor._make_wrapper_subclass
schema_of: Callable[[Any], Any] = attrgetter("_schema")
# Optimizers and clipping choose their foreach path only for the types in these lists.
FOREACH_TYPES: tuple[list[Any], ...] = _foreach_supported_types, _foreach_utils._foreach_supported_types


def copy_conj_and_neg_bits(source: Tensor, target: Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


@contextlib.contextmanager
def honoring_conj_and_neg_bits() -> Iterator[None]:
    """Inside `__torch_dispatch__` those bits are ignored, even where a kernel such as `pinv` sets them itself."""
    exclude = _C._SetExcludeDispatchKeyGuard
    with exclude(torch.DispatchKey.Conjugate, False), exclude(torch.DispatchKey.Negative, False):
        yield


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchange the class and contents of two tensors, but not their attributes or identity.

    `torch.utils.swap_tensors` refuses tensors with weak references, which every RNN keeps to its weights.
    """
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


# Lists of tensors, each in one call and on a GPU in one kernel

# (tensors, 0, W, out=...) fills row r of `out` with chunk r of each tensor's dimension 0, padded with zeros.
chunk_cat: Any = torch._chunk_cat
foreach_norm: Any = torch._foreach_norm
foreach_copy: Any = torch._foreach_copy_
foreach_add: Any = torch._foreach_add_

# Storage


def has_other_users(tensor: Tensor) -> bool:
    """Whether another tensor uses its storage."""
    return bool(_C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)  # The storage's Python object is one.


def checkpoint_offset(tensor: Tensor) -> int | None:
    """For a tensor that `torch.load` mapped to the meta device: where its storage begins in the file."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


# Marks the storage copy-on-write. Once the result is dropped nothing shares it, so a write only clears the mark.
watch_for_writes: Callable[[Tensor], Tensor] = torch._lazy_clone
# False once anything has asked for a writable pointer. That need not have changed a value.
is_unwritten: Callable[[Tensor], bool] = _C._is_cow_tensor


# Process groups


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def collectives_on_listed_groups() -> int:
    """How many this process has started on the user's groups, where the backend counts them, as NCCL and gloo do."""
    total = 0
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):
            total += collectives_started(group)
    return total


def backend_options(group: Any, device: torch.device) -> Any:
    """Those that the group's backend for `device` was made with. None if it does not say."""
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    return getattr(backend, "options", None)


def new_unlisted_group(
    name: str, store: Any, ranks: list[int], backend: str, options: Any, timeout: Any, device: Any
) -> Any:
    """A group of these ranks of the default one, in this order. They alone take part in making it.

    `new_group` cannot do that. It sorts the ranks, splits the default group's communicator if that is bound to a
    device, and names a group by how many the rank has. That is also why the new one must not be counted among them.
    """
    c10d: Any = torch.distributed.distributed_c10d
    default, tables = c10d.GroupMember.WORLD, c10d._world
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        place = len(ranks), ranks.index(default.rank()), ranks
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*timeout kwarg")  # It overrides the timeout in `options`, as it should.
            group, _ = c10d._new_process_group_helper(*place, backend, store, name, options, timeout, device_id=device)
    finally:
        default.bound_device_id = bound
    for table in tables.pg_map, tables.pg_names, tables.pg_backend_config:
        del table[group]
    del tables.tags_to_pg[tables.pg_to_tag.pop(group)]
    tables.tags_to_pg[""].remove(group)
    return group


def listed_groups() -> list[Any]:
    """All of the user's."""
    return list(torch.distributed.distributed_c10d._world.pg_names)


# In `torch.distributed.checkpoint.state_dict`: what makes the values of a state dict whole.
GATHER_STATE_DICT = "_gather_state_dict"

# Autograd

# In `torch.autograd`: what `backward` and `grad` end in.
RUN_BACKWARD = "_engine_run_backward"
FUNCTION_BASE: Any = torch.autograd.Function.__base__
# Where `Function.apply` is written in Python it ends in its base class's, so a patch there also reaches an `apply` that
# was looked up earlier. Later releases have it in C.
HOLDER_OF_APPLY = (
    FUNCTION_BASE if isinstance(vars(torch.autograd.Function)["apply"], classmethod) else torch.autograd.Function
)
_TRACKER = ModuleTracker()  # Never entered.
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
outside_func_transforms: Callable[[], Any] = pyfunctorch.temporarily_clear_interpreter_stack
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
# Raises RuntimeError for a leaf whose gradient `torch.autograd.grad` is to return.
will_execute: Callable[[Any], bool] = _C._will_engine_execute_node
# (False) -> the innermost pack and unpack hooks, or None.
saved_tensor_hooks: Callable[[bool], tuple[Any, Any] | None] = _C._autograd._top_saved_tensors_default_hooks
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


def in_backward() -> bool:
    """Whether autograd is running the calling code."""
    return bool(_TRACKER.is_bw)


def in_custom_forward() -> bool:
    """Whether the caller is in the `forward` of an `autograd.Function`, which turns both kinds of gradient off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward has finished. If that fails, the callback is dropped without a call."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_of(param: Tensor) -> tuple[Any, Any]:
    """A plain tensor's gradient hooks and post-accumulate hooks: two ordered dicts, or None."""
    return param._backward_hooks, param._post_accumulate_grad_hooks


def set_hooks(param: Any, hooks: Any, post_accumulate_hooks: Any) -> None:
    param._backward_hooks = hooks or None
    param._post_accumulate_grad_hooks = post_accumulate_hooks or None


def belongs_to_recomputation(thing: object) -> bool:
    """Whether a hook or a mode was put there by `torch.utils.checkpoint`."""
    return getattr(thing, "__module__", None) == "torch.utils.checkpoint"


def hide_from_selective_recomputation(pack: Callable[..., Any], outer: tuple[Any, Any] | None) -> None:
    """Since torch 2.16 it refuses to run under a user's saved-tensor hooks. It is to see only the `outer` ones."""
    vars(pack).update(_checkpoint_internal=True, _user_hooks=outer)


# Modules

MODULE_TABLES = "_parameters", "_buffers", "_modules"
parameter_table: Callable[[Any], Any] = attrgetter(MODULE_TABLES[0])
buffer_table: Callable[[Any], dict[str, Tensor | None]] = attrgetter(MODULE_TABLES[1])
child_table: Callable[[Any], dict[str, nn.Module | None]] = attrgetter(MODULE_TABLES[2])
RNN_WEIGHTS = "_flat_weights"  # An RNN keeps this list up to date itself, in each forward.
rnn_weights: Callable[[Any], list[Any]] = attrgetter(RNN_WEIGHTS)


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)[MODULE_TABLES[0]] = table


def _call_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [table for name, table in vars(module).items() if name.endswith(("ward_hooks", "ward_pre_hooks"))]


def call_hooks_of(module: nn.Module) -> list[Any]:
    """The module's own forward and backward hooks, of all kinds."""
    return [hook for table in _call_hook_tables(module) for hook in table.values()]


def remove_call_hooks(module: nn.Module, defined_in: str) -> None:
    """Those from one file. A copy of a module has the hooks, but not their handles."""
    for table in _call_hook_tables(module):
        for key in [key for key, hook in table.items() if getattr(hook, "__module__", None) == defined_in]:
            del table[key]


def has_load_hooks(optimizer: Any) -> bool:
    return any(hooks for name, hooks in vars(optimizer).items() if "load_state_dict" in name)


# The compiler


def never_compiled(function: F) -> F:
    """Keep the compiler from picking up a callback, and what it calls, when torch calls it from uncompiled code.

    Unlike `torch.compiler.disable`, this marks the function's code, so it costs nothing at a call and imports nothing.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def joint_graph_pass() -> Any:
    """What edits a compiled graph's forward and backward before it is decided which tensors are saved, or None."""
    return aot_config.joint_custom_pass


def set_joint_graph_pass(function: Any) -> None:
    aot_config.joint_custom_pass = function


compiled_call_of: Callable[[nn.Module], Any] = attrgetter("_compiled_call_impl")  # None before `module.compile()`.


def is_compiler_at_work() -> bool:
    """Whether the compiler itself is the caller. Before torch 2.13, `torch.compiler.is_compiling` does not say so."""
    return CompileContext.try_get() is not None


def cuda_graphs_in_use() -> bool:
    """Whether `torch.compile` has been called with a mode or a backend that records them. Only a warning asks."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    backends = [] if frames is None else list(frames.cached_backends.values())
    return any(
        getattr(backend, "config", {}).get("triton.cudagraphs") or getattr(backend, "compiler_name", "") == "cudagraphs"
        for backend in backends
    )


# Fake tensors

FakeTensor = fake_tensor.FakeTensor
without_fake_tensors: Any = fake_tensor.unset_fake_temporarily
# What an operator on a fake tensor raises if its result, or the result's shape, depends on values.
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def fake_tensors() -> Any:
    """A context in which new tensors have shapes, types and devices, but no memory."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
