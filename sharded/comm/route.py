"""How the holders of a model's rows lie on nodes, and so which way their gradients take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# An all-to-all takes device memory for each peer, so one that crosses the network has no more ranks than this.
MAX_NEAR_NODES = 16

Ranks = tuple[int, ...]


class Hops(NamedTuple):
    """The groups in which one rank sums gradients, one after the other. A group may be this rank alone.

    Twelve ranks on six nodes, as rank 3 sees them if three nodes are near:

        nodes    0 1   2 3   4 5  |  6 7   8 9   10 11
        node           2 3
        near       1     3     5
        far              3                   9
    """

    node: Ranks
    near: Ranks  # The ranks with this one's place, in up to `MAX_NEAR_NODES` neighbouring nodes.
    far: Ranks  # One rank out of each such set of neighbours.


class Route(NamedTuple):
    neighbours: Ranks  # The holders on this rank's node.
    fewest_neighbours: int  # On any node of the holders.
    hops: Hops | None  # None if gradients are summed among all holders at once.
    widens: bool  # Whether they then travel in a narrower type than that of their sum.

    @property
    def form(self) -> list[int]:
        """What must be the same on all ranks, since replicas add up each other's results."""
        return [int(self.widens), *map(len, self.hops or ())]


def find_route(holders: Ranks, hosts: Sequence[object], rank: int, widens: bool) -> Route:
    """`hosts` has a key for each holder. Only nodes of one size, whose holders follow each other, have hops."""
    at, sizes = holders.index(rank), Counter(hosts)
    neighbours = tuple(holder for holder, host in zip(holders, hosts, strict=True) if host == hosts[at])
    width, nodes = len(neighbours), len(sizes)
    is_regular = list(hosts) == [host for host in sizes for _ in range(width)]
    if nodes == 1 or not is_regular:
        return Route(neighbours, min(sizes.values()), None, widens)
    node, place = divmod(at, width)
    rail = holders[place::width]
    near = max(count for count in range(1, MAX_NEAR_NODES + 1) if nodes % count == 0)
    first = node - node % near
    return Route(neighbours, width, Hops(neighbours, rail[first : first + near], rail[node % near :: near]), widens)
