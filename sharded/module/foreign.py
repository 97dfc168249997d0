"""What to say of an option or a method that is misspelled, or that belongs to DDP, FSDP or fairscale."""

from __future__ import annotations

import difflib
from collections.abc import Collection


def _table(cures: dict[str, str]) -> dict[str, str]:
    return {name: cure for names, cure in cures.items() for name in names.split()}


OPTIONS = _table(
    {
        "device_ids device_id output_device compute_device": "Pass device=, or leave it out for this rank's own.",
        "device_mesh": "Pass mesh=.",
        "broadcast_buffers forward_sync_buffers": "Pass sync_buffers=.",
        "find_unused_parameters": "Leave it out: parameters may go unused, on any rank, with no option.",
        "static_graph": "Leave it out, or pass static=True if all ranks run alike.",
        "bucket_cap_mb gradient_as_bucket_view reduce_buffer_size flatten_parameters": (
            "Leave it out. units= chooses what travels together."
        ),
        "reshard_after_forward": "Pass stage=3 in place of True, and stage=2 in place of False.",
        "sharding_strategy zero_stage": (
            "Pass stage=3 for FULL_SHARD or ZeRO-3, stage=2 for SHARD_GRAD_OP or ZeRO-2, and shard_size= for "
            "HYBRID_SHARD."
        ),
        "mixed_precision mp_policy compute_dtype": "Pass param_dtype=, and perhaps reduce_dtype=.",
        "reduce_fp16 fp32_reduce_scatter": "Pass reduce_dtype=. Without it, gradients are summed in float32.",
        "cpu_offload offload_policy offload_params move_params_to_cpu offload_optimizer": "Pass offload=True.",
        "auto_wrap_policy transformer_layer_cls_to_wrap min_num_params": "Pass units=, or leave it out.",
        "ignored_params ignored_modules ignored_states": "Pass ignore=.",
        "activation_checkpointing activation_checkpointing_policy gradient_checkpointing": "Pass recompute=.",
        "param_init_fn": "Pass init=.",
        "sync_module_states init_sync": "Leave it out: every rank starts from rank zero's values.",
        "use_orig_params": "Leave it out: parameters keep their names and shapes.",
        "forward_prefetch backward_prefetch limit_all_gathers": "Leave it out: prefetching is always on.",
    }
)

METHODS = _table(
    {
        "register_comm_hook": "To compress gradients, wrap the model with reduce_dtype=torch.bfloat16.",
        "set_requires_gradient_sync require_backward_grad_sync": "Run those backwards in `with model.no_sync():`.",
        "set_requires_all_reduce": "Run those backwards in `with model.no_sync(replicas_only=True):`.",
        "clip_grad_norm_": "Call torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm), which works on shards.",
        "join_hook": "In place of Join([model]), put the backwards in `with model.join():`, and step after it.",
        "summon_full_params unshard reshard": "Leave it out, or use `with sharded.gathered(model):` for many calls.",
        "set_reshard_after_forward set_reshard_after_backward": "Wrap the model with stage=3 or stage=2.",
        "set_modules_to_forward_prefetch set_modules_to_backward_prefetch": "Leave it out: the order is learned.",
        "local_state_dict gather_full_optim_state_dict": "Save with sharded.save(path, model, optimizer).",
    }
)


def explain_option(name: object, known: Collection[str], caller: str) -> str:
    """The message for an option that is not among the `known` ones."""
    start, spelled = f"{caller} has no option {name!r}.", str(name).replace("-", "_").lower()
    if (cure := OPTIONS.get(spelled.removeprefix("fsdp_"))) is not None:
        return f"{start} That is another library's. {cure}"
    if nearest := difflib.get_close_matches(spelled, known, n=1):
        return f"{start} Did you mean {nearest[0]!r}?"
    return f"{start} It takes {', '.join(known)}."


def refuse_unknown(names: Collection[object], known: Collection[str], caller: str) -> None:
    for name in names:
        if name not in known:
            raise TypeError(explain_option(name, known, caller))
