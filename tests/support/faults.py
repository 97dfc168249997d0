"""Ways for a rank to fail. Call them on the rank itself, under `ranks.run_throwaway`."""

import os
import signal
import sys


def kill() -> None:
    """End with no clean-up, as under the out-of-memory killer."""
    os.kill(os.getpid(), signal.SIGKILL)


def stop() -> None:
    """Freeze every thread, with all connections left open. List this rank as `faulty`."""
    os.kill(os.getpid(), signal.SIGSTOP)


def leave() -> None:
    """End with status 0 while the other ranks go on."""
    sys.exit(0)


def throw() -> None:
    """Raise an error that nothing catches."""
    raise OSError("the data loader broke")
