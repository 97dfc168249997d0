"""`sharded.load`: match, verify, and only then change the model."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sharded import rng, trees
from sharded.checkpoint import background, runs
from sharded.checkpoint.devices import compute_device
from sharded.checkpoint.format import host, values
from sharded.checkpoint.format.locations import Location, Url, location
from sharded.checkpoint.format.tensorfile import checksum
from sharded.checkpoint.format.values import Ref
from sharded.checkpoint.signals import refuse_in_a_handler
from sharded.checkpoint.sources import open_path
from sharded.checkpoint.sources.stored import Contents, StoredTensor
from sharded.checkpoint.state.matching import Rename, match_model, pair_parts
from sharded.checkpoint.state.models import LiveModel, Models, by_name, local_of, shared_coordinator
from sharded.checkpoint.state.optimizers import Key, LiveOptimizer, Optimizers, label
from sharded.checkpoint.streaming import fetching, reading
from sharded.checkpoint.streaming.channel import Channel
from sharded.checkpoint.streaming.progress import Progress
from sharded.coordinator import Coordinator, default_coordinator
from sharded.errors import LoadError
from sharded.tensor import Shard, writing


@dataclass(frozen=True)
class Loaded:
    """What a checkpoint holds besides the model and the optimizer. It is the same on every rank.

    Example:
        loaded = sharded.load("run/step-100", model, strict=False)
        print(loaded.extra["step"], loaded.missing, loaded.unexpected)
    """

    extra: Any
    """Rank zero's `extra`. For a file made elsewhere, a dict of its other top-level entries, or None."""
    per_rank: list[Any]
    """The `per_rank` of every rank that saved, in rank order."""
    world_size: int | None
    """How many ranks saved it, or None for a file made elsewhere."""
    missing: list[str] = field(default_factory=list)
    """With `strict=False`: the model's entries that the file lacks."""
    unexpected: list[str] = field(default_factory=list)
    """With `strict=False`: the file's entries that the model lacks."""
    names: list[str] = field(default_factory=list, repr=False)
    """The model's entries that were loaded, tied names included."""


def load(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers | None = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    readers: Literal[1, "all"] = 1,
    weights: bool = True,
) -> Loaded:
    """Load a checkpoint, an export, or weights made elsewhere, in place. Every rank calls this.

    Names, shapes and checksums are checked first: a `LoadError`, raised on all ranks, leaves everything unchanged.
    With an optimizer, and at the world size that saved, each rank's random number generators are restored too.

    Example:
        step = sharded.load("run/step-100", model, optimizer).extra["step"]

    Args:
        path: Our folder, a Hugging Face or `torch.distributed.checkpoint` folder, or a safetensors or torch file.
            It may be a URL.
        model: A wrapped or plain model, or a dict of them.
        optimizer: An optimizer, or a dict of them.
        strict: If false, load what fits by name and report the rest. A wrong shape is always an error.
        rename: Takes the file's names to the model's: a function, or a dict of names or dotted prefixes. None drops.
        readers: 1: only rank zero touches the disk. "all": each rank reads its own rows from a shared file system.
        weights: If false, do only what a load without the optimizer has left undone. The weights are not read.
    """
    return load_if(lambda missing: None, path, model, optimizer, strict, rename, readers, weights)


def load_if(
    accept: Callable[[list[str]], None],
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    readers: Literal[1, "all"] = 1,
    weights: bool = True,
) -> Loaded:
    """`load`. Before anything is changed, `accept` is given the entries that the file lacks, and may raise."""
    refuse_in_a_handler("sharded.load", LoadError)
    source = location(path)
    modules = by_name(model, nn.Module, "model")
    optimizers = {} if optimizer is None else by_name(optimizer, Optimizer, "optimizer")
    if readers not in (1, "all"):
        raise ValueError(f'readers must be 1 or "all", not {readers!r}.')
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename must be a dict or a function of the file's name, not a {type(rename).__name__}.")
    coordinator = shared_coordinator(modules.values()) or default_coordinator()
    coordinator.together("sharded.load", source.name)
    background.wait()
    with contextlib.ExitStack() as stack, torch.no_grad():
        job = _Load(coordinator, source, modules, optimizers, readers == "all" or coordinator.size == 1, weights)
        job.check(stack, strict, rename, accept)
        return job.apply()


class _Load:
    """One rank's side of a load.

    `_plan` says what is loaded where, with a `Ref` in place of each stored tensor. A `Ref`'s name is that tensor's
    index in `_sources`, which is filled only on the ranks that read files.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        path: Location,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
        all_read: bool,
        with_weights: bool,
    ) -> None:
        self._coordinator, self._path, self._all_read, self._with_weights = coordinator, path, all_read, with_weights
        self._channel = Channel(coordinator, LoadError, f"Loading {path}", "Nothing was loaded.")
        self._is_remote = isinstance(path, Url)
        self._sources: list[StoredTensor] = []
        self._plan: dict[str, Any] = {}
        must_match = {"readers": "all" if all_read else "1", "weights": str(with_weights)}
        must_match["the path"] = "a URL" if self._is_remote else "local"
        with self._channel.step():
            self._models = {name: LiveModel(module) for name, module in modules.items()}
            self._optimizers = {name: LiveOptimizer(item, self._models) for name, item in optimizers.items()}
            for name, live in self._models.items():
                must_match |= {label((name, key)): text for key, text in live.fingerprint().items()}
            for item in self._optimizers.values():
                must_match |= item.fingerprint()
        self._channel.check_same_on_all_ranks(must_match)

    def check(
        self, stack: contextlib.ExitStack, strict: bool, rename: Rename | None, accept: Callable[[list[str]], None]
    ) -> None:
        """Match the files with the models, and give every rank the plan. On a disk, verify all that will be read."""
        channel = self._channel
        packed = b""
        with channel.step():
            if self._all_read or channel.rank == 0:
                contents = open_path(self._path, stack, self._models, channel.keep_alive)
                plan = trees.map_leaves(self._match(contents, strict, rename), StoredTensor, self._add_source)
                packed = values.pack(plan, f"the state in {self._path}")
        if self._all_read:
            channel.check_same_on_all_ranks({f"the content of {self._path.name}": checksum(packed)})
        else:
            packed = channel.broadcast(packed)
        with channel.step():
            self._plan = values.unpack(packed)
            accept(self._plan["result"]["missing"])
            mine = self._sources[channel.rank :: channel.size] if self._all_read else self._sources
            mine = [] if self._is_remote else mine
            with self._progress("Checking", mine, channel.keep_alive) as progress:
                for source in mine:
                    source.verify(progress.advance)

    def apply(self) -> Loaded:
        channel, plan = self._channel, self._plan
        targets: dict[str, Tensor] = {}
        # Optimizer state that is allocated in inference mode could not be updated by later steps.
        with channel.step(), torch.inference_mode(False):
            for_hooks = {name: self._add_model_targets(name, targets) for name in plan["models"]}
            states = {name: self._optimizers[name].allocate(item, targets) for name, item in plan["optimizers"].items()}
        refs = trees.leaves(plan, Ref)
        tensors = [targets[ref.name] for ref in refs]
        weights = [tensor for name in plan["models"] for tensor in self._models[name].tensors.values()]
        fetched = self._fetch(refs, tensors) if self._is_remote else None
        with writing([tensor for tensor in weights if isinstance(tensor, Shard)], replaces=True):
            channel.outcome = "This happened after all checks had passed, so the model is partly loaded. Load it again."
            if fetched is None:
                self._stream(refs, tensors)
            else:
                self._take_over(fetched, tensors)
        for name in plan["models"]:
            runs.note_load(self._models[name].module, plan["runs"])
        with channel.step():
            for name, entries in for_hooks.items():
                self._models[name].load_through_hooks(entries)
            for name, state in states.items():
                self._optimizers[name].install(plan["optimizers"][name], state)
            if states and len(plan["ranks"]) == channel.size:
                self._resume_rank(plan["ranks"][channel.rank])
        return Loaded(per_rank=[rank["per_rank"] for rank in plan["ranks"]], **plan["result"])

    def _match(self, contents: Contents, strict: bool, rename: Rename | None) -> dict[str, Any]:
        where = str(self._path)
        result: dict[str, Any] = {"extra": contents.extra, "world_size": contents.world_size}
        result |= {"missing": [], "unexpected": [], "names": []}
        models, optimizers = {}, {}
        renamed: dict[Key, Key] = {}
        weights: dict[Key, StoredTensor] = {}
        if contents.models:
            pairs = pair_parts(self._models, contents.models, "model", where, strict)
        elif contents.optimizers and self._optimizers:
            pairs = {}  # Scripts often keep the optimizer in a file of its own.
        else:
            raise LoadError(f"{where} holds no weights. Pass the file or the folder that the model was saved to.")
        for name, saved_name in pairs.items():
            live, title = self._models[name], f"{where} ({name})" if name else where
            match = match_model(contents.models[saved_name], live, rename, title, strict and self._with_weights)
            renamed |= {(saved_name, old): (name, new) for old, new in match.renamed.items()}
            weights |= {(name, key): stored for key, stored in match.tensors.items()}
            # The weights had to be matched even so, since optimizer state is keyed by their names.
            if not self._with_weights:
                continue
            models[name] = {"tensors": match.tensors, "objects": match.objects}
            loaded = [key for group in live.tie_groups(live.names) if group[0] in match.tensors for key in group]
            for kind, keys in ("missing", match.missing), ("unexpected", match.unexpected), ("names", loaded):
                result[kind] += [label((name, key)) for key in keys]
        for name, saved_name in pair_parts(self._optimizers, contents.optimizers, "optimizer", where, strict).items():
            optimizers[name] = self._optimizers[name].match(
                contents.optimizers[saved_name], renamed, weights, where, strict
            )
        ranks = [_renamed_entries(rank, renamed) for rank in contents.ranks]
        plan = {"models": models, "optimizers": optimizers, "ranks": ranks, "plans": contents.plans}
        return plan | {"runs": contents.runs, "result": result}

    def _add_source(self, stored: StoredTensor, _: str) -> Ref:
        self._sources.append(stored)
        return Ref(str(len(self._sources) - 1), stored.spec)

    def _add_model_targets(self, name: str, targets: dict[str, Tensor]) -> dict[str, Any]:
        """Add to `targets` the tensor that each `Ref` of the model is read into.

        Returns the entries that are no parameters or buffers, which must go through the module's `load_state_dict`.
        """
        live, matched = self._models[name], self._plan["models"][name]
        for_hooks = dict(matched["objects"])
        for key, ref in matched["tensors"].items():
            if live.is_parameter_or_buffer(key):
                targets[ref.name] = live.tensors[key]
            else:
                targets[ref.name] = for_hooks[key] = torch.empty(ref.spec.shape, dtype=ref.spec.dtype, device="cpu")
        return for_hooks

    def _stream(self, refs: list[Ref], targets: list[Tensor]) -> None:
        with self._progress("Loading", self._sources) as progress:
            if self._all_read:
                with self._channel.step():
                    reading.read_own_rows(self._channel, self._sources, targets, progress)
            else:
                reading.read_and_scatter(self._channel, self._sources or refs, targets, progress)

    def _fetch(self, refs: list[Ref], targets: list[Tensor]) -> list[Tensor]:
        channel = self._channel
        with self._progress("Fetching", self._sources) as progress:
            return fetching.fetch(
                channel, self._sources or refs, targets, channel.size if self._all_read else 1, progress
            )

    def _take_over(self, fetched: list[Tensor], targets: list[Tensor]) -> None:
        with self._channel.step():
            for target in reversed(targets):
                host.copy_in(local := local_of(target), 0, fetched.pop())
                torch.autograd.graph.increment_version(local)

    def _resume_rank(self, own: dict[str, Any]) -> None:
        """Restore what only an exact continuation needs: this rank's buffers, the plans, and the generators."""
        for (name, key), value in own["entries"].items():
            live = self._models[name]
            if live.is_parameter_or_buffer(key):
                host.copy_in(local_of(live.tensors[key]), 0, value.to(live.tensors[key].dtype).view(-1))
            elif key in live.objects:
                live.load_through_hooks({key: value})
        # The saved plans only spare the first step some meetings, so plans in another release's format are ignored.
        with contextlib.suppress(TypeError, ValueError):
            self._coordinator.load_plans(json.loads(self._plan["plans"]))
        rng.restore(own["rng"], compute_device(self._models.values()))

    def _progress(self, verb: str, sources: list[StoredTensor], keep_alive: Any = lambda: None) -> Progress:
        total = sum(source.spec.nbytes for source in sources)
        return Progress(f"{verb} {self._path}", total, show=self._channel.rank == 0, keep_alive=keep_alive)


def _renamed_entries(rank: dict[str, Any], renamed: Mapping[Key, Key]) -> dict[str, Any]:
    return rank | {"entries": {renamed[key]: value for key, value in rank["entries"].items() if key in renamed}}
