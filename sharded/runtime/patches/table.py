"""Every patch, and every look at a stack on which behaviour depends. docs/architecture.md shows this table."""

from __future__ import annotations

from typing import NamedTuple

from sharded.runtime.patches import (
    attention,
    backwards,
    collectives,
    functions,
    modules,
    optimizers,
    pretrained,
    skipping,
    state_dicts,
    streams,
)
from sharded.runtime.patches.mechanism import Apply, hold
from sharded.tensor import Placement

SHARD, MODEL, MODEL_ON_DEVICE = "a shard", "a wrapped model", "a wrapped model on a device"


class Patch(NamedTuple):
    target: str
    lasts: str  # While there is this.
    reason: str
    apply: Apply | None = None  # None for what `sharded run` applies, and for a look at a stack.


TABLE = (
    Patch(
        "The step of all optimizers, their `state_dict` and their `load_state_dict`",
        SHARD,
        "The ranks meet before a step, and loaded state is cut into rows.",
        optimizers.hooks,
    ),
    Patch(
        "`autograd.Function`'s `apply` and `saved_tensors`",
        MODEL,
        "A custom function gets the whole of a parameter, with its attributes.",
        functions.wholes_for_functions,
    ),
    Patch(
        "The entry to a backward",
        MODEL,
        "`autograd.grad` for `self.weight` covers all its uses. The backward stays on the thread that Ctrl-C reaches.",
        backwards.entry,
    ),
    Patch(
        "`disable_saved_tensors_hooks`",
        MODEL,
        "`torch.func.grad` in a forward allows no hooks, so ours step aside.",
        backwards.hooks_stepping_aside,
    ),
    Patch(
        "`nn.Parameter`'s constructor, and `Module.register_parameter`",
        MODEL,
        "Both take a shard or a forward's weight, as they take the plain parameter.",
        modules.taking_weights,
    ),
    Patch(
        "The hooks on registering a submodule, a parameter and a buffer",
        MODEL,
        "DDP around shards is refused, a new parameter is told from a lent one, and a buffer is made whole.",
        modules.registration_hooks,
    ),
    Patch(
        "The kernel of `record_stream`",
        MODEL_ON_DEVICE,
        "The allocator ignores that call for a whole, whose memory is watched for edits.",
        streams.recording_of_wholes,
    ),
    Patch(
        "The gather in torch's `get_state_dict`",
        "a shard, once that module is in use",
        "`full_state_dict=True` gives plain tensors.",
        state_dicts.whole_state_dicts,
    ),
    Patch(
        "The blocking collectives of `torch.distributed`",
        "a model under accelerate or a `Trainer`",
        "A rank serves the others' gathers before it blocks.",
        collectives.meetings_first,
    ),
    Patch(
        "transformers' `from_pretrained` and `save_pretrained`",
        "a trainer that is being built, loading or saving",
        "Weights stream to and from shards.",
        pretrained.redirection,
    ),
    Patch(
        "accelerate's `skip_first_batches`",
        "a loader that `ShardedAccelerator` has prepared",
        "After a resume with another global batch, it skips samples and not batches.",
        skipping.redirection,
    ),
    Patch(
        "The lookup in transformers' attention interface",
        "a decoder that `context_parallel=` has split",
        "Attention exchanges tokens for heads around the model's own function, in a recomputation too.",
        attention.redirection,
    ),
    Patch(
        "DDP, the trainers and the others in `integrations/stand_ins/installing.py`",
        "a script under `sharded run`",
        "It gets their sharded forms with no edit.",
    ),
    Patch(
        "A look at the trainer's stack (`coordinator/stacks.py`)",
        "a rank that waits for another",
        "A rank reads alone if the others are in a collective of your own. A blocking backend gives no sign of that.",
    ),
    Patch(
        "A look at the caller's stack (`checkpoint/signals.py`)",
        "a call of `save`, `load` or `latest`",
        "They refuse a signal handler that has interrupted a step, and Python has no way to ask for that.",
    ),
)


def hold_for(placement: Placement) -> list[object]:
    """Apply the patches that a model on this placement needs, and return those that the model itself must keep."""
    placement.patches.update(hold(row.apply) for row in TABLE if row.lasts == SHARD and row.apply is not None)
    needed = (MODEL,) if placement.device_type == "cpu" else (MODEL, MODEL_ON_DEVICE)
    return [hold(row.apply) for row in TABLE if row.lasts in needed and row.apply is not None]
