"""Shards in torch's own distributed formats: `DTensor`, and the items of `torch.distributed.checkpoint`.

Those modules take a second to import, so they are imported on first use.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from sharded.errors import ShardedError
from sharded.tensor.placement import Placement
from sharded.tensor.shard import Shard

_MESHES: weakref.WeakKeyDictionary[Placement, dict[str, Any]] = weakref.WeakKeyDictionary()


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def to_dtensor(shard: Shard) -> Tensor:
    """A `DTensor` on the shard's memory. Without a process group there are none, and the rows are the whole."""
    placement, cut = shard.spec.placement, shard.spec.cut
    group = placement.referee.world.group
    if group is None:
        return shard.to_local() if placement.size == 1 else shard.alias()
    from torch.distributed import tensor as dtensor
    from torch.distributed.device_mesh import DeviceMesh

    meshes, kind = _MESHES.setdefault(placement, {}), shard.local.device.type
    if kind not in meshes:
        meshes[kind] = DeviceMesh.from_group(group, kind)
    how = dtensor.Shard(0) if cut.shape else dtensor.Replicate()
    return dtensor.DTensor.from_local(
        shard.to_local(), meshes[kind], [how], shape=torch.Size(cut.shape), stride=cut.strides
    )


def check_dtensor(value: Any, name: str, like: Shard) -> bool:
    """Whether `value` holds the same rows as `like`. Raises if it was pickled by another rank or job."""
    from torch.distributed import tensor as dtensor

    mesh, placement = value.device_mesh, like.spec.placement
    world = placement.referee.world
    ranks, coordinate = mesh.mesh, mesh.get_coordinate()
    maker = None if coordinate is None else int(ranks[tuple(coordinate)])
    if maker != world.ranks[world.rank] or ranks.numel() != world.size:
        raise ShardedError(
            f"{name} holds only the rows of rank {maker} of {ranks.numel()}, but this is rank {world.rank} of "
            f"{world.size}. Save with sharded.save, or torch.save(sharded.full_state_dict(model)), to load anywhere."
        )
    holders = [world.ranks[holder] for holder in placement.holders]
    return tuple(value.placements) == (dtensor.Shard(0),) and ranks.tolist() == holders


def from_dtensors(args: Any) -> Any:
    """The arguments of an edit to a shard, with each `DTensor` as a shard or a whole."""
    if len(args) < 2 or not isinstance(args[0], Shard) or not any(map(is_dtensor, args)):
        return args
    like = args[0]

    def convert(value: Any) -> Tensor:
        if check_dtensor(value, like.spec.name, like) and value.shape == like.shape:
            return like.with_local(value.to_local())
        whole: Tensor = value.full_tensor()
        return whole

    return [convert(value) if is_dtensor(value) else value for value in args]


def chunk_of(shard: Shard) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    offsets = [shard.rows.start if dim == 0 else 0 for dim in range(shard.local.dim())]
    return ChunkStorageMetadata(torch.Size(offsets), shard.local.shape)


def write_item(name: str, shard: Shard) -> Any:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    chunk = chunk_of(shard)
    data = TensorWriteData(chunk, TensorProperties.create_from_tensor(shard.local), torch.Size(shard.spec.cut.shape))
    return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
