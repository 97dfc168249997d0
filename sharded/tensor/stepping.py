"""Rule 1 for a whole optimizer step. Torch's elementwise optimizers run on plain rows, and so dispatch on no shard.

Their `step` is handed a stand-in for the optimizer, which gives out the parameter groups as rows. The optimizer itself
is left as it is, so a step that raises has nothing to undo.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, optim

from sharded import torch_internals
from sharded.tensor.joining import bundle, is_small
from sharded.tensor.parameter import ShardedParameter
from sharded.tensor.shard import LOCAL, Shard, announce_write, require_all_reduced

# Not their subclasses, which may compute anything.
_ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}
_PLAIN = (Tensor, torch_internals.FakeTensor)

State = dict[str, Any]


def stand_in_for(optimizer: optim.Optimizer) -> optim.Optimizer | None:
    """What to run the optimizer's `step` on, if not on itself."""
    if torch_internals.under_compiler():  # It expects the groups to be a list.
        return None
    if type(optimizer) not in _ELEMENTWISE or not _is_torchs_own(type(optimizer).step):
        return None
    if any(group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups):
        return None
    stand_in, groups = object.__new__(type(optimizer)), _Groups(optimizer)
    vars(stand_in).update(vars(optimizer), param_groups=groups, state=groups.state)
    return stand_in


def _is_torchs_own(function: Any) -> bool:
    """Whether nobody has patched it, or a function that it wraps."""
    own = getattr(function, "__globals__", {}).get("__package__") == optim.__name__
    return own and (not hasattr(function, "__wrapped__") or _is_torchs_own(function.__wrapped__))


class _Groups:
    """Made as `step` comes to each, which is after the closure and all hooks. It has stepped one when it goes on."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.state: defaultdict[Tensor, State] = defaultdict(dict)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Where there is a GPU, `step` first looks at a group to see that it is not capturable.
        yield {**self.optimizer.param_groups[0], "params": []}
        for group in self.optimizer.param_groups:
            for params in self._parts_of(group):
                yield {**group, "params": params}
                self.state.clear()

    def _parts_of(self, group: dict[str, Any]) -> Iterator[list[Tensor]]:
        shards, states, others = self._sort(group)
        grads = [param.gradient for param in shards]
        require_all_reduced(grads, "optimizer.step()")
        if others:
            yield others
        if not shards:
            return
        fused = bool(group.get("fused"))
        announce_write(shards, tracked=not fused)  # Fused optimizers do not count as edits on a plain tensor either.
        if not fused:
            torch.autograd.graph.increment_version(shards)
        rows, grads = list(map(LOCAL, shards)), list(map(LOCAL, grads))
        bundles, alone = bundle(() if fused else map(_likeness, rows, states))  # A fused step is one call already.
        addresses = [rows[at].data_ptr() for positions in bundles for at in positions]
        if fused or len(set(addresses)) < len(addresses):  # A parameter that is listed twice takes two steps.
            bundles, alone = [], list(range(len(rows)))
        for positions in bundles:
            yield from self._joined(*([column[at] for at in positions] for column in (rows, grads, states)))
        yield from self._plain(*([column[at] for at in alone] for column in (rows, grads, states)))

    def _sort(self, group: dict[str, Any]) -> tuple[list[Any], list[State], list[Tensor]]:
        """The shards that can step as rows, with their states as rows; and the parameters that step as they are.

        Those are whole ones, and shards whose state is yet to be made.
        """
        is_sgd = type(self.optimizer) is optim.SGD
        stateless = is_sgd and not group["momentum"]
        shards, states, others = [], [], []
        for param in group["params"]:
            if param.grad is None:
                continue
            state = {} if stateless else self.optimizer.state[param]
            made = stateless or ("momentum_buffer" if is_sgd else "step") in state
            if made and type(param) is ShardedParameter and (own := _rows_of(state, param)) is not None:
                shards.append(param)
                states.append(own)
            else:
                others.append(param)
                self.state[param] = state
        return shards, states, others

    def _joined(self, rows: list[Any], grads: list[Any], states: list[Any]) -> Iterator[list[Tensor]]:
        """One parameter that has the rows of all. They get theirs back after its step."""
        columns = {name: [state[name] for state in states] for name in states[0]}
        state = {name: torch.cat(column) if column[0].dim() else column[0].clone() for name, column in columns.items()}
        joined = torch.cat(rows)
        yield from self._plain([joined], [torch.cat(grads)], [state])
        lengths = [one.shape[0] for one in rows]
        with torch_internals.below_autograd():
            torch.split_with_sizes_copy(joined, lengths, out=rows)
            for name, column in columns.items():
                if column[0].dim():
                    torch.split_with_sizes_copy(state[name], lengths, out=column)
                else:
                    torch_internals.copy_each(column, [state[name]] * len(column))

    def _plain(self, rows: list[Any], grads: list[Any], states: list[Any]) -> Iterator[list[Tensor]]:
        """The rows as parameters, which have their gradients for as long as they step."""
        self.state.update(zip(rows, states, strict=True))
        try:
            for one, grad in zip(rows, grads, strict=True):
                one.grad = grad
            yield rows
        finally:
            for one in rows:
                one.grad = None


def _rows_of(state: State, param: Any) -> State | None:
    """`state` with rows in the place of shards, if it holds nothing but shards like `param`, and plain scalars."""
    rows, spec = state.copy(), param.spec
    for name, value in state.items():
        if type(value) is Shard and (value.spec is spec or value.spec.kind is spec.kind):
            rows[name] = value.local
        elif type(value) not in _PLAIN or value.dim():
            return None
    return rows


def _likeness(rows: Tensor, state: State) -> Hashable:
    """Equal for shards that can step as one. SGD, which keeps one tensor at most, does too little to gain by it."""
    if len(state) < 2 or not is_small(rows):
        return None
    # Scalars, such as the count of steps, must be equal.
    return rows.dtype, rows.shape[1:], *state, *[one.dtype if one.dim() else one.item() for one in state.values()]
