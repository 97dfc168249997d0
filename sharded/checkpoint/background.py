"""Runs one save at a time on a thread, and sees to it that no failure goes unnoticed."""

from __future__ import annotations

import atexit
import concurrent.futures.thread
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from sharded.errors import SaveError

logger = logging.getLogger("sharded")


class SaveFuture(concurrent.futures.Future[Path | str]):
    """A save in progress. `result()` returns the checkpoint's path once it is complete, or raises why it is not.

    Example:
        future = sharded.save("run/step-200", model, optimizer, background=True)
        model(batch).loss.backward()  # Training goes on.
        path = future.result()
    """

    noticed = False

    def result(self, timeout: float | None = None) -> Path | str:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.noticed = True
        return error


_last: SaveFuture | None = None
_owner = os.getpid()


def start(write: Callable[[], Path | str]) -> SaveFuture:
    """Run `write` on a thread that the interpreter waits for before it exits."""
    global _last, _owner
    future = SaveFuture()
    future.set_running_or_notify_cancel()  # The other ranks need this one's rows, so the save must not be cancelled.

    def run() -> None:
        try:
            path = write()
        except BaseException as error:
            logger.error("A background save failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(path)

    if _owner != os.getpid():  # A forked worker ends without running `atexit`.
        multiprocessing.util.Finalize(None, _fail_loudly_at_exit, exitpriority=-100)
    _last, _owner = future, os.getpid()
    if threading.main_thread().is_alive():
        threading.Thread(target=run, name="sharded-save", daemon=False).start()
    else:  # As in an `atexit` handler. The interpreter may have waited for its threads already.
        run()
    return future


def wait() -> None:
    """Return once no save is running. A failure is not raised here, but left for `raise_unnoticed_failure`."""
    if _last is not None and _owner == os.getpid():
        concurrent.futures.wait([_last])


def raise_unnoticed_failure() -> None:
    """Wait for the last save, and raise its failure unless the user has been told."""
    if _last is not None and _owner == os.getpid() and not _last.noticed and (error := _last.exception()):
        raise SaveError(f"An earlier background save failed: {error}") from error


# A store's client looks host names up on an executor, and Python shuts those down before it waits for threads or runs
# `atexit`. Only this list, in which the import above has put that shutdown, comes early enough. It runs last to first.
threading._register_atexit(wait)  # type: ignore[attr-defined]


@atexit.register  # Exit handlers run last to first, so registering at import lets later ones run before `os._exit`.
def _fail_loudly_at_exit() -> None:
    try:
        raise_unnoticed_failure()
    except SaveError as error:
        try:
            print(f"SaveError: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            os._exit(1)  # An exception in an exit handler would leave the status at zero.
