"""What a simulation needs for long samples: it tells logits apart, has no pinned memory, and cannot run every chunk."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sharded.planning.timeline import Timeline
from sharded.runtime.host_memory import HOST_MEMORY, HostMemory, block_sizes
from sharded.runtime.long_context import chunking, chunks, offloading

_SIMULATED_CHUNKS = 3


def label_logits(module: nn.Module, timeline: Timeline) -> None:
    """From a head's call until its input has a gradient, what is as wide as its output counts as logits."""

    def begin(head: nn.Module, args: Any) -> None:
        timeline.classes = getattr(head, "out_features", None)
        if args and args[0].requires_grad:
            args[0].register_hook(lambda _: setattr(timeline, "classes", None))

    for head in chunking.heads_of(module):
        head.register_forward_pre_hook(begin)


class SimulatedHostMemory(HostMemory):
    def __init__(self) -> None:
        super().__init__()
        self.timeline, self.copied = Timeline(), 0

    def allocate(self, size: int) -> list[Tensor]:
        """Each block takes a power of two, as a pinned one does."""
        self.copied += size
        with self.timeline.allocating("activations", on_host=True):
            return [torch.empty(1 << (one - 1).bit_length(), dtype=torch.uint8)[:one] for one in block_sizes(size)]


@contextlib.contextmanager
def simulating() -> Iterator[SimulatedHostMemory]:
    memory, stock = SimulatedHostMemory(), chunks.in_chunks
    vars(offloading).update(HOST_MEMORY=memory)
    vars(chunks).update(in_chunks=functools.partial(_in_few_chunks, stock))
    try:
        yield memory
    finally:
        vars(offloading).update(HOST_MEMORY=HOST_MEMORY)
        vars(chunks).update(in_chunks=stock)


def _in_few_chunks(stock: Any, function: Callable[..., Tensor], tensors: Sequence[Tensor], size: int) -> Tensor:
    """A peak comes in one of the first or last chunks. Those between only take the memory for inputs and results."""
    count = len(tensors[0])
    last = (count - 1) % size + 1
    skipped = count - last - _SIMULATED_CHUNKS * size
    if skipped <= size or len(tensors) > 2:  # Those of experts exchange tokens, which is to be counted.
        return stock(function, tensors, size)  # type: ignore[no-any-return]
    forms: list[tuple[torch.Size, torch.dtype]] = []

    def run(*chunk: Tensor) -> Tensor:
        if len(chunk[0]) > size:
            return _Skipped.apply(forms[0], *chunk)  # type: ignore[no-any-return, no-untyped-call]
        result = function(*chunk)
        forms.append((result.shape[1:], result.dtype))
        return result

    return stock(run, tensors, [size, size, skipped, size, last])  # type: ignore[no-any-return]


class _Skipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Any, rows: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.new_empty(len(rows), *form[0], dtype=form[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, torch.empty_like(ctx.saved_tensors[0]), *[None] * (len(ctx.needs_input_grad) - 2)
