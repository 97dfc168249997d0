"""Base classes for shards and their views.

The operator rules import these, and `shard.py` imports the rules to define the concrete classes, which avoids a cycle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import CopyStream
from sharded.errors import ShardedError
from sharded.layout import Cut
from sharded.tensor import host_copies
from sharded.tensor.spec import Spec
from sharded.tensor.versions import AliasState

# An optimizer passes hundreds of shards at a time, so loops over them use `map` with these getters, which runs in C.
LOCAL = attrgetter("local")
_UNREDUCED = attrgetter("alias_state.unreduced")

# These stand in the place of a gradient's unreduced sum. See Note [Where a gradient waits].
DEFERRED, TAKEN = torch.zeros((), device="meta"), torch.zeros((), device="meta")


class UnreducedError(ShardedError):
    """A gradient is used while a part of it is this rank's own."""


class ActsAsWhole(Tensor):
    """A tensor with the whole's shape and no memory. It has no `__slots__`, so a parameter can become one."""

    __torch_function__ = nn.Parameter.__torch_function__  # That is, disabled.

    def full_tensor(self) -> Tensor:
        """The whole value, as a plain tensor."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        """The whole value. It is read-only, since an edit would not reach the shard."""
        with torch.no_grad():
            array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False
        return array


class ShardBase(ActsAsWhole):
    local: Tensor  # The rows. Outside the library use `to_local()`, which tells the model that they may be edited.
    spec: Spec
    alias_state: AliasState
    tracked = True  # False for `.data`, whose edits autograd does not count.

    @staticmethod
    def make(local: Tensor, spec: Spec, alias_state: AliasState | None = None) -> Any:
        """A new shard."""
        raise NotImplementedError

    def read_alone(self) -> Tensor:
        """The whole, without the other ranks asking for it too."""
        raise NotImplementedError

    def make_view(self, view_fn: Callable[[Tensor], Tensor], meta_view: Tensor) -> ViewBase:
        raise NotImplementedError

    def alias(self, local: Tensor | None = None, cut: Cut | None = None) -> Any:
        """Another shard on the same memory."""
        spec = self.spec if cut is None else self.spec.recut(cut)
        with torch.inference_mode(self.local.is_inference()):
            alias = self.make(self.local if local is None else local, spec, self.alias_state)
        if not self.tracked:
            alias.tracked = False
        if local is None:
            host_copies.share(self, alias)
        return alias

    @property
    def offload_stream(self) -> CopyStream | None:
        """If the rows are in host memory beside an accelerator: what copies between the two."""
        return self.spec.placement.copy_stream if self.local.is_cpu else None

    def require_reduced(self, use: str) -> None:
        if self.alias_state.unreduced is TAKEN:
            raise ShardedError(
                f"The gradient of {self.spec.name} is incomplete, so {use} cannot use it: what it had added up under "
                "no_sync() went into a backward that has not finished. If that raised, call zero_grad() on every rank."
            )
        if self.alias_state.unreduced is not None:
            raise UnreducedError(
                f"The gradient of {self.spec.name} is still unreduced, so {use} cannot use it: its last backward ran "
                "under no_sync(). Run the last backward of each step outside no_sync()."
            )


class ViewBase(ActsAsWhole):
    """Holds no data. A use gathers `source` and takes the view then, and an edit is written back to `source`."""

    source: ShardBase
    view_fn: Callable[[Tensor], Tensor]  # Takes the whole of `source`, and returns this view of it.
    meta_view: Tensor  # The same view of a meta tensor, which gives the shape, strides and type.

    def full_tensor(self) -> Tensor:
        return self.view_fn(self.source.full_tensor())


def require_all_reduced(shards: Sequence[ShardBase], use: str) -> None:
    """Raise if any of `shards` is a gradient that `no_sync` has left unreduced. `use` is named in the error."""
    if any(map(is_not, map(_UNREDUCED, shards), repeat(None))):
        for shard in shards:
            shard.require_reduced(use)
