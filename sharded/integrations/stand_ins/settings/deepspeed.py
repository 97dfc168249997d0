"""A DeepSpeed config. Each setting becomes an option, is left to the trainer, has no effect, or is refused."""

from __future__ import annotations

from typing import Any

from sharded.integrations.stand_ins.settings.translation import PRECISIONS, Translation, is_on, refusal, section, words

_NUMBERS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_FOR_THE_TRAINER = (*_NUMBERS, "optimizer", "scheduler")
_TRANSLATED = ("zero_optimization", "bf16", "bfloat16", "fp16", "communication_data_type")
# These tune DeepSpeed's own buffers, logs and files.
_WITHOUT_EFFECT = words(
    "steps_per_print wall_clock_breakdown dump_state memory_breakdown flops_profiler comms_logger tensorboard wandb "
    "comet csv_monitor timers zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients "
    "gradient_predivide_factor sparse_gradients activation_checkpointing checkpoint aio data_types disable_allgather "
    "use_data_before_expert_parallelism"
)
_ZERO_TRANSLATED = words(
    "stage offload_optimizer offload_param cpu_offload cpu_offload_param cpu_offload_params zero_hpz_partition_size "
    "mics_shard_size"
)
_ZERO_WITHOUT_EFFECT = words(
    "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
    "allgather_bucket_size allgather_sequential overlap_comm load_from_fp32_weights elastic_checkpoint sub_group_size "
    "cpu_offload_use_pin_memory prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save "
    "module_granularity_threshold use_all_reduce_for_fetch_params ignore_unused_parameters legacy_stage1 "
    "round_robin_gradients mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint "
    "override_module_apply log_trace_cache_warnings leaf_module compute_grad_norm parameter_alignment"
)
_NO_LIMIT = "1024TiB"  # hpZ keeps a node's share of all the weights, whatever that takes.
_CURES = {
    "sequence_parallel_size": "Remove it, and pass --context-parallel.",
    "amp": "Remove it, and turn on bf16 or fp16.",
    "torch_autocast": "Remove it, and turn on the trainer's own bf16 or fp16, which is autocast.",
}


def is_config(settings: dict[str, Any]) -> bool:
    return any(name in settings for name in (*_NUMBERS, "zero_optimization"))


def translate(config: dict[str, Any], source: str) -> Translation:
    for name, value in config.items():
        is_known = name in (*_FOR_THE_TRAINER, *_TRANSLATED, *_WITHOUT_EFFECT)
        is_comment = str(name).startswith(("_", "//", "comment"))  # JSON has no other kind.
        if not (is_known or is_comment or _is_off(name, value)):
            raise refusal(source, name, value, _CURES.get(name, "Remove it."))
    options = _zero(section(config, "zero_optimization", source), source)
    if (precision := precision_of(config, source)) is not None:
        options["param_dtype"] = PRECISIONS[precision]
    if config.get("communication_data_type") not in (None, "auto"):
        options["reduce_dtype"] = str(config["communication_data_type"]).replace("bfp16", "bf16")
    numbers = {name: _number(config[name], name, source) for name in _NUMBERS if name in config}
    return Translation(source, options, config | numbers)


def _number(value: Any, name: str, source: str) -> Any:
    """A variable of the environment holds it as text, and a file may."""
    if value in (None, "auto"):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError(f'{source} sets {name} to {value!r}. Write a number, or "auto".') from None
    return int(number) if number.is_integer() else number


def precision_of(config: dict[str, Any], source: str) -> str | None:
    """ "bf16" or "fp16", if the config turns it on. With "auto", the trainer's own argument decides."""
    for name in "bf16", "bfloat16", "fp16":
        settings = section(config, name, source)
        if (enabled := settings.get("enabled")) != "auto" and is_on(enabled, f"{name}.enabled", source):
            for key in (key for key in settings if "master_weights" in key or "optimizer_states" in key):
                if settings[key]:
                    raise refusal(source, f"{name}.{key}", settings[key])
            return name.replace("bfloat", "bf")
    return None


def _zero(zero: dict[str, Any], source: str) -> dict[str, Any]:
    for name, value in zero.items():
        known = name.removeprefix("stage3_") in (*_ZERO_TRANSLATED, *_ZERO_WITHOUT_EFFECT)
        if not known and not _is_off(name, value):
            raise refusal(source, f"zero_optimization.{name}", value)
    if (stage := str(zero.get("stage", 0))) not in ("0", "1", "2", "3", "auto"):
        raise ValueError(f"{source} sets zero_optimization.stage to {stage}. Write 0, 1, 2 or 3.")
    options: dict[str, Any] = {"stage": 3 if stage == "3" else 2}
    for name in "offload_optimizer", "offload_param":
        device = str(section(zero, name, source).get("device")).lower()
        if device not in ("none", "auto", "cpu"):
            cure = 'Write "cpu", if the hosts have room for the state.'
            raise refusal(source, f"zero_optimization.{name}.device", device, cure)
        if device == "cpu":
            options["offload"] = True
    if any(is_on(zero.get(name), name, source) for name in ("cpu_offload", "cpu_offload_param", "cpu_offload_params")):
        options["offload"] = True
    if _count(zero, "mics_shard_size", source) > 0:
        options["shard_size"] = zero["mics_shard_size"]
    if _count(zero, "zero_hpz_partition_size", source) > 1 and stage == "3":
        options["node_cache"] = _NO_LIMIT
    return options


def _count(zero: dict[str, Any], name: str, source: str) -> int:
    if type(count := zero.get(name, 0)) is not int:
        raise ValueError(f"{source} sets zero_optimization.{name} to {count!r}. Write a number of ranks.")
    return count


def _is_off(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("enabled") is False or all(_is_off(*item) for item in value.items())
    return not value or (name.endswith("_size") and value == 1)
