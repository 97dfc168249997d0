"""Which of `node_cache` and `shard_size` sends the fewest bytes between nodes, in the memory that there is."""

from __future__ import annotations

from sharded.planning.advice import Options, Search, rounded

_UNLIMITED = 2**60


def least_across(search: Search, batch: int, ranks_a_node: int, world_size: int, plain: Options) -> Options | None:
    """None if nothing that fits sends less than the `plain` options. Units are recomputed only if that makes room."""
    whole = search.forecast(batch, plain | {"node_cache": _UNLIMITED}).node_cache
    candidates: list[Options] = []
    for base in plain, plain | {"recompute": True}:
        if (room := search.room(batch, base)) <= 0:
            continue
        holds_all = (enough := rounded(whole, up=True)) <= room
        candidates.append(base | {"node_cache": enough if holds_all else rounded(room)})
        if world_size % ranks_a_node == 0:
            candidates.append(base | {"shard_size": ranks_a_node})
        if holds_all:
            break

    def across(options: Options) -> int:
        return search.forecast(batch, options).sent["across nodes"]

    best = min((options for options in candidates if search.room(batch, options) >= 0), key=across, default=None)
    return best if best is not None and across(best) < across(plain) else None
