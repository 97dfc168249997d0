"""The errors that the library raises. Bad arguments raise `ValueError` or `TypeError` instead."""

import errno
import os


class ShardedError(RuntimeError):
    """Something that cannot give the plain model's result. The message names the cause and the cure.

    Example:
        try:
            model.load_state_dict(model.state_dict(), assign=True)
        except sharded.ShardedError as error:
            print(error)
    """


class DesyncError(ShardedError):
    """The ranks want things that cannot be reconciled, or one of them is gone or too late.

    Example:
        try:
            model(batch).loss.backward()
        except sharded.DesyncError as error:
            sys.exit(f"Restart from the last checkpoint: {error}")
    """


class SaveError(ShardedError):
    """A checkpoint or an export could not be written.

    Example:
        try:
            sharded.save("run/step-200", model, optimizer)
        except sharded.SaveError as error:  # On every rank, so training can go on.
            print(error)
    """


class LoadError(ShardedError):
    """A checkpoint could not be loaded.

    Example:
        try:
            sharded.load("run/best", model)
        except sharded.LoadError as error:  # On every rank.
            print(error)
    """


class NonfiniteError(ShardedError):
    """Inside `sharded.detect_nonfinite`, these `ranks` made a gradient that is not finite, first for `parameter`.

    Example:
        try:
            with sharded.detect_nonfinite(model):
                model(batch).loss.backward()
        except sharded.NonfiniteError as error:
            print(error.ranks, error.parameter)
    """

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
