"""A forward that edits its gathered weights: the edit is written back, and the ranks check that they made the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.errors import ShardedError
from sharded.runtime.binding import Binding
from sharded.runtime.unit import Unit
from sharded.schedule import Ballot

if TYPE_CHECKING:
    from sharded.runtime.model import Model


def write_back(unit: Unit, binding: Binding) -> None:
    whole, tensors = binding.whole, binding.plain
    if not whole.tensors:
        return
    suspects = [at for at in whole.copies if not torch_internals.is_unwritten(tensors[at])]
    suspects += [
        at for at in whole.aliases if tensors[at].untyped_storage() is not unit.params[at].local.untyped_storage()
    ]
    if suspects:
        with torch_internals.Offstage():
            replaced = [_write_back_one(unit, binding, at) for at in suspects]
        if any(replaced):
            unit.forget_whole()


def _write_back_one(unit: Unit, binding: Binding, at: int) -> bool:
    """Returns whether the tensor was given other memory, by `.data = ...`."""
    model, whole, tensor, param = binding.model, binding.whole, binding.plain[at].detach(), unit.params[at]
    if tuple(tensor.shape) != param.spec.cut.shape:
        raise ShardedError(f"The forward changed the shape of {param.spec.name}. Pass that parameter in ignore=.")
    replaced = tensor.untyped_storage() is not whole.tensors[at].untyped_storage() or at in whole.aliases
    version = torch_internals.version_of(whole.tensors[at])
    certain = replaced or version != whole.versions[at]
    whole.versions[at] = version
    rows, before = (
        param.spec.cut.take(tensor, model.placement.rank).to(param.local.device),
        param.local.to(tensor.dtype),
    )
    # A kernel that only took a pointer looks like an edit through `.data`. Telling them apart would wait for a GPU.
    on_host = tensor.is_cpu
    changed = not torch.equal(rows, before) if on_host else True
    if changed:
        # What the forward left alone keeps the shard's precision.
        param.local.copy_(torch.where(rows == before, param.local, rows.to(param.local.dtype)))
    if certain or on_host:
        statement = ("edit", model.id, unit.members[at], _fingerprint(tensor), certain or changed)
        model.engine.note(statement)
    if not replaced:
        torch_internals.watch_for_writes(whole.tensors[at])
    return replaced


def _fingerprint(tensor: Tensor) -> int:
    flat = tensor.contiguous().view(-1)
    return int(flat.view(torch.int32 if flat.element_size() >= 4 else torch.uint8).sum())


def check_edits(tally: Ballot, models: Mapping[int, Model], everyone: int) -> None:
    """Each rank kept only its own rows of an edit, so all must have made the same."""
    reports: dict[tuple[int, int], dict[int, int]] = {}
    edited = set()
    for statement, ranks in tally.items():
        if statement[0] == "edit":
            _, model, index, fingerprint, certain = statement
            values = reports.setdefault((model, index), {})
            values[fingerprint] = values.get(fingerprint, 0) | ranks
            if certain:
                edited.add((model, index))
    for model, index in sorted(edited):
        if any(ranks != everyone for ranks in reports[model, index].values()):
            raise ShardedError(
                f"The forward edits {models[model].params[index].spec.name} in place, and not in the same way on all "
                "ranks (as nn.Embedding's max_norm does), so the ranks no longer share one model. Make the edit "
                "after optimizer.step() on every rank, or pass the parameter in ignore=."
            )
