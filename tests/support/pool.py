"""A group of live ranks, seen from the test process. No wait in here is without an end."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch

from tests.support.worker import DUMP_STACKS, Outcome, serve

# Otherwise a module that asks whether there is a GPU starts the driver, which no forked process can use after that.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
_processes = multiprocessing.get_context("forkserver")
# Importing these takes seconds; forking a server that has them takes milliseconds.
_ALWAYS_NEEDED = ("torch", "torch._dynamo", "torch.distributed.tensor", "pytest", "cloudpickle", "sharded")
_OFTEN_NEEDED = (
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "peft",
    "datasets",
    "trl",
    "lightning",
    "bitsandbytes",
    "torchao.quantization",
)

GRACE_SECONDS = 3.0  # Once a rank has failed, the others probably wait for it in vain.
MAX_JOBS = 150  # The simulated device's clocks have an entry for each stream so far, so its ranks slow down.
IDLE_SECONDS = 60.0  # Idle ranks still wake up, and dozens of them would take a good part of a core.


class RankFailure(AssertionError):
    """A rank raised, raced, died or hung. The message has the traceback or the stacks of every rank."""


def _modules_to_preload() -> list[str]:
    """A run of a few tests is spared the libraries that collecting them has not imported."""
    if torch.cuda.is_available():  # Some of them start the driver.
        return list(_ALWAYS_NEEDED)
    return [*_ALWAYS_NEEDED, *(name for name in _OFTEN_NEEDED if name.partition(".")[0] in sys.modules)]


class Pool:
    """`world` processes that have joined one default process group."""

    def __init__(self, world: int, backend: str, *, once: bool = False) -> None:
        _processes.set_forkserver_preload(_modules_to_preload())  # The first pool starts the server.
        self._folder = Path(tempfile.mkdtemp(prefix="ranks-"))
        self._log_read = [0] * world
        self._jobs, self._last_used = 0, time.monotonic()
        self._pipes = []
        self._ranks = []
        for rank in range(world):
            (self._folder / f"rank{rank}.log").touch()
            ours, theirs = _processes.Pipe()
            process = _processes.Process(target=serve, args=(theirs, rank, world, backend, self._folder, once))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._ranks.append(process)

    @property
    def alive(self) -> bool:
        return all(process.is_alive() for process in self._ranks)

    @property
    def is_spent(self) -> bool:
        """Each gloo group that a test has left behind has a thread, which wakes a hundred times a second."""
        is_crowded = self.alive and psutil.Process(self._ranks[0].pid).num_threads() > 40
        return is_crowded or self._jobs > MAX_JOBS or time.monotonic() - self._last_used > IDLE_SECONDS

    def run(self, function: Callable[..., Any], args: tuple, kwargs: dict, timeout: float) -> list[Any]:
        """Return each rank's result, or raise `RankFailure`, after which the pool is fit only to be closed."""
        self._send(function, args, kwargs)
        outcomes = self._collect(range(len(self._ranks)), timeout, grace=GRACE_SECONDS)
        self._jobs, self._last_used = self._jobs + 1, time.monotonic()
        if any(not outcome.answered or outcome.error is not None or outcome.races for outcome in outcomes):
            raise RankFailure(self._report(outcomes))
        self._print_logs()
        return [outcome.value for outcome in outcomes]

    def observe(
        self, function: Callable[..., Any], args: tuple, kwargs: dict, timeout: float, faulty: Collection[int]
    ) -> list[Outcome]:
        """Return how each rank ended, however that was. Raises for a race, or if a rank that is not `faulty` hangs."""
        self._send(function, args, kwargs)
        awaited = [rank for rank in range(len(self._ranks)) if rank not in faulty]
        outcomes = self._collect(awaited, timeout, grace=timeout)
        hangs = any(not outcomes[rank].answered and outcomes[rank].exitcode is None for rank in awaited)
        if hangs or any(outcome.races for outcome in outcomes):
            raise RankFailure(self._report(outcomes))
        self._print_logs()
        for rank, outcome in enumerate(outcomes):
            if outcome.traceback:
                print(f"--- rank {rank} raised\n{outcome.traceback}")
        return outcomes

    def close(self) -> None:
        for process in self._ranks:
            if process.is_alive():
                process.kill()
        for process, pipe in zip(self._ranks, self._pipes, strict=True):
            process.join()
            pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        job = cloudpickle.dumps((function, args, kwargs))
        for pipe in self._pipes:
            with contextlib.suppress(BrokenPipeError):  # A dead rank is reported when answers are collected.
                pipe.send_bytes(job)

    def _collect(self, awaited: Collection[int], timeout: float, grace: float) -> list[Outcome]:
        outcomes = [Outcome() for _ in self._ranks]
        silent = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + timeout
        while any(rank in awaited for rank in silent.values()):
            ready = wait(list(silent), max(0.0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                rank = silent.pop(pipe)
                outcome = outcomes[rank] = self._receive(rank)
                if not outcome.answered or outcome.error is not None:
                    deadline = min(deadline, time.monotonic() + grace)
        return outcomes

    def _receive(self, rank: int) -> Outcome:
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionResetError):
            self._ranks[rank].join(GRACE_SECONDS)
            return Outcome(exitcode=self._ranks[rank].exitcode)

    def _report(self, outcomes: list[Outcome]) -> str:
        raised, others = [], []
        for rank, outcome in enumerate(outcomes):
            if outcome.races:
                raised.append("\n".join([f"--- rank {rank} has races", *outcome.races[:10]]))
            if outcome.error is not None:
                raised.append(f"--- rank {rank} raised\n{self._read_log(rank)}{outcome.traceback}")
            elif outcome.answered:
                others.append(f"--- rank {rank} returned\n{self._read_log(rank)}")
            elif outcome.exitcode is not None:
                raised.append(f"--- rank {rank} died with exit code {outcome.exitcode}\n{self._read_log(rank)}")
            else:
                others.append(f"--- rank {rank} hangs\n{self._read_log(rank)}{self._stacks(rank)}")
        return "\n" + "\n".join(raised + others)

    def _stacks(self, rank: int) -> str:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._ranks[rank].pid, DUMP_STACKS)
            os.kill(self._ranks[rank].pid, signal.SIGCONT)
        text = ""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            time.sleep(0.2)
            more = self._read_log(rank)
            if text and not more:
                break
            text += more
        return text

    def _read_log(self, rank: int) -> str:
        """What the rank has printed since the last call."""
        with open(self._folder / f"rank{rank}.log", "rb") as log:
            log.seek(self._log_read[rank])
            text = log.read()
        self._log_read[rank] += len(text)
        return text.decode(errors="replace")

    def _print_logs(self) -> None:
        for rank in range(len(self._ranks)):
            if text := self._read_log(rank):
                print(f"--- rank {rank} printed\n{text}")
