"""`sharded.save` and `sharded.latest`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from sharded import rng
from sharded.checkpoint import adapters, runs
from sharded.checkpoint import background as background_saves
from sharded.checkpoint.background import SaveFuture
from sharded.checkpoint.devices import compute_device
from sharded.checkpoint.format import files, folders, manifest, series, values
from sharded.checkpoint.format.in_place import staging_for
from sharded.checkpoint.format.locations import Location, for_user, location
from sharded.checkpoint.format.manifest import Manifest
from sharded.checkpoint.signals import refuse_in_a_handler
from sharded.checkpoint.state import huggingface
from sharded.checkpoint.state.models import LiveModel, Models, by_name, chosen_names, describe, shared_coordinator
from sharded.checkpoint.state.optimizers import LiveOptimizer, Optimizers
from sharded.checkpoint.streaming.channel import Channel
from sharded.checkpoint.streaming.progress import Progress
from sharded.checkpoint.streaming.writing import FilePlan, TensorToWrite, write_files
from sharded.coordinator import Coordinator, default_coordinator
from sharded.errors import LoadError, SaveError
from sharded.layout import Selector, is_pretrained
from sharded.tensor import Shard
from sharded.tensor.versions import digest_of

MAX_WRITERS = 128
"""A load holds all files open, and systems commonly allow 1024."""


def save(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers | None = None,
    extra: Any = None,
    *,
    per_rank: Any = None,
    only: Selector | Mapping[str, Selector] | None = None,
    background: bool = False,
    writers: int | Literal["all"] = 1,
    keep: int | None = None,
) -> SaveFuture | None:
    """Write a checkpoint folder that loads at any world size. Every rank calls this.

    A crash leaves the old checkpoint or the new one. An error on any rank raises `SaveError` on all.

    Example:
        sharded.save(f"run/step-{step}", model, optimizer, extra={"step": step}, keep=3)

    Args:
        path: The folder, or its URL. It may be new, empty, or an earlier checkpoint.
        model: A wrapped or plain model, or a dict of them.
        optimizer: An optimizer, or a dict of them.
        extra: Rank zero's plain values, such as the step and `scheduler.state_dict()`.
        per_rank: Each rank's own plain values, such as its position in the data.
        only: A selector, or "trainable": the weights and buffers to write. For a dict of models, one or a dict.
        background: Copy the shards to host memory, and return a future while a thread writes them.
        writers: How many ranks write files, or "all". More than one need a shared file system.
        keep: Afterwards, leave only this many of this run's checkpoints whose names differ only in numbers.
    """
    return start_save(path, model, optimizer, extra, per_rank, only, background, writers, keep)


def start_save(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers | None = None,
    extra: Any = None,
    per_rank: Any = None,
    only: Selector | Mapping[str, Selector] | None = None,
    background: bool = False,
    writers: int | Literal["all"] = 1,
    keep: int | None = None,
    in_place: bool = False,
) -> SaveFuture | None:
    """`save`. With `in_place`, others may add files to the folder while a background save is still writing it."""
    refuse_in_a_handler("sharded.save", SaveError)
    last_part = location(path).name
    modules = by_name(model, nn.Module, "model")
    optimizers = {} if optimizer is None else by_name(optimizer, Optimizer, "optimizer")
    if writers != "all" and not _is_count(writers):
        raise ValueError(f'writers must be "all" or a number from 1 up, not {writers!r}.')
    if keep is not None and not _is_count(keep):
        raise ValueError(f"keep must be None or a number from 1 up, not {keep!r}.")
    selectors = only if isinstance(only, Mapping) else dict.fromkeys(modules, only)
    if unknown := set(selectors) - set(modules):
        raise ValueError(f"only= has the key {unknown.pop()!r}, which names none of the models.")
    chosen = {name: chosen_names(module, selectors.get(name)) for name, module in modules.items()}

    coordinator = shared_coordinator(modules.values()) or default_coordinator()
    coordinator.together("sharded.save", last_part)
    background_saves.wait()
    count = min(coordinator.size, MAX_WRITERS, coordinator.size if writers == "all" else writers)
    job = _Save(coordinator, *folders.target_of(path), count, keep, in_place)
    try:
        job.collect(modules, chosen, optimizers, extra, per_rank, background)
    except BaseException:
        job.close()
        raise
    if background:
        return background_saves.start(lambda: job.write(in_background=True))
    job.write(in_background=False)
    return None


def latest(folder: str | os.PathLike[str]) -> Path | str | None:
    """The last sound checkpoint saved in `folder`, or None. Every rank calls this; only rank zero looks.

    A background save that is still running is waited for. A damaged checkpoint is skipped with a warning, but if there
    is no other, `LoadError` is raised. For a URL, the result is a string.

    Example:
        if path := sharded.latest("run"):
            sharded.load(path, model, optimizer)
    """
    refuse_in_a_handler("sharded.latest", LoadError)
    coordinator, place = default_coordinator(), location(folder)
    coordinator.together("sharded.latest")
    background_saves.wait()
    channel = Channel(coordinator, LoadError, f"Looking for checkpoints in {place}", "Nothing was loaded.")
    found = None
    with channel.step():
        if channel.rank == 0:
            found = series.newest(place)
    shared = _share(channel, found)
    return None if shared is None else for_user(shared)


def _share(channel: Channel, path: Location | None) -> Location | None:
    """Rank zero's."""
    text = os.fsdecode(channel.broadcast(os.fsencode("" if path is None else for_user(path))))
    return location(text) if text else None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


class _Save:
    """One rank's side of a save. After `collect`, it no longer looks at the models."""

    def __init__(
        self, coordinator: Coordinator, path: Location, place: str, writers: int, keep: int | None, in_place: bool
    ) -> None:
        self._coordinator, self._path, self._keep, self._in_place = coordinator, path, keep, in_place
        self._channel = Channel(coordinator, SaveError, f"Saving {path}", "No earlier checkpoint was changed.")
        # The ranks that write, and the bytes that each has been given so far.
        self._writers = {index * coordinator.size // writers: 0 for index in range(writers)}
        self._manifest = Manifest(manifest.CHECKPOINT, coordinator.size, keep=keep is not None, place=place)
        self._files: list[FilePlan] = []
        self._groups: dict[str, list[FilePlan]] = {}
        self._digests: dict[str, int] = {}  # Of the shards' values.
        self._staging: folders.Staging | None = None
        self._folder: Location = Path()

    def collect(
        self,
        modules: Mapping[str, nn.Module],
        chosen: Mapping[str, set[str] | None],
        optimizers: Mapping[str, Optimizer],
        extra: Any,
        per_rank: Any,
        background: bool,
    ) -> None:
        """Check everything, write the small files, and plan the large ones."""
        channel = self._channel
        state: dict[str, Any] = {"extra": extra, "objects": {}, "optimizers": {}}
        must_match = {"background": str(background), "writers": str(len(self._writers))}
        with channel.step():
            background_saves.raise_unnoticed_failure()
            models = {name: LiveModel(module) for name, module in modules.items()}
            self._manifest.runs = runs.runs_of([*(live.module for live in models.values()), *optimizers.values()])
            selected = {name: live.select(chosen[name]) for name, live in models.items()}
            for name, live in models.items():
                state["objects"][name] = {key: live.objects[key] for key in selected[name] if key in live.objects}
                self._add_model(name, live, selected[name], must_match)
            for name, optimizer in optimizers.items():
                state["optimizers"][name], tensors = LiveOptimizer(optimizer, models).collect()
                planned = self._add_files(files.optimizer_stem(name), tensors, {}, must_match)
                self._manifest.optimizers[name] = {"files": planned}
            # These results are dropped. Packing each value by itself lets an error name it as the caller knows it.
            for name, objects in state["objects"].items():
                values.pack(objects, f"{name or 'model'}.state_dict()")
            values.pack(extra if channel.rank == 0 else None, "extra")
            values.pack(per_rank, "per_rank")
        channel.check_same_on_all_ranks(must_match)
        self._refuse_mixed_values()
        self._use_replica_of_rank_zero()
        ranks = self._gather_ranks(models, selected, per_rank)
        with channel.step():
            if channel.rank == 0:
                state |= {"ranks": ranks, "plans": json.dumps(self._coordinator.dump_plans())}
                self._write_small_files(values.pack(state, "the state besides tensors"), models)
        self._share_folder()
        if background:
            with channel.step():
                self._files = [self._snapshot(file) for file in self._files]

    def write(self, *, in_background: bool) -> Path | str:
        """Stream the tensors, and publish the folder."""
        channel = self._channel
        try:
            total = sum(file.nbytes for file in self._files)
            with Progress(f"Saving {self._path}", total, show=channel.rank == 0, redraw=not in_background) as progress:
                written = write_files(channel, self._files, self._folder, progress)
            gathered = channel.gather(values.pack(written))
            with channel.step():
                if self._staging is not None:
                    for entries in gathered:
                        self._manifest.files |= values.unpack(entries)
                    self._staging.publish(self._manifest)
                    channel.outcome = "The checkpoint itself is complete."
                    if self._keep is not None:
                        self._staging.prune(self._manifest, self._keep)
                    self.close()
        finally:
            self.close()
        return for_user(self._path)

    def close(self) -> None:
        self._files, self._groups = [], {}  # A failed future keeps this object alive, but not the copied shards.
        if self._staging is not None:
            self._staging.close()
            self._staging = None

    def _add_model(self, name: str, live: LiveModel, names: list[str], must_match: dict[str, str]) -> None:
        tensors, tied = live.file_contents(names)
        kind_metadata = {manifest.KIND_KEY: manifest.CHECKPOINT} if name == manifest.UNNAMED else {}
        planned = self._add_files(files.model_stem(name), tensors, kind_metadata | tied, must_match)
        peft = adapters.describe(live.module)
        self._manifest.models[name] = files.model_entry(planned, tied, live.omitted(names), "module", peft)

    def _add_files(
        self, stem: str, tensors: Mapping[str, Tensor], metadata: dict[str, str], must_match: dict[str, str]
    ) -> list[str]:
        must_match |= {f"{name} (for {stem}.safetensors)": describe(tensor) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if isinstance(tensor, Shard):
                self._digests[f"{name} (for {stem}.safetensors)"] = digest_of(tensor)
        to_write = {name: TensorToWrite.of(tensor) for name, tensor in tensors.items()}
        specs = {name: tensor.spec for name, tensor in to_write.items()}
        self._groups[stem] = []
        for file, names in files.split(stem, specs, len(self._writers)).items():
            writer = min(self._writers, key=self._writers.__getitem__)
            self._groups[stem].append(FilePlan(file, {name: to_write[name] for name in names}, metadata, writer))
            self._writers[writer] += self._groups[stem][-1].nbytes
        self._files += self._groups[stem]
        return [file.name for file in self._groups[stem]]

    def _refuse_mixed_values(self) -> None:
        on_rank_zero = json.loads(self._channel.broadcast(json.dumps(self._digests).encode()))
        with self._channel.step():
            for name, digest in self._digests.items():
                if digest != on_rank_zero[name]:
                    raise SaveError(
                        f"{name} has another value on rank {self._channel.rank} than on rank 0, such as a copy from "
                        "another step. Each rank holds only some rows, so the file would mix both. Have all ranks copy "
                        "and edit it at the same steps: agree on the condition with sharded.all_reduce."
                    )

    def _use_replica_of_rank_zero(self) -> None:
        """Take each tensor's rows from the ranks of rank zero's replica, since every replica holds a full copy."""
        cut = [(file, name, item) for file in self._files for name, item in file.tensors.items() if item.is_cut]
        own = list(dict.fromkeys(item.tiling.holders for _, _, item in cut))
        on_rank_zero = dict(zip(own, values.unpack(self._channel.broadcast(values.pack(own))), strict=True))
        for file, name, item in cut:
            file.tensors[name] = item.with_holders(on_rank_zero[item.tiling.holders])

    def _gather_ranks(
        self, models: Mapping[str, LiveModel], selected: Mapping[str, list[str]], per_rank: Any
    ) -> list[dict[str, Any]]:
        """Each rank's own state, on rank zero. It includes the buffers that differ from rank zero's."""
        channel = self._channel
        own: dict[str, Any] = {"per_rank": per_rank, "entries": {}}
        digests: dict[tuple[str, str], str] = {}
        with channel.step():
            for name, live in models.items() if channel.size > 1 else ():
                digests |= {(name, key): digest for key, digest in live.per_rank_checksums(selected[name]).items()}
        on_rank_zero = values.unpack(channel.broadcast(values.pack(digests)))
        packed = b""
        with channel.step():
            for (name, key), digest in digests.items():
                if digest != on_rank_zero.get((name, key)):
                    own["entries"][name, key] = models[name].entry(key)
            packed = values.pack(own | {"rng": rng.capture(compute_device(models.values()))}, "this rank's own state")
        return [values.unpack(data) for data in channel.gather(packed)]

    def _write_small_files(self, state: bytes, models: Mapping[str, LiveModel]) -> None:
        folders.check_replaceable(self._path, manifest.CHECKPOINT)
        self._staging = staging_for(self._path, self._in_place)
        self._staging.keep_alive = self._channel.keep_alive  # type: ignore[method-assign]
        self._staging.set_outcome = self._channel.set_outcome  # type: ignore[method-assign]
        folder = self._staging.folder
        (folder / manifest.STATE_FILE).write_bytes(state)
        for name, live in models.items():
            (folder / name).mkdir(exist_ok=True)
            # With weights left out, a config would let from_pretrained fill them with random values.
            if is_pretrained(live.module) and not self._manifest.models[name]["omitted"]:
                huggingface.write_configs(live.module, folder / name)
            elif huggingface.is_from_diffusers(live.module) and not self._manifest.models[name]["omitted"]:
                live.module.save_config(folder / name)  # type: ignore[operator]
        for stem, group in self._groups.items():
            files.write_index(folder, stem, {file.name: file.specs for file in group})
        self._manifest.files = files.record_small_files(folder)
        self._folder = self._staging.begin(self._manifest, [file.name for file in self._files])

    def _share_folder(self) -> None:
        """Tell all ranks the staging folder, and check that each writer can see it."""
        channel = self._channel
        self._folder = _share(channel, self._folder) or self._folder
        if len(self._writers) > 1:
            with channel.step():
                if channel.rank in self._writers and not self._folder.is_dir():
                    raise SaveError(
                        f"Rank {channel.rank} cannot see {self._folder}, which rank 0 has just made. Several writers "
                        "need a shared file system or a store: save to one, or use writers=1."
                    )

    def _snapshot(self, file: FilePlan) -> FilePlan:
        return replace(file, tensors={name: item.snapshot(self._channel.rank) for name, item in file.tensors.items()})
