"""`sharded.export`: the model for use elsewhere, written by rank zero."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharded.checkpoint.format import files, folders, host, manifest, values
from sharded.checkpoint.format.in_place import staging_for
from sharded.checkpoint.format.locations import Location, for_user
from sharded.checkpoint.format.manifest import Manifest
from sharded.checkpoint.format.tensorfile import Spec, TensorWriter, can_store
from sharded.checkpoint.state import huggingface
from sharded.checkpoint.state.models import LiveModel, chosen_names, shared_coordinator
from sharded.checkpoint.streaming.progress import Progress
from sharded.coordinator import RankZeroWork, default_coordinator
from sharded.errors import SaveError
from sharded.export import graphs, single_files
from sharded.export.streaming import windows_of
from sharded.functions import full
from sharded.layout import Selector, is_pretrained
from sharded.tensor.packed import is_part

FILE_NAMES = {"torch": "model.pt", "onnx": "model.onnx", "torchscript": "model.ts", "pt2": "model.pt2"}
"""Each format's file inside a folder."""

FORMATS = ("safetensors", *FILE_NAMES)

COMPUTED = "sharded_computed"
"""An attribute of a parameter that stands in for a weight: the function with which rank zero makes that."""


def export(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    format: str | Sequence[str] = "safetensors",
    dtype: torch.dtype | None = None,
    only: Selector | None = None,
    example_inputs: Any = None,
    build: Callable[[], nn.Module] | None = None,
    dynamic_shapes: Any = None,
    timeout: float | None = None,
) -> dict[str, Path | str]:
    """Write the model for use elsewhere, and return each format's path. Call it on all ranks, or on rank zero alone.

    Training is not affected. On a failure `SaveError` is raised, and nothing appears at `path`.

    Example:
        sharded.export("out/model", model, dtype=torch.bfloat16)

    Args:
        path: A folder for "safetensors" or for a list of formats. Otherwise the file.
        model: A wrapped or plain model.
        format: "safetensors", "torch", or one of the graph formats "onnx", "torchscript" and "pt2"; or a list.
        dtype: Floating-point tensors are cast to this, on the host.
        only: A selector, or "trainable": the weights and buffers to write.
        example_inputs: For graphs: a tensor, a tuple of arguments, or a dict of keyword arguments.
        build: For graphs: returns a new plain model to load the weights into. By default a weightless copy is used.
        dynamic_shapes: For "onnx" and "pt2": as in `torch.export.export`.
        timeout: For graphs: seconds that each stage of the subprocess may take. By default, the model's timeout.
    """
    target, place = folders.target_of(path)
    formats = list(dict.fromkeys([format] if isinstance(format, str) else format))
    _check_arguments(model, formats, dtype)
    shared = shared_coordinator([model])
    coordinator = shared or default_coordinator()
    traced = [name for name in formats if name in graphs.FORMATS]
    seconds = timeout or coordinator.timeout
    request = graphs.Request(traced, example_inputs, build, dynamic_shapes, dtype, only is not None, seconds)
    request.check()
    work = RankZeroWork(shared, "sharded.export", SaveError, f"Exporting {target}", "Nothing was written.")
    job = _Export(target, place, model, chosen_names(model, only), dtype, coordinator.size, work)
    is_folder = not isinstance(format, str) or format == "safetensors"
    paths = {
        name: for_user(target / FILE_NAMES[name] if is_folder and name in FILE_NAMES else target) for name in formats
    }
    # Rank zero exports a plain model without the other ranks, which may be waiting in a barrier.
    if shared is not None or coordinator.rank == 0:
        work.run(lambda: job.run(formats, request, is_folder))
    return paths


def _check_arguments(model: object, formats: list[str], dtype: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes one model, not a {type(model).__name__}. Export each to its own path.")
    if not formats or not set(formats) <= set(FORMATS):
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, or a list of them, not {formats}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and can_store(dtype)):
        raise TypeError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}.")


class _Export:
    """Rank zero's side of an export."""

    def __init__(
        self,
        path: Location,
        place: str,
        model: nn.Module,
        chosen: set[str] | None,
        dtype: torch.dtype | None,
        world_size: int,
        work: RankZeroWork,
    ) -> None:
        self._path, self._place, self._live, self._dtype = path, place, LiveModel(model), dtype
        self._names = self._live.select(chosen)
        self._world_size, self._work, self._keep_alive = world_size, work, work.keep_alive
        self._objects = {name: value for name, value in self._live.objects.items() if name in self._names}

    def run(self, formats: list[str], request: graphs.Request, is_folder: bool) -> None:
        if is_folder:
            folders.check_replaceable(self._path, manifest.EXPORT)
        else:
            single_files.check_replaceable(self._path)
        with contextlib.closing(staging_for(self._path)) as staging:
            staging.keep_alive = self._keep_alive  # type: ignore[method-assign]
            staging.set_outcome = self._set_outcome  # type: ignore[method-assign]
            self._write(staging, formats, request, is_folder)

    def _set_outcome(self, sentence: str) -> None:
        self._work.outcome = sentence

    def _write(self, staging: folders.Staging, formats: list[str], request: graphs.Request, is_folder: bool) -> None:
        tensors, tied = self._live.file_contents(self._names)
        specs = {name: Spec(self._type_of(tensor), tuple(tensor.shape)) for name, tensor in tensors.items()}
        outputs = {
            name: staging.folder / (FILE_NAMES[name] if is_folder else self._path.name)
            for name in formats
            if name in FILE_NAMES
        }
        objects = values.pack(self._objects, "model.state_dict()")
        weights = single_files.Weights(staging.scratch / "weights.safetensors", self._names, tied, objects)
        if request.formats:  # First, so that a model which cannot be sent to the subprocess fails at once.
            request.prepare(self._live.module, weights, outputs, staging.scratch)
        contents = Manifest(manifest.EXPORT, self._world_size, place=self._place)
        with contextlib.ExitStack() as stack:
            writers = []
            if "safetensors" in formats:
                writers.append(self._begin_folder(staging.folder, specs, tied, contents, stack))
            if outputs:
                writers.append(_SafetensorsWriter(staging.scratch, {weights.path.name: specs}, {}, stack))
            total = sum(spec.nbytes for spec in specs.values())
            with Progress(f"Exporting {self._path}", total, show=True, keep_alive=self._keep_alive) as progress:
                for name, tensor in tensors.items():
                    tensor = vars(tensor)[COMPUTED]() if COMPUTED in vars(tensor) else tensor
                    for writer in writers:
                        writer.write(name, tensor, self._keep_alive)
                    progress.advance(specs[name].nbytes)
            entries = [writer.finish() for writer in writers]
        if "safetensors" in formats:
            contents.files |= entries[0]
        if "torch" in formats:
            single_files.write_torch_file(weights, outputs["torch"], self._live.versions, self._keep_alive)
        if request.formats:
            graphs.run(staging.scratch, request.timeout, str(self._path), self._keep_alive)
        for name, file in outputs.items():
            single_files.sign(file, name)
        self._publish(staging, contents, is_folder)

    def _begin_folder(
        self,
        folder: Path,
        specs: dict[str, Spec],
        tied: dict[str, str],
        contents: Manifest,
        stack: contextlib.ExitStack,
    ) -> _SafetensorsWriter:
        module = self._live.module
        omitted = self._live.omitted(self._names)
        if self._objects:
            (folder / manifest.STATE_FILE).write_bytes(values.pack({"objects": {manifest.UNNAMED: self._objects}}))
        # Only the state file gets a checksum: people edit the configs of an export.
        contents.files |= files.record_small_files(folder)
        converter, stem = None, "model"
        if huggingface.is_from_diffusers(module) and not omitted:
            module.save_config(folder)  # type: ignore[operator]
            stem = "diffusion_pytorch_model"
        if is_pretrained(module) and not omitted:
            huggingface.write_configs(module, folder, self._dtype)
            converter = huggingface.SavePretrainedConverter(module, specs)
            specs, tied = converter.specs, {alias: name for alias, name in tied.items() if name in converter.specs}
        planned = files.split(stem, specs)
        files.write_index(folder, stem, planned)
        names = "transformers" if converter else "module"
        contents.models[manifest.UNNAMED] = files.model_entry(planned, tied, omitted, names)
        return _SafetensorsWriter(folder, planned, tied, stack, converter)

    def _publish(self, staging: folders.Staging, contents: Manifest, is_folder: bool) -> None:
        if not is_folder:
            single_files.check_replaceable(self._path)
            # A large ONNX model has a second file for its weights, which must be there first.
            for file in sorted(staging.folder.iterdir(), key=lambda file: file.name == self._path.name):
                staging.publish_file(file, file.name)
            return
        for file in staging.folder.iterdir():
            if file.name not in contents.files:
                folders.sync(file)
                contents.files[file.name] = {}
        staging.publish(contents)

    def _type_of(self, tensor: Tensor) -> torch.dtype:
        is_cast = tensor.is_floating_point() and not is_part(tensor)
        return self._dtype if self._dtype is not None and is_cast else tensor.dtype


class _SafetensorsWriter:
    """Writes tensors into their files, a window at a time."""

    def __init__(
        self,
        folder: Path,
        planned: dict[str, dict[str, Spec]],
        metadata: dict[str, str],
        stack: contextlib.ExitStack,
        converter: huggingface.SavePretrainedConverter | None = None,
    ) -> None:
        self._writers = {
            file: stack.enter_context(contextlib.closing(TensorWriter(folder / file, specs, metadata)))
            for file, specs in planned.items()
        }
        self._places = {name: (file, spec) for file, specs in planned.items() for name, spec in specs.items()}
        self._converter = converter
        self._buffers = host.new_buffer(), host.new_buffer()

    def write(self, name: str, tensor: Tensor, keep_alive: Callable[[], None]) -> None:
        names = self._converter.names_for(name, Spec.of(tensor)) if self._converter else [name]
        ready = dict.fromkeys(names or (), tensor)
        if self._converter and names is None:
            with torch.no_grad():
                ready = self._converter.convert(name, full(tensor).detach())
        for key, value in ready.items():
            file, spec = self._places[key]
            for piece in windows_of(value, spec.dtype, *self._buffers):
                self._writers[file].append(key, host.as_bytes(piece))
                keep_alive()

    def finish(self) -> dict[str, Any]:
        return {file: writer.finish() for file, writer in self._writers.items()}
