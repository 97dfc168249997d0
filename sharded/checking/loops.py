"""Loops that run twice: on the sharded model, and on a plain one whose gradients are averaged by hand."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import sharded
from sharded.checking import models
from sharded.checking.llama import Shape, language_model

# Odd sizes, so that rows do not divide evenly.
SHAPE = Shape(layers=3, width=48, key_width=24, hidden=101, head=12, vocabulary=models.VOCABULARY)
MAX_HOLDERS = 64  # Of the large weights, which grow with that number, and which the plain side holds whole.
STEPS = 3
TIMEOUT = 60.0

ModuleFactory = Callable[[sharded.Job], nn.Module]


class Run:
    """One side of a loop."""

    def __init__(self, job: sharded.Job, folder: Path, is_sharded: bool, module: ModuleFactory) -> None:
        self.job, self.folder, self.is_sharded, self._module = job, folder, is_sharded, module
        self.results: list[Tensor] = []  # Compared, besides the change in the weights.
        self._data = torch.Generator().manual_seed(job.rank)

    def build(self, seed: int = 0, dtype: torch.dtype | None = torch.float64, **options: Any) -> None:
        torch.manual_seed(seed)
        self.model: Any = self._module(self.job)
        if dtype is not None:
            self.model.to(dtype)
        self._compute_type, self._has_node_cache = options.get("param_dtype"), "node_cache" in options
        if self.is_sharded:
            self.model = sharded.ShardedModule(self.model, device=self.job.device, timeout=TIMEOUT, **options)
        else:
            self.model.to(self.job.device)
        self._trained = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = torch.optim.SGD(self._trained, lr=0.5, momentum=0.5)

    def weights(self) -> list[Tensor]:
        with torch.no_grad():
            return [sharded.full(param).to("cpu", torch.float64, copy=True) for param in self._trained]

    def loss(self, model: nn.Module) -> Tensor:
        tokens = torch.randint(SHAPE.vocabulary, (2, 9), generator=self._data).to(self.job.device)
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).double(), tokens[:, 1:].flatten())

    def step(self, micro_batches: int = 1) -> None:
        self.optimizer.zero_grad()
        is_cast = self._compute_type is not None and not self.is_sharded
        model = copy.deepcopy(self.model).to(self._compute_type) if is_cast else self.model
        for left in reversed(range(micro_batches)):
            with (
                model.no_sync(replicas_only=self._has_node_cache)
                if left and self.is_sharded
                else contextlib.nullcontext()
            ):
                self.loss(model).backward()
        if not self.is_sharded:
            self._average_gradients([param for param in model.parameters() if param.requires_grad])
        nn.utils.clip_grad_norm_(self._trained, 0.5)
        self.optimizer.step()

    def _average_gradients(self, used: list[Tensor]) -> None:
        for param, computed in zip(self._trained, used, strict=True):
            param.grad = torch.zeros_like(param) if computed.grad is None else computed.grad.to(param.dtype)
            dist.all_reduce(param.grad.div_(self.job.world_size))

    def train(self, micro_batches: int = 1) -> None:
        for _ in range(STEPS):
            self.step(micro_batches)


def _disagree(run: Run) -> None:
    """Each rank runs the blocks in an order of its own."""
    module = run.model.module if run.is_sharded else run.model
    embedding, *blocks, norm, head = module

    def forward(tokens: Tensor) -> Tensor:
        hidden = embedding(tokens)
        for at in range(len(blocks) + run.job.rank % 2):
            hidden = blocks[(at + run.job.rank) % len(blocks)](hidden)
        logits: Tensor = head(norm(hidden))
        return logits

    module.forward = forward
    run.train()


def _validate_alone(run: Run) -> None:
    run.train()
    if run.job.rank == 0:
        with torch.no_grad():
            run.results.append(run.loss(run.model))
    arrived = torch.ones((), device=run.job.device)
    dist.all_reduce(arrived)
    run.results.append(arrived.cpu())
    run.step()


def _save_and_load(run: Run) -> None:
    run.train()
    if run.is_sharded:
        sharded.save(run.folder / "checkpoint", run.model, run.optimizer)
        run.build(seed=1)
        sharded.load(run.folder / "checkpoint", run.model, run.optimizer)
    run.step()


def _on_a_mesh(job: sharded.Job) -> dict[str, Any]:
    ranks = torch.arange(job.world_size).view(2 if job.world_size % 2 == 0 else 1, -1)
    return {"mesh": dist.DeviceMesh(job.device.type, ranks, mesh_dim_names=("replicate", "shard"))}


def _holders(job: sharded.Job) -> int:
    return max(count for count in range(1, MAX_HOLDERS + 1) if job.world_size % count == 0)


def _large(job: sharded.Job) -> nn.Module:
    return models.with_large_weights(_holders(job))


def _over_few_ranks(job: sharded.Job) -> dict[str, Any]:
    return {} if job.world_size <= MAX_HOLDERS else {"shard_size": _holders(job)}


class Loop(NamedTuple):
    run: Callable[[Run], None] = Run.train
    options: Callable[[sharded.Job], dict[str, Any]] = lambda job: {}
    limit: float = 1e-9
    module: ModuleFactory = lambda job: language_model(SHAPE)
    needs: str | None = None  # A package without which the loop is left out.


_MIXED = {"dtype": torch.float32, "param_dtype": torch.bfloat16}
_MIXED_LIMIT = 5e-2  # A weight that differs in its last bit may be rounded to another bfloat16, which has 8 bits.

LOOPS = {
    "stage 3": Loop(),
    "stage 2, accumulating": Loop(lambda run: run.train(micro_batches=2), lambda job: {"stage": 2}),
    "mixed precision": Loop(options=lambda job: _MIXED, limit=_MIXED_LIMIT),
    "large weights": Loop(options=_over_few_ranks, module=_large),
    "large weights, mixed": Loop(options=lambda job: _MIXED | _over_few_ranks(job), limit=_MIXED_LIMIT, module=_large),
    "experts": Loop(options=lambda job: {"experts": [models.Experts]}, module=lambda job: models.with_experts()),
    "4-bit weights": Loop(
        options=lambda job: {"dtype": None},
        limit=1e-3,  # In float32, whose rounding is large beside a small change in a weight.
        module=lambda job: models.with_4bit_weights(job.device),
        needs="bitsandbytes",
    ),
    "recomputation": Loop(options=lambda job: {"recompute": True}),
    "offload": Loop(options=lambda job: {"offload": True}),
    "ranks that disagree": Loop(_disagree),
    "rank zero alone": Loop(_validate_alone),
    "a mesh": Loop(options=_on_a_mesh),
    "a node cache": Loop(lambda run: run.train(micro_batches=2), lambda job: {"node_cache": "1GiB"}),
    "save and load": Loop(_save_and_load),
}


def difference(loop: Loop, job: sharded.Job, folder: Path) -> float:
    """The largest relative difference between the two sides on any rank, in what training has done to a weight."""
    sides, options = [], loop.options(job)
    for is_sharded in False, True:
        run = Run(job, folder, is_sharded, loop.module)
        run.build(**options)
        before = run.weights()
        loop.run(run)
        changes = [after - start for after, start in zip(run.weights(), before, strict=True)]
        sides.append([*changes, *(result.cpu() for result in run.results)])
    each = [(ours - plain).norm() / plain.norm() for plain, ours in zip(*sides, strict=True)]
    return float(sharded.all_reduce(run.model, float(torch.stack(each).nan_to_num(torch.inf).max()), "max"))
