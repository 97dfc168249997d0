"""The scales of torchao's float8 weights, all taken in one all-reduce.

Note [Float8 scales]
    A weight's scale comes from its largest value on any rank. Left to itself, torchao all-reduces that in each gather
    of each weight. Here the first gather after a write takes the scales of all weights, and later ones use them again.

    All ranks must take them at the same gather. Every rank makes a write, but one alone may edit its rows through
    `to_local()`. So at each meeting a rank says whether its rows may have changed, and if any does, all drop the
    scales. Under `static` there may be no meeting to say it at, and the scales last for one pass.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import only
from sharded.errors import ShardedError
from sharded.tensor import Placement, ShardedParameter
from sharded.tensor.extensions import EXTENSION
from sharded.tensor.versions import local_edits_of


def scales_for(params: Sequence[ShardedParameter], placement: Placement, static: bool) -> Float8Scales | None:
    """None if there is no float8 weight among `params`."""
    if (torchao := sys.modules.get("torchao.float8.fsdp_utils")) is None:
        return None
    weights = {
        index: param
        for index, param in enumerate(params)
        if EXTENSION in vars(param) and vars(param)[EXTENSION].kind is torchao.WeightWithDynamicFloat8CastTensor
    }
    return Float8Scales(weights, placement, static) if weights else None


class Float8Scales:
    """See Note [Float8 scales]. Weights are named by their index in the model."""

    def __init__(self, weights: dict[int, ShardedParameter], placement: Placement, static: bool) -> None:
        self._weights, self._placement, self._static = weights, placement, static
        self._scales: dict[int, Tensor] = {}
        self._edits: dict[int, int] = {}  # Torch's count of the edits to each weight's rows, when its scale was taken.
        self._aliased: set[int] = set()  # Those whose rows a plain tensor may have shared since the last meeting.

    def __contains__(self, index: int) -> bool:
        return index in self._weights

    def drop(self) -> None:
        """All ranks do this between the same two gathers."""
        self._scales = {}

    def note_alias(self, index: int) -> None:
        if index in self._weights:
            self._aliased.add(index)

    def before_meeting(self) -> bool:
        """Returns whether this rank's rows may have changed without a write."""
        if self._static:
            self.drop()
        return bool(self._aliased)

    def after_meeting(self, have_changed_on_any_rank: bool) -> None:
        if have_changed_on_any_rank:
            self.drop()
        self._aliased = {
            index for index in self._aliased if torch_internals.has_other_users(self._weights[index].local)
        }

    def wrapped(self, index: int, rows: Tensor) -> Any:
        """This rank's rows of a weight in torchao's class, with their scale. All ranks are starting its gather."""
        if not self._scales:
            self._take()
        param = self._weights[index]
        if index in self._aliased and local_edits_of(param.local) != self._edits[index]:
            raise ShardedError(
                f"{param.spec.name} was edited through to_local() in the middle of a forward or a backward, after its "
                "float8 scale had been taken. Edit it between steps."
            )
        extension = vars(param)[EXTENSION]
        return extension.kind(rows, extension.context["mm_config"], extension.context["dtype"], self._scales[index])

    def _take(self) -> None:
        from torchao.float8.float8_utils import amax_to_scale

        placement, params = self._placement, self._weights.values()
        rows = [param.local if param.local.numel() else param.local.new_zeros(1) for param in params]
        largest = torch.stack(torch_internals.foreach_norm(rows, math.inf)).to(placement.device, torch.float32)
        placement.coordinator.run(only(placement.transport().all_reduce(largest, torch.distributed.ReduceOp.MAX)))
        types = [vars(param)[EXTENSION].context["dtype"] for param in params]
        by_type = {dtype: amax_to_scale(largest, dtype) for dtype in dict.fromkeys(types)}
        # Each has memory of its own, since the matrix kernels expect their scales to be aligned.
        self._scales = {index: by_type[types[at]][at].clone() for at, index in enumerate(self._weights)}
        self._edits = {index: local_edits_of(param.local) for index, param in self._weights.items()}
