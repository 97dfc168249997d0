"""A model's steps, and what `sharded.report` needs to know of its forwards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# The arguments of transformers' models that hold their tokens, with the number of dimensions that each has.
_TOKENS = {"input_ids": 2, "inputs_embeds": 3}
# A model that is given one of these computes on more than its tokens.
_OTHER_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "decoder_input_ids")


class Progress:
    """Steps are always counted, so that all ranks number them alike. The rest is noted only once a rank reports."""

    def __init__(self) -> None:
        self.ended = 0  # The number of the last step that has ended.
        self.has_new_gradients = True
        self.counts = {"tokens": 0, "token_pairs": 0, "other_inputs": 0}
        self.fullest: dict[str, int] | None = None  # The memory after the forward that left the most in use.
        self.most_allocated = 0  # After that forward.
        self._begun = 0

    def begin_step(self) -> None:
        """Optimizers that follow the same backward, such as Muon and AdamW, take one step between them."""
        if self.has_new_gradients:
            self._begun += 1
        self.has_new_gradients = False

    def end_step(self) -> bool:
        """Returns whether that was a step of its own."""
        is_new, self.ended = self.ended != self._begun, self._begun
        return is_new

    def count_tokens(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Of a training forward: in transformers' arguments, or else in a first one of integers, [batch, length]."""
        first = args[0] if args else None
        named = {**first, **kwargs} if isinstance(first, Mapping) else kwargs
        found = [named[name] for name, dims in _TOKENS.items() if _has_dims(named.get(name), dims)]
        if isinstance(first, Tensor) and first.dim() == 2 and not (first.is_floating_point() or first.is_complex()):
            found.append(first)
        if found:
            batch, length = found[0].shape[:2]
            self.counts["tokens"] += batch * length
            self.counts["token_pairs"] += batch * length * length
        if any(named.get(name) is not None for name in _OTHER_INPUTS):
            self.counts["other_inputs"] += 1

    def take_fullest(self) -> dict[str, int] | None:
        fullest, self.fullest, self.most_allocated = self.fullest, None, 0
        return fullest


def _has_dims(value: object, dims: int) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.dim() == dims
