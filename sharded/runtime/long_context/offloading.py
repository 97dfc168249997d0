"""`offload_activations=True`: what a forward saves waits in host memory.

Note [Activations in flight]
    Copies run on a stream of their own, which first waits for the compute stream. Every tensor on the device is
    allocated on the compute stream, and is held until that stream has waited for its copy. So the host never waits, and
    no memory is handed over with `record_stream`, under which it would pile up while the host runs ahead.

    The window is the size of the largest tensor that the forward has saved. In each direction, copies of less than two
    windows are in flight.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from sharded import torch_internals
from sharded.comm import Stopwatch
from sharded.layout import has_forward
from sharded.runtime import saved
from sharded.runtime.host_memory import HOST_MEMORY
from sharded.runtime.model import Model
from sharded.runtime.table import table_of
from sharded.runtime.unit import MARK
from sharded.torch_internals import version_of

MIN_BYTES = 1024  # Smaller tensors stay on the device.
_ALIGNMENT = 256  # A tensor comes back as well aligned as it was, which kernels may rely on.
_PLAIN = Tensor, torch_internals.FakeTensor


def install(root: nn.Module) -> None:
    """On the model, and on each part of it that calls units, since a trainer may call only the model's body."""
    for module in root.modules():
        inside = [table_of(inner) for inner in module.modules() if inner is not module]
        if module is root or (has_forward(module) and any(table is not None and table.units for table in inside)):
            module.register_forward_pre_hook(_before_call)


def uninstall(module: nn.Module) -> None:
    """From this one module."""
    torch_internals.remove_call_hooks(module, __name__)


@torch_internals.never_compiled
def _before_call(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_begin)(module)
    else:
        _begin(module)


def _begin(module: nn.Module) -> None:
    """Become the hooks to which the library's own pass all that is not a weight, unless there are others already."""
    table, hooks = table_of(module), torch_internals.saved_tensor_hooks(False)
    if table is None or hooks is None or not saved.are_ours(hooks) or vars(hooks[0])["outer"] is not None:
        return
    model: Model = table.model
    if not torch.is_grad_enabled() or not model.forward.calls or model.forward.calls[-1].module is not module:
        return
    if model.placement.device_type == "cpu" and not model.coordinator.world.simulated:
        return  # They are in host memory as it is.
    offloading = Offloading(model.placement.device, [*module.buffers()], model.coordinator.step_log.stopwatch)
    context = contextlib.ExitStack()
    context.callback(offloading.end_forward)
    context.enter_context(saved.SavingHooks(vars(hooks[0])["record"], (offloading.pack, offloading.unpack)))
    model.forward.calls[-1].contexts.append(context)


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class _Copy:
    """A copy in flight, and the tensor on the device that it reads or fills. A simulated run has no streams."""

    def __init__(self, on_device: Tensor, blocks: list[Tensor], is_upload: bool) -> None:
        self.tensor, self._event = on_device, None
        stream = None if on_device.is_cpu else _copy_stream(on_device.device)
        if stream is not None:
            self._owner = torch.accelerator.current_stream(stream.device)
            stream.wait_stream(self._owner)
        with stream or contextlib.nullcontext():
            for part, block in zip(on_device.split([len(block) for block in blocks]), blocks, strict=True):
                target, source = (part, block) if is_upload else (block, part)
                target.copy_(source, non_blocking=True)
        self._event = None if stream is None else stream.record_event()

    def for_current_stream(self) -> Tensor:
        """The tensor that an upload has filled."""
        if self._event is not None:
            current = torch.accelerator.current_stream(self.tensor.device)
            current.wait_event(self._event)
            if current != self._owner:
                self.tensor.record_stream(current)
        return self.tensor

    def wait_on(self, stream: torch.Stream | None) -> None:
        if self._event is not None and stream is not None:
            stream.wait_event(self._event)

    def __del__(self) -> None:
        """Before the tensor's memory can be used again."""
        if self._event is not None:
            self._owner.wait_event(self._event)


class _Span:
    """A range of a storage's bytes in host memory. All saved views of that range share it."""

    def __init__(self, storage: Any, blocks: list[Tensor]) -> None:
        self.storage, self.blocks, self.size = weakref.ref(storage), blocks, sum(map(len, blocks))
        self.views: weakref.WeakSet[_View] = weakref.WeakSet()
        self.upload: _Copy | None = None
        self.awaited: set[int] = set()  # The positions of the views that have yet to be unpacked from that upload.


class _View:
    """What autograd keeps in the place of a tensor."""

    def __init__(self, tensor: Tensor, span: _Span | None, start: int, position: int) -> None:
        self.span, self.position, self.version = span, position, version_of(tensor)
        self.tensor, self.shape = tensor.detach(), tensor.shape
        if span is not None:
            self.geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - start // tensor.element_size()
            self.tensor.data = tensor.new_empty(0)  # It still shares the count of the original's edits.
            span.views.add(self)


class Offloading:
    """The saved tensors of one forward. Only its graph holds it. See Note [Activations in flight]."""

    def __init__(self, device: torch.device, buffers: list[Tensor], stopwatch: Stopwatch | None) -> None:
        self._device, self._window, self._stopwatch = device, 0, stopwatch
        self._home = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        self._buffers = {id(one.untyped_storage()) for one in buffers if one.layout is torch.strided}
        self._spans: weakref.WeakValueDictionary[tuple[int, ...], _Span] = weakref.WeakValueDictionary()
        self._order: list[weakref.ref[_Span]] = []  # For each view, in the order of saving.
        self._downloads: deque[_Copy] = deque()
        self._next: int | None = None  # In a backward: all from this position on have been asked for.

    def pack(self, tensor: Tensor) -> _View:
        if not self._is_activation(tensor):
            return _View(tensor, None, 0, 0)
        storage, (start, stop) = tensor.untyped_storage(), _range_of(tensor)
        key = id(storage), start, stop, version_of(tensor)
        span = self._spans.get(key)
        if span is None or span.storage() is not storage:  # An id is used again once its storage has been freed.
            span = self._spans[key] = _Span(storage, self._download(tensor, start, stop))
        self._order.append(weakref.ref(span))
        return _View(tensor, span, start, len(self._order) - 1)

    def _is_activation(self, tensor: Tensor) -> bool:
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
            return False
        if tensor.device != self._device or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            return False
        storage = tensor.untyped_storage()
        is_weight = hasattr(storage, MARK) or isinstance(torch_internals.base_of(tensor), nn.Parameter)
        return not is_weight and id(storage) not in self._buffers and min(tensor.nbytes, storage.nbytes()) >= MIN_BYTES

    def _download(self, tensor: Tensor, start: int, stop: int) -> list[Tensor]:
        self._window = max(self._window, stop - start)
        while sum(len(copy.tensor) for copy in self._downloads) > self._window:
            self._wait_for_a_download()
        blocks = HOST_MEMORY.allocate(stop - start)
        size = tensor.element_size()
        flat = tensor.detach().as_strided([(stop - start) // size], [1], start // size)
        self._downloads.append(_Copy(flat.view(torch.uint8), blocks, is_upload=False))
        return blocks

    def end_forward(self) -> None:
        while self._downloads:
            self._wait_for_a_download()

    def _wait_for_a_download(self) -> None:
        with self._timed():
            self._downloads.popleft().wait_on(self._home)

    def _timed(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._stopwatch is None else self._stopwatch.waiting("offload")

    def unpack(self, view: _View) -> Tensor:
        if version_of(view.tensor) != view.version:
            raise saved.edited(view.tensor.dtype, view.shape, version_of(view.tensor), view.version)
        if (span := view.span) is None:
            return view.tensor
        upload = self._upload(span)
        with self._timed():
            flat = upload.for_current_stream()
        span.awaited.discard(view.position)
        if not span.awaited or not torch_internals.in_backward():
            span.upload = None
        if torch_internals.in_backward():
            self._upload_ahead_of(view.position)
        return flat.view(view.tensor.dtype).as_strided(*view.geometry)

    def _upload(self, span: _Span) -> _Copy:
        if span.upload is None:
            on_device = torch.empty(span.size, dtype=torch.uint8, device=self._device)
            span.upload = _Copy(on_device, span.blocks, is_upload=True)
            span.awaited = {view.position for view in span.views}
        return span.upload

    def _upload_ahead_of(self, position: int) -> None:
        """A backward needs the tensors in about the reverse of the order in which they were saved."""
        if self._next is None:
            torch_internals.after_backward(self._end_backward)
        self._next = position if self._next is None else min(self._next, position)
        asked_for = {span for reference in self._order[self._next : position] if (span := reference()) is not None}
        ahead = sum(span.size for span in asked_for if span.upload is not None)
        while self._next > 0 and ahead < self._window:
            self._next -= 1
            if (span := self._order[self._next]()) is not None and span.upload is None:
                self._upload(span)
                ahead += span.size

    def _end_backward(self) -> None:
        """Let go of what the backward has not used, since its graph may be kept."""
        self._next = None
        for span in list(self._spans.values()):
            span.upload = None


def _range_of(tensor: Tensor) -> tuple[int, int]:
    """The bytes to copy. Views that reach over most of a storage, as a fused projection makes, share all of it."""
    size, total = tensor.element_size(), tensor.untyped_storage().nbytes()
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * size
    stop = start + (last + 1) * size
    if not tensor.is_contiguous() and 2 * (stop - start) > total:
        return 0, total - total % size
    return start - start % _ALIGNMENT, stop
