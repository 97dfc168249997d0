"""A forward that edits its gathered weights: the edit is written back, and the ranks check that they made the same.

Note [Telling an edit from a read]
    Torch counts most edits of a whole, and a `Weight` notes the aliases that its `.data` gives. For all other ways, the
    storage is marked copy-on-write, and loses the mark when anything asks to write to it. A custom kernel does that
    merely by taking a `data_ptr()`. When a weight has lost its mark in this way, its next use is held against a copy,
    which gives the same answer on all ranks. If nothing changed, its pointer is trusted from then on. Every hundredth
    use is held against a copy again, and a kernel that has begun to write raises.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sharded.coordinator import Coordinator
from sharded.errors import ShardedError
from sharded.isolation import Isolated
from sharded.layout import as_bytes
from sharded.runtime.node_cache import NodeCache
from sharded.runtime.unit import Unit, Whole
from sharded.runtime.weights import POINTER_NOTE, Weight, take_aliases
from sharded.schedule import Report
from sharded.tensor import ShardedParameter, Versions
from sharded.torch_internals import is_unwritten, version_of, watch_for_writes

RECHECK_EVERY = 100


@dataclass
class _PointerNote:
    """On the storage of a whole whose parameter has had its pointer taken."""

    before: Tensor | None  # A copy, if this use is to be checked.


class Edits:
    def __init__(self, coordinator: Coordinator, versions: Versions, node_cache: NodeCache | None) -> None:
        self._coordinator, self._versions, self._node_cache = coordinator, versions, node_cache
        self._reads: dict[int, int] = {}  # For each parameter whose pointer is taken: the uses that only read it.
        self._written: set[int] = set()  # Parameters that a check has found written through their pointer.

    def watch(self, whole: Whole) -> None:
        """Before the model's code first gets these tensors."""
        whole.versions = list(map(version_of, whole.tensors))
        for at in _copies(whole):
            if self._reads:
                self._leave_note(whole, at)
            watch_for_writes(whole.tensors[at])

    def _leave_note(self, whole: Whole, at: int) -> None:
        reads, tensor, note = self._reads.get(whole.unit.members[at]), whole.tensors[at], None
        if reads is not None:
            with Isolated():
                note = _PointerNote(None if reads % RECHECK_EVERY else tensor.clone())
        setattr(tensor.untyped_storage(), POINTER_NOTE, note)

    def write_back(self, whole: Whole, used: list[Tensor]) -> bool:
        """`used` is what the model's code got. Returns whether one of those now has other memory than its whole."""
        if not whole.tensors or type(used[0]) not in (Tensor, Weight) or all(map(is_unwritten, used)):
            return False
        with Isolated():
            are_replaced = [self._write_back(whole, at, one) for at, one in enumerate(used) if not is_unwritten(one)]
        return any(are_replaced)

    def _write_back(self, whole: Whole, at: int, used: Tensor) -> bool:
        param, index, storage = whole.unit.params[at], whole.unit.members[at], used.untyped_storage()
        if at in whole.unit.extended:  # It is not the weight, but what its class has made of it.
            return False
        if tuple(used.shape) != param.spec.cut.shape:
            raise ShardedError(f"The forward changed the shape of {param.spec.name}. Pass that parameter in ignore=.")
        if storage is param.local.untyped_storage() or not param.spec.cut.numel:
            return False  # In a world of one, the whole is the shard.
        is_replaced, version = storage is not whole.tensors[at].untyped_storage(), version_of(whole.tensors[at])
        is_counted, whole.versions[at] = is_replaced or version != whole.versions[at], version
        aliases = take_aliases(used)
        is_seen = is_counted or any(map(version_of, aliases))
        if is_seen or not self._was_only_read(param, index, used, was_aliased=bool(aliases)):
            # Comparing makes the host wait for a GPU. bitsandbytes' layers convert their bias in every forward.
            compares = used.is_cpu or (is_seen and used.dtype is whole.unit.compute_types[at])
            has_changed = _copy_rows(param, Tensor.detach(used), compares)
            if self._node_cache is not None:
                self._node_cache.follow_edit(index, Tensor.detach(used))
            if compares:
                fingerprint = _fingerprint(used)
                self._coordinator.note(("edit", whole.unit.model, index, fingerprint, is_counted or has_changed))
                if is_counted and self._coordinator.schedule.open is None:
                    self._versions.note_edit_in_forward(fingerprint)
        if not is_replaced:
            self._leave_note(whole, at)
            watch_for_writes(whole.tensors[at])
        return is_replaced

    def _was_only_read(self, param: ShardedParameter, index: int, used: Tensor, was_aliased: bool) -> bool:
        note = getattr(used.untyped_storage(), POINTER_NOTE, None)
        if index in self._written:
            return False
        if note is None or was_aliased:
            self._reads.setdefault(index, 0)
            return False
        if note.before is None or torch.equal(as_bytes(note.before), as_bytes(Tensor.detach(used))):
            self._reads[index] += 1
            return True
        self._written.add(index)
        if self._reads.pop(index):
            raise ShardedError(
                f"A kernel has begun to write to {param.spec.name} through its pointer, which at first it only read, "
                "so some of its writes may be lost. Call torch.autograd.graph.increment_version on the weight after "
                "each such write, or pass the parameter in ignore=."
            )
        return False

    def check(self, merged: Report, model: int, params: list[ShardedParameter]) -> None:
        """Each rank kept only its own rows of an edit, so all must have made the same."""
        reports = [(*one[2:], ranks) for one, ranks in merged.items() if one[:2] == ("edit", model)]
        makers: dict[tuple[int, int], int] = {}
        for index, fingerprint, _, ranks in reports:
            makers[index, fingerprint] = makers.get((index, fingerprint), 0) | ranks
        edited = {index for index, _, changed, _ in reports if changed}
        for (index, _), ranks in sorted(makers.items()):
            if index in edited and ranks != self._coordinator.schedule.all_ranks:
                raise ShardedError(
                    f"The forward edits {params[index].spec.name} in place, and not in the same way on all ranks (as "
                    "nn.Embedding's max_norm does), so the ranks no longer share one model. Make the edit after "
                    "optimizer.step() on every rank, or pass the parameter in ignore=."
                )


def _copies(whole: Whole) -> list[int]:
    """The positions of the tensors that have memory of their own, where an edit would be lost."""
    unit: Unit = whole.unit
    found = [at for at, tensor in enumerate(whole.tensors) if type(tensor) is Tensor and unit.params[at].spec.cut.numel]
    if unit.params[0].spec.placement.size > 1:
        return found
    return [at for at in found if whole.tensors[at].untyped_storage() is not unit.params[at].local.untyped_storage()]


def _copy_rows(param: ShardedParameter, edited: Tensor, compares: bool) -> bool:
    """Returns whether this rank's rows may have changed."""
    rows = param.spec.cut.take(edited, param.spec.placement.rank).to(param.local.device)
    before = param.local.to(edited.dtype)
    if compares and torch.equal(rows, before):
        return False
    # What the forward left alone keeps the shard's precision.
    param.local.copy_(torch.where(rows == before, param.local, rows.to(param.local.dtype)))
    return True


def _fingerprint(tensor: Tensor) -> int:
    return int(as_bytes(Tensor.detach(tensor)).view(torch.int32 if tensor.element_size() >= 4 else torch.uint8).sum())
