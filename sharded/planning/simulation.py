"""Simulates rank zero of a job, with fake tensors and a fake process group."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sharded
from sharded import torch_internals
from sharded.comm import Transfer, Wait, nccl
from sharded.comm.transports import PointToPoint
from sharded.errors import ShardedError
from sharded.integrations.common import accumulating
from sharded.planning import long_context
from sharded.planning.timeline import Timeline
from sharded.planning.workloads import Workload
from sharded.runtime import Model, model_of
from sharded.runtime.experts import forward_of
from sharded.runtime.long_context import chunking, parallel
from sharded.runtime.long_context.group import members_of
from sharded.schedule import REDUCES, Batch
from sharded.tensor import writing
from sharded.tensor.packed import PACKING, SCALES

# By backend. On gloo a rank sends to each other rank, so the simulation takes longer with each rank.
MAX_WORLD_SIZE = {"nccl": 2**16, "gloo": 64}


class _EightBit(torch.optim.Optimizer):
    """Holds what `elementwise(AdamW8bit)` holds. Its kernels take no memory of their own."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        params = self.param_groups[0]["params"]
        with writing([param for param in params if isinstance(param, sharded.Shard)]):
            for param in params:
                rows = param.local if isinstance(param, sharded.Shard) else param
                each = rows.numel() + 4 * -(-rows.numel() // 256) if param.numel() >= 4096 else 4 * rows.numel()
                if not self.state[param]:
                    self.state[param] = {name: rows.new_empty(-(-each // 4), dtype=torch.int32) for name in ("1", "2")}


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw-fused": functools.partial(torch.optim.AdamW, fused=True),
    "adamw-foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "adamw-loop": functools.partial(torch.optim.AdamW, foreach=False),
    "adamw-8bit": _EightBit,
    "sgd": functools.partial(torch.optim.SGD, foreach=False),
    "sgd-momentum": functools.partial(torch.optim.SGD, foreach=False, momentum=0.9),
}


@dataclass
class Job:
    workload: Workload
    world_size: int
    backend: str = "nccl"
    optimizer: str = "adamw-fused"
    micro_batches: int = 1
    no_sync: bool = False  # Reduce only after the last micro-batch.
    options: dict[str, Any] = field(default_factory=dict)  # For `ShardedModule`.
    reference: nn.Module | None = None  # A frozen model that runs before each forward. It may be the trained one.

    def __post_init__(self) -> None:
        if self.world_size > (most := MAX_WORLD_SIZE[self.backend]):
            raise ValueError(
                f"A world of {self.world_size} is too large to plan on {self.backend}. Pass at most {most}."
            )


class Levers(NamedTuple):
    """Which of the options for long samples the job could use."""

    can_chunk: bool
    can_offload_activations: bool
    splits: list[int]  # The values for `context_parallel`, in rising order.


@dataclass
class Forecast:
    """The memory and traffic of the second step. The first is untypical: it has no prefetch or optimizer state yet."""

    parameters: int
    units: int
    device: list[tuple[str, dict[str, int]]]  # The phase, and the bytes of each kind, at each change.
    host: list[tuple[str, dict[str, int]]]  # The same for what is offloaded.
    moved: dict[str, int]  # Bytes that a rank receives. It sends as many.
    sent: dict[str, int]  # The bytes of its collectives, by where they go.
    checkpoint: int
    largest_unit: int  # Whole, in the compute type.
    saved: int  # The activations that are left at the end of a forward, and the logits.
    levers: Levers
    all_to_all: int = 0  # What NCCL takes for those on the device, outside torch's allocator.

    @property
    def peak(self) -> int:
        return max(sum(sizes.values()) for _, sizes in self.device)

    @property
    def node_cache(self) -> int:
        return max(sizes["node_cache"] for _, sizes in self.device)

    @property
    def host_peak(self) -> int:
        return max((sum(sizes.values()) for _, sizes in self.host), default=0)

    def most(self, kind: str) -> int:
        return max(sizes[kind] for _, sizes in self.device)

    def at_peak(self, kind: str, on_host: bool = False) -> int:
        samples = [sizes for _, sizes in (self.host if on_host else self.device)]
        return max(samples, key=lambda sizes: sum(sizes.values()))[kind]


class _NoOpTransport(PointToPoint):
    """Allocates all the buffers of gloo's point-to-point transport, but sends nothing."""

    def send_and_receive(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[int, Tensor]]) -> list[Wait]:
        return self._waits([])


def simulate(job: Job) -> Forecast:
    """Run two steps. This wraps the workload's module in place, so it cannot be used again."""
    with _fake_world(job.world_size):
        options = dict(job.options)
        if job.backend == "gloo":  # The activations of CPU ranks are in host memory as it is.
            options["offload_activations"] = False
        with job.workload.without_values(), torch_internals.fake_tensors(), long_context.simulating() as pinned:
            model = _wrap(job.workload.module, options)
            if job.reference is not None and job.reference is not job.workload.module:
                _wrap(job.reference.requires_grad_(False), options)
            try:
                return _measure(job, model, pinned)
            except ShardedError as error:
                raise ValueError(str(error)) from error
            except torch_internals.NEEDS_VALUES as error:
                raise ValueError(
                    f"The model's forward depends on the values of a tensor ({error}), and a plan has only shapes. "
                    "Plan a variant without that branch, from a package.module:factory."
                ) from error
            except (RuntimeError, TypeError) as error:
                raise ValueError(
                    f"The model does not run on these inputs: {error}\nCheck --seq-len, or give shapes with --input."
                ) from error


def _wrap(module: nn.Module, options: dict[str, Any]) -> sharded.ShardedModule:
    init = _zero_init if any(param.is_meta for param in module.parameters()) else None
    return sharded.ShardedModule(module, device="cpu", init=init, **options)


@contextlib.contextmanager
def _fake_world(size: int) -> Iterator[None]:
    if dist.is_initialized():
        raise ValueError("A plan makes a process group of its own. Run it outside the training job.")
    dist.init_process_group("fake", rank=0, world_size=size)  # Its collectives move nothing.
    try:
        yield
    finally:
        dist.destroy_process_group()


def _zero_init(module: nn.Module) -> None:
    for value in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
        if isinstance(value, Tensor):
            value.zero_()


def _measure(job: Job, model: sharded.ShardedModule, pinned: long_context.SimulatedHostMemory) -> Forecast:
    trained = [param for param in model.parameters() if param.requires_grad]
    if not trained:
        raise ValueError("The model has no parameter to train. Leave some unfrozen.")
    optimizer, state = OPTIMIZERS[job.optimizer](trained), model_of(model)
    assert state is not None
    if job.backend == "gloo":
        state.coordinator.world.replace_transports(
            lambda one: _NoOpTransport(one.group, one.rank, one.size, one.device)
        )
    _step(job, model, optimizer, Timeline())

    models = list(dict.fromkeys([model.module, job.reference or model.module]))
    timeline, offload, before = Timeline(), job.options.get("offload", False), _traffic(models)
    timeline.label([buffer for one in models for buffer in one.buffers()], "weights")
    for param in (param for one in models for param in one.parameters()):
        on_host = offload and isinstance(param, sharded.Shard)
        timeline.label([param], "weights", on_host)
        timeline.label(optimizer.state.get(param, {}).values(), "optimizer", on_host)
    for one in filter(None, map(model_of, models)):
        _label_transfers(one, timeline)
        _label_node_cache(one, timeline)
    for module in models:
        long_context.label_logits(module, timeline)
    pinned.timeline, pinned.copied = timeline, 0
    with timeline:
        _step(job, model, optimizer, timeline)

    traffic = (now - then for now, then in zip(_traffic(models), before, strict=True))
    (gathered, reduced, exchanged, among_replicas, within, across), holders = traffic, state.placement.size
    moved = {"gathers": gathered * (holders - 1) // holders, "reduces": reduced * (holders - 1) // holders}
    if state.options.context_parallel > 1:
        moved["experts and tokens" if job.options.get("experts") else "tokens"] = exchanged
    elif job.options.get("experts"):
        moved["experts"] = exchanged
    # Experts' rows are never gathered or reduced, but they too go to and from the host.
    experts = [param for inner in model.modules() if forward_of(inner) and holders > 1 for param in inner.parameters()]
    gathered += 2 * job.micro_batches * sum(param.nbytes for param in experts)
    reduced += job.micro_batches * sum(param.nbytes for param in experts if param.requires_grad)
    if holders < job.world_size:
        moved["replicas"] = among_replicas
    uses_host = offload or pinned.copied > 0
    if uses_host:
        moved["host copies"] = offload * (gathered + reduced) // holders + 2 * pinned.copied
    device, host = timeline.samples(), timeline.samples(on_host=True) if uses_host else []
    saved = next(sizes["activations"] + sizes["logits"] for phase, sizes in device if phase == "backward")
    largest = max(
        unit.gather_entry.size for unit in state.units if not set(map(id, unit.params)) & set(map(id, experts))
    )
    sent = {"within the node": within, "across nodes": across}
    sizes = _checkpoint_bytes(job, model, optimizer), largest, saved, _levers(job), _all_to_all_bytes(job, state)
    return Forecast(_count_parameters(model), len(state.units), device, host, moved, sent, *sizes)


def _levers(job: Job) -> Levers:
    """A split is of use up to one head a rank."""
    workload, splits = job.workload, []
    for size in range(2, min(workload.attention_heads, job.world_size) + 1):
        with contextlib.suppress(ValueError):
            parallel.check(workload.module, size, job.world_size)
            splits.append(size)
    return Levers(workload.is_on_tokens and bool(chunking.roles_in(workload.module)), job.backend != "gloo", splits)


def _all_to_all_bytes(job: Job, state: Model) -> int:
    """For experts, only the peers on this host count. Those on other hosts share their buffers."""
    world, groups = state.coordinator.world, state.all_to_all_groups()
    if job.options.get("experts") and state.placement.holders not in groups:
        groups.append(tuple(world.on_this_host(state.placement.holders)))
    if (size := state.options.context_parallel) > 1 and members_of(0, size) not in groups:
        groups.append(members_of(0, size))
    return sum(nccl.all_to_all_bytes(world.hosts_of(members)) for members in groups) if job.backend == "nccl" else 0


def _traffic(models: list[nn.Module]) -> list[int]:
    counts = [(one.bytes_gathered, one.bytes_reduced, one.bytes_exchanged) for one in map(sharded.stats, models)]
    stats, state = sharded.stats(models[0]), model_of(models[0])
    assert state is not None
    replicas = state.placement.transport(state.placement.grid.replicas)
    among_replicas = replicas.ring_bytes * (replicas.size - 1) // replicas.size
    return [*map(sum, zip(*counts, strict=True)), among_replicas, stats.bytes_within_nodes, stats.bytes_across_nodes]


def _count_parameters(model: nn.Module) -> int:
    """A 4-bit weight has two in a byte, and its scales are none."""
    counts = (one.numel() * (2 if PACKING in vars(one) else SCALES not in vars(one)) for one in model.parameters())
    return sum(counts)


def _checkpoint_bytes(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """With an adapter, only what trains is saved."""
    weights = [one for one in model.parameters() if one.requires_grad or not job.workload.has_adapter]
    state = 0
    for param, entry in optimizer.state.items():
        if isinstance(optimizer, _EightBit):
            state += 2 * (param.numel() + param.numel() // 64 if param.numel() >= 4096 else 4 * param.numel())
        else:
            state += sum(value.nbytes for value in entry.values() if isinstance(value, Tensor))
    return sum(one.nbytes for one in weights) + state


def _step(job: Job, model: sharded.ShardedModule, optimizer: torch.optim.Optimizer, timeline: Timeline) -> None:
    offload = job.options.get("offload", False)
    for left in reversed(range(job.micro_batches)):
        with contextlib.nullcontext() if not left else model.no_sync() if job.no_sync else accumulating(model):
            timeline.mark("forward")
            if job.reference is not None:
                with torch.no_grad():
                    job.workload.loss(job.reference)
            loss = job.workload.loss(model)
            timeline.mark("backward")
            loss.backward()
            del loss
        for param in model.parameters():
            timeline.label([param.grad], "gradients", offload and isinstance(param, sharded.Shard))
            if isinstance(param.grad, sharded.Shard):
                timeline.label([param.grad.alias_state.unreduced], "gradients")
        _label_node_cache(model_of(model), timeline)
    timeline.mark("optimizer")
    with timeline.allocating("optimizer", offload):
        optimizer.step()
    optimizer.zero_grad()


def _label_node_cache(state: Model | None, timeline: Timeline) -> None:
    if state is not None and state.node_cache is not None:
        timeline.label(state.node_cache.tensors(), "node_cache")


def _label_transfers(state: Model, timeline: Timeline) -> None:
    """What a gather allocates is gathered weights. What a reduce takes or allocates is gradients."""
    start, hand_in = state.start, state.gradients.hand_in

    def labelled_start(batch: Batch) -> Transfer[Any] | None:
        kind = "gradients" if batch[0].entry.op in REDUCES else "gathered"
        with timeline.allocating(kind):
            transfer = start(batch)
        if transfer is not None:
            # A strong reference would make a cycle, which would keep the transfer's buffers allocated.
            advance = functools.partial(Transfer.advance, weakref.proxy(transfer))
            vars(transfer).update(advance=timeline.allocating(kind)(advance))
        return transfer

    def labelled_hand_in(unit: Any, grads: dict[int, Tensor | None]) -> None:
        timeline.label(grads.values(), "gradients")
        hand_in(unit, grads)

    vars(state).update(start=labelled_start)
    vars(state.gradients).update(hand_in=labelled_hand_in)
