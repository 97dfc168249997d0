"""The part of a DeepSpeed config that is not about sharding: its optimizer and its schedule of learning rates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sharded.integrations.stand_ins.settings.translation import refusal, section

_WARMUP = ("warmup_num_steps", "warmup_type")
_KNOWN: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": dict.fromkeys(("adam", "adamw"), ("lr", "betas", "eps", "weight_decay", "adam_w_mode", "torch_adam")),
    "scheduler": {
        "warmuplr": (*_WARMUP, "warmup_min_lr", "warmup_max_lr"),
        "warmupdecaylr": (*_WARMUP, "warmup_min_lr", "warmup_max_lr", "total_num_steps"),
        "warmupcosinelr": (*_WARMUP, "warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
    },
}
# Configs often spell these out. Any other value has no match.
_DEFAULTS = {"last_batch_iteration": -1, "bias_correction": True, "amsgrad": False}


def settings_of(config: dict[str, Any], part: str, auto: Mapping[str, Any], source: str) -> tuple[str, dict[str, Any]]:
    """The type and the parameters of the "optimizer" or the "scheduler". `auto` has the trainer's own values."""
    given = section(config, part, source)
    kind, written = str(given.get("type")).lower(), section(given, "params", source)
    params = {name: value for name, value in written.items() if (name, value) not in _DEFAULTS.items()}
    if kind not in _KNOWN[part]:
        raise refusal(source, f"{part}.type", given.get("type"), f"Remove the {part}, and choose one of the trainer's.")
    for name, value in params.items():
        if name not in _KNOWN[part][kind] or (value == "auto" and name not in auto):
            raise refusal(source, f"{part}.params.{name}", value)
        params[name] = auto[name] if value == "auto" else value
    return kind, params


def make_optimizer(kind: str, settings: dict[str, Any], params: Any) -> Optimizer:
    """As under DeepSpeed, all parameters are one group, so biases and norms decay too."""
    own = {name: value for name, value in settings.items() if name not in ("adam_w_mode", "torch_adam")}
    own["betas"] = tuple(own.get("betas", (0.9, 0.999)))
    is_decoupled = kind == "adamw" or settings.get("adam_w_mode", True)
    return (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(params, **{"weight_decay": 0.0, **own})


def make_scheduler(kind: str, settings: dict[str, Any], optimizer: Optimizer) -> LambdaLR:
    def factor_for(base: float) -> Any:
        return lambda step: _rate(kind, settings, step, base) / base if base else 0.0

    return LambdaLR(optimizer, [factor_for(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups])


def _rate(kind: str, settings: dict[str, Any], step: int, base: float) -> float:
    """The learning rate of an optimizer's step. DeepSpeed begins its schedule only after the first of them."""
    warmup, done = max(2, settings.get("warmup_num_steps", 1000)), step - 1
    after_warmup = max(1, settings.get("total_num_steps", 0) - warmup)
    if done < 0:
        return float(settings.get("warmup_min_lr", 0.0))
    warmth = done / warmup if settings.get("warmup_type") == "linear" else math.log(done + 1, warmup)
    if kind == "warmupcosinelr" and done < warmup:
        return _between(base * settings.get("warmup_min_ratio", 0.0), base, warmth)
    if kind == "warmupcosinelr":
        angle = math.pi * min(1.0, (done + 1 - warmup) / after_warmup)
        return _between(base * settings.get("cos_min_ratio", 1e-4), base, (1 + math.cos(angle)) / 2)
    if done >= warmup:
        warmth = 1.0 if kind == "warmuplr" else max(0.0, (settings["total_num_steps"] - done) / after_warmup)
    peak = settings.get("warmup_max_lr", base if kind == "warmuplr" else 1e-3)
    return _between(settings.get("warmup_min_lr", 0.0), peak, warmth)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share
