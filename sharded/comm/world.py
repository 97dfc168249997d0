"""The ranks of one process group, and the library's own connections among them."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded import torch_internals
from sharded.comm import addresses, groups, nccl
from sharded.comm.bulk import BulkChannel
from sharded.comm.channel import Channel, NoChannel, PeerFailure, TcpChannel
from sharded.comm.devices import host_name
from sharded.comm.groups import backend_for
from sharded.comm.roll_call import Absent, roll_call
from sharded.comm.route import Route, find_route
from sharded.comm.service import Address, naming_the_limit
from sharded.comm.transports import Alone, Collectives, GlooCollectives, PointToPoint, Transport
from sharded.errors import ShardedError

SIMULATED_HOST_SIZE = 8  # Ranks on each host of a fake process group, unless LOCAL_WORLD_SIZE says.
# A backend's own timeout ends the job without a word, so it must come after the library's.
_BACKEND_GRACE = 60


class _Contact(NamedTuple):
    """What a rank tells the others when it joins."""

    address: str
    port: int
    host: str  # A hash of its name.
    cores: str  # A hash of those that the rank may use.
    token: str  # Rank zero's becomes the job's.


class World:
    """Traffic of the library never shares a group with the user's, whose collectives may come in any order."""

    def __init__(self, group: dist.ProcessGroup | None, ranks: tuple[int, ...] | None = None) -> None:
        """Pass `ranks` if the world is only a part of the group. They are numbered as in the default group."""
        self._group = None if group is None else weakref.ref(group)
        self.ranks: tuple[int, ...] = (0,)
        self.rank = 0
        if group is not None:
            self.ranks = ranks or tuple(dist.get_process_group_ranks(group))
            self.rank = self.ranks.index(dist.get_rank())
        self.size = len(self.ranks)
        self.simulated = group is not None and dist.get_backend(group) == "fake"
        self.alone = self.size == 1 or self.simulated
        self.connected = self.alone
        self.channel: Channel = NoChannel()
        self._store: Any = None
        self._hosts: list[object] = []  # A key for each rank. Ranks on one host have equal keys.
        if self.simulated:
            self._hosts = [rank // int(os.environ.get("LOCAL_WORLD_SIZE", SIMULATED_HOST_SIZE)) for rank in self.ranks]
        self._transports: dict[tuple[torch.device, tuple[int, ...]], Transport] = {}
        self._routes: dict[tuple[torch.device, tuple[int, ...]], Route] = {}
        self._listen_on, self._token, self._addresses = "", os.urandom(16), list[Address]()
        self._bulk_channel: BulkChannel | None = None
        self.device_groups: list[Any] = []
        self._is_on_nccl = False
        self.cores = len(_usable_cores())  # `connect` divides them among the ranks that use the same ones.

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The user's group, until it is destroyed."""
        return None if self._group is None else self._group()

    def connect(self, peers: set[int], timeout: float, answer: Callable[[Any], Any], tick: Callable[[], None]) -> None:
        """Open the control channel. All ranks call this."""
        store = dist.PrefixStore(f"sharded/{hash_of(self.ranks)}", self._live_group().get_group_store())
        with naming_the_limit():
            self._listen_on, published = addresses.own_address(store)
        self.channel = sockets = TcpChannel(self._listen_on, self.rank)
        own = _Contact(published, sockets.port, hash_of(host_name()), hash_of(_usable_cores()), self._token.hex())
        try:
            name, answers = roll_call(store, self.rank, self.size, own, timeout)
        except (Absent, dist.DistError) as error:
            cause = f"{error} did not" if isinstance(error, Absent) else f"the store is lost: {error}"
            raise PeerFailure(
                f"not every rank of the {self.size} came to wrap the model within {timeout:g} s, or one has died "
                f"({cause}). Call ShardedModule on every rank of the process group."
            ) from None
        contacts = [_Contact(*fields) for fields in answers]
        self._token, self._hosts = bytes.fromhex(contacts[0].token), [contact.host for contact in contacts]
        on_same_cores = [contact for contact in contacts if (contact.host, contact.cores) == (own.host, own.cores)]
        self.cores = max(1, self.cores // len(on_same_cores))
        self._store = dist.PrefixStore(name, store)
        at_store = addresses.store_host(store) or ""
        self._addresses = [(at_store if host == addresses.AT_STORE else host, port) for host, port, *_ in contacts]
        sockets.connect(self._token, self._addresses, peers, timeout, answer, tick)
        self.connected = True

    def bulk_channel(self, exchange: Callable[[int], Sequence[int]]) -> BulkChannel:
        """The connections for saves and loads. On first use, all ranks must call this, and `exchange` their ports.

        They stay open when the control channel closes, so a background save can finish after a fault.
        """
        if self._bulk_channel is None:
            channel = BulkChannel(self._listen_on, self.rank)
            hosts = [host for host, _ in self._addresses]
            channel.open(self._token, list(zip(hosts, exchange(channel.port), strict=True)))
            self._bulk_channel = channel
        return self._bulk_channel

    def transport(self, device: torch.device, timeout: float, members: tuple[int, ...] | None = None) -> Transport:
        """The transport on `device` among `members` (default: all). On first use, each of them must call this."""
        members = tuple(range(self.size)) if members is None else members
        if (device, members) not in self._transports:
            self._transports[device, members] = self._make_transport(device, members, timeout)
        return self._transports[device, members]

    def replace_transports(self, imitation: Callable[[Transport], Transport]) -> None:
        """Lets the planner, which runs on a fake process group, imitate the transports of another backend."""
        self._transports = {key: imitation(one) if one.size > 1 else one for key, one in self._transports.items()}

    def route(self, device: torch.device, timeout: float, holders: tuple[int, ...]) -> Route:
        """The way of gradients among `holders`. On first use, all ranks must call this, each with its own holders."""
        if (device, holders) not in self._routes:
            widens = self.transport(device, timeout, holders).widens
            route = find_route(holders, self.hosts_of(holders), self.rank, widens)
            if 1 < len(holders) < self.size and not self.alone:
                store = dist.PrefixStore(f"route/{device.type}/{len(holders)}", self._store)
                if any(form != route.form for form in roll_call(store, self.rank, self.size, route.form, timeout)[1]):
                    route = route._replace(hops=None, widens=False)
            self._routes[device, holders] = route
        return self._routes[device, holders]

    def bytes_sent(self) -> tuple[int, int]:
        """What a rank has sent so far, within its node and to other nodes. Both are means over the ranks of a node."""
        within = across = 0.0
        for (_, members), transport in self._transports.items():
            size, nodes = len(members), len(set(self.hosts_of(members)))
            in_rings, to_each = transport.ring_bytes * (size - 1) / size, transport.direct_bytes / size
            leaving = 0 if nodes == 1 else nodes / size  # A ring leaves each node once.
            here = len(self.on_this_host(members))
            within += in_rings * (1 - leaving) + to_each * (here - 1)
            across += in_rings * leaving + to_each * (size - here)
        return round(within), round(across)

    def collectives_started(self) -> float:
        """How many collectives the user has started on this world's group. Infinite once that group is destroyed.

        Only NCCL's are counted, since there the host runs on while a collective still waits for other ranks.
        """
        if not self.device_groups:
            return 0
        if (group := self.group) is None or not dist.is_initialized():
            return math.inf
        return torch_internals.collectives_started(group) if self._is_on_nccl else 0

    def collectives_on_any_group(self) -> int:
        """How many NCCL collectives the user has started on all process groups together."""
        return torch_internals.collectives_on_listed_groups() if self._is_on_nccl else 0

    def hosts_of(self, members: Sequence[int]) -> list[object]:
        """A key for each. Ranks on one host have equal keys."""
        return [self._hosts[member] for member in members] if self._hosts else [None]

    def on_this_host(self, members: Sequence[int]) -> list[int]:
        return [member for member in members if member == self.rank or self._hosts[member] == self._hosts[self.rank]]

    def check_device(self, device: torch.device) -> None:
        if not self.alone and (backend := backend_for(self._live_group(), device)) in (None, "undefined"):
            raise ValueError(
                f"The process group has no backend for {device} (it has {backend}). "
                "Pass a device that it serves, or let sharded.init() make the group."
            )

    def _make_transport(self, device: torch.device, members: tuple[int, ...], timeout: float) -> Transport:
        rank, size = members.index(self.rank), len(members)
        if size == 1:
            return Alone(None, 0, 1, device)
        backend = "fake" if self.simulated else backend_for(self._live_group(), device)
        if backend == "gloo":
            return self._transport_on_gloo(device, members, timeout)
        name = f"sharded-{hash_of((self._token, device.type, members))}"
        new_group = functools.partial(self._new_group, str(backend), device, members, timeout)
        widens = len(self.on_this_host(members)) == size
        if not nccl.is_nccl(backend):
            return Collectives(new_group(name), rank, size, device, widens)
        self._is_on_nccl = True
        if widens:
            widens = nccl.have_peer_access(dist.PrefixStore(f"{name}/peers", self._store), rank, size, device, timeout)
        for_all_to_all = functools.partial(new_group, f"{name}-all-to-all", nccl.channels_for(self.hosts_of(members)))
        return Collectives(new_group(name), rank, size, device, widens, for_all_to_all)

    def _new_group(
        self,
        backend: str,
        device: torch.device,
        members: tuple[int, ...],
        timeout: float,
        name: str,
        channels: int | None = None,
    ) -> Any:
        ranks = [self.ranks[member] for member in members]
        bound = None if device.type == "cpu" or self.simulated else device
        store, patience = self._store or dist.HashStore(), timedelta(seconds=timeout + _BACKEND_GRACE)
        options = nccl.options_like(self._live_group(), device, channels) if nccl.is_nccl(backend) else None
        with naming_the_limit():
            group = torch_internals.new_unlisted_group(name, store, ranks, backend, options, patience, bound)
        if not self.simulated:
            self.device_groups.append(group)
        return group

    def _transport_on_gloo(self, device: torch.device, members: tuple[int, ...], timeout: float) -> Transport:
        asked = os.environ.get("SHARDED_TRANSPORT") or "sockets"
        if asked not in ("sockets", "collectives"):
            raise ValueError(f"SHARDED_TRANSPORT is {asked!r}. Set it to sockets or collectives, or leave it unset.")
        rank, size = members.index(self.rank), len(members)
        store = dist.PrefixStore(f"gloo/{device.type}/{hash_of(members)}", self._store)
        with naming_the_limit():
            group: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout + _BACKEND_GRACE))
        kind = PointToPoint if device.type == "cpu" and asked == "sockets" else GlooCollectives
        return kind(group, rank, size, device)

    def is_device_busy(self) -> bool:
        """Whether work is waiting on the default stream of an accelerator in use. Any thread may ask."""
        used = {device for device, _ in list(self._transports) if device.type != "cpu"}
        return not all(torch.accelerator.current_stream(device).query() for device in used)

    def abort_collectives(self) -> None:
        """Abort the library's groups and the user's, as either could keep a failed job alive. Any thread may call."""
        if self.device_groups:
            groups.abort([*self.device_groups, *torch_internals.listed_groups()])

    def close(self, reason: str, orderly: bool = False) -> None:
        """Leave the others, who will raise `reason` when they wait for this rank."""
        self.channel.close(reason, orderly)
        for transport in self._transports.values():
            if not orderly:
                transport.disconnect()
            transport.release()
        self._transports.clear()
        if not orderly:
            self.abort_collectives()
        elif self.device_groups:
            with groups.aborted_if_stuck(self.device_groups):
                for group in self.device_groups:
                    group.shutdown()
        self.device_groups, self._bulk_channel = [], None

    def _live_group(self) -> dist.ProcessGroup:
        group = self.group
        if group is None:
            raise ShardedError("This model's process group has been destroyed. Destroy it only after the last use.")
        return group


def _usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def hash_of(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
