"""Putting a recomputing forward on a module, and taking it off."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import noop_context_fn

from sharded.errors import ShardedError
from sharded.layout import has_forward
from sharded.recompute.call import NotTraced, run_eagerly, run_traced

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_SWITCHES = ("preserve_rng_state", "early_stop", "debug")
_OPTIONS = (*_SWITCHES, "context_fn", "determinism_check", "use_reentrant")


def recompute(module: ModuleT, **options: Any) -> ModuleT:
    """Make `module` drop its activations in forward and compute them again in backward. Works in place.

    Example:
        for block in module.blocks:
            sharded.recompute(block)

    Args:
        module: any module with a `forward`, in a plain model or a wrapped one. Its class and names do not change.
        **options: `preserve_rng_state`, `context_fn`, `determinism_check`, `early_stop` and `debug`, as in
            `torch.utils.checkpoint.checkpoint`. `use_reentrant=False` is accepted.

    Returns:
        `module` itself.
    """
    _check_module(module)
    _check_options(options)
    options.pop("use_reentrant", None)
    vars(module)["forward"] = RecomputedForward(module, options, vars(module).get("forward"))
    return module


def is_recomputed(module: nn.Module) -> bool:
    """Tell whether `recompute` was applied to this very module. Its parents and children do not count."""
    return isinstance(vars(module).get("forward"), RecomputedForward)


def undo_recompute(module: nn.Module) -> None:
    """Give `module` the forward that it had before `recompute`. Any other module is left alone."""
    if not is_recomputed(module):
        return
    replaced = vars(module).pop("forward").replaced
    if replaced is not None:
        vars(module)["forward"] = replaced


class RecomputedForward:
    """Replaces `module.forward` on the instance. The module's own hooks stay outside it, so they fire once."""

    runs_again = True  # For the runtime, which cannot import this class.

    def __init__(self, module: nn.Module, options: dict[str, Any], replaced: Callable[..., Any] | None) -> None:
        # The module owns this object. A strong reference back would keep a deleted model until the collector runs.
        self._module = weakref.ref(module)
        self._options = options
        self._is_static = isinstance(inspect.getattr_static(type(module), "forward"), (staticmethod, classmethod))
        self._run_eagerly: Callable[..., Any] = torch.compiler.disable(run_eagerly)
        self.replaced = replaced  # A forward that someone else had put on the instance.
        self.__name__ = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            try:
                return run_traced(forward, args, kwargs, self._options)
            except NotTraced:
                pass
        return self._run_eagerly(self._owner(), forward, args, kwargs, self._options)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward without recomputation. `inspect.signature` follows this name."""
        if self.replaced is not None:
            return self.replaced
        module = self._owner()
        forward = type(module).forward
        if self._is_static:
            return forward
        if torch.compiler.is_dynamo_compiling() and isinstance(forward, FunctionType):
            return functools.partial(forward, module)  # In torch 2.11 the compiler cannot bind a method.
        return forward.__get__(module)  # type: ignore[no-any-return]

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this of any forward."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        # Copy and pickle put the module's copy in place of the module, so the copy runs its own weights.
        return type(self), (self._owner(), self._options, self.replaced)

    def _owner(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ShardedError(
                "This forward belongs to a recomputed module that has been deleted. "
                "Keep a reference to the module, and call the module and not its forward."
            )
        return module


def _check_module(module: object) -> None:
    name = type(module).__name__
    if not isinstance(module, nn.Module):
        raise TypeError(f"recompute takes an nn.Module, not {name}. For a function, use torch.utils.checkpoint.")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module's forward cannot be replaced. Recompute a module that holds it.")
    if is_recomputed(module):
        raise ValueError(
            f"This {name} is already recomputed. Apply recomputation once: "
            "by sharded.recompute or by ShardedModule(recompute=...), not both."
        )
    if not has_forward(module):
        raise TypeError(f"{name} has no forward, so there is nothing to recompute. Recompute each module in it.")


def _check_options(options: dict[str, Any]) -> None:
    unknown = [name for name in options if name not in _OPTIONS]
    if unknown:
        raise ValueError(f"recompute has no option {', '.join(unknown)}. It takes {', '.join(_OPTIONS)}.")
    if options.get("use_reentrant"):
        raise NotImplementedError("recompute does not offer use_reentrant=True. Leave the option out.")
    for name in _SWITCHES:
        if options.get(name, False) not in (True, False):
            raise TypeError(f"{name} must be True or False, not {options[name]!r}.")
    if options.get("determinism_check", "default") not in ("default", "none"):
        raise ValueError(f"determinism_check must be 'default' or 'none', not {options['determinism_check']!r}.")
    context_fn = options.get("context_fn", noop_context_fn)
    if not callable(context_fn):
        raise TypeError(f"context_fn must be a function that returns two context managers, not {context_fn!r}.")
    if options.get("debug") and context_fn is not noop_context_fn:
        raise ValueError("debug=True is incompatible with a context_fn. Pass one of the two.")
