"""One call whose tokens are split among a group, and the differentiable moves between its two layouts.

    by tokens   [batch, heads, this rank's tokens, width]     everywhere but in attention
    by heads    [batch, this rank's heads, tokens, width]     in attention

Nothing is padded: the ranks' lengths may differ by one.

Note [Gradients of a split call]
    Every rank gets the whole outputs, and runs a backward from its own loss. Each move's backward is its transpose,
    so the gradients of a group's ranks add up to those of all its K losses. The usual mean over all ranks is then the
    plain model's, even if the ranks compute different losses from the outputs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals, trees
from sharded.errors import ShardedError
from sharded.runtime.long_context.group import Group


def divide(count: int, ranks: int) -> list[range]:
    """Consecutive ranges for `ranks` ranks. The first ones are longer by one if `count` does not divide."""
    ends = itertools.accumulate((count // ranks + (rank < count % ranks) for rank in range(ranks)), initial=0)
    return [range(*pair) for pair in itertools.pairwise(ends)]


class Split:
    def __init__(self, group: Group, length: int) -> None:
        self.group, self.length = group, length
        self.tokens = divide(length, group.size)
        self.number = group.model.coordinator.exchanges  # By which the ranks tell that they mean the same call.
        self.own = self.tokens[group.rank]
        self.attention: Any = None  # For a decoder of transformers: how it attends in this call. See `masks.py`.
        self.layers = 0  # How often attention has exchanged.

    def cut(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of an input."""
        if tensor.requires_grad and torch.is_grad_enabled():
            return _Cut.apply(self, tensor.transpose(1, dim)).transpose(1, dim)  # type: ignore[no-any-return, no-untyped-call]
        return tensor.narrow(dim, self.own.start, len(self.own)).contiguous()

    def whole(self, tensor: Tensor, name: str) -> Tensor:
        """An output for all tokens, given this rank's as [batch, tokens, ...]."""
        return _Whole.apply(self, name, tensor)  # type: ignore[no-any-return, no-untyped-call]

    def mean(self, value: Tensor, name: str) -> Tensor:
        """The mean of a tensor over the group."""
        return Split(self.group, self.group.size).whole(value[None, None], name)[0].mean(0)

    def by_heads(self, name: str, tensors: Sequence[Tensor], heads: Sequence[Sequence[range]]) -> list[Tensor]:
        """`heads` has, for each tensor, the range of heads that each rank gets. The ranges may overlap."""
        return list(_Move.apply(self, name, True, heads, [one.shape[1] for one in tensors], *tensors))  # type: ignore[no-untyped-call]

    def by_tokens(self, name: str, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """`heads` has the range of heads that each rank holds."""
        return _Move.apply(self, name, False, [heads], [max(one.stop for one in heads)], tensor)[0]  # type: ignore[no-any-return, no-untyped-call]

    # The moves themselves. On the way, tokens are the first dimension, so that what arrives is in order as it is.

    def send_heads(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        batch, _, own, width = tensor.shape
        own_heads, to_each = len(heads[self.group.rank]), [own * batch * len(one) * width for one in heads]
        sent = tensor.new_empty(sum(to_each))
        for piece, one in zip(sent.split(to_each), heads, strict=True):
            piece.view(own, batch, len(one), width).copy_(tensor[:, one.start : one.stop].permute(2, 0, 1, 3))
        arrived = self.group.all_to_all(sent, to_each, [len(one) * batch * own_heads * width for one in self.tokens])
        return arrived.view(self.length, batch, own_heads, width).permute(1, 2, 0, 3)

    def send_tokens(self, tensor: Tensor, heads: Sequence[range], count: int) -> Tensor:
        """The transpose of `send_heads`: a head that several ranks hold gets their sum."""
        batch, own_heads, _, width = tensor.shape
        own, to_each = len(self.own), [len(one) * batch * own_heads * width for one in self.tokens]
        from_each = [own * batch * len(one) * width for one in heads]
        arrived = self.group.all_to_all(tensor.permute(2, 0, 1, 3).reshape(-1), to_each, from_each)
        is_summed = sum(map(len, heads)) > count and tensor.element_size() < 4
        result = tensor.new_zeros(batch, own, count, width, dtype=torch.float32 if is_summed else None)
        for piece, one in zip(arrived.split(from_each), heads, strict=True):
            result[:, :, one.start : one.stop] += piece.view(own, batch, len(one), width).transpose(0, 1)
        return result.to(tensor.dtype).transpose(1, 2)

    def gather(self, tensor: Tensor) -> Tensor:
        batch, own, *rest = tensor.shape
        bucket = tensor.new_empty(self.group.size, batch, len(self.tokens[0]), *rest)
        bucket[self.group.rank, :, :own] = tensor
        if bucket.numel():
            self.group.all_gather(bucket)
        if batch == 1 and self.length % self.group.size == 0:
            return bucket.view(batch, self.length, *rest)
        return torch.cat([piece[:, : len(one)] for piece, one in zip(bucket, self.tokens, strict=True)], 1)


class Apart(Split):
    """For a trial: this rank has all tokens, perhaps in reverse order, and attention lets each see only itself."""

    def __init__(self, group: Group, length: int, is_reversed: bool = False) -> None:
        super().__init__(group, length)
        self.own, self.is_reversed = range(length), is_reversed
        self.seen: list[Tensor] = []  # What attention has been given, as [batch, tokens, ...] in the inputs' order.

    def cut(self, tensor: Tensor, dim: int = 1) -> Tensor:
        return tensor.flip(dim) if self.is_reversed else tensor

    def whole(self, tensor: Tensor, name: str) -> Tensor:
        return self.cut(tensor)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.seen += [self.cut(one.detach().transpose(1, 2)) for one in (query, key, value)]
        per_key = query.shape[1] // key.shape[1]
        return (value + key.mean(3, keepdim=True)).repeat_interleave(per_key, 1) + query.mean(3, keepdim=True)


def _form(split: Split, tensors: Sequence[Tensor]) -> Any:
    """What the ranks must agree on about tensors of four dimensions, whatever their share of heads or tokens."""
    return split.number, split.length, [(one.shape[0], one.shape[3], one.dtype) for one in tensors]


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise ShardedError("create_graph=True cannot pass through a split call. Leave context_parallel= out for that.")


class _Move(torch.autograd.Function):
    """It saves no tensor, so a recomputation cannot stop inside it."""

    @staticmethod
    def forward(ctx: Any, split: Split, name: str, to_heads: bool, heads: Any, counts: Any, *tensors: Tensor) -> Any:
        ctx.move = functools.partial(_move, split, f"the backward of {name}", not to_heads, heads, counts)
        moved = _move(split, name, to_heads, heads, counts, tensors)
        are_needed = ctx.needs_input_grad[5:]
        ctx.mark_non_differentiable(*(one for one, is_needed in zip(moved, are_needed, strict=True) if not is_needed))
        return moved

    @staticmethod
    @torch_internals.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _refuse_second_derivatives()
        return *(None,) * 5, *ctx.move(grads)


def _move(
    split: Split, name: str, to_heads: bool, heads: Any, counts: list[int], tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    with split.group.exchanging(name, (to_heads, counts, _form(split, tensors))):
        if to_heads:
            return tuple(map(split.send_heads, tensors, heads))
        return tuple(map(split.send_tokens, tensors, heads, counts))


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: Split, name: str, tensor: Tensor) -> Tensor:
        ctx.split, ctx.name, ctx.shape = split, name, tensor.shape
        with split.group.exchanging(name, (split.number, tensor.shape[0], tensor.shape[2:], tensor.dtype)):
            return split.gather(tensor).detach()  # Not a view to autograd, so the user may edit it in place.

    @staticmethod
    @torch_internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> Any:
        _refuse_second_derivatives()
        as_one_head, heads = grad.reshape(len(grad), 1, ctx.split.length, -1), [range(1)] * ctx.split.group.size
        (summed,) = _move(ctx.split, f"the backward of {ctx.name}", False, [heads], [1], [as_one_head])
        return None, None, summed.reshape(ctx.shape)


class _Cut(torch.autograd.Function):
    """Every rank gets the gradient of the whole input, as on the plain model: the mean of those of the K losses."""

    @staticmethod
    def forward(ctx: Any, split: Split, tensor: Tensor) -> Tensor:
        ctx.split = split
        return tensor[:, split.own.start : split.own.stop].clone(memory_format=torch.contiguous_format)

    @staticmethod
    @torch_internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> Any:
        _refuse_second_derivatives()
        return None, ctx.split.whole(grad / ctx.split.group.size, "the gradient of an input")


class _Running:
    """The split call that attention belongs to, in a forward and in a recomputation.

    Autograd goes back through one call entirely before it turns to an earlier one. So a recomputation belongs to the
    call whose outputs have last got a gradient.
    """

    def __init__(self) -> None:
        self.is_idle = True  # All that compiled code reads, so that it is traced as usual while no call is split.
        self._forwards: dict[int, Split | None] = {}  # By thread.
        self._backward: Split | None = None

    def split(self) -> Split | None:
        in_backward = self._backward if torch_internals.in_backward() else None
        return self._forwards.get(threading.get_ident(), in_backward)

    @contextlib.contextmanager
    def forward(self, split: Split | None) -> Iterator[None]:
        thread, before = threading.get_ident(), dict(self._forwards)
        self._forwards[thread] = split
        self._update()
        try:
            yield
        finally:
            del self._forwards[thread]
            if thread in before:
                self._forwards[thread] = before[thread]
            self._update()

    def mark(self, outputs: Any, split: Split | None) -> None:
        """Let a backward through these outputs tell that it is in the call of `split`, or in an unsplit one."""
        for tensor in trees.leaves(outputs, Tensor):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._enter_backward, split))

    def _enter_backward(self, split: Split | None, grads: Any) -> None:
        self.set_backward(split)
        torch_internals.after_backward(_EndOfBackward())

    def set_backward(self, split: Split | None) -> None:
        self._backward = split
        self._update()

    def _update(self) -> None:
        self.is_idle = self._backward is None and not any(self._forwards.values())


class _EndOfBackward:
    """Autograd calls this at the end of a backward. If the backward fails, autograd drops it without a call."""

    is_due = True

    def __call__(self) -> None:
        if self.is_due:
            self.is_due = False
            running.set_backward(None)

    __del__ = __call__


running = _Running()
