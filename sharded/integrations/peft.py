"""PEFT: exporting an adapter or the merged model. Training needs nothing from here."""

from __future__ import annotations

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import nn

import sharded
from sharded.integrations import common, merging
from sharded.integrations.common import inner_module, write_into

__all__ = ["export", "load_adapter"]


def export(path: str | os.PathLike[str], model: nn.Module, *, merge: bool = False, **options: Any) -> None:
    """Write the adapter for `PeftModel.from_pretrained`. Every rank calls this, and training is not affected.

    With `merge`, write the base model with the adapter added in. `options` are then those of `sharded.export`.

    Example:
        export("out/adapter", model)
        export("out/merged", model, merge=True, dtype=torch.bfloat16)
    """
    module = _peft_model(model, "export")
    if merge:
        sharded.export(path, merging.merged(module), **options)
    elif options:
        raise TypeError(f"{', '.join(options)} can only be used with merge=True. An adapter is written as it is.")
    else:
        write_into(path, module, lambda folder: write_adapter(folder, module))


def load_adapter(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Load an adapter's folder into the active adapter of a wrapped model. Every rank calls this, and reads it.

    Example:
        model = from_pretrained(name, adapter=LoraConfig(r=8, task_type="CAUSAL_LM"))
        load_adapter("out/adapter", model)
    """
    module = _peft_model(model, "load_adapter")
    _load(path, module, _active_adapter(module))


def load_adapters(path: str | os.PathLike[str], module: Any) -> None:
    """The active adapter, and any other that was saved with it, such as a frozen reference."""
    for name in module.peft_config:
        if name == _active_adapter(module) or Path(path, name).is_dir():
            _load(path, module, name)


def _active_adapter(module: Any) -> str:
    return module.active_adapter if isinstance(module, peft.PeftModel) else module.active_adapters()[0]


def read_config(folder: str) -> Any:
    """That of a saved adapter, set to train."""
    if not Path(folder, peft.utils.CONFIG_NAME).is_file():
        raise sharded.LoadError(
            f"{folder} holds no {peft.utils.CONFIG_NAME}. Pass a PEFT config, or the folder of a saved adapter. For "
            "one on the Hub, pass what huggingface_hub.snapshot_download returns."
        )
    try:
        config = peft.PeftConfig.from_pretrained(folder)
    except (ValueError, TypeError, KeyError) as error:
        raise sharded.LoadError(f"PEFT cannot read the {peft.utils.CONFIG_NAME} of {folder}: {error!r}") from error
    config.inference_mode = False
    return config


def _load(path: str | os.PathLike[str], module: Any, name: str) -> None:
    folder = Path(path, name) if Path(path, name).is_dir() else Path(path)
    if not folder.is_dir():
        raise sharded.LoadError(f"{folder} is no folder. Nothing was loaded. Pass the one that export wrote.")
    if not any((folder / file).exists() for file in (peft.utils.SAFETENSORS_WEIGHTS_NAME, peft.utils.WEIGHTS_NAME)):
        raise sharded.LoadError(f"{folder} holds no {peft.utils.SAFETENSORS_WEIGHTS_NAME}. Nothing was loaded.")
    try:
        weights = peft.load_peft_weights(str(folder), device="cpu")
    except Exception as error:  # Each format has errors of its own.
        raise sharded.LoadError(f"The adapter in {folder} is damaged: {error}. Nothing was loaded.") from error
    if not isinstance(module, peft.PeftModel):
        weights = {key.removeprefix("base_model.model."): value for key, value in weights.items()}
    converted = weights
    if hasattr(getattr(module, "config", None), "model_type"):  # Older adapters have a pair for each expert.
        converted = convert_peft_adapter_state_dict_for_transformers(
            model=module, peft_config=module.peft_config[name], adapter_state_dict=dict(weights), adapter_name=name
        )
    expected = peft.get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=False)
    for key, tensor in expected.items():
        if key not in converted or converted[key].shape != tensor.shape:
            raise sharded.LoadError(
                f"{folder} holds no {key} of {list(tensor.shape)}. Nothing was loaded. "
                "Add the adapter with the config that it was saved with."
            )
    if others := {key: converted[key] for key in sorted(converted.keys() - expected.keys())}:
        _check_other_entries(folder, module, name, others)
    peft.set_peft_model_state_dict(module, weights, adapter_name=name)


def _check_other_entries(folder: Path, module: Any, name: str, entries: dict[str, torch.Tensor]) -> None:
    """Those that the model's adapter would not save: embeddings, a head, or adapters of other layers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns of a model that has no embeddings.
        places = peft.get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=True)
    places, prefix = module.state_dict() | places, _tuner_prefix(module, name)
    for key, tensor in entries.items():
        if prefix and f".{prefix}" in key:
            raise sharded.LoadError(
                f"{folder} holds {key}, for which the model's adapter has no place. Nothing was loaded. "
                "Add the adapter with the config that it was saved with."
            )
        if key in places and places[key].shape != tensor.shape:
            raise sharded.LoadError(
                f"{folder} holds {key} as {list(tensor.shape)}, but the model has {list(places[key].shape)}. Nothing "
                "was loaded. If tokens were added, give from_pretrained vocab_size= and ignore_mismatched_sizes=True."
            )
    if unused := [key for key in entries if key not in places]:
        warnings.warn(f"The model has no place for {', '.join(unused)} of {folder}, which are left out.", stacklevel=4)


def _tuner_prefix(module: Any, name: str) -> str | None:
    """What the names of an adapter's own weights begin with, such as `lora_`. Its file may hold embeddings too."""
    return PEFT_TYPE_TO_PREFIX_MAPPING.get(module.peft_config[name].peft_type)


def write_adapter(folder: Path, module: Any) -> None:
    """Gather just what PEFT would save, and let it write that. One rank does this, while the others serve it."""
    live = module.state_dict(keep_vars=True)
    saved = {
        id(tensor)
        for name in module.peft_config
        for tensor in peft.get_peft_model_state_dict(module, live, adapter_name=name).values()
    }
    with torch.no_grad():
        wholes = {key: sharded.full(tensor).to("cpu", copy=True) for key, tensor in live.items() if id(tensor) in saved}
    module.save_pretrained(str(folder), state_dict=wholes)


def without_adapters(module: Any) -> Any:
    """The base model under its own names, on the same parameters. Of `modules_to_save` it has the originals."""

    def strip(part: Any) -> Any:
        if isinstance(part, BaseTunerLayer):
            return strip(part.get_base_layer())
        if isinstance(part, ModulesToSaveWrapper):
            return strip(part.original_module)
        return common.with_children(part, strip)

    return strip(module.get_base_model())


def starts_from_the_base(config: Any) -> bool:
    """Whether PEFT computes such an adapter from the values of the base's weights, as for DoRA and PiSSA."""
    is_drawn = getattr(config, "init_lora_weights", True) in (True, False, "gaussian")
    return not is_drawn or any(getattr(config, name, None) for name in ("use_dora", "trainable_token_indices"))


def add_adapter(base: nn.Module, config: Any) -> Any:
    return peft.get_peft_model(base, copy.deepcopy(config))


def add_adapter_without_weights(base: nn.Module, config: Any) -> Any:
    """`get_peft_model`, for a base on the meta device. PEFT alone would leave the adapters without values."""
    # While PEFT adds the adapters, each base weight is a single NaN expanded to its shape. That takes no memory, and
    # reveals any adapter that is computed from the base's weights.
    for parameter in base.parameters():
        _replace(parameter, torch.tensor(torch.nan).to(parameter.dtype).expand(parameter.shape))
    module = peft.get_peft_model(base, copy.deepcopy(config))
    for part in without_adapters(module), *_copied_modules(module):
        for parameter in part.parameters():
            _replace(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    if any(parameter.isnan().any() for parameter in module.parameters() if not parameter.is_meta):
        raise ValueError(
            "This adapter starts from the base's weights, which are not loaded yet. Leave adapter= out, call "
            "get_peft_model on the result's module, and wrap that in ShardedModule."
        )
    return module


def _replace(parameter: nn.Parameter, value: torch.Tensor) -> None:
    vars(new := nn.Parameter(value, parameter.requires_grad)).update(vars(parameter))
    torch.utils.swap_tensors(parameter, new)


def fill_modules_to_save(module: nn.Module) -> None:
    """Give PEFT's trainable copies of whole modules the values that their originals have been loaded with."""
    for wrapper in _copied_modules(module):
        for duplicate in wrapper.modules_to_save.values():
            duplicate.load_state_dict(wrapper.original_module.state_dict())


def _copied_modules(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, ModulesToSaveWrapper)]


def _peft_model(model: nn.Module, function: str) -> Any:
    module = inner_module(model)
    if not merging.has_adapters(module):
        raise TypeError(
            f"{function} takes a wrapped PeftModel, not a {type(module).__name__}. "
            "Call get_peft_model before ShardedModule, or use sharded.export and sharded.load for other models."
        )
    return module
