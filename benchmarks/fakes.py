"""Process groups in which one process plays rank zero, and nothing is sent."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

# The methods of a process group, under their present and their older names.
GATHERS = ("all_gather_single", "all_gather_single_coalesced", "_allgather_base", "allgather_into_tensor_coalesced")
REDUCES = (
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)

Move = Callable[[Tensor, Tensor, Any], None]  # Is given an output, an input, and the collective's options.


@contextlib.contextmanager
def group(size: int, stock: bool = False, gather: Move | None = None, reduce: Move | None = None) -> Iterator[None]:
    """Torch's fake group as the default one. Unless it is `stock`, a collective does only what is given here."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    finished = dist.all_reduce(torch.zeros(1), async_op=True)

    def method(move: Move | None) -> Callable[..., Any]:
        def collective(_: Any, outputs: Any, inputs: Any, options: Any = None) -> Any:
            if move is not None:
                with torch.no_grad():
                    pairs = [(outputs, inputs)] if isinstance(outputs, Tensor) else zip(outputs, inputs, strict=True)
                    for output, input in pairs:
                        move(output, input, options)
            return finished

        return collective

    try:
        with contextlib.ExitStack() as patches:
            for name in () if stock else (*GATHERS, *REDUCES):
                if hasattr(dist.ProcessGroup, name):
                    replacement = method(gather if name in GATHERS else reduce)
                    patches.enter_context(mock.patch.object(dist.ProcessGroup, name, replacement))
            yield
    finally:
        gc.collect()  # Models go before their process group.
        dist.destroy_process_group()


def group_of_twins(size: int) -> contextlib.AbstractContextManager[None]:
    """In place of the default group, one whose other ranks hold what this one holds.

    Each buffer of a collective takes one kernel, which writes the bytes that NCCL would write. So all systems still
    compute with the same numbers, and their losses compare.
    """

    def gather(whole: Tensor, piece: Tensor, _: Any) -> None:
        in_place = whole.data_ptr() == piece.data_ptr()
        others = _as_words(whole, piece).view(size, -1)[int(in_place) :]
        others.copy_(_as_words(piece, piece))

    def reduce(piece: Tensor, whole: Tensor, options: Any) -> None:
        torch.mul(whole[: len(piece)], size if options.reduceOp == dist.ReduceOp.SUM else 1, out=piece)

    dist.destroy_process_group()
    return group(size, gather=gather, reduce=reduce)


def _as_words(tensor: Tensor, piece: Tensor) -> Tensor:
    """A kernel that copies single bytes is several times slower."""
    return tensor.view(torch.int64) if not (piece.nbytes % 8 or piece.data_ptr() % 8) else tensor
