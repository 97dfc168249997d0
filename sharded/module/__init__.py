"""The public wrapper."""

from sharded.module.wrapper import ShardedModule

__all__ = ["ShardedModule"]
