"""`context_parallel=` on a model of the user's own, whose attention goes through `split_attention`.

The library knows nothing of such a model but shapes: tokens are dimension 1 of its inputs and of its outputs.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from sharded import trees
from sharded.errors import ShardedError
from sharded.runtime.long_context.calls import SplitForward, refusal
from sharded.runtime.long_context.group import Group
from sharded.runtime.long_context.probe import Probe
from sharded.runtime.long_context.split import Apart, Split, running

_CURE = (
    "Call its attention through sharded.split_attention. Make positions and shifted targets outside the model, and "
    "pass them as [batch, tokens]. If it has other layers that mix tokens, leave context_parallel= out."
)


class CustomForward(SplitForward):
    def run(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Without autograd the model may be filling a cache of its own, which must hold all tokens.
        if not torch.is_grad_enabled():
            with running.forward(None):
                return self.__wrapped__(*args, **kwargs)
        inputs, batch = (args, kwargs), dict[str, Tensor]()
        trees.map_leaves(inputs, Tensor, lambda tensor, path: batch.setdefault(f"argument {path[2:]}", tensor))
        length = next((tensor.shape[1] for tensor in batch.values() if tensor.dim() > 1), None)
        if length is None:
            raise ShardedError(
                "context_parallel= splits the inputs of the shape [batch, tokens, ...], and this call has none. Pass "
                "the tokens so, as the model's first tensor."
            )
        split = self.agree(group, length, batch, functools.partial(self._probe, group, inputs, length))
        return self._run(inputs, length, split)

    def _run(self, inputs: Any, length: int, split: Split | None) -> Any:
        args, kwargs = inputs if split is None else _per_token(inputs, length, split.cut)
        with running.forward(split):
            outputs = self.__wrapped__(*args, **kwargs)
        running.mark(outputs, split)
        return outputs if split is None else trees.map_leaves(outputs, Tensor, functools.partial(_whole, split))

    def _probe(self, group: Group, inputs: Any, length: int, with_gradients: bool) -> None:
        short = min(length, 2 * group.size + 1)
        inputs = _per_token(inputs, length, lambda tensor: tensor[:, :short])
        inputs = trees.map_leaves(inputs, Tensor, lambda tensor, _: tensor.detach())
        floats = [one for one in trees.leaves(inputs, Tensor) if one.is_floating_point() and one.shape[1:2] == (short,)]

        def run(split: Split | None) -> list[Tensor]:
            # The model may edit its inputs, and only the trial without attention asks for their gradients.
            with torch.set_grad_enabled(isinstance(split, Apart)):
                copies = trees.map_leaves(inputs, Tensor, lambda tensor, _: tensor.clone())
            outputs = self._run(copies, short, split)
            trees.map_leaves(outputs, Tensor, functools.partial(_require_tokens, short))
            return trees.leaves(outputs, Tensor)

        probe = Probe(group, self.module, short, with_gradients)
        whole = probe.whole(run)
        if problem := probe.mixing(run, short, floats) or probe.placing(run, short) or probe.difference(run, whole):
            raise refusal(self.module, problem, _CURE)


def _per_token(inputs: Any, length: int, change: Any) -> Any:
    return trees.map_leaves(inputs, Tensor, lambda one, _: change(one) if one.shape[1:2] == (length,) else one)


def _require_tokens(length: int, tensor: Tensor, path: str) -> Tensor:
    if tensor.shape[1:2] != (length,):
        raise ShardedError(
            f"Under context_parallel=, each output of a model must be [batch, tokens, ...], but for {length} tokens "
            f"{'output ' + path if path else 'the output'} has the shape {list(tensor.shape)}. Return a loss for each "
            'token, with reduction="none", and take the mean outside the model.'
        )
    return tensor


def _whole(split: Split, tensor: Tensor, path: str) -> Tensor:
    return split.whole(_require_tokens(len(split.own), tensor, path), f"the output {path}".strip())
