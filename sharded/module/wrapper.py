"""`ShardedModule`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded import runtime, torch_internals
from sharded.coordinator import DEFAULT_TIMEOUT
from sharded.errors import ShardedError
from sharded.layout import Selector, parse_bytes
from sharded.module import arguments, deferred_init, foreign, meshes, text
from sharded.module.wrapping import wrap
from sharded.recompute import recompute as turn_on_recomputation
from sharded.recompute import recompute_on_demand
from sharded.recompute.state import ModuleState
from sharded.runtime import attach
from sharded.runtime.long_context import chunking, offloading
from sharded.runtime.options import check_timeout
from sharded.tensor import MisplacedShard, Shard, interchange
from sharded.tensor.versions import digest_of

# The wrapper shares these with the module, so that torch finds the same tensors and children under the same names.
_SHARED = torch_internals.MODULE_TABLES


class ShardedModule(nn.Module):
    """Trains `module` data-parallel, with 1/W of its weights, gradients and optimizer state on each of W ranks.

    The module is changed in place: its parameters stay the same objects, and become shards with rank zero's values.
    Attributes and methods that the wrapper lacks are the module's.

    A selector is a list of classes, modules or name globs, or a predicate `(name, thing) -> bool`. Options may be
    given as they come out of YAML or JSON: a type or a class by its name, and a mesh by the sizes of its dimensions.

    Example:
        model = sharded.ShardedModule(module, param_dtype=torch.bfloat16, recompute=True)
        optimizer = torch.optim.AdamW(model.parameters())
        model(batch).loss.backward()
        optimizer.step()

    Args:
        stage: 3 releases weights after each use. 2 keeps them whole from forward to backward.
        units: A selector of the modules whose weights are gathered together. None chooses them.
        ignore: A selector of parameters to leave whole and uncast. Their gradients are still averaged.
        experts: A selector of the modules that hold stacked experts, or True for transformers' own. Their weights stay
            where they are, and tokens travel to them.
        process_group: None is the default group, which is made if need be.
        mesh: A `DeviceMesh`, in place of `process_group`: 1-D, or with dimensions "replicate" and "shard".
        shard_size: So many neighbouring ranks share one copy of the state, and the others are replicas. None is all.
        node_cache: Bytes, or text such as "20GiB", that a rank may spend to keep traffic inside its node.
        device: None is this rank's accelerator, or else the CPU.
        param_dtype: The type to compute in, or a function from a parameter's name to it. Shards keep their own.
        reduce_dtype: The type in which gradients are summed. None is at least float32.
        cast_inputs: Cast floating-point inputs to `param_dtype` where they meet a weight.
        recompute: Recompute the activations of every unit (True), or of a selector's modules.
        activation_budget: Bytes, or text such as "20GiB". As few units are recomputed as keeps what a forward saves
            within it.
        context_parallel: So many neighbouring ranks are given the same batch, and split its tokens.
        init: What fills a module that was built on the meta device: a checkpoint's path, a function that is called
            with each submodule, None for the modules' own initializers, or a list, each filling what is left.
        offload: Keep shards, gradients and optimizer state in host memory.
        memory_budget: Bytes, or text such as "4GiB", of whole weights that stage 3 may keep for the backward.
        chunk_tokens: The head with its loss, and feed-forward layers, take so many tokens at a time.
        offload_activations: Keep what a forward saves in host memory until the backward needs it.
        sync_buffers: Give all ranks rank zero's buffers before each training forward, as DDP does.
        static: A promise that all ranks run the same layers in every step, so that they need not check that.
        timeout: Seconds that a rank waits for the others before it raises `DesyncError`.
    """

    module: nn.Module
    _recomputed: list[nn.Module]

    def __init__(
        self,
        module: nn.Module,
        *,
        stage: int = 3,
        units: Selector | None = None,
        ignore: Selector | None = None,
        experts: bool | Selector | None = None,
        process_group: dist.ProcessGroup | list[list[int]] | None = None,
        mesh: dist.DeviceMesh | Mapping[str, int] | None = None,
        shard_size: int | None = None,
        node_cache: int | str | None = None,
        device: torch.device | str | int | None = None,
        param_dtype: arguments.ParamDtype | str | Mapping[str, Any] = None,
        reduce_dtype: torch.dtype | str | None = None,
        cast_inputs: bool = True,
        recompute: bool | Selector = False,
        activation_budget: int | str | None = None,
        context_parallel: int = 1,
        init: deferred_init.Init = None,
        offload: bool = False,
        memory_budget: int | str | None = None,
        chunk_tokens: int | None = None,
        offload_activations: bool = False,
        sync_buffers: bool = True,
        static: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        **unknown: NoReturn,
    ) -> None:
        """Shard `module` in place. Every rank must call this, with the same model and options."""
        foreign.refuse_unknown(unknown, option_names(), "ShardedModule")
        param_dtype, reduce_dtype = text.as_param_dtype(param_dtype), text.as_dtype(reduce_dtype)
        process_group, mesh = meshes.from_text(process_group, mesh, device)
        arguments.require_float("reduce_dtype", reduce_dtype)
        options = runtime.Options(
            stage=stage,
            reduce_dtype=reduce_dtype,
            sync_buffers=sync_buffers,
            static=static,
            timeout=timeout,
            cast_inputs=cast_inputs,
            offload=offload,
            memory_budget=parse_bytes(memory_budget),
            activation_budget=parse_bytes(activation_budget, "activation_budget"),
            shard_size=shard_size,
            node_cache=parse_bytes(node_cache, "node_cache"),
            context_parallel=context_parallel,
            chunk_tokens=chunk_tokens,
            offload_activations=offload_activations,
        )
        recomputed_before = module._recomputed if isinstance(module, ShardedModule) else []
        module = module.module if isinstance(module, ShardedModule) else module
        ranks = arguments.ranks_of(process_group, mesh)
        config = arguments.check(module, options, units, ignore, param_dtype, experts, ranks)
        recomputed = arguments.modules_to_recompute(config, recompute)
        on_demand = arguments.modules_under_the_budget(config, recomputed)
        sources = deferred_init.sources_of(init, config)
        with torch_internals.without_fake_tensors():  # A mesh keeps its ranks in a tensor, which must have values.
            placement = arguments.find_placement(config, process_group, mesh, device)
        if arguments.take_subclasses_apart(config, placement, process_group, mesh):
            config = arguments.check(module, options, units, ignore, param_dtype, experts, ranks)
        deferred_init.initialize(wrap(config, placement), config, sources)
        if chunk_tokens is not None:
            chunking.install(module, ModuleState)
        if offload_activations:
            offloading.install(module)
        for inner in recomputed:
            turn_on_recomputation(inner)
        for inner in on_demand:
            recompute_on_demand(inner)
        self._stand_for(module, recomputed_before + recomputed + on_demand)

    def _stand_for(self, module: nn.Module, recomputed: list[nn.Module]) -> None:
        super().__init__()
        del vars(self)["training"]
        vars(self).update({name: vars(module)[name] for name in _SHARED}, module=module, _recomputed=recomputed)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module. Each unit's weights are gathered as it comes to run."""
        with _unwind_on_interrupt(_state(self)):
            return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, replicas_only: bool = False) -> Iterator[None]:
        """Backwards in this context add up whole gradients on each rank. The next one outside it reduces them.

        With `replicas_only`, no rank holds whole gradients. Only the sum over replicas waits, and that across nodes
        as far as `node_cache` has room.

        Example:
            with model.no_sync():
                model(batches[0]).loss.backward()
            model(batches[1]).loss.backward()
            optimizer.step()
        """
        with _state(self).syncing.turned_off(replicas_only):
            yield

    @contextlib.contextmanager
    def join(self, timeout: float | None = None) -> Iterator[None]:
        """Ranks may run different numbers of forwards and backwards in this context.

        A rank that has finished waits at its end, and takes part in the gathers and reduces that the others need.
        `timeout` replaces the model's own while it waits.

        Example:
            with model.join():
                for batch in batches[: job.rank + 1]:  # Each rank has another number of batches.
                    model(batch).loss.backward()
            optimizer.step()
        """
        state = _state(self)
        if timeout is not None:
            check_timeout(timeout)
        yield
        attach.follow_changes(state, must_shard=True)  # A rank that had no batch has not seen new parameters yet.
        state.coordinator.join(timeout or state.options.timeout)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's state under its own names. Nothing is sent: the entries are shards, and act as whole tensors."""
        _state(self)
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Take shards, or rank zero's whole tensors. Every rank must call this."""
        if assign:
            raise ShardedError("assign=True would replace the shards with unsharded parameters. Pass assign=False.")
        versions, digests = _state(self).versions, 0
        for name, param in self.module.named_parameters(remove_duplicate=False):
            value = state_dict.get(name)
            if isinstance(value, MisplacedShard):
                raise ShardedError(value.problem)
            if isinstance(param, Shard) and interchange.is_dtensor(value):
                interchange.check_dtensor(value, name, param)
            if isinstance(value, Shard):
                digests += digest_of(value)
        if digests:  # Torch would catch an error in the copy of one parameter, and go on to the next.
            versions.compare_before_write(digests)
        return self.module.load_state_dict(state_dict, strict)

    # The rest makes the wrapper transparent.

    def train(self, mode: bool = True) -> ShardedModule:
        """Put the module in training or evaluation mode."""
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> ShardedModule:
        """Call `fn` with each submodule. If it edits weights, every rank must call this."""
        self.module.apply(fn)
        return self

    def register_buffer(self, *args: Any, **kwargs: Any) -> None:
        """Register the buffer on the wrapped module."""
        self.module.register_buffer(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """The module and its submodules, under their own names."""
        return self.module.named_modules(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ShardedModule:
        self.module._apply(fn, recurse)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        if name in foreign.METHODS and not hasattr(self.module, name):
            raise AttributeError(f"ShardedModule has no {name}, which is DDP's or FSDP's. {foreign.METHODS[name]}")
        value = getattr(self.module, name)
        return _with_units_pinned(self, value) if inspect.ismethod(value) and not name.startswith("_") else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "module" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.module)})  # type: ignore[no-untyped-call]

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"ShardedModule({self.module!r})"


@functools.cache
def option_names() -> dict[str, inspect.Parameter]:
    """The wrapper's options. Flags and files of options are derived from these."""
    parameters = inspect.signature(ShardedModule).parameters
    return {name: one for name, one in parameters.items() if one.kind is one.KEYWORD_ONLY}


def wrapper_of(module: nn.Module) -> ShardedModule:
    """Another wrapper for a module that is sharded already."""
    wrapper = ShardedModule.__new__(ShardedModule)
    wrapper._stand_for(module, [])
    return wrapper


def _state(wrapper: ShardedModule) -> runtime.Model:
    if (state := runtime.model_of(wrapper.module)) is None:
        raise ShardedError("This model has been unwrapped. Use the module that sharded.unwrap returned.")
    return state


@contextlib.contextmanager
def _unwind_on_interrupt(state: runtime.Model) -> Iterator[None]:
    """Clean up a forward that KeyboardInterrupt or SystemExit ends. Torch runs module hooks only for an Exception."""
    depth = len(state.forward.calls)
    try:
        yield
    except torch.OutOfMemoryError as error:  # The hooks do not see one in compiled code, or between two calls.
        state.coordinator.note_if_out_of_memory(error)
        raise
    except (KeyboardInterrupt, SystemExit) as error:
        if not state.is_running():
            raise
        if not state.coordinator.world.alone and state.coordinator.open_verb:
            state.coordinator.abort(
                f"rank {state.coordinator.rank} was ended by {error!r} in its forward. Restart the job."
            )
        state.forward.unwind(depth)
        raise


def _with_units_pinned(wrapper: ShardedModule, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method such as `generate`, which calls the model many times.

    The units that are allowed to stay whole are then gathered once for all of those calls.
    """

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        state = _state(wrapper)
        with _unwind_on_interrupt(state), state.wholes.pinning(state.units_to_pin()):
            return method(*args, **kwargs)

    return call
