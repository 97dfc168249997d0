"""On a CPU, a kernel on a small shard is over sooner than its call. So small shards are joined, and share one call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

JOINED_ELEMENTS = 2048  # Of one shard's rows.
FEWEST, MOST = 4, 256  # Shards in a bundle.
# Narrower types round differently in the middle of a tensor and at its end.
_TYPES = (torch.float32, torch.float64)


def is_small(rows: Tensor) -> bool:
    on_host = type(rows) is Tensor and rows.is_cpu
    return on_host and rows.dim() > 0 and 0 < rows.numel() <= JOINED_ELEMENTS and rows.dtype in _TYPES


def bundle(keys: Iterable[Hashable]) -> tuple[list[list[int]], list[int]]:
    """Bundles of the positions that have equal keys, and the positions that stay alone, as those of None do."""
    alike = defaultdict[Hashable, list[int]](list)
    for at, key in enumerate(keys):
        alike[key].append(at)
    bundles, alone = [], alike.pop(None, [])
    for positions in alike.values():
        if len(positions) < FEWEST:
            alone += positions
        else:
            bundles += [positions[start : start + MOST] for start in range(0, len(positions), MOST)]
    return bundles, alone
