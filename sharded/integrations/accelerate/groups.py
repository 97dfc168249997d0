"""Under `context_parallel=K`, loaders, schedulers and metrics count each group of K ranks as one process."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher, get_sampler, prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply, slice_tensors
from torch import Tensor


def prepared_loader(accelerator: Any, size: int, loader: Any, on_device: bool | None, slice_batch: Any) -> Any:
    """What the accelerator's `prepare_data_loader` would give on one rank of each group of `size`."""
    if (ranks := accelerator.state.num_processes) % size:
        raise ValueError(
            f"context_parallel={size} does not divide the number of ranks, which is {ranks}. Pass "
            f"one that does, or start the job on a multiple of {size} ranks."
        )
    groups = ranks // size
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=groups,
        process_index=accelerator.process_index // size,
        split_batches=accelerator.split_batches,
        put_on_device=accelerator.device_placement if on_device is None else on_device,
        rng_types=accelerator.rng_types.copy(),
        dispatch_batches=accelerator.dispatch_batches,
        even_batches=accelerator.even_batches,
        slice_fn_for_dispatch=functools.partial(_slice_of_group, slice_batch or slice_tensors, size),
        use_seedable_sampler=accelerator.use_seedable_sampler,
        data_seed=accelerator.dataloader_config.data_seed,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )
    if groups == 1 and not isinstance(prepared, DataLoaderDispatcher) and not accelerator.use_seedable_sampler:
        # accelerate sees a single process, which needs no agreement on the order of samples.
        prepared.synchronized_generator = getattr(get_sampler(prepared), "generator", None)
        kind = "torch" if prepared.synchronized_generator is None else "generator"
        prepared.rng_types = [*prepared.rng_types, kind]
    return prepared


def dispatch_to_groups(loader: Any, size: int) -> None:
    """Rank zero reads a batch for each group, and not for each rank."""
    if isinstance(loader, DataLoaderDispatcher) and size > 1:
        job = PartialState()
        groups = job.num_processes // size
        loader.state = SimpleNamespace(num_processes=groups, process_index=job.process_index, device=job.device)


def _slice_of_group(stock: Any, size: int, batch: Any, rows: slice, process_index: int, num_processes: int) -> Any:
    """A dispatcher asks for the rows of this rank, or else for the first rows of all."""
    count, group = rows.stop - rows.start, process_index // size
    rows = slice(group * count, (group + 1) * count) if rows.start else rows
    return stock(batch, rows, process_index=group, num_processes=num_processes)


def one_of_each_group(gathered: Any, size: int) -> Any:
    """Of tensors that have been gathered from all ranks."""

    def thinned(tensor: Tensor) -> Any:
        ranks = PartialState().num_processes
        return tensor.unflatten(0, (ranks, len(tensor) // ranks))[::size].flatten(0, 1)

    return recursively_apply(thinned, gathered)


class GroupScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """accelerate's takes a step for each process, since each has had a batch. This one takes a step for each group."""

    groups: int

    @classmethod
    def adopt(cls, scheduler: Any, size: int) -> None:
        if type(scheduler) is AcceleratedScheduler and scheduler.step_with_optimizer and not scheduler.split_batches:
            scheduler.__class__, scheduler.groups = cls, PartialState().num_processes // size
            scheduler.split_batches = True  # Which makes the stock method take a single step.

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self.groups if self.gradient_state.sync_gradients else 1):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
