"""How far a prepared loader has come, and going on from there on any number of ranks.

accelerate and `Trainer` resume by skipping a number of batches, which is another number of samples on other ranks.
But they deal one order of samples out to all ranks, and a place in that order means the same everywhere.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SkipBatchSampler,
)
from torch.utils.data import BatchSampler, IterableDataset

from sharded.integrations.accelerate import groups
from sharded.runtime.patches import hold
from sharded.runtime.patches.skipping import redirection, stock_function


@dataclass
class Position:
    """In this `epoch`, `skipped` samples were left out of the order, and then `batches` were taken on each rank."""

    batch: int  # Samples in one batch of all ranks.
    # TRL's online trainers take `chunk` prompts at a time, and give each out `repeats` times.
    chunk: int = 1
    repeats: int = 1
    epoch: int = 0
    skipped: int = 0
    batches: int = 0
    is_finished: bool = False
    # What the order was drawn from: the state of a generator, in hex, and whether that was the sampler's own.
    random_state: str | None = None
    has_generator: bool = False
    group_size: int | None = None  # The `batch_size` of a sampler that sorts by length.

    def __post_init__(self) -> None:
        """It may come from a file."""
        if any(type(count) is not int or count < 0 for count in (*self.layout, self.epoch, self.skipped, self.batches)):
            raise ValueError("its counts are not all whole numbers")

    @property
    def layout(self) -> tuple[int, int, int]:
        return self.batch, self.chunk, self.repeats

    @property
    def seen(self) -> int:
        return self.skipped + math.ceil(self.batches * self.batch / (self.chunk * self.repeats)) * self.chunk


class _Followed:
    """Is mixed into a prepared loader, and keeps `position` up to date."""

    position: Position  # Loaders that were made from this one share it.
    saved: Position | None = None  # From a checkpoint, until it has been used or the loader has been run.
    resumes_itself = False  # Whether the next run goes on from `saved`, as a stateful loader's does.
    start: Position | None = None  # Where a run begins, if this loader is the rest of an epoch of `parent`.
    parent: Any = None
    ranks_per_batch = 1  # More under `context_parallel=`.
    iteration: int
    end_of_dataloader: bool

    def __iter__(self) -> Iterator[Any]:
        saved, self.saved = self.saved, None
        if saved is not None and self.resumes_itself and not saved.is_finished:
            yield from rest_of(self, saved)
            return
        position, batches = self.position, super().__iter__()  # type: ignore[misc]
        vars(position).update(vars(self.start or _beginning(self)))
        with _noting_the_order(self):
            first = list(itertools.islice(batches, 1))
        while first:
            position.batches, position.is_finished = position.batches + 1, self.end_of_dataloader
            yield first.pop()
            first = list(itertools.islice(batches, 1))
        position.is_finished = True
        if self.parent is not None:
            self.parent.iteration = position.epoch + 1

    def without_first_batches(self, batches: int) -> Any:
        """What `accelerate.skip_first_batches` returns for this loader."""
        return skipping(self, batches)

    def __reduce__(self) -> Any:
        """A copy is a stock loader."""
        reduced: Any = super().__reduce__()
        return *reduced[:2], {key: value for key, value in reduced[2].items() if key not in ("parent", "patch")}


@functools.cache
def _followed_class(kind: type) -> type:
    return type(kind.__name__, (_Followed, kind), {})


def follow(loader: Any, parent: Any = None, size: int = 1) -> Any:
    """Have a prepared loader keep its `position`. Any other is left as it is."""
    kind: Any = type(loader)
    if kind in (DataLoaderShard, DataLoaderDispatcher):
        # accelerate's loaders have a `__class__` property, which cannot be set.
        vars(object)["__class__"].__set__(loader, _followed_class(kind))
        loader.ranks_per_batch = size if parent is None else parent.ranks_per_batch
        groups.dispatch_to_groups(loader, loader.ranks_per_batch)
        loader.position, loader.parent = _beginning(loader) if parent is None else parent.position, parent
        loader.patch = hold(redirection)
        if size > 1 and _repeats(getattr(_batcher(loader), "sampler", None)):
            raise ValueError(
                "This trainer generates its samples on each rank, but under context_parallel= the ranks of a group "
                "must hold the same. Leave the option out."
            )
    return loader


def ranks_per_batch(loader: Any) -> int:
    return loader.ranks_per_batch if isinstance(loader, _Followed) else 1


def _processes(loader: Any) -> int:
    """Among how many the loader deals its samples out."""
    return int(PartialState().num_processes // ranks_per_batch(loader))


def is_followed(loader: Any) -> bool:
    return isinstance(loader, _Followed)


def skipping(loader: Any, batches: int) -> Any:
    """The loader without its first batches. After a load with another global batch, without the samples it has seen."""
    if not is_followed(loader):
        return stock_function()(loader, batches)
    saved, loader.saved = loader.saved, None
    if saved is not None:
        is_as_saved = saved.layout == loader.position.layout and not saved.skipped
        if batches == saved.batches or not (is_as_saved or saved.is_finished):
            return rest_of(loader, saved)
        if not is_as_saved:
            batches = 0
    rest, start = follow(stock_function()(loader, batches), loader), loader.start or _beginning(loader)
    # accelerate adds up the skips of a sampler, but of a stream it keeps only the last.
    before = 0 if isinstance(loader.dataset, IterableDataset) else start.batches
    rest.start = dataclasses.replace(start, batches=before + batches)
    return rest


def rest_of(loader: Any, saved: Position) -> Any:
    """A loader of what was left of that epoch, in the same order, but in the batches of `loader`."""
    now = _beginning(loader)
    start = dataclasses.replace(saved, is_finished=False)
    if saved.layout != now.layout:
        start.batch, start.chunk, start.repeats = now.layout
        start.skipped, start.batches = saved.seen, 0
    if start.skipped and not _can_skip_samples(loader):
        start.skipped, start.batches = 0, start.seen // now.batch
        warnings.warn(
            "This loader's order depends on its batches, its workers or the number of ranks, which have changed. It "
            "goes on after as many samples as before, but some may come twice in this epoch, and others not at all.",
            stacklevel=2,
        )
    loader.set_epoch(saved.epoch)
    rest = follow(stock_function()(loader, start.batches), loader)
    rest.start = start
    if _batcher(rest) is not None:
        owner = rest.batch_sampler
        while _is_wrapper(owner):  # Copies, so that `loader` keeps its own sampler.
            owner.batch_sampler = copy.copy(owner.batch_sampler)
            owner = owner.batch_sampler
        owner.sampler = _Replay(owner.sampler, start)
    elif start.skipped:
        dataset = copy.copy(rest.dataset) if isinstance(rest.dataset, IterableDatasetShard) else None
        if dataset is not None:
            dataset.dataset = _Remainder(dataset.dataset, start.skipped)
        # A `DataLoader` refuses to have its dataset set.
        vars(rest.base_dataloader)["dataset"] = _Remainder(rest.dataset, start.skipped) if dataset is None else dataset
    return rest


def _is_wrapper(batch_sampler: Any) -> bool:
    return isinstance(batch_sampler, (SkipBatchSampler, BatchSamplerShard))


def _batcher(loader: Any) -> Any:
    """The loader's innermost batch sampler, if that only cuts the order of its `sampler` into batches."""
    batcher = None if isinstance(loader.dataset, IterableDataset) else loader.batch_sampler
    while _is_wrapper(batcher):
        batcher = batcher.batch_sampler  # type: ignore[union-attr]
    return batcher if getattr(type(batcher), "__iter__", None) is BatchSampler.__iter__ else None


def _can_skip_samples(loader: Any) -> bool:
    if not isinstance(loader.dataset, IterableDataset):
        return _batcher(loader) is not None
    is_dealt_out = isinstance(loader, DataLoaderDispatcher) or isinstance(loader.dataset, IterableDatasetShard)
    return loader.num_workers <= 1 and (is_dealt_out or _processes(loader) == 1)


def _beginning(loader: Any) -> Position:
    owner, is_split = loader.batch_sampler, getattr(loader, "split_batches", False)
    while _is_wrapper(owner):
        owner, is_split = owner.batch_sampler, is_split or getattr(owner, "split_batches", False)
    size = getattr(owner, "batch_size", None) or 1
    position = Position(size if is_split else size * _processes(loader), epoch=loader.iteration)
    sampler: Any = getattr(_batcher(loader), "sampler", None)
    if _repeats(sampler):
        position.chunk, position.repeats = sampler.batch_size, sampler.mini_repeat_count * sampler.repeat_count
    else:
        position.group_size = getattr(sampler, "batch_size", None)
    return position


def _repeats(sampler: Any) -> bool:
    """Whether it is like TRL's `RepeatSampler`."""
    return all(hasattr(sampler, name) for name in ("batch_size", "mini_repeat_count", "repeat_count"))


@contextlib.contextmanager
def _noting_the_order(loader: Any) -> Iterator[None]:
    """Around the first batch, for which a sampler draws its order."""
    if (batcher := _batcher(loader)) is None or isinstance(batcher.sampler, _Replay):
        yield
        return
    batcher.sampler = (noting := _Noting(batcher.sampler, loader.position))
    try:
        yield
    finally:
        batcher.sampler = noting.sampler


class _Noting:
    def __init__(self, sampler: Any, position: Position) -> None:
        self.sampler, self.position = sampler, position

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        generator = getattr(self.sampler, "generator", None)
        own = generator if isinstance(generator, torch.Generator) else None
        self.position.has_generator = own is not None
        self.position.random_state = bytes((own or torch.default_generator).get_state().tolist()).hex()
        return iter(self.sampler)  # type: ignore[no-any-return]


class _Replay(_Noting):
    """The order that the position's epoch had, without its `skipped` samples."""

    def __len__(self) -> int:
        start = self.position
        if _repeats(self.sampler):
            return max(self.sampler.num_samples - start.skipped, 0) // start.chunk * start.chunk * start.repeats
        return max(len(self.sampler) - start.skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        if not _repeats(self.sampler):
            return self._order(batch_size=self.position.group_size)
        return self._repeated(list(self._order(batch_size=1, mini_repeat_count=1, repeat_count=1)))

    def _order(self, **settings: int | None) -> Iterator[Any]:
        start, sampler = self.position, copy.copy(self.sampler)
        vars(sampler).update({name: value for name, value in settings.items() if value and hasattr(sampler, name)})
        with torch.random.fork_rng([], enabled=start.random_state is not None):
            if start.random_state is not None:
                generator = torch.default_generator
                if start.has_generator:  # The sampler's own goes on from there, as it did in the run that saved.
                    generator = getattr(sampler, "generator", None) or torch.Generator()
                if hasattr(sampler, "generator"):
                    sampler.generator = generator if start.has_generator else None
                generator.set_state(
                    torch.tensor(list(bytes.fromhex(start.random_state)), dtype=torch.uint8, device="cpu")
                )
            order = iter(sampler)
            first = list(itertools.islice(order, 1))
        return itertools.islice(itertools.chain(first, order), start.skipped, None)

    def _repeated(self, prompts: list[int]) -> Iterator[int]:
        chunk = self.position.chunk
        for first in range(0, len(prompts) - chunk + 1, chunk):
            for _ in range(self.sampler.repeat_count):
                for prompt in prompts[first : first + chunk]:
                    yield from [prompt] * self.sampler.mini_repeat_count


class _Remainder(IterableDataset[Any]):
    def __init__(self, dataset: Any, skipped: int) -> None:
        self._dataset, self._skipped = dataset, skipped

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def __len__(self) -> int:
        """This raises `TypeError` if the dataset has none, which is how loaders find that out."""
        return max(len(self._dataset) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataset, self._skipped, None)
