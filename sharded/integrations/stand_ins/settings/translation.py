"""What another engine's settings come to."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import torch

from sharded.comm.world import SIMULATED_HOST_SIZE

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Translation:
    source: str  # For messages, such as "The DeepSpeed config ds.json".
    options: dict[str, Any]
    deepspeed: dict[str, Any] | None = (
        None  # Its config, some of which is for the trainer: batches, clipping, optimizer.
    )
    environment: dict[str, str] = field(default_factory=dict)  # What `accelerate launch` would set for the same file.
    is_engine: bool = True  # False for an accelerate file that asks for plain DDP.

    def options_under(self, precision: str | None) -> dict[str, Any]:
        """Under both engines, a trainer's mixed precision is also the type in which weights are gathered."""
        is_mixed = self.is_engine and precision in PRECISIONS
        return ({"param_dtype": PRECISIONS[str(precision)]} if is_mixed else {}) | self.options

    def then(self, later: Translation) -> Translation:
        return Translation(
            later.source if later.is_engine else self.source,
            self.options | later.options,
            self.deepspeed if later.deepspeed is None else later.deepspeed,
            self.environment | later.environment,
            self.is_engine or later.is_engine,
        )


def refusal(source: str, name: str, value: Any, cure: str = "Remove it.") -> ValueError:
    return ValueError(f"{source} sets {name} to {value!r}, which has no match here, and is not safe to ignore. {cure}")


def words(names: str) -> list[str]:
    return names.split()


def is_on(value: Any, name: str, source: str) -> bool:
    """A switch as a file or an environment variable writes it."""
    word = str(value).lower()
    if word not in ("true", "1", "yes", "false", "0", "no", "none", ""):
        raise ValueError(f"{source} sets {name} to {value!r}. Write true or false.")
    return word in ("true", "1", "yes")


def section(settings: dict[str, Any], name: str, source: str) -> dict[str, Any]:
    if not isinstance(found := settings.get(name) or {}, dict):
        raise ValueError(f"{source} sets {name} to {found!r}. Write a mapping of settings there.")
    return found


def ranks_on_a_node() -> int:
    """Where there is no job and no GPU, as under `sharded plan`, that of its simulated hosts."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "0")) or torch.accelerator.device_count() or SIMULATED_HOST_SIZE
