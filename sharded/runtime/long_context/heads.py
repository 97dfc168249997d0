"""Attention in a split call: every rank attends over all tokens, with some of the heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.errors import ShardedError
from sharded.runtime.long_context import tokenwise
from sharded.runtime.long_context.split import Apart, Split, divide, running
from sharded.torch_internals import parameter_table


def split_attention(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *per_token: Tensor, **options: Any
) -> Tensor:
    """Let a model of your own take part in `context_parallel=`. Call this in the place of its attention function.

    It returns `attend(query, key, value, *per_token, **options)`. In a call whose tokens are split, `attend` is given
    all tokens and some of the heads, so it must treat all heads alike. Anywhere else this only calls it.

    Args:
        attend: Takes and returns tensors as [batch, heads, tokens, width], as `scaled_dot_product_attention` does.
        query, key, value: In that layout. There may be fewer heads of keys and values than of queries.
        per_token: Further tensors as [batch, tokens, ...], such as a padding mask. `attend` gets them for all tokens.
        options: They are passed on as they are.

    Example:
        mixed = sharded.split_attention(F.scaled_dot_product_attention, query, key, value, is_causal=True)
    """
    if running.is_idle:
        return attend(query, key, value, *per_token, **options)
    return torch.compiler.disable(_attend)(attend, query, key, value, per_token, options)  # type: ignore[no-any-return]


def _attend(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, per_token: Any, options: dict[str, Any]
) -> Tensor:
    if (split := running.split()) is None or tokenwise.is_probing():  # A rank tries a layer for chunks by itself.
        return attend(query, key, value, *per_token, **options)
    for tensor in per_token:
        if not isinstance(tensor, Tensor) or tensor.shape[1:2] != (len(split.own),):
            raise ShardedError(
                "split_attention takes tensors of the shape [batch, tokens, ...] after the values, and was given "
                f"{list(tensor.shape) if isinstance(tensor, Tensor) else repr(tensor)}. Pass other arguments by name."
            )
    wholes = [split.whole(tensor, "an argument of attention") for tensor in per_token]
    # The ranks must agree on the name. A rank with a token more may be in further calls, which chunk_tokens= has made.
    tables = [parameter_table(call.module) for call in split.group.model.forward.calls]
    name = f"attention in {next((table.name for table in reversed(tables) if table.units), '') or 'the model'}"
    return over_all_tokens(split, name, lambda _, *qkv: attend(*qkv, *wholes, **options), query, key, value)


def over_all_tokens(
    split: Split, name: str, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`attend` takes the range of this rank's heads, and then their queries, keys and values for all tokens."""
    _require_layout(split, query, key, value)
    if isinstance(split, Apart):
        return split.attend(query, key, value)
    count, rank = query.shape[1], split.group.rank
    shares = divide(count, split.group.size)
    # A rank for which no head is left computes the last one in vain. So all ranks have graphs of the same form.
    computed = [share or range(count - 1, count) for share in shares]
    per_key = count // key.shape[1]
    keys = [range(one[0] // per_key, one[-1] // per_key + 1) for one in computed]
    query, key, value = split.by_heads(name, (query, key, value), (computed, keys, keys))
    own = computed[rank]
    if len(keys[rank]) > 1 and (own.start % per_key or own.stop % per_key):
        # This rank's key heads have different numbers of its queries, which attention functions cannot be told.
        places = [head // per_key - keys[rank].start for head in own]
        key, value = (torch.stack([tensor[:, at] for at in places], 1) for tensor in (key, value))
    output = attend(own, query, key, value)
    if not isinstance(output, Tensor) or output.shape[:-1] != query.shape[:-1]:
        raise ShardedError(
            f"The function of {name} must return one tensor of the shape [batch, heads, tokens, width], as "
            "scaled_dot_product_attention does. Put what else it does outside split_attention."
        )
    del query, key, value
    split.layers += 1
    return split.by_tokens(name, output if shares[rank] else output[:, :0], shares)


def _require_layout(split: Split, *tensors: Tensor) -> None:
    query, key, value = tensors
    has_tokens = all(one.dim() == 4 and one.shape[2] == len(split.own) for one in tensors)
    if not has_tokens or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise ShardedError(
            f"This rank holds {len(split.own)} of {split.length} tokens, but attention was given the shapes "
            f"{[list(one.shape) for one in tensors]}. Under context_parallel=, queries, keys and values are [batch, "
            "heads, tokens, width], all for the same tokens. Cross-attention and a cache of keys cannot be split."
        )
