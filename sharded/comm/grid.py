"""How the ranks of a world are arranged."""

from __future__ import annotations

from typing import NamedTuple


class Grid(NamedTuple):
    """The groups that one rank belongs to. Each tuple holds ranks of the world, this rank among them."""

    holders: tuple[int, ...]  # Those that each hold some rows of every tensor, in the order of their rows.
    replicas: tuple[int, ...]  # Those that hold the same rows, and see other data.
    # One full copy of the model: the holders of each tensor-parallel part in turn, or else just the holders.
    copy: tuple[int, ...]

    @classmethod
    def flat(cls, rank: int, size: int) -> Grid:
        return cls(tuple(range(size)), (rank,), tuple(range(size)))

    @classmethod
    def in_blocks(cls, rank: int, size: int, shard_size: int) -> Grid:
        """Each `shard_size` neighbouring ranks hold one copy."""
        first = rank - rank % shard_size
        holders = tuple(range(first, first + shard_size))
        return cls(holders, tuple(range(rank % shard_size, size, shard_size)), holders)
