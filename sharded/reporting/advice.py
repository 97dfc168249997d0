"""The last line of a report: the one change that promises most."""

from __future__ import annotations

from sharded.layout import format_bytes
from sharded.reporting.figures import PLACES, Report, format_seconds
from sharded.reporting.times import Times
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


def advise(report: Report, model: Model, recurring: set[str], times: Times | None) -> str:
    """`recurring` has the slow paths that most steps took."""
    if times is None:
        return "No optimizer step has been measured. The next call covers those from now on."
    if report.memory_growth >= LEAK_BYTES:
        return (
            f"Memory on rank {report.growing_rank} grows by {format_bytes(report.memory_growth)} in each step. "
            "Look for tensors that the loop keeps, and keep their .item() or .detach().cpu() instead."
        )
    if max(times.least_phases["between"], times.late) > times.step / 2:
        recurring = recurring - {"plan_misses"}  # Prefetching would gain less than a faster loader or rank.
    for name, cure in _FOR_SLOW_PATHS.items():
        if name in recurring:
            return cure
    costs = report.waits | {phase: times.least_phases[phase] for phase in ("between", "optimizer")}
    worst = max(costs, key=costs.__getitem__)
    if costs[worst] < NOTABLE_SHARE * times.step:
        return f"The device is busy with the model. {_for_computing(model)}"
    if worst == "ranks":
        return _for_late_ranks(report, model, times.agreeing)
    if worst == "between":
        return f"The ranks spend much of their time between steps. {_LOADER}"
    if worst == "optimizer" and model.options.offload:
        return "The optimizer runs on the host. Pass it fused=True, or leave offload= out if the state fits."
    if worst == "optimizer":
        return "The optimizer takes much of the step. Pass it fused=True, or use a larger batch."
    if worst == "offload" and model.options.offload_activations:
        return "The device waits for copies of activations. Offload fewer with recompute=True, or activation_budget=."
    if worst == "offload":
        return "The device waits for copies to and from the host. Use a larger batch, or leave offload= out if it fits."
    if worst == "exchanges" and model.options.context_parallel > 1:
        return "The ranks wait for each other's tokens. Use the lowest context_parallel= that fits, within one node."
    if worst == "exchanges":
        return "Tokens take long to reach their experts. Keep them in a node with shard_size=, or leave experts= out."
    if worst == "other_collectives":
        return "Small collectives hold the step up. Log fewer norms, and pass sync_buffers=False if no buffer changes."
    return f"The link is too slow to hide the {worst}. {_for_traffic(model, worst)}"


def _for_computing(model: Model) -> str:
    if model.options.activation_budget is not None:
        return "If memory allows, recompute less with a higher activation_budget=."
    if memory.is_recomputed(model):
        return "If memory allows, recompute less: pass activation_budget= in the place of recomputing every unit."
    if memory.computes_in_full_precision(model):
        return "Unless it runs under autocast, compute in 16 bits with param_dtype=torch.bfloat16."
    return "Sharding costs it little. Try torch.compile on its blocks, or a larger batch."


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
    replicas, in_node = model.placement.grid.replicas, len(world.on_this_host(holders))
    if kind == "gathers" and in_node < len(holders):
        more = "" if options.node_cache is None else "a larger "
        return f"Keep weights in each node with {more}node_cache=, or all the state with shard_size={in_node}."
    if kind == "reduces" and in_node < len(holders):
        return "Accumulate more batches under no_sync(replicas_only=True), with node_cache= to hold each node's sums."
    if kind == "reduces" and len(world.on_this_host(replicas)) < len(replicas):
        return "Accumulate more batches under no_sync(replicas_only=True), so that gradients cross nodes less often."
    if kind == "gathers" and options.stage == 3:
        return "Gather once a step with stage=2, or keep some units whole with memory_budget=."
    if memory.computes_in_full_precision(model):
        return "Halve the bytes with param_dtype=torch.bfloat16, or use a larger batch."
    return "Use a larger batch, or accumulate gradients under no_sync() if whole ones fit."
