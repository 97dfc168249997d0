"""From a `DeviceMesh`, and the meshes of tensor-parallel parameters, to a process group and a grid."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from sharded.comm import Grid, init
from sharded.errors import ShardedError
from sharded.tensor import Placement
from sharded.tensor.interchange import is_dtensor

# For each default group: the groups and meshes that were given as text.
_MADE: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def from_text(group: Any, mesh: Any, device: Any) -> tuple[Any, Any]:
    """A group for lists of ranks, such as `[[0, 1], [2, 3]]`, and a mesh for `{"replicate": 2, "shard": 4}`.

    Each is made once for the job, by all ranks together. Anything else comes back as it is.
    """
    is_listed = isinstance(group, list) and all(isinstance(one, list) for one in group)
    if not is_listed and not isinstance(mesh, Mapping):
        return group, mesh
    job = init(device)
    made = _MADE.setdefault(dist.group.WORLD, {})
    if is_listed:
        ranks = [rank for one in group for rank in one]
        if len(ranks) != job.world_size or any(rank not in ranks for rank in range(job.world_size)):
            raise ValueError(
                f"process_group={group!r} must hold each of the {job.world_size} ranks once. Pass a list of ranks for "
                "each group, such as [[0, 1], [2, 3]]."
            )
        if repr(group) not in made:
            made[repr(group)] = dist.new_subgroups_by_enumeration(group)[0]
        group = made[repr(group)]
    if isinstance(mesh, Mapping):
        sizes = {"replicate": 1, "shard": 1, **mesh}
        are_counts = all(type(size) is int and size > 0 for size in sizes.values())
        if len(sizes) != 2 or not are_counts or math.prod(sizes.values()) != job.world_size:
            raise ValueError(
                f"mesh={mesh!r} does not describe the {job.world_size} ranks. Pass the sizes of 'replicate' and "
                "'shard', whose product is the number of ranks."
            )
        if (key := repr((sizes, job.device.type))) not in made:
            made[key] = dist.init_device_mesh(job.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))
        mesh = made[key]
    return group, mesh


def check_mesh(mesh: Any, process_group: object, shard_size: int | None) -> None:
    if not isinstance(mesh, dist.DeviceMesh):
        raise TypeError(f"mesh= takes a DeviceMesh, not a {type(mesh).__name__}. Make one with init_device_mesh.")
    if process_group is not None:
        raise ValueError("mesh= and process_group= both say which ranks take part. Pass only one of them.")
    if shard_size is not None:
        raise ValueError("mesh= and shard_size= both say which ranks share one copy. Pass only one of them.")
    if mesh.ndim != 1 and sorted(mesh.mesh_dim_names or ()) != ["replicate", "shard"]:
        raise ValueError(
            f"mesh= has the dimensions {mesh.mesh_dim_names or mesh.ndim}. Pass a 1-D mesh, or one whose two "
            "dimensions are named 'replicate' and 'shard'. With tensor parallelism, pass the data dimensions only."
        )
    if mesh.get_coordinate() is None:
        raise ValueError("This rank is not in mesh=. Wrap the model on the mesh's ranks only.")


def grid_for(shard_size: int, group: Any) -> Grid:
    size = dist.get_world_size(group)
    if size % shard_size:
        divisors = ", ".join(str(one) for one in range(1, size + 1) if size % one == 0)
        raise ValueError(f"shard_size={shard_size} does not divide the {size} ranks. Pass one of {divisors}, or None.")
    return Grid.in_blocks(dist.get_rank(group), size, shard_size)


def mesh_like(placement: Placement, group: Any) -> Any:
    """For weights whose class gathers them itself, and asks for a mesh."""
    if group is not dist.group.WORLD or placement.grid != grid_for(placement.size, group):
        raise ValueError(
            "Weights with a gather of their own, such as float8 ones, need a DeviceMesh of the ranks that share them. "
            "Pass mesh= in the place of process_group= and shard_size=."
        )
    return from_text(None, {"replicate": len(placement.grid.replicas), "shard": placement.size}, placement.device)[1]


def tensor_parallel_mesh(params: Mapping[str, Tensor], mesh: Any) -> Any:
    """The one mesh over which `parallelize_module` has split parameters, or None."""
    found = None
    for name, param in params.items():
        if not is_dtensor(param):
            continue
        own, (how, *more) = param.device_mesh, param.placements  # type: ignore[attr-defined]
        if more or type(how).__name__ not in ("Shard", "Replicate") or (found is not None and own != found):
            raise ShardedError(
                f"{name} is a DTensor placed as {(how, *more)}. Only Shard and Replicate, on one 1-D mesh for all "
                "parameters, can be sharded further. Do not apply fully_shard as well."
            )
        if mesh is None or set(own.mesh.tolist()) & set(mesh.mesh.flatten().tolist()) != {dist.get_rank()}:
            raise ValueError(
                f"{name} is tensor-parallel, so the data-parallel ranks must be named. Pass the other dimension of "
                "its mesh, as in mesh=mesh['dp']."
            )
        found = own
    return found


def group_and_grid(mesh: Any, tp_mesh: Any) -> tuple[Any, tuple[int, ...] | None, Grid]:
    """A group, its ranks that work on the model unless all do, and this rank's grid among those."""
    me = dist.get_rank()
    ranks_along = {name: mesh[name].mesh.tolist() for name in mesh.mesh_dim_names} if mesh.ndim == 2 else {}
    holders, replicas = ranks_along.get("shard", mesh.mesh.tolist()), ranks_along.get("replicate", [me])
    # Both meshes are slices of one larger mesh, so every rank's tensor-parallel peers are at the same offsets from it
    # as this rank's are.
    offsets = [0] if tp_mesh is None else [rank - me for rank in tp_mesh.mesh.tolist()]
    copy = [holder + offset for offset in offsets for holder in holders]
    everyone = sorted(rank + offset for offset in offsets for rank in mesh.mesh.flatten().tolist())
    is_whole_job = everyone == list(range(dist.get_world_size()))
    has_own_group = mesh.ndim == 1 and tp_mesh is None and not is_whole_job
    group = mesh.get_group() if has_own_group else dist.group.WORLD
    some = None if is_whole_job or has_own_group else tuple(everyone)
    position = {rank: at for at, rank in enumerate(some or dist.get_process_group_ranks(group))}
    return group, some, Grid(*(tuple(position[rank] for rank in ranks) for ranks in (holders, replicas, copy)))
