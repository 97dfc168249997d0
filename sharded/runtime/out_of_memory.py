"""What is added to torch's out-of-memory error: where the memory is, and the options that would free most."""

from __future__ import annotations

from typing import cast

from sharded.coordinator import Coordinator
from sharded.runtime import memory
from sharded.runtime.state import ModelState

NOTABLE_SHARE = 0.1  # Of the memory in use. A smaller kind gets no advice.


def explain(coordinator: Coordinator) -> str:
    """For the largest model that trains, since its options matter most. The others' memory has a line of its own."""
    model = max((cast(ModelState, one) for one in list(coordinator.models.values())), key=_weight)
    sizes = memory.split(model)
    lines = [f"sharded: rank {coordinator.rank} ran out of memory. Its device holds:"]
    lines += [f"  {label:<28}{size:>12}" for label, size in memory.rows(sizes)]
    return "\n".join([*lines, "What would help, the most promising first:", *_advice(model, sizes)])


def _weight(model: ModelState) -> tuple[int, int]:
    rows = [(param.local.nbytes, param.requires_grad) for param in model.params]
    return sum(size for size, trains in rows if trains), sum(size for size, _ in rows)


def _advice(model: ModelState, sizes: dict[str, int]) -> list[str]:
    unreduced = sum(tensor.nbytes for tensor in memory.unreduced_sums(model) if not tensor.is_meta)
    state = sizes["weights"] + sizes["gradients"] + sizes["optimizer"] - unreduced
    kinds = {
        "activations": (sizes["activations"], _for_activations(model)),
        "weights, gradients and optimizer": (state, _for_state(model, state)),
        "whole gradients": (unreduced, ["accumulating without no_sync(), which keeps gradients sharded"]),
        "gathered": (sizes["gathered"], _for_wholes(model)),
        "node_cache": (sizes["node_cache"], ["a lower node_cache="]),
        "other wrapped models": (sizes["other_models"], ["offload=True for those", "sharded.offloaded() while idle"]),
        "cached by torch": (sizes["cached"], ["PYTORCH_ALLOC_CONF=expandable_segments:True, against fragments"]),
        "outside torch's allocator": (
            sizes["outside"],
            ["ending other programs on the device", "fewer process groups"],
        ),
    }
    # The allocation that has failed is in none of the sizes. It is at least as large as what is free.
    failed = "weights, gradients and optimizer" if model.coordinator.door.is_stepping else "activations"
    least = NOTABLE_SHARE * sum(size for size, _ in kinds.values())
    kinds[failed] = kinds[failed][0] + sizes["free"], kinds[failed][1]
    notable = sorted((kind for kind in kinds if kind == failed or kinds[kind][0] > least), key=lambda k: -kinds[k][0])
    return [f"  {kind}: {'; '.join(kinds[kind][1])}" for kind in notable]


def _for_activations(model: ModelState) -> list[str]:
    options, cures = model.options, []
    if options.activation_budget is not None:
        cures.append("a lower activation_budget=")
    elif not memory.is_recomputed(model):
        cures.append("recompute=True or activation_budget=")
    if options.chunk_tokens is None:
        cures.append("chunk_tokens=4096, if the logits are large")
    if not options.offload_activations:
        cures.append("offload_activations=True")
    if options.context_parallel < model.coordinator.size:
        cures.append("a higher context_parallel=, for long samples")
    if memory.computes_in_full_precision(model):
        cures.append("param_dtype=torch.bfloat16")
    return [*cures, "a smaller batch, with accumulation"]


def _for_state(model: ModelState, size: int) -> list[str]:
    cures = ["more ranks" if len(model.placement.grid.replicas) == 1 else "a larger shard_size=, for fewer replicas"]
    frozen = [param.local for param in model.params if not param.requires_grad]
    if 2 * sum(rows.nbytes for rows in frozen) < size or model.coordinator.door.is_stepping:
        cures.append("an 8-bit optimizer through sharded.optim.elementwise")
    elif 2 * sum(rows.nbytes for rows in frozen if rows.element_size() > 1) >= size:
        cures.append("frozen weights in 4 bits, with quantization_config=")
    return cures if model.options.offload else [*cures, "offload=True"]


def _for_wholes(model: ModelState) -> list[str]:
    if model.options.stage == 2:
        return ["stage=3"]
    if model.options.memory_budget is not None:
        return ["a lower memory_budget="]
    return ["smaller units=", "leaving sharded.gathered() out"]
