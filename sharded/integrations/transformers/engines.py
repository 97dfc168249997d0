"""Handing weights to an inference engine: `iter_weights`, and TRL's `use_vllm` on top of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import sharded
from sharded.checkpoint.format.tensorfile import Spec
from sharded.checkpoint.state import huggingface
from sharded.checkpoint.state.models import LiveModel, unwrapped
from sharded.export.exporting import COMPUTED
from sharded.integrations import merging
from sharded.layout import is_pretrained
from sharded.runtime import casting
from sharded.tensor import ShardedParameter


def iter_weights(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each name and tensor that the model's own files would hold, on the device. The tensors are yours to keep.

    Adapters are merged, quantized weights are dequantized, and experts are unstacked where the files have them apart.
    No weight is changed. One unit is gathered at a time, and at most two are held. Call it on every rank, or on one
    while the others wait in a barrier.

    Example:
        engine.load_weights(iter_weights(model, torch.bfloat16))

    Args:
        model: A wrapped or plain model of transformers, with or without PEFT's adapters.
        dtype: Floating-point tensors are cast to this, but for those that the model declares as float32.
    """
    if not isinstance(model, nn.Module) or not is_pretrained(merging.base_of(unwrapped(model))):
        raise TypeError(
            f"iter_weights takes a model of transformers, not this {type(model).__name__}. Use sharded.iter_full."
        )
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype={dtype!r} is not a floating-point type. Pass one such as torch.bfloat16, or None.")
    units = _RecentUnits()
    base = merging.merged(unwrapped(model), units.whole)
    return _weights(model, base, units, dtype)


def _weights(
    kept_alive: nn.Module, base: Any, units: _RecentUnits, dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    """Shards refer to their model weakly, so the first argument keeps it for as long as the iterator."""
    live = LiveModel(base)
    tensors, _ = live.file_contents(live.names)
    converter = huggingface.SavePretrainedConverter(base, {name: Spec.of(one) for name, one in tensors.items()})
    kept = set() if dtype is None else set(map(id, casting.declared_float32(base, dtype)))
    by_unit: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        by_unit.setdefault(_unit_of(vars(tensor).get(merging.SOURCE, tensor)), []).append(name)
    for names in by_unit.values():
        units.release()
        for name in names:
            tensor = tensors[name]
            with torch.no_grad():
                whole = vars(tensor)[COMPUTED]() if COMPUTED in vars(tensor) else units.whole(tensor)
                is_cast = dtype is not None and whole.is_floating_point() and id(tensor) not in kept
                # A copy, so that what the caller keeps is neither a shard's own memory nor a unit's.
                whole = whole.detach().to(dtype if is_cast else tensor.dtype, copy=True)
                keys = converter.names_for(name, Spec.of(whole))
                ready = converter.add(name, whole) if keys is None else dict.fromkeys(keys, whole)
            del whole
            for key in list(ready):
                yield key, ready.pop(key).contiguous()


def _unit_of(tensor: Tensor) -> object:
    model: Any = tensor.owner() if isinstance(tensor, ShardedParameter) else None
    return None if model is None else model.places[tensor.alias_state.index][0]  # type: ignore[attr-defined]


class _RecentUnits:
    """The wholes of the two units that were last asked for. An adapter and its base may be in different ones."""

    def __init__(self) -> None:
        self._wholes: dict[object, dict[int, Tensor]] = {}  # The oldest first.

    def release(self) -> None:
        self._wholes.clear()

    def whole(self, tensor: Any) -> Tensor:
        if (unit := _unit_of(tensor)) is None:
            return sharded.full(tensor)
        if unit in self._wholes:
            self._wholes[unit] = self._wholes.pop(unit)
        else:
            if len(self._wholes) == 2:
                del self._wholes[next(iter(self._wholes))]
            self._wholes[unit] = tensor.owner().gather_unit_detached(tensor.alias_state.index)
        return self._wholes[unit][tensor.alias_state.index]


def connect_vllm(trainer: Any) -> None:
    """Have a trainer of TRL take the weights for its engine from `iter_weights`.

    In the server and the colocated mode, and with each way that vLLM has of moving them, TRL reads one iterator.
    """
    generation: Any = getattr(trainer, "vllm_generation", None)
    if not hasattr(generation, "_iter_named_params"):
        raise ValueError(
            f"{type(trainer).__name__} cannot use use_vllm, since it does not send its weights through TRL's "
            "VLLMGeneration, and vLLM would be handed shards. Leave it out, and the model generates itself."
        )
    generation._iter_named_params = functools.partial(iter_weights, generation.model)
