"""What a wrapped model holds, and what it has done. Neither report communicates."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from sharded.functions.lookup import state_of
from sharded.layout import format_bytes


@dataclass(frozen=True)
class UnitSummary:
    name: str
    parameters: tuple[str, ...]
    whole_bytes: int
    shard_bytes: int  # On this rank.


@dataclass(frozen=True)
class Summary:
    """What `sharded.summary` returns: each unit's parameters and bytes. It prints as a table.

    Example:
        largest = max(sharded.summary(model).units, key=lambda unit: unit.whole_bytes)
    """

    units: tuple[UnitSummary, ...]
    ignored_bytes: int
    rank: int
    world_size: int
    stage: int

    @property
    def whole_bytes(self) -> int:
        return sum(unit.whole_bytes for unit in self.units)

    @property
    def shard_bytes(self) -> int:
        return sum(unit.shard_bytes for unit in self.units)

    def __repr__(self) -> str:
        rows = [(unit.name, len(unit.parameters), unit.whole_bytes, unit.shard_bytes) for unit in self.units]
        rows.append(("total", sum(row[1] for row in rows), self.whole_bytes, self.shard_bytes))
        width = max(len(row[0]) for row in rows)
        lines = [
            f"stage {self.stage}, rank {self.rank} of {self.world_size}",
            f"{'unit':<{width}}  {'tensors':>7}  {'whole':>10}  {'this rank':>10}",
        ]
        for name, count, whole, own in rows:
            lines.append(f"{name:<{width}}  {count:>7}  {format_bytes(whole):>10}  {format_bytes(own):>10}")
        if self.ignored_bytes:
            lines.append(f"and {format_bytes(self.ignored_bytes)} of ignored parameters, whole on every rank")
        return "\n".join(lines)


@dataclass(frozen=True)
class Stats:
    """Counts since the model was wrapped. Gathers and reduces include those that only other ranks needed.

    Example:
        print(sharded.stats(model).gathers_by_unit)
    """

    gathers: int
    reduces: int
    gathers_by_unit: dict[str, int]
    reduces_by_unit: dict[str, int]
    bytes_gathered: int  # Whole bytes. A rank receives (W - 1) / W of them, and sends as many.
    bytes_reduced: int
    bytes_exchanged: int  # Sent to other ranks for `experts=`: tokens, parts of shared experts, and their gradients.
    # These six count for all models on the process group.
    meetings: int
    plan_misses: int
    wait_seconds: float
    operator_gathers: int  # Operators on shards that had to gather.
    bytes_within_nodes: int  # What a rank has sent inside its node,
    bytes_across_nodes: int  # and over the network.
    # These two are current values, not totals.
    whole_bytes: int
    pending: int


def summary(model: nn.Module) -> Summary:
    """The model's units, with their bytes in all and on this rank. It prints as a table.

    Example:
        print(sharded.summary(model))
    """
    state = state_of(model, "summary")
    units = tuple(
        UnitSummary(
            unit.name,
            tuple(param.spec.name for param in unit.params),
            sum(map(_bytes, unit.params)),
            sum(_bytes(param.local) for param in unit.params),
        )
        for unit in state.units
    )
    return Summary(
        units, sum(map(_bytes, state.ignored)), state.coordinator.rank, state.coordinator.size, state.options.stage
    )


def stats(model: nn.Module) -> Stats:
    """This rank's counts of gathers, reduces, bytes and waits since the model was wrapped.

    Example:
        before = sharded.stats(model).bytes_gathered
        model(batch).loss.backward()
        print(sharded.stats(model).bytes_gathered - before)
    """
    state = state_of(model, "stats")
    counts, now, then = state.counts, state.totals(), state.counts.baseline
    return Stats(
        gathers=counts.gathers.total(),
        reduces=counts.reduces.total(),
        gathers_by_unit=dict(counts.gathers),
        reduces_by_unit=dict(counts.reduces),
        bytes_gathered=counts.bytes_gathered,
        bytes_reduced=counts.bytes_reduced,
        bytes_exchanged=counts.bytes_exchanged,
        **{name: getattr(now, name) - getattr(then, name) for name in now._fields},
        whole_bytes=sum(_bytes(tensor) for whole in state.wholes.held() for tensor in whole.tensors),
        pending=len(state.coordinator.in_flight),
    )


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
