"""What takes the place of a model's forward under `context_parallel=`, and how a group agrees to split a call."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from sharded import torch_internals
from sharded.errors import DesyncError, ShardedError
from sharded.layout import as_bytes
from sharded.runtime.long_context.group import Group
from sharded.runtime.long_context.split import Split
from sharded.runtime.model import Model
from sharded.runtime.table import table_of
from sharded.schedule import name_ranks, ranks_in


class SplitForward:
    """It stands on the instance, since PEFT calls `forward` past a module's hooks. A pickled model names subclasses."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self._module = weakref.ref(module)  # The module owns this object.
        self.replaced = replaced  # A forward that someone else had put on the instance.
        self.__name__ = "forward"
        self._has_tried_outputs = self._has_tried_gradients = False

    @property
    def module(self) -> Any:
        return self._module()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate and TRL take a forward apart as a bound method, to put their own around it."""

        of_copies = weakref.WeakKeyDictionary({self.module: self})  # A copy of the module keeps this function.

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return of_copies.setdefault(module, type(self)(module, None))(*args, **kwargs)

        vars(forward).update(__signature__=inspect.signature(type(self.module).forward), split_forward=self)
        return forward

    def __reduce__(self) -> Any:
        return type(self), (self.module, self.replaced)

    @torch_internals.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        table = table_of(self.module)
        if table is None or not _can_split(table.model):
            return self.__wrapped__(*args, **kwargs)
        return self.run(Group(table.model), args, kwargs)

    def run(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def agree(self, group: Group, length: int, batch: dict[str, Any], probe: Callable[[bool], None]) -> Split | None:
        """Meet the group at the start of a call. None if the call runs unsplit.

        The model is tried first if that is still due: `probe` is told whether to compare gradients, and may raise.
        """
        if length < group.size or not group.model.is_running():
            return None
        coordinator, is_training = group.model.coordinator, torch.is_grad_enabled()
        wants_gradients = is_training and not self._has_tried_gradients
        own = "call", wants_gradients, self._has_tried_outputs, _describe(batch)
        said: dict[Any, int] = group.meet(own)
        calls = {subject: ranks for subject, ranks in said.items() if subject[0] == "call"}
        if group.bits & ~sum(calls.values()):
            return None
        if calls[own] & group.bits != group.bits:
            if is_training:
                raise _different_batches(group, own, calls)
            return None  # Each validates or generates on its own data.
        if not coordinator.world.simulated:
            with_gradients = sum(ranks for subject, ranks in calls.items() if subject[1]) == coordinator.everyone
            if with_gradients or not self._has_tried_outputs:
                probe(with_gradients)
                self._has_tried_outputs = True
                self._has_tried_gradients |= with_gradients
        return Split(group, length)


def _can_split(model: Model) -> bool:
    """A pickled model may have been loaded on other ranks."""
    size = model.options.context_parallel
    is_usable = model.problem is None and size > 1 and model.coordinator.size % size == 0
    return is_usable and not torch_internals.in_func_transform()


def _describe(batch: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    """A short text for each argument. The host waits for the device, to read the tensors."""
    described = []
    for name, value in sorted(batch.items()):
        if isinstance(value, Tensor):
            described.append((name, f"{list(value.shape)} {value.dtype} {_digest(value)}"))
        elif isinstance(value, (bool, int, float, str)):
            described.append((name, repr(value)))
    return tuple(described)


def _digest(tensor: Tensor) -> str:
    if type(tensor) is torch_internals.FakeTensor:
        return ""
    with torch.no_grad():
        if tensor.is_floating_point() and tensor.dim() > 2:  # One number a token, since all of it may be gigabytes.
            tensor = tensor.flatten(2).sum(2, dtype=torch.float32)
        return xxhash.xxh3_64_hexdigest(as_bytes(tensor.detach().cpu()).numpy().data)


def _different_batches(group: Group, own: Any, calls: dict[Any, int]) -> DesyncError:
    others = {subject: ranks & group.bits for subject, ranks in calls.items() if subject != own and ranks & group.bits}
    names = sorted({name for subject in others for name, _ in set(subject[3]) ^ set(own[3])})
    rank, differing = group.members[group.rank], name_ranks(ranks_in(sum(others.values())))
    return DesyncError(
        f"Under context_parallel={group.size}, {name_ranks(list(group.members))} split one batch, but they were given "
        f"different batches: rank {rank} differs from {differing} "
        f"in {', '.join(names) or 'the mode of autograd'}. Give the sampler `rank, size = sharded.data_ranks(model)`, "
        "and seed any randomness in the data by that rank."
    )


def refusal(module: nn.Module, difference: str, cure: str) -> ShardedError:
    return ShardedError(
        f"context_parallel= cannot split the tokens of this {type(module).__name__}. In a trial with a few "
        f"tokens, {difference}. So the model mixes tokens outside the attention that is exchanged, as a convolution, a "
        f"recurrence or an attention of its own does, or it depends on their place in another way. {cure}"
    )


def forward_of(module: nn.Module) -> SplitForward | None:
    """The module's `SplitForward`, even if other forwards have been put over it since."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, SplitForward):
        forward = getattr(forward, "split_forward", None) or getattr(forward, "__wrapped__", None)
    return forward
