"""`sharded.detect_nonfinite`: looking at a rank's own gradients, before the average spreads a NaN to all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sharded.coordinator import Coordinator
from sharded.errors import NonfiniteError
from sharded.isolation import Isolated
from sharded.schedule import Report, name_ranks

TOPIC = "nonfinite"
# Whether only experts are affected, the first parameter's turn and name, how many are affected, and out of how many.
Finding = tuple[bool, int, str, int, int]


class Nonfinite:
    """The checks stay on the device. The host reads them once, at the end of a backward that reduces."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self.is_on = False
        self.is_finite: dict[str, Tensor] = {}  # By the parameter's name, in the order of the backward.
        self.must_meet = False  # Whether the open backward is checked, and has no closing meeting to say so.
        self._experts: set[str] = set()
        self._finding: Finding | None = None

    @contextlib.contextmanager
    def turned_on(self) -> Iterator[None]:
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before

    def check(self, grads: Mapping[str, Tensor | None], are_experts: bool = False) -> None:
        """Those of one unit, in the model's order. An expert's gradient comes from the tokens of all ranks."""
        with self._coordinator.home.entered(grads.values()), Isolated():
            for name, grad in reversed(list(grads.items())):
                if grad is not None:
                    is_finite = (grad.coalesce().values() if grad.is_sparse else grad).isfinite().all()
                    self.is_finite[name] = is_finite & self.is_finite.get(name, True)
        if are_experts:
            self._experts.update(grads)

    def finish(self, model: int) -> Report:
        """What this rank says at the closing meeting."""
        names, affected = list(self.is_finite), []
        if names:
            with self._coordinator.home.entered():
                values = torch.stack(list(self.is_finite.values())).tolist()
            affected = [name for name, is_finite in zip(names, values, strict=True) if not is_finite]
        own = [name for name in affected if name not in self._experts]
        self.forget()
        self.must_meet = self._coordinator.is_settled
        if affected:
            first = (own or affected)[0]
            self._finding = not own, names.index(first), first, len(affected), len(names)
        return {(TOPIC, model): self._coordinator.schedule.own_bit} if affected and not self.must_meet else {}

    def raise_if_any(self) -> None:
        """All ranks call this, after the closing meeting."""
        own = self._finding
        self.forget()
        findings = {rank: one for rank, one in enumerate(self._coordinator.exchange(own)) if one is not None}
        if not findings:
            return
        ranks = [rank for rank, one in findings.items() if not one[0]] or list(findings)
        rank = min(ranks, key=findings.__getitem__)
        _, _, name, affected, checked = findings[rank]
        if len(ranks) == self._coordinator.size > 1:
            extent = (
                "That is every rank, so look for weights that are too large or not finite. If a GradScaler scales the "
                "loss, its overflows are normal: leave detect_nonfinite out, so that it can lower the scale."
            )
        elif affected == checked:
            extent = f"All {checked} gradients on rank {rank} are affected, so look at its batch and its loss."
        else:
            extent = f"{affected} of {checked} gradients on rank {rank} are affected, so look at that layer."
        raise NonfiniteError(
            f"Before the average, the gradient of {name} is not finite on rank {rank}, and is the first such in the "
            f"backward. The cause is on {name_ranks(ranks)} of {self._coordinator.size}. {extent} To skip the step, "
            "catch this on every rank and call zero_grad().",
            tuple(ranks),
            name,
        )

    def forget(self) -> None:
        self.is_finite, self._experts, self._finding, self.must_meet = {}, set(), None, False
