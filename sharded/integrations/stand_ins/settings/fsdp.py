"""FSDP's settings, as accelerate's files, its variables and plugin, `--fsdp_config` and Lightning name them."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from typing import Any

from sharded.integrations.stand_ins.settings.translation import Translation, is_on, ranks_on_a_node, refusal, words

# In the order of the numbers that older files use. Each has its stage, and whether a node holds a copy of its own.
_STRATEGIES = {
    "full_shard": (3, False),
    "shard_grad_op": (2, False),
    "no_shard": (2, False),
    "hybrid_shard": (3, True),
    "hybrid_shard_zero2": (2, True),
}
_SWITCHES = {
    "offload_params": "offload",
    "cpu_offload": "offload",
    "activation_checkpointing": "recompute",
    "activation_checkpointing_offload": "offload_activations",
}
_CLASSES = ("transformer_layer_cls_to_wrap", "transformer_cls_to_wrap", "transformer_cls_names_to_wrap")
# These change how fast FSDP is or how it loads and saves, but not what it computes.
_WITHOUT_EFFECT = words(
    "version min_num_params backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers "
    "use_orig_params sync_module_states cpu_ram_efficient_loading xla_fsdp_settings"
)
_OTHERS = ("sharding_strategy", "reshard_after_forward", "auto_wrap_policy", "ignored_modules", "state_dict_type")
NAMES = (*_SWITCHES, *_CLASSES, *_WITHOUT_EFFECT, *_OTHERS)


def translate(settings: Mapping[str, Any], source: str) -> Translation:
    given = {str(name).lower().removeprefix("fsdp_"): value for name, value in settings.items()}
    given = {name: value for name, value in given.items() if str(value).lower() not in ("none", "")}
    for name, value in given.items():
        if name not in NAMES and value:
            raise refusal(source, name, value)
    options = _strategy(given.get("sharding_strategy", given.get("reshard_after_forward", True)), source)
    options |= {option: True for name, option in _SWITCHES.items() if is_on(given.get(name), name, source)}
    classes = next((given[name] for name in _CLASSES if given.get(name)), None)
    if classes and str(given.get("auto_wrap_policy", "transformer_based_wrap")).lower() == "transformer_based_wrap":
        options["units"] = [name.strip() for name in classes.split(",")] if isinstance(classes, str) else list(classes)
    if isinstance(ignored := given.get("ignored_modules"), str):
        options["ignore"] = _matching(ignored)
    elif ignored:
        options["ignore"] = list(ignored)
    if "sharded" in str(given.get("state_dict_type")).lower():  # The user has chosen not to gather all on rank zero.
        options["stock_files"] = False
    return Translation(source, options)


def from_arguments(given: Any, config: Mapping[str, Any], source: str) -> Translation:
    """`given` is `Trainer`'s `fsdp`: True, or such as "full_shard auto_wrap offload"."""
    implied: dict[str, Any] = {}
    for item in words(given) if isinstance(given, str) else [] if given is True else given:
        word = str(getattr(item, "value", item)).lower()
        if word == "offload":
            implied["cpu_offload"] = True
        elif word not in ("auto_wrap", "true"):
            implied["reshard_after_forward"] = word
    return translate(implied | {str(name).removeprefix("fsdp_"): value for name, value in config.items()}, source)


def types_of(policy: Any) -> dict[str, Any]:
    """The options for FSDP1's `MixedPrecision` or FSDP2's `MixedPrecisionPolicy`."""
    types = {name: getattr(policy, name, None) for name in ("param_dtype", "reduce_dtype")}
    return {name: dtype for name, dtype in types.items() if dtype is not None}


def _strategy(value: Any, source: str) -> dict[str, Any]:
    word = (value.name if isinstance(value, enum.Enum) else str(value)).lower().strip("_")
    numbered = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    name = {"true": "full_shard", "false": "shard_grad_op", **numbered}.get(word, word)
    if name not in _STRATEGIES:
        raise ValueError(f"{source} asks for the strategy {value!r}. Write one of {', '.join(_STRATEGIES).upper()}.")
    stage, is_hybrid = _STRATEGIES[name]
    return {"stage": stage, "shard_size": ranks_on_a_node()} if is_hybrid else {"stage": stage}


def _matching(pattern: str) -> Any:
    def ignored_modules(name: str, tensor: Any) -> bool:
        """accelerate matches a regular expression against whole names of modules."""
        return any(re.fullmatch(pattern, name[:at]) for at, letter in enumerate(name) if letter == ".")

    return ignored_modules
