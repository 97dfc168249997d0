"""The life of one rank of a pool: join the group, then run the functions that arrive through a pipe."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from sharded.tensor import placement
from tests import simulator

BACKENDS = ("gloo", "collectives", "strict", "renamed", "gloo-nodes")
SIM_BACKENDS = ("sim", "sim-hosts", "sim-nodes")
GPU_BACKENDS = ("nccl", "gloo-cuda")
DEVICE_BACKENDS = (*SIM_BACKENDS, *GPU_BACKENDS)  # On these, new tensors are made on the device.
DUMP_STACKS = signal.SIGUSR1


@dataclass
class Outcome:
    """How a function ended on one rank. A rank that died or never answered has `answered` false."""

    answered: bool = False
    value: Any = None
    error: BaseException | None = None
    traceback: str = ""
    exitcode: int | None = None
    races: list[str] = field(default_factory=list)  # On the simulated device.


def serve(pipe: Connection, rank: int, world: int, backend: str, folder: Path, once: bool) -> None:
    """Run jobs until the pipe closes. With `once`, run a single job and then end as a script would."""
    _send_output_to(folder / f"rank{rank}.log")
    threading.Thread(target=_end_with_parent, name="end-with-parent", daemon=True).start()
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, small gloo messages are much quicker if a waking thread preempts nobody.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _join_group(rank, world, backend, folder)
    gc.freeze()  # A collection then skips all of torch, and is cheap enough to follow every job.

    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        modules = len(sys.modules)
        answer = _run(job, backend)
        if torch._dynamo.eval_frame.cached_backends:
            torch.compiler.reset()  # Compiled code would keep this test's models alive, and count against the limits.
        gc.collect()  # No model lingers into the next test, to be collected at another moment on each rank.
        # A shard that outlives its test on one rank would keep buckets that were laid out under that test's thresholds.
        placement._PLACEMENTS.clear()
        if len(sys.modules) > modules:
            gc.freeze()  # As above, for transformers and the like.
        _flush()
        pipe.send_bytes(answer)
        if once:
            atexit._run_exitfuncs()  # multiprocessing skips them.
            return


def _join_group(rank: int, world: int, backend: str, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.pop("SHARDED_TRANSPORT", None)
    ranks_a_host = {"hosts": 1, "nodes": 2}.get(backend.partition("-")[2], world)
    os.environ["GROUP_RANK"] = str(rank // ranks_a_host)  # By which torchrun tells hosts apart.
    if backend == "collectives":
        os.environ["SHARDED_TRANSPORT"] = backend
    if backend == "strict":
        importlib.import_module("tests.support.strict").register()
    if backend == "renamed":
        dist.Backend.register_backend("renamed", dist.ProcessGroupGloo, devices=["cpu"])
    if backend in GPU_BACKENDS:
        _take_a_gpu(rank, world)
    if backend in SIM_BACKENDS:
        simulator.install()
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    if backend in DEVICE_BACKENDS:
        _let_cpu_generators_draw_for_the_device()
    store = dist.FileStore(str(folder / "store"), world)
    names = {"strict": "strict", "renamed": "renamed", "nccl": "cpu:gloo,cuda:nccl"}
    names |= dict.fromkeys(SIM_BACKENDS, "cpu:gloo,sim:nccl")
    dist.init_process_group(names.get(backend, "gloo"), store=store, rank=rank, world_size=world)


def _take_a_gpu(rank: int, world: int) -> None:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if world > torch.cuda.device_count():
        # NCCL wants a GPU for each rank of a host. Ranks that share one pose as hosts, and send over loopback.
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}


def _let_cpu_generators_draw_for_the_device() -> None:
    """Tests seed their data with a CPU's generator. It then gives the same numbers, on the default device."""

    def on_default_device(draw: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
        generator = options.get("generator")
        if generator is None or generator.device.type != "cpu" or "device" in options:
            return draw(*args, **options)
        return draw(*args, **options, device="cpu").to(torch.get_default_device())

    with torch.device("meta"):
        torch.empty(0)  # At its first use, a default device lists torch's constructors, which must be the real ones.
    for name in "rand", "randn", "randint":
        setattr(torch, name, functools.partial(on_default_device, getattr(torch, name)))


def _run(job: bytes, backend: str) -> bytes:
    if backend in DEVICE_BACKENDS:
        torch.set_default_device(torch.accelerator.current_accelerator().type)
    if backend in SIM_BACKENDS:
        simulator.begin_test()
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.manual_seed(0)
    try:
        function, args, kwargs = pickle.loads(job)
        value = function(*args, **kwargs)
        return _dumps(Outcome(answered=True, value=value, races=_races(backend)))
    except SystemExit:
        raise
    except BaseException as error:  # pytest's own failures are not `Exception`s.
        return _dumps(Outcome(answered=True, error=_portable(error), traceback=_describe(error), races=_races(backend)))


def _races(backend: str) -> list[str]:
    return simulator.take_races() if backend in SIM_BACKENDS else []


class _AnswerPickler(cloudpickle.Pickler):
    """Sends ordinary tensors as arrays. Their own way is a whole `torch.save` each, and a comparison has hundreds."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is torch.Tensor and not (thing.is_cpu or thing.is_meta):
            return torch.as_tensor, (thing.detach().cpu(),)
        if type(thing) is torch.Tensor and thing.layout == torch.strided and thing.is_contiguous():
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks the type, the device or the graph.
                return torch.tensor, (thing.numpy(),)
        return super().reducer_override(thing)


def _dumps(outcome: Outcome) -> bytes:
    file = io.BytesIO()
    _AnswerPickler(file).dump(outcome)
    return file.getvalue()


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _describe(error: BaseException) -> str:
    """The traceback, with the variables of a failed `assert`, which pytest does not rewrite on a rank."""
    text = "".join(traceback.format_exception(error))
    if type(error) is AssertionError and not error.args:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        text += "".join(f"    {name} = {value!r:.200}\n" for name, value in frame.f_locals.items())
    return text


def _send_output_to(path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACKS, 2)


def _flush() -> None:
    """Write out what a kill would lose: printed text and measured coverage."""
    sys.stdout.flush()
    sys.stderr.flush()
    coverage = sys.modules.get("coverage")
    if coverage and (measurement := coverage.Coverage.current()):
        measurement.save()


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)
