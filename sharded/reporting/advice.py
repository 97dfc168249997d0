"""The last line of a report: the one change that promises most."""

from __future__ import annotations

from sharded.layout import format_bytes
from sharded.reporting.figures import PLACES, Report, format_seconds
from sharded.runtime import Model, memory

LEAK_BYTES = 2**18  # In each step. A list of losses takes less.
NOTABLE_SHARE = 0.1  # Of a step.
_FOR_SLOW_PATHS = {
    "lone_reads": (
        "A rank reads weights or gradients alone, over the host's network. Put what only some ranks run inside "
        "model.join(), and take norms on all ranks."
    ),
    "operator_gathers": (
        "The optimizer or your code gathers whole tensors in each step. Use an elementwise optimizer, "
        "sharded.optim.elementwise or sharded.optim.Muon."
    ),
    "plan_misses": (
        "The order of the units keeps changing, so they cannot be prefetched. Make the parts that differ one unit, "
        "with units=."
    ),
    "allocator_retries": (
        "Memory is so tight that torch's allocator stops the device to empty its cache. Set "
        "PYTORCH_ALLOC_CONF=expandable_segments:True, or free memory with activation_budget=."
    ),
}
_LOADER = "Give the DataLoader more num_workers= and pin_memory=True, and log, evaluate or save less often."


def advise(report: Report, model: Model, recurring: set[str], agreeing: float) -> str:
    """`recurring` has the slow paths that most steps took. `agreeing` is the wait that even the slowest rank has."""
    if not report.step_seconds:
        return "No optimizer step has been measured. The next call covers those from now on."
    if report.memory_growth >= LEAK_BYTES:
        return (
            f"Memory on rank {report.growing_rank} grows by {format_bytes(report.memory_growth)} in each step. "
            "Look for tensors that the loop keeps, and keep their .item() or .detach().cpu() instead."
        )
    for name, cure in _FOR_SLOW_PATHS.items():
        if name in recurring:
            return cure
    costs = report.waits | {phase: report.phases[phase] for phase in ("between", "optimizer")}
    if (costs[worst := max(costs, key=costs.__getitem__)]) < NOTABLE_SHARE * report.step_seconds:
        return "The device is busy with the model. If memory allows, recompute less with activation_budget=."
    if worst == "ranks":
        return _for_late_ranks(report, model, agreeing)
    if worst == "between":
        return f"The ranks spend much of their time between steps. {_LOADER}"
    if worst == "optimizer" and model.options.offload:
        return "The optimizer runs on the host. Pass it fused=True, or leave offload= out if the state fits."
    if worst == "optimizer":
        return "The optimizer takes much of the step. Pass it fused=True, or use a larger batch."
    if worst == "offload":
        return "The device waits for copies to and from the host. Use a larger batch, or leave offload= out if it fits."
    if worst == "exchanges":
        return "Tokens take long to reach their experts. Keep them inside a node with mesh=, or leave experts= out."
    if worst == "other_collectives":
        return "Small collectives hold the step up. Log fewer norms, and pass sync_buffers=False if no buffer changes."
    return f"The link is too slow to hide the {worst}. {_for_traffic(model, worst)}"


def _for_late_ranks(report: Report, model: Model, agreeing: float) -> str:
    waited = report.waits["ranks"]
    if agreeing > waited / 2 and not model.options.static:
        return "The steps are so short that agreeing on them shows. If all ranks always run alike, pass static=True."
    if not report.late_seconds or not report.late_in or report.late_seconds < waited / 2:
        return "The ranks take turns at being late. Give them batches of equal cost: pack samples, or sort by length."
    late = (
        f"Rank {report.slowest_rank} on {report.slowest_host} is {format_seconds(report.late_seconds)} late "
        f"{PLACES[report.late_in]}."
    )
    if report.late_in == "between":
        return f"{late} {_LOADER}"
    return f"{late} See whether its batches are larger, and test its device with `sharded check`."


def _for_traffic(model: Model, kind: str) -> str:
    options, world, holders = model.options, model.coordinator.world, model.placement.holders
    if len(world.on_this_host(holders)) < len(holders):
        return "Shard inside each node with mesh=, if the state fits there, or use a larger batch."
    if kind == "gathers" and options.stage == 3:
        return "Gather once a step with stage=2, or keep some units whole with memory_budget=."
    if memory.computes_in_full_precision(model):
        return "Halve the bytes with param_dtype=torch.bfloat16, or use a larger batch."
    return "Use a larger batch, or accumulate gradients under no_sync() if whole ones fit."
