"""The errors that the library raises. Bad arguments raise `ValueError` or `TypeError` instead."""


class ShardedError(RuntimeError):
    """Something that cannot give the plain model's result. The message names the cause and the cure."""


class DesyncError(ShardedError):
    """The ranks want things that cannot be reconciled, or one of them is gone or too late."""


class SaveError(ShardedError):
    """A checkpoint or an export could not be written."""


class LoadError(ShardedError):
    """A checkpoint could not be loaded."""
