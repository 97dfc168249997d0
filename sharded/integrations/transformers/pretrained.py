"""`from_pretrained`: from a model's name to its shards, with no rank ever holding the whole."""

from __future__ import annotations

import copy
import importlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.hub import cached_file

import sharded
from sharded.checkpoint.state import huggingface, quantized
from sharded.integrations import common
from sharded.integrations.transformers.files import Files
from sharded.integrations.transformers.quantizing import Quantizing, is_supported
from sharded.module import following, text
from sharded.module.wrapper import wrapper_of
from sharded.runtime import casting
from sharded.tensor import Placement

_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder", "proxies")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_CODE = ("trust_remote_code", "code_revision")
# PEFT's tasks that put a new head on a base, whose config names the class that it was pretrained as.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def from_pretrained(
    name: str | os.PathLike[str], model_class: Any = None, *, adapter: Any = None, **options: Any
) -> sharded.ShardedModule:
    """Build a pretrained model without weights, shard it, and stream its files into the shards.

    Every rank calls this, and rank zero alone downloads and reads the weights. As in transformers, the model is in
    eval mode, and weights that the files lack, such as a new head, are initialized with a warning.

    Example:
        model = from_pretrained("Qwen/Qwen3-8B", param_dtype=torch.bfloat16, recompute=True)
        model.train()

    Args:
        name: A model's name on the Hugging Face Hub, or a folder.
        model_class: A class such as `AutoModelForCausalLM`. None is the one that the config names, or with an
            adapter for classification or question answering, the one for that task.
        adapter: A PEFT config such as `LoraConfig`, or a saved adapter's folder. The result then wraps a `PeftModel`,
            with float32 adapters that train.
        options: Those of `ShardedModule`, and those of transformers' `from_pretrained`, such as `dtype`, `config`,
            `quantization_config`, `attn_implementation`, `token`, or a field of the config such as `num_labels`.
    """
    if "init" in options:
        raise TypeError("from_pretrained fills the model itself. Leave init= out, or use ShardedModule directly.")
    if options.get("device_map") is not None:
        raise TypeError("from_pretrained has no option 'device_map': each rank's device gets its shards. Leave it out.")
    sharding = text.with_types({key: options.pop(key) for key in common.wrapper_options() if key in options})
    folder = os.path.expanduser(adapter) if isinstance(adapter, (str, os.PathLike)) else None
    config = adapter if folder is None else _peft().read_config(folder)
    if model_class is None and (head := _HEADS.get(getattr(config, "task_type", None) or "")):
        model_class = getattr(transformers, head)
    pretrained = Pretrained(os.path.expanduser(name), model_class, options)
    if pretrained.unknown:
        raise TypeError(
            f"from_pretrained has no option {pretrained.unknown[0]!r}, and {type(pretrained.config).__name__} has no "
            f"such field. It takes transformers' usual options, and {', '.join(common.wrapper_options())}."
        )
    is_mixed, placement = sharding.get("param_dtype") is not None, common.placement_for(sharding)
    if adapter is None:
        base = pretrained.build(placement, sharding.get("param_dtype"), trains=True)
        model = sharded.ShardedModule(base, init=zero_init, **sharding)
        pretrained.fill(base)
        return model

    peft = _peft()
    base = pretrained.build(placement, sharding.get("param_dtype"), trains=False)
    if peft.starts_from_the_base(config):
        model = sharded.ShardedModule(base, init=zero_init, **sharding)
        pretrained.fill(base)
        module = peft.add_adapter(base, config)
        if is_mixed and pretrained.dtype is None:
            common.widen_what_trains(module)
        following.wrap_the_rest(module)
        model = wrapper_of(module)
    else:
        module = peft.add_adapter_without_weights(base, config)
        if is_mixed and pretrained.dtype is None:
            common.widen_what_trains(module)
        model = sharded.ShardedModule(module, init=zero_init, **sharding)
        pretrained.fill(peft.without_adapters(module))
        peft.fill_modules_to_save(module)
    if folder is not None:
        peft.load_adapter(folder, model)
    return model


def _peft() -> Any:
    """PEFT need not be installed for a model without an adapter."""
    return importlib.import_module("sharded.integrations.peft")


class Pretrained:
    """One call of a `from_pretrained`, with transformers' `options`: `build` the model, shard it, and `fill` it.

    `unknown` lists the options that neither this class nor the config takes.
    """

    def __init__(self, name: str, model_class: Any, options: Mapping[str, Any]) -> None:
        options = dict(options)
        self._name, self._class = name, model_class
        self._hub = {key: value for key in _HUB if (value := options.pop(key, None)) is not None}
        self._code = {key: value for key in _CODE if (value := options.pop(key, None)) is not None}
        self._implementations = {key: options.pop(key) for key in _IMPLEMENTATIONS if key in options}
        self._quantization = options.pop("quantization_config", None)
        self._generation = options.pop("generation_config", None)
        self._drops_misfits = options.pop("ignore_mismatched_sizes", False)
        older_name = options.pop("torch_dtype", None)
        self.dtype = _as_dtype(options.pop("dtype", None) or older_name)
        for settled in "device_map", "low_cpu_mem_usage", "use_safetensors", "weights_only":
            options.pop(settled, None)
        self.config, unused = self._read_config(options.pop("config", None), options)
        self.unknown = [key for key, value in unused.items() if key in options and value not in (None, {})]

    def _read_config(self, given: Any, changes: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if isinstance(given, transformers.PreTrainedConfig):
            config = copy.deepcopy(given)
            for key in [key for key in changes if hasattr(config, key)]:
                setattr(config, key, changes.pop(key))
            return config, changes
        if given is None:
            self._refuse_an_adapter()
        reader, code = getattr(self._class, "config_class", None), {}
        if reader is None:
            reader, code = transformers.AutoConfig, self._code
        try:
            return reader.from_pretrained(  # type: ignore[no-any-return]
                given or self._name, return_unused_kwargs=True, **self._hub, **code, **changes
            )
        except (OSError, ValueError, KeyError) as error:
            raise sharded.LoadError(f"The config of {given or self._name} cannot be read: {error}") from error

    def _refuse_an_adapter(self) -> None:
        """Its folder has no config, in whose place a model's own class would take its defaults."""
        folder = Path(self._name, self._hub.get("subfolder") or "")
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            raise sharded.LoadError(
                f"{folder} holds an adapter, not a model. Pass the name of its base, and adapter={str(folder)!r}."
            )

    def can_stream(self) -> bool:
        """Whether the quantization of the files, and the one that was asked for, are of kinds that are known here."""
        stored, asked = quantized.kind_of(huggingface.quantization_in(self.config)), self._asked_quantization()
        return stored in (None, *quantized.KNOWN) and (asked is None or is_supported(asked))

    def _asked_quantization(self) -> Any:
        """As in transformers, that of the files comes first. FP8 and MXFP4 are turned into floats."""
        stored = huggingface.quantization_in(self.config)
        if quantized.kind_of(stored) == quantized.FOUR_BIT:
            kind: Any = transformers.BitsAndBytesConfig
            return kind.from_dict(stored) if isinstance(stored, dict) else stored
        return None if quantized.kind_of(stored) == quantized.kind_of(self._quantization) else self._quantization

    def build(self, placement: Placement, param_dtype: Any, *, trains: bool) -> Any:
        """The model, with real buffers and with its parameters on the meta device. Every rank calls this."""
        stored, quantization = quantized.kind_of(huggingface.quantization_in(self.config)), self._asked_quantization()
        if stored not in (None, *quantized.KNOWN):
            raise quantized.refusal(self._name, str(stored))
        huggingface.forget_quantization(self.config)
        model_class = self._class or self._own_class()
        self._files = Files(self._name, self._hub, placement.coordinator)
        dtype = self.dtype or self.config.dtype or self._files.dtype()
        if self.dtype is None and param_dtype is not None and trains and quantization is None:
            dtype = torch.promote_types(dtype, torch.float32)  # 16 bits would round small updates away.
        with torch.random.fork_rng([]):  # transformers draws only for what the files lack, so a seed gives its head.
            model = self._construct(model_class, dtype)
        casting.keep_in_float32(model, dtype)
        if isinstance(param_dtype, torch.dtype):
            casting.keep_in_float32(model, param_dtype)
        untied, self._misfits = self._files.compare(model)
        for name in untied:  # As transformers does, whatever the config says.
            layer, _, key = name.rpartition(".")
            setattr(model.get_submodule(layer), key, nn.Parameter(torch.empty_like(model.get_parameter(name))))
            del model.all_tied_weights_keys[name]
        self._quantizing = None
        if quantization is not None:
            is_stored = stored == quantized.FOUR_BIT
            self._quantizing = Quantizing(model, quantization, dtype, placement.device, is_stored=is_stored)
        return model.eval()

    def _own_class(self) -> Any:
        names = self.config.architectures or []
        for auto, reference in (getattr(self.config, "auto_map", None) or {}).items():
            is_named = isinstance(reference, str) and reference.rpartition(".")[2] in names
            if is_named and self._code.get("trust_remote_code") and hasattr(transformers, auto):
                return getattr(transformers, auto)
        if not names or not hasattr(transformers, names[0]):
            raise ValueError(
                f"The config of {self._name} names no class of transformers. Pass one, such as AutoModelForCausalLM."
            )
        return getattr(transformers, names[0])

    def _construct(self, model_class: Any, dtype: torch.dtype) -> Any:
        self.config.name_or_path = self._name
        with common.parameters_on_meta():
            if hasattr(model_class, "from_config"):
                code = self._code if getattr(self.config, "auto_map", None) else {}
                model = model_class.from_config(self.config, dtype=dtype, **self._implementations, **code)
            else:
                model = model_class._from_config(self.config, dtype=dtype, **self._implementations)
        # transformers' own from_pretrained computes buffers again after building, when `dtype` is no longer the default
        # type. A table of sines then rounds differently, so the same is done here.
        _initialize_again(model)
        if self._generation is not None:
            model.generation_config = copy.deepcopy(self._generation)
        elif model.can_generate():
            name, hub = self._name, self._hub
            if cached_file(name, "generation_config.json", _raise_exceptions_for_missing_entries=False, **hub):
                model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
            elif cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False, **hub):
                model.generation_config = transformers.GenerationConfig.from_pretrained(
                    name, "config.json", _from_model_config=True, **hub
                )
        return model

    def fill(self, model: Any) -> None:
        """Stream the files into what `build` returned, once that is sharded. Every rank calls this."""
        quantizing, folder = self._quantizing, self._files.folder
        if quantizing is not None and not quantizing.is_stored:
            quantizing.fill(self._files)
            model = quantizing.rest_of(model)
        dropped = dict.fromkeys(self._misfits) if self._drops_misfits else None
        loaded = sharded.load(folder, model, strict=False, rename=dropped)
        if quantizing is not None and quantizing.is_stored:
            quantizing.require_loaded(loaded.missing, folder)
            model = quantizing.rest_of(model)
        _initialize_the_rest(model, set(loaded.names))
        if loaded.missing:
            warnings.warn(f"{self._name} lacks {', '.join(loaded.missing)}, which are newly initialized.", stacklevel=3)


def _as_dtype(given: Any) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={given!r} is not a type. Pass one such as torch.bfloat16, its name, or 'auto'.")
    return dtype


def zero_init(module: nn.Module) -> None:
    """A stand-in initializer, so that the weights can be read by `sharded.load`, which reports what the files lack.

    `init=path` would not report that. Tensors that have values, such as adapters, are safe: `init=` never changes them.
    """
    for tensor in module.parameters(recurse=False):
        tensor.zero_()


def _initialize_the_rest(model: Any, loaded: set[str]) -> None:
    """Run transformers' initializers on what was not loaded, even if the class does not count it as missing."""
    tensors = model.state_dict(keep_vars=True)
    if loaded.issuperset(tensors):
        return
    filled = [tensors[name] for name in loaded.intersection(tensors)]
    for tensor in filled:
        tensor._is_hf_initialized = True  # The initializers skip it.
    _initialize_again(model)
    for tensor in filled:
        vars(tensor).pop("_is_hf_initialized", None)


def _initialize_again(model: Any) -> None:
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
