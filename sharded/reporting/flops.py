"""The arithmetic that a language model needs for its tokens, and what a device could do in a second.

The count is the usual one for model FLOPs utilization. Each weight of a matrix takes two operations a token in the
forward, two for the gradient of its input, and two for its own gradient if it trains. Attention is counted without a
causal mask, and recomputation is not counted.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

from sharded import torch_internals

# The makers' figures for dense bfloat16, or float16 where a device lacks that. The first pattern that matches is taken.
PEAK_TERAFLOPS = {
    "(H100|H200|H800) NVL": 835,
    "(H100|H800) PCIe": 756,
    "H100|H200|H800|GH200": 989,
    "H20": 148,
    "GB200|GB300": 2500,
    "B200|B300": 2250,
    "A100|A800": 312,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "T4": 65,
    "V100S": 130,
    "V100-PCIE": 112,
    "V100": 125,
    "MI300X|MI325X": 1307,
}


def peak_of(device: torch.device) -> float | None:
    if device.type == "cpu":
        return None
    name = torch.get_device_module(device.type).get_device_name(device.index)
    if "MIG" in name:  # A part of a device.
        return None
    return next((tera * 1e12 for pattern, tera in PEAK_TERAFLOPS.items() if re.search(rf"\b({pattern})\b", name)), None)


def of_training(module: nn.Module, tokens: float, token_pairs: float) -> float | None:
    """For a forward and a backward. `token_pairs` is the sum of each sample's length squared."""
    config: Any = next((one.config for one in module.modules() if hasattr(one, "config")), None)
    if getattr(config, "is_encoder_decoder", False):
        return None
    per_token = 0.0
    for name, inner in module.named_modules():
        if isinstance(inner, (nn.Embedding, nn.EmbeddingBag)):
            continue
        share = _share_of_tokens(config) if "experts" in name.split(".") else 1
        for key, param in torch_internals.parameter_table(inner).items():
            if param is not None and isinstance(inner, nn.Linear) and key == "weight":
                size = inner.in_features * inner.out_features  # A quantized weight has another shape.
            elif param is not None and param.dim() > 1 and not isinstance(inner, nn.Linear):
                size = param.numel()
            else:
                continue
            per_token += (6 if param.requires_grad else 4) * size * share
    return per_token * tokens + 12 * _attention_width(config) * token_pairs


def _share_of_tokens(config: Any) -> float:
    """That one expert of a transformers model computes."""
    counts = (getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
    experts, chosen = next(filter(None, counts), None), getattr(config, "num_experts_per_tok", None)
    return chosen / experts if experts and chosen else 1


def _attention_width(config: Any) -> int:
    """The width of the queries of all layers together. Zero for a model whose config does not say."""
    layers, heads, width = (
        getattr(config, name, 0) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    if not all(isinstance(size, int) and size for size in (layers, heads, width)):
        return 0
    return int(layers * heads * (getattr(config, "head_dim", None) or width // heads))
