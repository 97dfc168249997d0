"""The `ranks` fixture: run a function on live ranks, or hold a loop against the plain model.

Functions travel through cloudpickle, so closures and lambdas work. Each starts with seed 0, float32 and one thread.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import pytest

from tests.simulator.build import build, has_compiler
from tests.support.context import Context, differences, play
from tests.support.pool import Pool, RankFailure
from tests.support.worker import DEVICE_BACKENDS, SIM_BACKENDS, Outcome

TIMEOUT_SECONDS = 120.0  # Only a hang takes this long.
WORLDS = (1, 2, 3)


def require_simulator() -> None:
    """Build it in pytest's process, since a rank that compiles would count as hung."""
    if not has_compiler():
        pytest.skip("needs g++, to build the simulated device")
    build()


class Ranks:
    """Runs functions on one backend, through pools that the whole test session shares."""

    def __init__(
        self,
        pools: dict[tuple[int, str], Pool],
        backend: str,
        timeout: float = TIMEOUT_SECONDS,
        plain_twice: bool = False,
        worlds: Sequence[int] = WORLDS,
    ) -> None:
        self._plain_twice = plain_twice
        self._pools = pools
        self._worlds = worlds
        self._timeout = timeout
        self.backend = backend

    def on(self, backend: str) -> Ranks:
        """The same on another backend.

        gloo, collectives       gloo's point-to-point messages, and its collectives as for a GPU
        strict                  NCCL's path with CPU tensors and no buffers of the backend's own, to count memory
        renamed                 NCCL's path on gloo under another name, whose groups are real enough for `DTensor`
        sim, sim-hosts          NCCL's path on the simulated device: on one host, and with a host for each rank
        sim-nodes, gloo-nodes   the simulated device, and gloo's messages, with two ranks on each host
        nccl, gloo-cuda         with tensors on a GPU
        """
        return Ranks(self._pools, backend, self._timeout, self._plain_twice, self._worlds)

    def run(
        self, function: Callable[..., Any], *args: Any, world: int = 2, timeout: float | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call `function(*args, **kwargs)` on each rank of a default process group, and return the results.

        If a rank raises, dies or hangs, this raises `RankFailure` and the next call gets fresh ranks.
        """
        key = (world, self.backend)
        if key in self._pools and not self._pools[key].alive:
            self._pools.pop(key).close()
        if key not in self._pools:
            self._pools[key] = self._new_pool(world)
        try:
            return self._pools[key].run(function, args, kwargs, timeout or self._timeout)
        except BaseException:
            self._pools.pop(key).close()
            raise

    def run_throwaway(
        self,
        function: Callable[..., Any],
        *args: Any,
        world: int = 2,
        faulty: Collection[int] = (),
        timeout: float | None = None,
        **kwargs: Any,
    ) -> list[Outcome]:
        """Call a function on fresh ranks that end after it, and return how each ended, errors and deaths included.

        Use it for whatever leaves a process unfit for the next test, such as a `DesyncError` or one of `faults`.
        The `faulty` ranks are not waited for; a hang of any other raises `RankFailure`.
        """
        pool = self._new_pool(world, once=True)
        try:
            return pool.observe(function, args, kwargs, timeout or self._timeout, faulty)
        finally:
            pool.close()

    def assert_same_as_plain(
        self,
        loop: Callable[[Context], Any],
        *,
        worlds: Sequence[int] | None = None,
        stages: Sequence[int] = (2, 3),
        tolerance: float = 1e-10,
        **wrapper_options: Any,
    ) -> None:
        """Run `loop(context)` in float64 on the plain model and on the sharded one, and compare rank by rank.

        Compared are what the loop returns and records, and the final weights, gradients and buffers of its models.
        """
        judge = self if self.backend in DEVICE_BACKENDS else self.on("gloo")
        for world in worlds or self._worlds:
            plain = judge._play(loop, world, None, wrapper_options)
            for stage in [None] if self._plain_twice else stages:
                result = self._play(loop, world, stage, wrapper_options)
                if lines := differences(result, plain, tolerance, "rank"):
                    heading = f"Stage {stage} on {world} ranks differs from the plain model in {len(lines)} places:"
                    raise AssertionError("\n".join([heading, *lines[:12]]))

    def _new_pool(self, world: int, *, once: bool = False) -> Pool:
        if self.backend in SIM_BACKENDS:
            require_simulator()
        return Pool(world, self.backend, once=once)

    def _play(self, loop: Callable[[Context], Any], world: int, stage: int | None, options: dict) -> list[Any]:
        try:
            return self.run(play, loop, stage, options, world=world)
        except RankFailure as failure:
            side = "The plain model" if stage is None else f"Stage {stage}"
            raise RankFailure(f"{side} on {world} ranks failed:{failure}") from None
