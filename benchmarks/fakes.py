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

from sharded import torch_internals, trees

# The methods of a process group, under their present and their older names.
GATHERS = ("all_gather_single", "all_gather_single_coalesced", "_allgather_base", "allgather_into_tensor_coalesced")
REDUCES = (
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)

Move = Callable[[Tensor, Tensor, Any], None]  # Is given an output, an input, and the collective's options.
Swap = Callable[[Any, Any], None]  # Is given an all-to-all's outputs and inputs.
Listener = Callable[[list[int], int], None]  # Is given a collective's ranks, and its whole buffers' bytes.


@contextlib.contextmanager
def group(
    size: int, stock: bool = False, gather: Move | None = None, reduce: Move | None = None, swap: Swap | None = None
) -> Iterator[list[Listener]]:
    """Torch's fake group as the default one. Unless it is `stock`, a collective does only what is given here.

    What is put in the yielded list is told of every collective.
    """
    dist.init_process_group("fake", rank=0, world_size=size)
    finished, listeners = dist.all_reduce(torch.zeros(1), async_op=True), list[Listener]()
    unlisted, new_unlisted_group = dict[str, list[int]](), torch_internals.new_unlisted_group

    def new_group(name: str, store: Any, ranks: list[int], *others: Any) -> Any:
        """torch does not know the ranks of the library's groups."""
        unlisted[(made := new_unlisted_group(name, store, ranks, *others)).group_name] = ranks
        return made

    def method(name: str) -> Callable[..., Any]:
        move = gather if name in GATHERS else reduce if name in REDUCES else None

        def collective(own: Any, outputs: Any, inputs: Any, options: Any = None) -> Any:
            for listener in listeners:
                size = max(sum(one.nbytes for one in trees.leaves(side, Tensor)) for side in (outputs, inputs))
                listener(unlisted.get(own.group_name) or dist.get_process_group_ranks(own), size)
            if swap is not None and name == "alltoall":
                swap(outputs, inputs)
            if move is not None:
                with torch.no_grad():
                    pairs = [(outputs, inputs)] if isinstance(outputs, Tensor) else zip(outputs, inputs, strict=True)
                    for output, input in pairs:
                        move(output, input, options)
            return finished

        return collective

    try:
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(torch_internals, "new_unlisted_group", new_group))
            for name in () if stock else (*GATHERS, *REDUCES, "alltoall"):
                if hasattr(dist.ProcessGroup, name):
                    patches.enter_context(mock.patch.object(dist.ProcessGroup, name, method(name)))
            yield listeners
    finally:
        gc.collect()  # Models go before their process group.
        dist.destroy_process_group()


def group_of_twins(size: int) -> contextlib.AbstractContextManager[Any]:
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

    def swap(arrivals: list[Tensor], pieces: list[Tensor]) -> None:
        step = arrivals[1].storage_offset() - arrivals[0].storage_offset()  # They are the rows of one tensor.
        arrivals[0].as_strided((size, len(pieces[0])), (step, 1)).copy_(pieces[0])

    dist.destroy_process_group()
    return group(size, gather=gather, reduce=reduce, swap=swap)


def _as_words(tensor: Tensor, piece: Tensor) -> Tensor:
    """A kernel that copies single bytes is several times slower."""
    return tensor.view(torch.int64) if not (piece.nbytes % 8 or piece.data_ptr() % 8) else tensor
