"""Lightning: one strategy for `Trainer` and for `Fabric`."""

from sharded.integrations.lightning.fabric import ShardedFabricStrategy
from sharded.integrations.lightning.trainer import ShardedStrategy

__all__ = ["ShardedFabricStrategy", "ShardedStrategy"]
