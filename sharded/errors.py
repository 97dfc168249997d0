"""The errors that the library raises. Bad arguments raise `ValueError` or `TypeError` instead."""

import errno
import os


class ShardedError(RuntimeError):
    """Something that cannot give the plain model's result. The message names the cause and the cure."""


class DesyncError(ShardedError):
    """The ranks want things that cannot be reconciled, or one of them is gone or too late."""


class SaveError(ShardedError):
    """A checkpoint or an export could not be written."""


class LoadError(ShardedError):
    """A checkpoint could not be loaded."""


class NonfiniteError(ShardedError):
    """Inside `sharded.detect_nonfinite`, these `ranks` made a gradient that is not finite, first for `parameter`."""

    def __init__(self, message: str, ranks: tuple[int, ...] = (), parameter: str = "") -> None:
        super().__init__(message)
        self.ranks, self.parameter = ranks, parameter


def explain_descriptors(error: BaseException | None) -> str:
    """The cause and the cure if `error` comes of too many open files, or else an empty string."""
    if isinstance(error, ShardedError) or os.strerror(errno.EMFILE) not in str(error):  # Gloo's errors have no number.
        return ""
    return (
        f"This process has run out of file descriptors ({error}). Raise the limit with `ulimit -n` before the job "
        "starts, or close files, such as those of DataLoader workers."
    )
