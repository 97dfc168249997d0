"""How the library's own NCCL groups are set up.

Note [The all-to-all has a group of its own]
    NCCL's first all-to-all opens up to 32 channels to each peer, with buffers outside torch's allocator: about 3.3 GB
    on each of eight H100s. A group's `max_ctas` bounds its channels, but would slow its gathers too. So all-to-alls run
    on a second group with few channels, which is connected at wrapping, before activations fill the device. A group
    with one rank in each node has fewer still, since they all share one network card.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from sharded import torch_internals
from sharded.comm.roll_call import roll_call

ALL_TO_ALL_CHANNELS, NETWORK_CHANNELS = 8, 4
_CHANNEL_BYTES = 15 * 10**6  # For each peer: those 3.3 GB, over 7 peers and 32 channels.


def is_nccl(backend: str | None) -> bool:
    """torch has several names for it, such as "nccl2" and "nccl-legacy"."""
    return str(backend).startswith("nccl")


def channels_for(hosts: Sequence[object]) -> int:
    """Of the all-to-alls among ranks on these hosts."""
    return NETWORK_CHANNELS if len(set(hosts)) == len(hosts) else ALL_TO_ALL_CHANNELS


def options_like(group: Any, device: torch.device, channels: int | None) -> Any:
    """The options of the user's group, with a stream of high priority, so that no gather queues behind compute."""
    if (options := copy.copy(torch_internals.backend_options(group, device))) is None:
        return None
    options.is_high_priority_stream, options.split_from = True, None
    if channels is not None:
        config = options.config  # A field that has not been set is negative.
        if not 0 < config.max_ctas <= channels:
            config.max_ctas = channels
        config.min_ctas = min(config.min_ctas, config.max_ctas)
    return options


def all_to_all_bytes(hosts: Sequence[object]) -> int:
    """The device memory that NCCL takes on each rank for all-to-alls among ranks on these hosts."""
    return (len(hosts) - 1) * channels_for(hosts) * _CHANNEL_BYTES


def have_peer_access(store: Any, rank: int, size: int, device: torch.device, timeout: float) -> bool:
    """Whether each of these ranks' devices can write to all the others'. All the ranks call this, and get one answer.

    A rank cannot reach a device that is hidden from it. Devices are compared by UUID, since each rank may number
    them differently.
    """
    module = torch.get_device_module(device.type)
    if not hasattr(module, "can_device_access_peer"):  # This kind of accelerator makes no such distinction.
        return True
    names = [str(module.get_device_properties(index).uuid) for index in range(module.device_count())]
    reached = [
        name
        for index, name in enumerate(names)
        if index == device.index or module.can_device_access_peer(device.index, index)
    ]
    _, answers = roll_call(store, rank, size, [names[device.index], reached], timeout)
    in_use = {own for own, _ in answers}
    return all(in_use.issubset(reachable) for _, reachable in answers)
