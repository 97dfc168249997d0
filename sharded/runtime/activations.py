"""`activation_budget=`: counting what one forward saves, and choosing the calls that give theirs up.

Nothing is predicted. Each call of a unit keeps its activations, but can drop them later and be recomputed. Whenever the
count is over the budget, the finished call that frees the most does so.

A call that has exchanged tokens, or run a collective of the user's, always drops them: it cannot run again on some
ranks only.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable

from torch import Tensor, UntypedStorage

from sharded import torch_internals
from sharded.coordinator import Coordinator
from sharded.layout import format_bytes

BYTES = "sharded_bytes"  # On a storage that stands for more memory than its own.


class _Held:
    """One storage. It counts for as long as any saved tensor refers to this."""

    __slots__ = ("__weakref__", "size", "storage", "total")

    def __init__(self, storage: UntypedStorage, total: list[int]) -> None:
        self.storage, self.size, self.total = weakref.ref(storage), getattr(storage, BYTES, storage.nbytes()), total
        total[0] += self.size

    def __del__(self) -> None:
        self.total[0] -= self.size


class Activations:
    def __init__(self, budget: int, warned: set[str], coordinator: Coordinator) -> None:
        self._budget, self._warned, self._coordinator, self._total = budget, warned, coordinator, [0]
        self._collectives_before = 0
        self._held: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()
        self._added: int | None = None  # By the running call, if there is one.
        self._kept: list[tuple[int, Callable[[], None]]] = []  # What each finished call would free, and how.

    def hold(self, tensor: Tensor) -> object:
        """For a tensor that autograd saves. Keep the result with it."""
        storage = tensor.untyped_storage()
        held = self._held.get(id(storage))
        if held is None or held.storage() is not storage:  # One that was offloaded has left its id to another.
            held = self._held[id(storage)] = _Held(storage, self._total)
            if self._added is None:
                self._fit()
            else:
                self._added += held.size
        return held

    def begin_call(self) -> None:
        self._added, self._collectives_before = 0, self._collectives()

    def end_call(self, drop: Callable[[], None]) -> None:
        if self._collectives() != self._collectives_before:
            drop()
        elif self._added:
            self._kept.append((self._added, drop))
        self._added = None
        self._fit()

    def _collectives(self) -> int:
        return self._coordinator.exchanges + torch_internals.collectives_on_listed_groups()

    def _fit(self) -> None:
        while self._kept and self._total[0] > self._budget:
            # Among equals the first, whose recomputation comes when the backward has freed the most.
            self._kept.pop(max(range(len(self._kept)), key=lambda at: self._kept[at][0]))[1]()

    def finish(self) -> None:
        self._kept = []
        if self._total[0] > self._budget and "activation_budget" not in self._warned:
            self._warned.add("activation_budget")
            warnings.warn(
                f"With every unit recomputed, a forward still saves {format_bytes(self._total[0])} ({self._total[0]} "
                f"bytes), which is more than activation_budget={format_bytes(self._budget)}. Use a smaller batch.",
                stacklevel=1,
            )
