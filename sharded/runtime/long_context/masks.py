"""How a decoder of transformers attends in a split call: with its own function and its own mask, over all tokens.

The decoder asks transformers for a mask of its own tokens, and gets a `Mask` in its place, which only remembers the
rule. Flash attention and its like are then given what the plain model gives them. SDPA and eager attention would get a
mask of length squared, so they run piece by piece: each packed sample, the tokens between the padding, or a block of
queries with the keys in their window.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sharded.errors import ShardedError
from sharded.runtime.long_context.heads import over_all_tokens
from sharded.runtime.long_context.split import Split, running
from sharded.torch_internals import FakeTensor

# A block has an eighth of the queries at most, and fewer if its mask would have more elements than this.
_MASK_ELEMENTS, _LEAST_BLOCK, _LARGEST_BLOCK = 2**26, 16, 4096


def masking() -> Any:
    return importlib.import_module("transformers.masking_utils")


class Row(NamedTuple):
    """What one row of a batch holds."""

    samples: tuple[tuple[int, int, int], ...]  # For each: where it starts and stops, and its first token's position.
    real: range  # From the first token that is no padding to the last.
    has_holes: bool  # Whether there is padding in between.


class Piece(NamedTuple):
    queries: range
    keys: range
    shift: int  # From a token's index to the number that the mask's rule is given.
    masked: range | None  # The queries for which a mask is made: all, or one that stands for all. None is causal.


class Attention:
    """The whole batch of a split call, as far as attention needs it. The host waits for the device to read it."""

    def __init__(self, decoder: nn.Module, batch: int, padding: Tensor | None, positions: Tensor, packs: bool) -> None:
        self.names = {id(module): name for name, module in decoder.named_modules()}
        self.padding, self.positions = None if padding is None else padding.bool(), positions
        # A model with several axes of positions has those of the text first.
        self.text_positions = (positions if positions.dim() == 2 else positions[0]).expand(batch, -1)
        length = positions.shape[-1]
        self.rows = [Row(((0, length, 0),), range(length), False)] * batch
        if self.padding is not None and type(self.padding) is not FakeTensor:
            self.rows = [_padded(row) for row in self.padding.cpu()]
        elif packs and type(positions) is not FakeTensor:
            self.rows = [_packed(row) for row in self.text_positions.cpu()]
            if all(len(row.samples) == 1 for row in self.rows):
                self.rows = [Row(((0, length, 0),), range(length), False)] * batch
        self.is_packed = any(len(row.samples) > 1 for row in self.rows)


def _padded(is_real: Tensor) -> Row:
    places = is_real.nonzero()[:, 0]
    real = range(int(places[0]), int(places[-1]) + 1) if len(places) else range(len(is_real), len(is_real))
    return Row(((0, len(is_real), 0),), real, len(places) < len(real))


def _packed(positions: Tensor) -> Row:
    starts = [0, *((positions.diff() != 1).nonzero()[:, 0] + 1).tolist()]
    samples = zip(starts, [*starts[1:], len(positions)], positions[starts].tolist(), strict=True)
    return Row(tuple(samples), range(len(positions)), False)


def is_simply_causal(arguments: dict[str, Any]) -> bool:
    """Whether these arguments for a mask have no rule for packed samples or of the model's own, but for a window."""
    return arguments.get("allow_is_causal_skip", True) or arguments["mask_function"] is masking().causal_mask_function


class Mask:
    """Stands for the mask that `make(**arguments)` would give."""

    def __init__(self, split: Split, make: Callable[..., Any], arguments: dict[str, Any]) -> None:
        is_causal = is_simply_causal(arguments)
        if arguments.get("use_vmap") or not (is_causal or "allow_is_bidirectional_skip" in arguments):
            raise ShardedError(
                "This model adds rules of its own to the attention mask, which context_parallel= cannot carry over to "
                "all tokens. Pass the finished mask of four dimensions as attention_mask=, or leave the option out."
            )
        self._length, self._batch, self._make, self._arguments = split.length, split.attention, make, arguments
        self._window: int | None = arguments.get("local_size")
        self._takes_no_mask = make is masking().sdpa_mask
        self.is_in_pieces = is_causal and make in (masking().sdpa_mask, masking().eager_mask)

    @functools.cached_property
    def whole(self) -> Any:
        """The plain model's."""
        batch, library = self._batch, masking()
        arguments = self._arguments | {"q_length": self._length, "kv_length": self._length}
        if batch.is_packed:
            rule = library.remap_positions_for_packed_sequence(arguments["mask_function"], batch.text_positions)
            samples = library.packed_sequence_mask_function(library.find_packed_sequence_indices(batch.text_positions))
            arguments |= {"mask_function": library.and_masks(rule, samples)}
            arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return self._make(**arguments | {"attention_mask": batch.padding})

    def attend(self, function: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`function` takes queries, keys, values and a mask, and returns [batch, tokens, heads, width]."""
        alike = [(row, len(list(same))) for row, same in itertools.groupby(self._batch.rows)]
        parts = zip(*(_parts(one, [count for _, count in alike], 0) for one in (query, key, value)), strict=True)
        outputs, first = [], 0
        for (row, count), tensors in zip(alike, parts, strict=True):
            outputs.append(self._attend_in_rows(function, range(first, first + count), row, tensors))
            first += count
        return _joined(outputs, 0)

    def _attend_in_rows(self, function: Callable[..., Tensor], rows: range, row: Row, tensors: Any) -> Tensor:
        outputs, lengths = [], [stop - start for start, stop, _ in row.samples]
        samples = zip(row.samples, *(_parts(one, lengths, 2) for one in tensors), strict=True)
        for (start, stop, position), query, key, value in samples:
            pieces = self._pieces(row, range(start, stop), position - start)
            for piece, queries in zip(pieces, _parts(query, [len(one.queries) for one in pieces], 2), strict=True):
                seen = (one[:, :, piece.keys.start - start : piece.keys.stop - start] for one in (key, value))
                run = functools.partial(self._attend_in_piece, function, rows, piece)
                if len(pieces) > 1 and len(piece.masked or ()) > 1 and torch.is_grad_enabled():
                    # The blocks' masks and scores would add up to the square again if autograd kept them.
                    outputs.append(checkpoint(run, queries, *seen, use_reentrant=False))
                else:
                    outputs.append(run(queries, *seen))
        return _joined(outputs, 1)

    def _pieces(self, row: Row, sample: range, shift: int) -> list[Piece]:
        window = self._window
        if self._takes_no_mask and not row.has_holes and (window is None or sample.stop + shift <= window):
            real = range(max(row.real.start, sample.start), min(row.real.stop, sample.stop))
            before, after = range(sample.start, real.start), range(real.stop, sample.stop)
            pieces = Piece(before, before[:1], shift, before[:1]), Piece(real, real, shift, None)
            return [piece for piece in (*pieces, Piece(after, real, shift, after[:1])) if piece.queries]
        span = len(sample) if window is None else window + _LARGEST_BLOCK
        size = max(min(self._length // 8, _MASK_ELEMENTS // span, _LARGEST_BLOCK), _LEAST_BLOCK)
        blocks = []
        for first in sample[::size]:
            queries = range(first, min(first + size, sample.stop))
            keys = range(sample.start if window is None else max(sample.start, first - window + 1), queries.stop)
            has_padding = row.has_holes or first < row.real.start or queries.stop > row.real.stop
            # In eager attention, a query that may see no key at all gets the mean of all values.
            blocks.append(Piece(queries, sample if has_padding and not self._takes_no_mask else keys, shift, queries))
        return blocks

    def _attend_in_piece(self, function: Callable[..., Tensor], rows: range, piece: Piece, *tensors: Tensor) -> Tensor:
        if piece.masked is None:
            return function(*tensors, None)
        rule, padding = self._arguments["mask_function"], self._batch.padding

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
            seen = rule(row + rows.start, head, query + piece.shift, key + piece.shift)
            return seen if padding is None else seen & padding[row + rows.start, key]

        arguments = {"batch_size": len(rows), "q_length": len(piece.masked), "kv_length": len(piece.keys)}
        arguments |= {"q_offset": piece.masked.start, "kv_offset": piece.keys.start}
        rest = {"mask_function": sees, "attention_mask": None, "allow_is_causal_skip": False}
        return function(*tensors, self._make(**self._arguments | arguments | rest))


def _parts(tensor: Tensor, sizes: list[int], dim: int) -> Any:
    """Not slices, each of which would get a gradient as large as the whole."""
    return tensor.split(sizes, dim) if len(sizes) > 1 else [tensor]


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


@contextlib.contextmanager
def masks_made_by(implementation: str, instead: Callable[..., Any]) -> Iterator[None]:
    """In this context and thread, transformers calls `instead(its own function, arguments)` for a mask."""
    functions, thread = masking().ALL_MASK_ATTENTION_FUNCTIONS, threading.get_ident()
    if (stock := functions.get(implementation)) is None:
        yield
        return

    def make(**arguments: Any) -> Any:
        return instead(stock, arguments) if threading.get_ident() == thread else stock(**arguments)

    functions[implementation] = make
    try:
        yield
    finally:
        del functions[implementation]
        if functions.get(implementation) is not stock:
            functions[implementation] = stock


class _SomeHeads:
    """An attention module, as its attention function sees it on a rank with some of its heads."""

    def __init__(self, module: nn.Module, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def attention_function(stock: Callable[..., Any]) -> Callable[..., Any]:
    """What transformers' attention interface gives a layer, in the place of `stock`."""
    return stock if running.is_idle else functools.partial(_outside_the_compiler, stock)


def _outside_the_compiler(*args: Any, **kwargs: Any) -> Any:
    return torch.compiler.disable(_attend)(*args, **kwargs)


def _attend(stock: Callable[..., Any], module: nn.Module, *args: Any, **options: Any) -> Any:
    split = running.split()
    if split is None or split.attention is None or id(module) not in split.attention.names:
        return stock(module, *args, **options)
    # Layers pass these four by position or by name.
    names = "query", "key", "value", "attention_mask"
    *tensors, mask = (*args[:4], *(options.pop(name, None) for name in names[len(args) :]))
    if options.get("position_ids") is not None:
        options["position_ids"] = split.attention.text_positions[: len(options["position_ids"])]

    def attend(heads: range, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own, attributes = dict(options), {"num_key_value_groups": query.shape[1] // key.shape[1]}
        if isinstance(sinks := options.get("s_aux"), Tensor):  # A learned score for each head.
            own["s_aux"] = attributes["sinks"] = sinks[heads.start : heads.stop].clone()  # type: ignore[assignment]
        some_heads = _SomeHeads(module, **attributes)

        def function(*tensors_and_mask: Any) -> Any:
            return stock(some_heads, *tensors_and_mask, *args[4:], **own)[0]

        if isinstance(mask, Mask) and mask.is_in_pieces:
            return mask.attend(function, query, key, value).transpose(1, 2)
        whole = mask.whole if isinstance(mask, Mask) else mask
        if isinstance(whole, Tensor) and whole.dim() == 4 and whole.shape[1] > 1:
            whole = whole[:, heads.start : heads.stop]
        return function(query, key, value, whole).transpose(1, 2)  # type: ignore[no-any-return]

    return over_all_tokens(split, split.attention.names[id(module)], attend, *tensors).transpose(1, 2), None
