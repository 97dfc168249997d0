"""The global random number generators of one rank."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    """The states of Python, numpy, torch, and the current accelerator if this process has used it."""
    version, words, gauss = random.getstate()
    python = version, np.array(words, dtype=np.uint32), gauss  # As 625 Python numbers it would be ten times as large.
    states = {"python": python, "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    if accelerator := _accelerator():
        module = torch.get_device_module(accelerator)
        if getattr(module, "is_initialized", lambda: True)():
            states[accelerator] = module.get_rng_state(torch.accelerator.current_device_index())
    return states


def restore(states: dict[str, Any]) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(map(int, words)), gauss))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if (accelerator := _accelerator()) and accelerator in states:
        module = torch.get_device_module(accelerator)
        module.set_rng_state(states[accelerator], torch.accelerator.current_device_index())


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device else None
