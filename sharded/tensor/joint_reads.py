"""Reading shards together, which is quick, if all ranks ask for the same. Otherwise each reads alone."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.coordinator.alone import Copy, Fetched, fetched_in
from sharded.schedule import GRADIENT_READ, SHARD_READ, UNNAMED_READ
from sharded.tensor.base import LOCAL, ShardBase
from sharded.tensor.versions import GRADIENT, describe, digest_of_value

OwnParts = Callable[[Sequence[ShardBase]], Tensor]  # This rank's part of a reduction of each of these shards.
LOOK_AHEAD = 64  # Gradients.
_GRADIENT_OF = attrgetter("alias_state.gradient_of")


def meet_to_read(what: str, shards: Sequence[ShardBase], static: bool) -> bool:
    """Wait until all ranks read this of these shards, and return True. False means that this rank must do it alone."""
    first, last = shards[0], shards[-1]
    coordinator = first.spec.placement.coordinator
    if not coordinator.door.is_open():
        return False
    if coordinator.world.alone:
        return coordinator.together(UNNAMED_READ, (what,), static=static)
    what += f" of {first.spec.name}"
    if len(shards) > 1:
        what += f" and {len(shards) - 1} more, to {last.spec.name}"
    described = describe(first), describe(last)
    digests = digest_of_value(first, described[0]), digest_of_value(last, described[1])
    if None in described:
        return coordinator.together(UNNAMED_READ, (what, digests), static=static)
    verb = GRADIENT_READ if _is_from_gradients(described[0]) else SHARD_READ
    return coordinator.together(verb, (len(shards), what, digests), static=static)


def stack_parts(what: str, shards: Sequence[ShardBase], own_part: Callable[[], Tensor]) -> Tensor | None:
    """Every rank's part of a reduction, stacked. None if the other ranks do not ask for the same.

    Results for gradients are remembered until those change. If rank zero logs their norm, the others' clipping joins
    that, and they have gone on by the time that rank zero clips.
    """
    placement = shards[0].spec.placement
    key = _key_to_remember(what, shards)
    if (stacked := placement.joint_results.get(key)) is None:
        if not meet_to_read(what, shards, shards[0].spec.static):
            return None
        stacked = all_gather(own_part(), shards[0])
        if key is not None:
            placement.joint_results[key] = stacked
    return stacked


def stack_looking_ahead(what: str, shard: ShardBase, own_parts: OwnParts) -> Tensor | None:
    """`stack_parts` for one shard, as a column.

    A script that asks this of a second gradient, with no edit in between, is likely to go through them all, as for a
    log of their norms. So the next gradients' parts travel along, and are remembered.
    """
    results, key = shard.spec.placement.joint_results, _key_to_remember(what, [shard])
    if key is None or key in results or what not in results or len(shards := _gradients_from(shard)) < 2:
        stacked = stack_parts(what, [shard], lambda: own_parts([shard]))
        if key is not None and stacked is not None:
            results[what] = stacked  # Its presence says that this has been asked since the last edit.
        return stacked
    digest = sum(digest_of_value(one, describe(one)) for one in shards)
    if not meet_to_read(f"{what}, with the next gradients ({digest})", [shard], shard.spec.static):
        return None
    columns = torch.split(all_gather(own_parts(shards), shard), 1, dim=1)
    results |= {_key_to_remember(what, [one]): column for one, column in zip(shards, columns, strict=True)}
    return columns[0]


def _gradients_from(shard: ShardBase) -> list[Any]:
    """This gradient, and those of the model's next parameters that are reduced, and of its type and device."""
    state = shard.alias_state
    if state.gradient_of is None or (model := state.gradient_of()) is None:
        return []
    first, *others = [param.gradient for param in model.params[state.index : state.index + LOOK_AHEAD]] or [None]
    if first is None or first.local is not shard.local:
        return []
    kind = shard.local.dtype, shard.local.device
    alike: list[Any] = [one for one in others if one is not None and (one.local.dtype, one.local.device) == kind]
    return [shard, *(one for one in alike if isinstance(describe(one), Fetched))]


def all_gather(part: Tensor, shard: ShardBase) -> Tensor:
    """Every rank's `part`, stacked. Unlike an all-reduce this keeps NaNs under a maximum, and has a fixed order."""
    placement = shard.spec.placement
    return placement.coordinator.run(placement.stack(part)).to(part.device)


def _key_to_remember(what: str, shards: Sequence[ShardBase]) -> Hashable:
    coordinator = shards[0].spec.placement.coordinator
    if coordinator.world.alone or not coordinator.door.is_open():
        return None
    if len(shards) > 1:
        rows = list(map(LOCAL, shards))
        if None in map(_GRADIENT_OF, shards) or any(map(Tensor.is_inference, rows)) or not describe(shards[0]):
            return None
        return what, tuple(map(id, rows)), sum(map(torch_internals.version_of, rows))
    described = describe(shards[0])
    if described is None or not _is_from_gradients(described):
        return None
    salt = described.local_edits if isinstance(described, Fetched) else described.salt
    return None if salt is None else (what, digest_of_value(shards[0], described), salt)


def _is_from_gradients(described: Fetched | Copy | None) -> bool:
    operands = fetched_in(described.recipe if isinstance(described, Copy) else described)
    return any(isinstance(one.name.key, tuple) and one.name.key[0] == GRADIENT for one in operands)
