"""A tensor that is computed only when it is used."""

from __future__ import annotations

from torch import Tensor


class Deferred(Tensor):
    """It has no memory, and is no part of a graph. So an `autograd.Function` must be given `whole()` in its place."""

    def whole(self) -> Tensor:
        raise NotImplementedError
