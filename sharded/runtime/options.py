"""The wrapper's options, checked and reduced to plain data."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sharded.coordinator import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Options:
    stage: int = 3
    reduce_dtype: torch.dtype | None = None
    sync_buffers: bool = True
    static: bool = False
    timeout: float = DEFAULT_TIMEOUT
    cast_inputs: bool = True
    offload: bool = False
    memory_budget: int | None = None
    activation_budget: int | None = None
    context_parallel: int = 1
    shard_size: int | None = None
    node_cache: int | None = None
    chunk_tokens: int | None = None
    offload_activations: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.stage, int) or self.stage not in (2, 3):
            raise ValueError(
                f"stage={self.stage!r} is unknown. Pass stage=3 to release weights after each use, "
                "or stage=2 to keep them whole from forward to backward."
            )
        if self.stage == 2 and self.memory_budget is not None:
            raise ValueError(
                "memory_budget= is for stage 3, since stage 2 keeps every unit whole. Pass only one of them."
            )
        if self.chunk_tokens is not None and (type(self.chunk_tokens) is not int or self.chunk_tokens < 1):
            raise ValueError(
                f"chunk_tokens={self.chunk_tokens!r} will not do. Pass a number of tokens such as 4096, or None."
            )
        check_timeout(self.timeout)
        object.__setattr__(self, "stage", int(self.stage))  # They may be of a subclass, such as an enum's or numpy's.
        object.__setattr__(self, "timeout", float(self.timeout))
        for name in ("sync_buffers", "static", "cast_inputs", "offload", "offload_activations"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name}={getattr(self, name)!r} is not a switch. Pass True or False.")
        if type(self.context_parallel) is not int or self.context_parallel < 1:
            raise ValueError(
                f"context_parallel={self.context_parallel!r} will not do. Pass the number of ranks that split one "
                "batch, or 1 for none."
            )
        if self.shard_size is not None and (type(self.shard_size) is not int or self.shard_size < 1):
            raise ValueError(f"shard_size={self.shard_size!r} is not a number of ranks. Pass one such as 8, or None.")
        # With these the ranks meet in any case: to compare their batches, or to keep their caches alike.
        if self.context_parallel > 1 or self.node_cache:
            object.__setattr__(self, "static", False)


def check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0 < timeout <= 10**8:
        raise ValueError(f"timeout={timeout!r} will not do. Pass a number of seconds above 0, and at most 1e8.")
