"""The versions of an optimizer's state, and the beginning and end of its step."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sharded import trees
from sharded.comm.world import hash_of
from sharded.coordinator import Coordinator
from sharded.coordinator.alone import Fetched, HeldRows, Holder, Name
from sharded.tensor.versions.model import AnyShard, Owner, held_rows, local_edits_of

_VERSIONS = "sharded_versions"  # The optimizer's attribute.
Key = tuple[int, str]  # A parameter's position in the optimizer, and a path in its state.


class StateVersions(Holder):
    """The optimizer holds this, and not the other way round."""

    def __init__(self, coordinator: Coordinator, optimizer: Optimizer, names: list[str]) -> None:
        kind = hash_of((type(optimizer).__qualname__, names))
        coordinator.optimizers[kind] += 1
        super().__init__(coordinator.giver, f"{kind} {coordinator.optimizers[kind]}")
        self.door, self._changes = coordinator.door, 0
        self.update(optimizer, is_stepping=False)

    def update(self, optimizer: Optimizer, is_stepping: bool) -> None:
        """Before and after each step, and after a load. A rank can read the state alone between those."""
        self._state, self._groups, self._is_stepping = optimizer.state, optimizer.param_groups, is_stepping
        self._index: tuple[dict[Key, AnyShard], dict[int, Key]] | None = None
        self._changes += 1
        self._giver.mark_streams()

    def keys(self) -> Iterable[Hashable]:
        return self._indexed()[0]

    def rows_of(self, key: Key) -> HeldRows | None:
        changes, shard = self._changes, self._indexed()[0].get(key)
        if shard is None or changes != self._changes:  # A step has begun on the trainer's thread.
            return None
        return held_rows(shard, (changes, shard.alias_state.edits))

    def describe(self, shard: AnyShard) -> Fetched | None:
        local = shard.local
        if (key := self._indexed()[1].get(id(local))) is None:
            return None
        stamp, label = (self._changes, shard.alias_state.edits), f"the optimizer's {key[1]} for {shard.spec.name}"
        return Fetched(Name(self.name, key, stamp, label), shard.spec, local.dtype, local.device, local_edits_of(local))

    def _indexed(self) -> tuple[dict[Key, AnyShard], dict[int, Key]]:
        """Each shard by its key, and each key by the id of its rows. They are made when first needed after a step."""
        changes, index = self._changes, self._index
        if self._is_stepping:
            return {}, {}
        if index is None:
            shards: dict[Key, AnyShard] = {}
            for position, param in enumerate(_parameters(self._groups)):
                shards |= {(position, path): shard for path, shard in _shards_in(self._state.get(param)).items()}
            index = shards, {id(shard.local): key for key, shard in shards.items()}
            if changes == self._changes:
                self._index = index
        return index

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the optimizer gets its own at its first step.


def note_state(optimizer: Optimizer, is_stepping: bool = False) -> None:
    """The optimizer's state has changed, or is about to, on all ranks."""
    versions: StateVersions | None = vars(optimizer).get(_VERSIONS)
    if versions is None:
        shards = [param for param in _parameters(optimizer.param_groups) if hasattr(param, "alias_state")]
        if not shards:
            return
        coordinator, names = shards[0].spec.placement.coordinator, [shard.spec.name for shard in shards]
        versions = vars(optimizer)[_VERSIONS] = StateVersions(coordinator, optimizer, names)
    versions.update(optimizer, is_stepping)
    versions.door.is_stepping = is_stepping


def begin_step(optimizer: Optimizer, models: Sequence[Owner]) -> None:
    """The ranks have met for it."""
    for model in models:
        model.versions.begin_step()
        model.before_step()
    note_state(optimizer, is_stepping=True)


@contextlib.contextmanager
def outside_the_step(optimizer: Optimizer) -> Iterator[None]:
    """Around its closure, which is the user's code."""
    note_state(optimizer)
    yield
    note_state(optimizer, is_stepping=True)


def end_step(optimizer: Optimizer, models: Sequence[Owner]) -> None:
    note_state(optimizer)
    for model in models:
        model.versions.end_step()
    for model in models:
        model.after_write(is_end_of_step=True)


def _parameters(groups: list[dict[str, Any]]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


def _shards_in(state: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    trees.map_leaves(state, Tensor, lambda tensor, path: found.setdefault(path, tensor))
    return {path: tensor for path, tensor in found.items() if hasattr(tensor, "alias_state")}
