"""The three kinds of file that `--config` takes, and the variables that `accelerate launch` makes of one."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from sharded.integrations.stand_ins import flags
from sharded.integrations.stand_ins.settings import deepspeed, fsdp
from sharded.integrations.stand_ins.settings.translation import Translation, is_on, refusal, section
from sharded.module import text

_LAUNCH = "The setup from accelerate launch"
# The keys of an accelerate file's `deepspeed_config` that matter, and the variables that hold them.
_DEEPSPEED_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
}
_PARALLELISM = "parallelism_config_"
_KINDS_OF_PARALLELISM = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")


def read(path: str) -> tuple[dict[str, Any], Translation | None]:
    """A file's options if it is one of ours, or else its translation."""
    settings = text.read_file(path)
    if "distributed_type" in settings:
        return {}, _accelerate_file(settings, f"The accelerate file {path}")
    if deepspeed.is_config(settings):
        return {}, deepspeed.translate(settings, f"The DeepSpeed config {path}")
    options = {str(name).replace("-", "_"): value for name, value in settings.items()}
    for name, flag in flags.all_flags().items():
        if isinstance(options.get(name), str):  # Such as a number in quotes.
            options[name] = flag.value_of(options[name])
    flags.check(options, path)
    return options, None


def take_environment(variables: MutableMapping[str, str]) -> Translation | None:
    """Translate the variables that ask for FSDP or DeepSpeed, and remove them."""
    translation = None
    if variables.pop("ACCELERATE_USE_FSDP", "").lower() == "true":
        settings = {name: variables.pop(f"FSDP_{name.upper()}", None) for name in fsdp.NAMES}
        translation = fsdp.translate(settings, f"{_LAUNCH} for FSDP")
    if variables.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        settings = {name: variables.pop(variable, None) for name, variable in _DEEPSPEED_VARIABLES.items()}
        translation = _deepspeed_section(settings, f"{_LAUNCH} for DeepSpeed")
    if variables.pop("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true":
        sizes = {name: variables.get(f"{_PARALLELISM}{name}".upper()) for name in _KINDS_OF_PARALLELISM}
        layout = _parallelism(sizes, _LAUNCH)
        translation = layout if translation is None else translation.then(layout)
    return translation


def _accelerate_file(settings: dict[str, Any], source: str) -> Translation:
    """The numbers of processes and machines, and their addresses, are left to the launcher."""
    kind, precision = str(settings["distributed_type"]).upper(), settings.get("mixed_precision") or "no"
    if kind not in ("NO", "FALSE", "FSDP", "DEEPSPEED") and not kind.startswith("MULTI_"):  # YAML reads NO as false.
        raise refusal(source, "distributed_type", kind, "Write MULTI_GPU, FSDP or DEEPSPEED.")
    if precision not in ("no", "bf16", "fp16"):
        raise refusal(source, "mixed_precision", precision, "Write bf16, fp16 or 'no'.")
    variables = {"ACCELERATE_MIXED_PRECISION": precision} if "mixed_precision" in settings else {}
    if kind == "MULTI_CPU" or is_on(settings.get("use_cpu"), "use_cpu", source):
        variables["ACCELERATE_USE_CPU"] = "true"
    for name, value in section(settings, "dynamo_config", source).items():
        variables[f"ACCELERATE_{name.upper()}"] = str(value)
    found = Translation(source, {}, environment=variables, is_engine=False)
    if kind == "FSDP":
        found = found.then(fsdp.translate(section(settings, "fsdp_config", source), source))
    elif kind == "DEEPSPEED":
        found = found.then(_deepspeed_section(section(settings, "deepspeed_config", source), source))
    sizes = section(settings, "parallelism_config", source)
    return found.then(_parallelism({name.removeprefix(_PARALLELISM): size for name, size in sizes.items()}, source))


def _deepspeed_section(settings: dict[str, Any], source: str) -> Translation:
    """accelerate's short form of a DeepSpeed config, which may also name a file with the whole one."""
    given = {name: value for name, value in settings.items() if str(value).lower() != "none"}
    zero = {name: {"device": given.get(f"{name}_device")} for name in ("offload_optimizer", "offload_param")}
    config: dict[str, Any] = {"zero_optimization": {"stage": given.get("zero_stage", 2), **zero}}
    config |= {name: given.get(name, "auto") for name in ("gradient_accumulation_steps", "gradient_clipping")}
    if (path := given.get("deepspeed_config_file")) is not None:
        return deepspeed.translate(_filled(text.read_file(path), config), f"The DeepSpeed config {path}")
    return deepspeed.translate(config, source)


def _filled(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """As in accelerate, the short form's values take the place of "auto" in the file."""
    filled = dict(config)
    for name in config.keys() & values.keys():
        if config[name] == "auto":
            filled[name] = values[name]
        elif isinstance(config[name], dict) and isinstance(values[name], dict):
            filled[name] = _filled(config[name], values[name])
    return filled


def _parallelism(given: dict[str, Any], source: str) -> Translation:
    sizes = {name: int(given.get(name) or 1) for name in _KINDS_OF_PARALLELISM}
    for name in "tp_size", "cp_size", "sp_size":
        if sizes[name] > 1:
            cure = "Remove it." if name == "tp_size" else "Remove it, and pass --context-parallel."
            raise refusal(source, f"{_PARALLELISM}{name}", sizes[name], cure)
    is_hybrid = sizes["dp_replicate_size"] > 1 and sizes["dp_shard_size"] > 1
    return Translation(source, {"shard_size": sizes["dp_shard_size"]} if is_hybrid else {}, is_engine=False)
