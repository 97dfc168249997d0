"""One engine for each process group, from its first use until the group is destroyed or the process ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
import weakref

import torch
import torch.distributed as dist

from sharded.comm import Fault, Grid, World
from sharded.errors import ShardedError
from sharded.runtime.engine import Engine
from sharded.tensor import Placement, pickling

# A rank whose script has ended still serves reads, until it has been asked for none for this long. It cannot wait for
# the full timeout: `sys.exit(1)` looks like any other ending, and the launcher must hear of that.
LINGER_SECONDS = 30.0
# It leaves sooner if another rank sits in a collective of the user's own, which can only be waiting for it.
SURVEY_SECONDS = 1.0

_ENGINES: weakref.WeakKeyDictionary[dist.ProcessGroup, Engine] = weakref.WeakKeyDictionary()
_ALONE = Engine(World(None))


def engine_for(group: dist.ProcessGroup) -> Engine:
    engine = _ENGINES.get(group)
    if engine is None or engine.broken is not None:
        engine = _ENGINES[group] = Engine(World(group))
        # Registered last, so that it runs before whatever destroys the process group.
        atexit.register(_leave, weakref.ref(engine), os.getpid())
        weakref.finalize(engine, engine.world.close, _farewell(engine), True).atexit = False
    return engine


def default_engine() -> Engine:
    """The default group's engine, or that of a world of one if there is no group."""
    group = dist.group.WORLD if dist.is_initialized() else None
    return _ALONE if group is None else engine_for(group)


def _find_home(home: pickling.Home) -> Placement | str:
    rank, ranks, grid, device = home
    here = default_engine()
    for engine in (here, *_ENGINES.values()):
        if (engine.rank, engine.world.ranks) == (rank, tuple(ranks)) and engine.broken is None:
            return engine.placement(torch.device(device), Grid(*map(tuple, grid)))
    if len(ranks) == 1:
        return _ALONE.placement(torch.device(device))
    if here is _ALONE:
        return "this process had no process group when it was loaded (sharded.init() makes one)"
    return f"this is rank {here.rank} of {here.size}"


pickling.Homes.find = _find_home


def _farewell(engine: Engine) -> str:
    return (
        f"rank {engine.rank} has exited while this one still needs it. Give every rank the same number of steps, and "
        "put the parts that only some ranks run inside `model.join()`."
    )


def _leave(reference: weakref.ref[Engine], pid: int) -> None:
    engine = reference()
    if engine is None or os.getpid() != pid:
        return
    error = getattr(sys, "last_value", None)
    if error is not None or engine.schedule.open is not None:
        what = f"raised {error!r:.500} and exited" if error is not None else "exited in the middle of a pass"
        engine.abort(f"rank {engine.rank} {what}. See its log, and restart the job from the last checkpoint.")
        return
    if engine.world.connected and not engine.world.alone and _can_serve(engine):
        engine.patience = min(engine.timeout, LINGER_SECONDS)
        engine.watch.idle = _Impatience(engine)
        engine.watch.farewell = _farewell(engine)
        with contextlib.suppress(ShardedError):
            engine.together("exit")
    engine.abort(_farewell(engine), orderly=True)


def _can_serve(engine: Engine) -> bool:
    # Destroying the default group takes the library's device groups with it.
    return bool(engine.models) and (dist.is_initialized() or engine.world.is_on_gloo())


class _Impatience:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.asked, self.seen = engine, time.monotonic(), set[int]()

    def __call__(self) -> None:
        if time.monotonic() - self.asked > SURVEY_SECONDS:
            stuck = {rank for rank, status in self.engine.watch.survey().items() if status and status.collective}
            if stuck & self.seen:
                raise Fault(_farewell(self.engine))
            self.asked, self.seen = time.monotonic(), stuck
