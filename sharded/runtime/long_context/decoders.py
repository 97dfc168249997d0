"""`context_parallel=` on the decoders of transformers.

The decoder takes whole inputs and gives whole outputs, so any head works on top of it, and so does a trainer that calls
the decoder itself. Only a language model that is given labels goes further, since its logits are the largest tensor:
there the decoder leaves its last hidden state split, and the head and the loss see this rank's tokens.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharded import trees
from sharded.errors import ShardedError
from sharded.runtime.long_context import masks
from sharded.runtime.long_context.calls import SplitForward, forward_of, refusal
from sharded.runtime.long_context.group import Group
from sharded.runtime.long_context.logits import DeferredLogits
from sharded.runtime.long_context.probe import Probe
from sharded.runtime.long_context.split import Apart, Split, running
from sharded.runtime.patches import attention, hold

_CACHES = "cache", "past_key_values", "cache_params"
_IGNORED = -100
_APART = 17  # Tokens in the trials without attention.
_CURE = "Leave context_parallel= out. chunk_tokens=, offload_activations= and recompute= work on such a model too."


@dataclass
class _FromHead:
    """What the model around a decoder has found out about the running call, which has labels."""

    is_decided: bool = False
    split: Split | None = None  # If so, the head takes this rank's tokens only.


class _NoCache:
    """In the outputs of a split call, where the plain model's have a cache."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("detach", "to", "dtype"):  # What code asks that looks for tensors.
            raise AttributeError(name)
        raise ShardedError(
            "Under context_parallel=, this call's tokens were split, so it has filled no cache. To get one, pass "
            "use_cache=True and no labels, which runs unsplit."
        )


class _Seen(Exception):
    """Ends a call once it has asked for its mask."""


class DecoderForward(SplitForward):
    from_head: _FromHead | None = None
    # What `probe` finds out about the model.
    _counts_real_tokens = False  # Whether its default positions leave out the padding.
    _packs = True  # Whether it keeps samples apart by their positions.

    def run(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, head = _by_name(self.module, args, kwargs), self.from_head
        split = None if head is None else head.split
        if (head is None or not head.is_decided) and not self.needs_all_tokens(given, has_labels=head is not None):
            split = self.agree(group, _length(given), given, functools.partial(self.probe, group))
        if split is None:
            return self._unsplit(args, kwargs)
        return self._split(split, given, gathers_last=head is None or head.split is None)

    def needs_all_tokens(self, given: dict[str, Any], has_labels: bool) -> bool:
        """Whether a call fills or reads a cache, as generation does, or returns the attention's weights."""
        config = self.module.config
        if any(given.get(name) is not None for name in _CACHES) or _setting(given, config, "output_attentions"):
            return True
        if has_labels or not _setting(given, config, "use_cache"):
            return False
        return bool(given.get("use_cache")) or not (self.module.training and torch.is_grad_enabled())

    def _unsplit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with running.forward(None):
            outputs = self.__wrapped__(*args, **kwargs)
        running.mark(outputs, None)
        return outputs

    def _split(self, split: Split, given: dict[str, Any], gathers_last: bool) -> Any:
        decoder, config, first = self.module, self.module.config, _tokens(given)
        self._patch = hold(_through_the_exchange)
        is_recomputed = getattr(decoder, "gradient_checkpointing", False) and decoder.training
        has_cache = _setting(given, config, "use_cache") and not (is_recomputed and torch.is_grad_enabled())
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        padding = mask.to(first.device) if isinstance(mask, Tensor) and mask.dim() == 2 else None
        # This is when transformers looks for packed samples.
        packs = self._packs and positions is not None and mask is None and not has_cache
        if positions is None and padding is not None and self._counts_real_tokens:
            positions = padding.long().cumsum(1) * padding.long() - 1
        elif positions is None:
            positions = torch.arange(split.length, device=first.device)[None]
        split.attention = masks.Attention(decoder, len(first), padding, positions, packs)

        own = {name: _cut(split, name, value) for name, value in given.items()}
        own |= {"position_ids": split.cut(positions, -1), "use_cache": False, "return_dict": True}
        if isinstance(split, Apart) and not split.is_reversed:
            del own["position_ids"]  # So that a trial holds the positions that are made above against the model's own.
        if mask is None and config._attn_implementation in masks.masking().ALL_MASK_ATTENTION_FUNCTIONS:
            # Without a mask, transformers would look for packed samples among this rank's tokens.
            own["attention_mask"] = torch.ones(len(first), split.length, dtype=torch.bool, device=first.device)
        with (
            running.forward(split),
            masks.masks_made_by(config._attn_implementation, functools.partial(masks.Mask, split)),
            _seeing_the_last_position(decoder, positions),
            _with_the_noise_of_all_tokens(decoder, split),
        ):
            outputs = self.__wrapped__(**own)
        running.mark(outputs, split)
        fields = {}
        for name, value in outputs.items():
            is_kept = name == "last_hidden_state" and not gathers_last
            whole = functools.partial(_whole, split, len(first))
            fields[name] = value if is_kept else trees.map_leaves(value, Tensor, whole, name)
        if has_cache and "cache" in outputs.__dataclass_fields__:
            fields["cache"] = _NoCache()
        outputs = type(outputs)(**fields)
        return outputs if _setting(given, config, "return_dict") else outputs.to_tuple()

    def probe(self, group: Group, with_gradients: bool) -> None:
        length = group.size + 2
        tokens = _trial_tokens(self.module, group, length)
        mask = torch.ones_like(tokens)
        mask[::2, 1] = 0
        given = {"input_ids": tokens, "attention_mask": mask, "use_cache": False, "return_dict": True}

        def run(split: Split | None, given: dict[str, Any] = given) -> list[Tensor]:
            outputs = self._unsplit((), given) if split is None else self._split(split, given, gathers_last=True)
            return [outputs.last_hidden_state]

        probe = Probe(group, self.module, length, with_gradients)
        more_tokens = _trial_tokens(self.module, group, _APART)
        longer = given | {"input_ids": more_tokens, "attention_mask": None}
        if mixing := probe.mixing(functools.partial(run, given=longer), _APART):
            raise refusal(self.module, mixing, _CURE)
        with_a_hole = torch.ones_like(more_tokens)
        with_a_hole[:, 1] = 0
        padded = longer | {"attention_mask": with_a_hole}
        whole, differences = probe.whole(run), []
        for self._counts_real_tokens in (False, True):
            placing = probe.placing(functools.partial(run, given=padded), _APART)
            differences.append(placing or probe.difference(run, whole))
            if differences[-1] is None:
                self._packs = probe.tried(functools.partial(self._looks_for_samples, tokens))
                return
        raise refusal(self.module, differences[0] or "", _CURE)

    def _looks_for_samples(self, tokens: Tensor) -> bool:
        def see(stock: Any, arguments: dict[str, Any]) -> None:
            raise _Seen(not (masks.is_simply_causal(arguments) or arguments.get("allow_is_bidirectional_skip")))

        try:
            with masks.masks_made_by(self.module.config._attn_implementation, see):
                self._unsplit((), {"input_ids": tokens, "position_ids": torch.zeros_like(tokens), "use_cache": False})
        except _Seen as seen:
            return bool(seen.args[0])
        return False


class HeadForward(SplitForward):
    """On the model around a decoder."""

    _head_can_split: bool | None = None

    def run(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        decoder, given = forward_of(self.module.get_decoder()), _by_name(self.module, args, kwargs)
        if not isinstance(decoder, DecoderForward) or given.get("labels") is None:
            return self.__wrapped__(*args, **kwargs)
        split = None
        if self._is_usual(given, group) and not decoder.needs_all_tokens(given, has_labels=True):
            split = decoder.agree(group, _length(given), given, functools.partial(decoder.probe, group))
            if split is None:
                with _telling(decoder, _FromHead(is_decided=True)):
                    return self.__wrapped__(*args, **kwargs)
            if self._head_can_split is None:
                self._head_can_split = group.model.coordinator.world.simulated or self._probe(group, decoder)
        if split is None or not self._head_can_split:
            with _telling(decoder, _FromHead()):
                return self.__wrapped__(*args, **kwargs)
        return self._split(decoder, split, given)

    def _is_usual(self, given: dict[str, Any], group: Group) -> bool:
        """Whether this is a language model's own loss over all tokens, with no other library's argument."""
        module, transformers = self.module, importlib.import_module("transformers")
        known = {*inspect.signature(type(module).forward).parameters, "shift_labels", "return_dict", "use_cache"}
        known |= transformers.utils.TransformersKwargs.__annotations__.keys()
        kept, tokens = given.get("logits_to_keep", 0), _tokens(given)
        if self._head_can_split is False or given.keys() - known or not isinstance(kept, int) or kept or tokens is None:
            return False
        if group.model.options.chunk_tokens and not torch.is_grad_enabled():
            return False  # Logits are then made only if they are read, as an evaluation's metrics do.
        is_text_only = module.config.get_text_config() is module.config and given["labels"].shape == tokens.shape[:2]
        stock_loss = importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss
        return bool(is_text_only and module.can_generate() and module.loss_function is stock_loss)

    def _split(self, decoder: DecoderForward, split: Split, given: dict[str, Any]) -> Any:
        if (targets := given.get("shift_labels")) is None:
            targets = nn.functional.pad(given["labels"][:, 1:], (0, 1), value=_IGNORED)
        if (count := given.get("num_items_in_batch")) is None:
            count = (targets != _IGNORED).sum()
        # Each rank's loss is K times its share, plus all of a router's loss. So their mean is the batch's.
        own = {"labels": (labels := split.cut(targets)), "shift_labels": labels, "return_dict": True}
        own["num_items_in_batch"] = (count.float() if isinstance(count, Tensor) else count) / split.group.size
        with _telling(decoder, _FromHead(is_decided=True, split=split)):
            outputs = self.__wrapped__(**given | own)
        outputs.loss = split.mean(outputs.loss, "the loss")
        if outputs.get("logits") is not None:
            outputs.logits = _whole_logits(split, outputs.logits)
        return outputs if _setting(given, self.module.config, "return_dict") else outputs.to_tuple()

    def _probe(self, group: Group, decoder: DecoderForward) -> bool:
        """Whether the model's loss takes shifted labels and a count. If not, its head is given all tokens."""
        length = group.size + 1  # The last rank has no label, so a loss that takes its own mean is NaN there.
        tokens = _trial_tokens(decoder.module, group, length)
        given = {"input_ids": tokens, "labels": tokens, "use_cache": False, "return_dict": True}

        def run(split: Split | None) -> list[Tensor]:
            if split is not None:
                return [self._split(decoder, split, given).loss]
            with _telling(decoder, _FromHead(is_decided=True)):
                return [self.__wrapped__(**given).loss]

        probe = Probe(group, self.module, length, gradients=False)
        return probe.difference(run, probe.whole(run)) is None


def _through_the_exchange() -> Any:
    return attention.redirection(masks.attention_function)


@contextlib.contextmanager
def _telling(decoder: DecoderForward, head: _FromHead) -> Iterator[None]:
    before, decoder.from_head = decoder.from_head, head
    try:
        yield
    finally:
        decoder.from_head = before


@contextlib.contextmanager
def _seeing_the_last_position(decoder: nn.Module, positions: Tensor) -> Iterator[None]:
    """Some rotary embeddings choose their frequencies by the largest position. So they get it as one token more."""

    def extend(module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = _by_name(module, args, kwargs)
        own = given["position_ids"]
        return (), given | {"position_ids": torch.cat([own, positions.max().expand(*own.shape[:-1], 1)], -1)}

    def shorten(module: nn.Module, args: Any, output: Any) -> Any:
        return trees.map_leaves(output, Tensor, lambda tensor, _: tensor[..., :-1, :])

    with contextlib.ExitStack() as stack:
        for module in decoder.modules():
            if any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope")):
                stack.enter_context(module.register_forward_pre_hook(extend, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(shorten))
        yield


@contextlib.contextmanager
def _with_the_noise_of_all_tokens(decoder: nn.Module, split: Split) -> Iterator[None]:
    """NEFTune's hook on an embedding divides its noise by the root of the number of tokens that it sees."""
    name = "neftune_noise_alpha"
    noisy = {module: vars(module)[name] for module in decoder.modules() if name in vars(module)}
    for module, alpha in noisy.items():
        vars(module)[name] = alpha * math.sqrt(len(split.own) / split.length)
    try:
        yield
    finally:
        for module, alpha in noisy.items():
            vars(module)[name] = alpha


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs


def _setting(given: dict[str, Any], config: Any, name: str) -> Any:
    return getattr(config, name, None) if given.get(name) is None else given[name]


def _tokens(given: dict[str, Any]) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def _length(given: dict[str, Any]) -> int:
    """0 for a call that the model itself is going to refuse."""
    tokens = _tokens(given)
    return tokens.shape[1] if isinstance(tokens, Tensor) and tokens.dim() > 1 else 0


def _cut(split: Split, name: str, value: Any) -> Any:
    """The mask stays whole. It is attention's, which sees all tokens."""
    has_tokens = isinstance(value, Tensor) and value.shape[1:2] == (split.length,)
    return split.cut(value) if has_tokens and name not in ("attention_mask", "position_ids") else value


def _whole(split: Split, batch: int, tensor: Tensor, name: str) -> Tensor:
    own = len(split.own)
    if tensor.dim() == 2 and len(tensor) == batch * own:  # A router's logits, with a row for each token.
        return split.whole(tensor.unflatten(0, (batch, own)), name).flatten(0, 1)
    if tensor.shape[:2] == (batch, own):
        return split.whole(tensor, name)
    raise ShardedError(
        f"The decoder's output {name} has the shape {list(tensor.shape)}, in which context_parallel= cannot find this "
        f"rank's {own} tokens. Do not ask for that output, or leave the option out."
    )


def _whole_logits(split: Split, logits: Tensor) -> Tensor:
    """Each rank must decide alike, though one may have a token fewer than the others."""
    size, most = split.group.model.options.chunk_tokens, -(-split.length // split.group.size)
    if size is None or len(logits) * most <= size:
        return split.whole(logits, "the logits")
    problem = (
        "Under context_parallel= and chunk_tokens=, a training call with labels computes no logits: each rank has only "
        "its own tokens. To read logits, call the model without labels, or under torch.no_grad()."
    )
    return DeferredLogits(problem, (len(logits), split.length, *logits.shape[2:]), logits.dtype, logits.device)


def _trial_tokens(decoder: Any, group: Group, length: int) -> Tensor:
    """About 64 in all, so that a single token's rounding does not decide."""
    shape, generator = (max(2, 64 // length), length), torch.Generator("cpu").manual_seed(0)
    tokens = torch.randint(decoder.config.vocab_size, shape, generator=generator, device="cpu")
    return tokens.to(group.model.placement.device)
