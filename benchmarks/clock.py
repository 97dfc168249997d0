"""A modelled clock: records what a step gives a device to do, and works out how long an H100 would take over it.

The kernels, streams, events and collectives are those that the library under test really issues, on fake tensors and a
fake process group. Only their durations are modelled. Nothing is timed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import fakes
from sharded import torch_internals, trees
from sharded.comm import transports

NODE = 8  # Ranks.
_FREE = ("_unsafe_view", "set_", "resize_", "_lazy_clone")  # These only change what a tensor points to.
_ALL_TO_ALLS, _ALL_REDUCE = ("alltoall", "alltoall_base"), "allreduce"


class Hardware(NamedTuple):
    """Each figure is for one GPU and one second. The defaults are NVIDIA's peak figures for an H100 SXM."""

    network: float  # Bytes to other nodes, in each direction.
    nvlink: float = 450e9  # Bytes within the node, in each direction.
    flops: float = 989e12  # Dense bfloat16.
    memory: float = 3.35e12  # Bytes.


@dataclasses.dataclass(eq=False)
class Task:
    """A kernel or a collective. Its amounts are in the units of `Hardware`."""

    name: str
    after: list[Task]
    on_compute_stream: bool = False
    flops: float = 0
    memory: float = 0
    nvlink: float = 0
    network: float = 0


class Times(NamedTuple):
    step: float  # Seconds.
    waiting: float  # Those of them in which the compute stream runs no kernel.
    sending: float  # Those that the link to other nodes needs for its bytes. No order of the tasks could take fewer.


def play(tasks: Sequence[Task], hardware: Hardware) -> Times:
    """A task starts once all that it comes after have ended. Collectives that run at once share the links."""
    blockers = {task: len(task.after) for task in tasks}
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for earlier in task.after:
            followers[earlier].append(task)
    alone = {task: _seconds_alone(task, hardware) for task in tasks}
    left, now = {task: alone[task] for task in tasks if not task.after}, 0.0
    while left:
        slowdowns = dict.fromkeys(left, 1.0)
        for link in "nvlink", "network":
            users = [task for task in left if getattr(task, link)]
            load = sum(getattr(task, link) / getattr(hardware, link) / alone[task] for task in users)
            slowdowns |= {task: max(slowdowns[task], load) for task in users}
        first = min(left, key=lambda task: left[task] * slowdowns[task])
        passed = left.pop(first) * slowdowns[first]
        left, now = {task: seconds - passed / slowdowns[task] for task, seconds in left.items()}, now + passed
        for task in followers[first]:
            blockers[task] -= 1
            if not blockers[task]:
                left[task] = alone[task]
    computing = sum(alone[task] for task in tasks if task.on_compute_stream)
    return Times(now, now - computing, sum(task.network for task in tasks) / hardware.network)


def _seconds_alone(task: Task, hardware: Hardware) -> float:
    return float(max(getattr(task, kind) / getattr(hardware, kind) for kind in Hardware._fields))


class Stream:
    def __init__(self, priority: int = 0) -> None:
        self.ends: list[Task] = []  # What its next task comes after.

    def wait_event(self, event: Event) -> None:
        self.ends = list(dict.fromkeys([*self.ends, *event.ends]))

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def record_event(self) -> Event:
        return Event(self.ends)


class Event:
    """It is also the handle of a collective."""

    def __init__(self, ends: Sequence[Task] = ()) -> None:
        self.ends = list(ends)

    def record(self, stream: Any = None) -> None:
        self.ends = list((stream or torch.cpu.current_stream()).ends)  # type: ignore[union-attr]

    def wait(self, stream: Any = None) -> None:
        (stream or torch.cpu.current_stream()).wait_event(self)


class Recorder(TorchDispatchMode):
    """Gives the CPU streams and events that remember their order. Kernels are recorded while this mode is entered."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.compute = self._current = Stream()
        self._tasks: list[Task] = []
        self._ranks: dict[str, list[int]] = {}  # Of the groups that torch does not list, by name.
        self._latest: dict[tuple[str, bool], Task] = {}  # On each communicator.

    def take(self) -> list[Task]:
        """The tasks since the last call. All earlier ones count as over."""
        tasks, self._tasks = self._tasks, []
        known = set(tasks)
        for task in tasks:
            task.after = [earlier for earlier in task.after if earlier in known]
        return tasks

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Enter this before a model is wrapped."""
        device = {"Stream": Stream, "Event": Event, "stream": self._on, "current_stream": lambda *_: self._current}
        names = (*fakes.GATHERS, *fakes.REDUCES, *_ALL_TO_ALLS, _ALL_REDUCE)
        methods = {name: self._collective(name) for name in names if hasattr(dist.ProcessGroup, name)}
        new_group = torch_internals.new_unlisted_group

        def new_known_group(name: str, store: Any, ranks: list[int], *others: Any) -> Any:
            self._ranks[name] = ranks
            return new_group(name, store, ranks, *others)

        with (
            mock.patch.multiple(torch.cpu, **device),
            mock.patch.multiple(dist.ProcessGroup, **methods),
            mock.patch.object(torch_internals, "new_unlisted_group", new_known_group),
            mock.patch.object(transports, "FakeTensor", type(None)),  # Or it would issue no collectives for them.
        ):
            yield

    @contextlib.contextmanager
    def _on(self, stream: Stream) -> Iterator[None]:
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(
            kind is not torch_internals.FakeTensor and issubclass(kind, Tensor) and kind is not Tensor for kind in types
        ):
            return NotImplemented  # A shard goes first, and its operators on plain tensors come back here.
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = func(*args, **kwargs)
        if not (func.is_view or "empty" in name or name in _FREE or func.namespace in ("profiler", "prim")):
            stream, is_compute = self._current, self._current is self.compute
            task = Task(name, stream.ends, is_compute, _flops(name, args), _bytes_touched(name, args, kwargs, result))
            self._tasks.append(task)
            stream.ends = [task]
        return result

    def _collective(self, name: str) -> Callable[..., Event]:
        def collective(group: Any, *arguments: Any, **keywords: Any) -> Event:
            ranks = self._ranks.get(group.group_name) or dist.get_process_group_ranks(group)
            whole = max(_bytes(side) for side in arguments)
            # NCCL runs a group's collectives in order, on whichever streams. `sharded` gives all-to-alls another group.
            communicator = group.group_name, name in _ALL_TO_ALLS
            before = [self._latest[communicator]] if communicator in self._latest else []
            task = Task(name, list({*self._current.ends, *before}))
            task.nvlink, task.network = sent_bytes(name, whole, ranks)
            self._latest[communicator] = task
            self._tasks.append(task)
            return Event([task])  # Torch waits for it at once, unless the call was asynchronous.

        return collective


def sent_bytes(collective: str, whole: int, ranks: Sequence[int]) -> tuple[float, float]:
    """What one GPU sends within its node, and to other nodes, in a collective whose larger side has `whole` bytes."""
    size, nodes = len(ranks), len({rank // NODE for rank in ranks})
    sent = whole * (size - 1) / size * (2 if collective == _ALL_REDUCE else 1)
    if nodes == 1:
        return sent, 0
    # A ring leaves each node once, and NCCL spreads its rings over the links of all the group's GPUs there.
    across = whole * (nodes - 1) / nodes if collective in _ALL_TO_ALLS else sent * nodes / size
    return sent - across, across


def _flops(name: str, args: Any) -> float:
    if name == "mm":
        return float(2 * args[0].numel() * args[1].shape[1])
    if "attention" in name:  # Causal, so half of all pairs. Its backward has five products, and its forward two.
        query, products = (args[1], 5) if "backward" in name else (args[0], 2)
        return float(products * math.prod(query.shape) * query.shape[-2])
    return 0


def _bytes_touched(name: str, args: Any, kwargs: Any, result: Any) -> int:
    if name == "embedding":  # It reads only the rows that it returns.
        return 2 * _bytes(result)
    if name == "all_gather_copy_in":  # It writes only this rank's part of its output.
        return 2 * _bytes(args[0])
    return _bytes([result] if name.startswith("new_") else [args, kwargs, result])


def _bytes(tree: Any) -> int:
    return sum({id(one): one.numel() * one.element_size() for one in trees.leaves(tree, Tensor)}.values())
