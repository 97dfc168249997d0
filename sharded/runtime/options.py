"""The wrapper's options, checked and reduced to plain data."""

from __future__ import annotations

from dataclasses import dataclass

import torch

DEFAULT_TIMEOUT = 540.0  # Less than NCCL's own, so that the library's error comes first.


@dataclass(frozen=True)
class Options:
    stage: int = 3
    reduce_dtype: torch.dtype | None = None
    sync_buffers: bool = True
    static: bool = False
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if type(self.stage) is not int or self.stage not in (2, 3):
            raise ValueError(
                f"stage={self.stage!r} is unknown. Pass stage=3 to release weights after each use, "
                "or stage=2 to keep them whole from forward to backward."
            )
        check_timeout(self.timeout)
        for name in ("sync_buffers", "static"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name}={getattr(self, name)!r} is not a switch. Pass True or False.")


def check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0 < timeout <= 10**8:
        raise ValueError(f"timeout={timeout!r} will not do. Pass a number of seconds above 0, and at most 1e8.")
