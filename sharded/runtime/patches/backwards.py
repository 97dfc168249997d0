"""The entry to a backward, for code that asks for the gradient of `self.weight` in a forward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph
from torch.autograd.graph import GradientEdge

from sharded import torch_internals
from sharded.runtime.backward import RUNNING, any_graph_is_alive, note_out_of_memory
from sharded.runtime.patches.mechanism import replaced
from sharded.runtime.saved import are_ours
from sharded.runtime.weights import parameter_of

_INPUTS = 4  # Their position among the arguments of torch's function.


def entry() -> contextlib.AbstractContextManager[None]:
    return replaced(torch.autograd, torch_internals.RUN_BACKWARD, _running)


def _running(stock: Callable[..., Any]) -> Callable[..., Any]:
    @torch_internals.never_compiled
    def run(*args: Any, **kwargs: Any) -> Any:
        if not any_graph_is_alive():
            return stock(*args, **kwargs)
        inputs = args[_INPUTS] if len(args) > _INPUTS else ()
        outer, RUNNING.callbacks = RUNNING.callbacks, ()
        try:
            with torch.autograd.set_multithreading_enabled(False):  # See Note [Threads].
                if not any(map(_is_weight_in_a_pass, inputs or ())):
                    return stock(*args, **kwargs)
                if not kwargs.get("accumulate_grad"):
                    return _gradients_of_weights(stock, *args, **kwargs)
                params = tuple(parameter_of(one) if _is_weight_in_a_pass(one) else one for one in inputs)
                return stock(*args[:_INPUTS], params, *args[_INPUTS + 1 :], **kwargs)
        except torch.OutOfMemoryError as error:
            note_out_of_memory(error)
            raise
        finally:
            RUNNING.callbacks = outer

    return run


def hooks_stepping_aside() -> contextlib.AbstractContextManager[None]:
    return replaced(graph, "disable_saved_tensors_hooks", _disabling)


def _disabling(stock: Callable[[str], Any]) -> Callable[[str], Any]:
    """Weights that are saved while our hooks are off stay whole for as long as their graph."""

    @functools.wraps(stock)
    @contextlib.contextmanager
    def disable(error_message: str) -> Iterator[None]:
        top = torch_internals.saved_tensor_hooks(False)
        with contextlib.ExitStack() as stack:
            if top is not None and are_ours(top):
                ours = graph.saved_tensors_hooks(*top)
                ours.__exit__()
                stack.callback(ours.__enter__)
            with stock(error_message):
                yield

    return disable


def _is_weight_in_a_pass(tensor: Any) -> bool:
    """Not the result of `sharded.full`, which is a copy that the user has asked for."""
    return parameter_of(tensor) is not None and tensor.grad_fn is not None and not tensor.grad_fn.gathered.exact


def _gradients_of_weights(run_backward: Any, outputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` for `self.weight`, which means all uses of the parameter, through whichever gather."""
    *options, inputs, allow_unused = args
    gathers = _gathers_below(outputs)
    groups: list[list[Any]] = []
    for one in inputs:
        param = parameter_of(one) if _is_weight_in_a_pass(one) else None
        edges = [
            GradientEdge(node, output)
            for node in gathers
            for output, at in enumerate(node.gathered.positions)
            if node.gathered.unit.params[at] is param
        ]
        groups.append(edges or [one])
    grads = iter(run_backward(outputs, *options, tuple(edge for group in groups for edge in group), True, **kwargs))
    results = []
    for index, group in enumerate(groups):
        parts = [grad for _ in group if (grad := next(grads)) is not None]
        if not parts and not allow_unused:
            raise RuntimeError(
                f"The differentiated tensor at index {index} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        results.append(sum(parts[1:], parts[0]) if parts else None)
    return tuple(results)


def _gathers_below(outputs: Sequence[Any]) -> list[Any]:
    seen: dict[Any, None] = {}
    due = [one.node if isinstance(one, GradientEdge) else one.grad_fn for one in outputs]
    while due:
        if (node := due.pop()) is not None and node not in seen:
            seen[node] = None
            due += [below for below, _ in node.next_functions]
    return [node for node in seen if hasattr(node, "gathered")]
