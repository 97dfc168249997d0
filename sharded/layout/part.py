"""The part of a tensor-parallel parameter that one rank computes with."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from sharded.layout.cut import Cut, rows_of


@dataclass(frozen=True)
class Part:
    """Piece `index` of `count` along `dim` of a whole of `shape`. Sharding cuts that piece further, into rows.

    Shape (4, 6), `dim` 1, two parts on two ranks each:

        part 0   part 1
        aaa      ccc       a, b: the ranks that hold part 0
        aaa      ccc       c, d: the ranks that hold part 1
        bbb      ddd
        bbb      ddd
    """

    shape: tuple[int, ...]
    dim: int
    index: int
    count: int

    def span(self, index: int | None = None) -> range:
        return rows_of(self.shape[self.dim], self.index if index is None else index, self.count)

    def take(self, whole: Tensor, index: int | None = None) -> Tensor:
        span = self.span(index)
        return whole.narrow(self.dim, span.start, len(span))

    def cut(self, size: int, index: int | None = None) -> Cut:
        """How a part is cut into rows."""
        return Cut((*self.shape[: self.dim], len(self.span(index)), *self.shape[self.dim + 1 :]), size)
