"""The shard type: a tensor that holds one rank's rows, and acts as the whole."""

from sharded.tensor import rules  # noqa: F401  (gives the types their operators)
from sharded.tensor.parameter import ShardedParameter, restore_parameter, shard_parameter
from sharded.tensor.pickling import Stray
from sharded.tensor.placement import Placement, Spec, Traits
from sharded.tensor.shard import Shard, announce_write
from sharded.tensor.view import ShardView

__all__ = [
    "Placement",
    "Shard",
    "ShardView",
    "ShardedParameter",
    "Spec",
    "Stray",
    "Traits",
    "announce_write",
    "restore_parameter",
    "shard_parameter",
]
