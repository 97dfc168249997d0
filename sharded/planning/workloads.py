"""What is planned for: a model on the meta device, its inputs and its loss."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import trees
from sharded.checkpoint.state import huggingface, quantized
from sharded.layout import is_pretrained
from sharded.runtime import casting
from sharded.tensor.packed import PACKING

Input = tuple[tuple[int, ...], torch.dtype]  # The shape of one sample, and its type.


@dataclass
class Workload:
    module: nn.Module
    batch: int
    inputs: Sequence[Input]
    has_adapter: bool = False

    @property
    def is_on_tokens(self) -> bool:
        return not self.inputs[0][1].is_floating_point

    @property
    def attention_heads(self) -> int:
        """Of a language model of transformers whose layers all attend. For any other model it is 0."""
        if not self.is_on_tokens or not _takes_labels(self.module):
            return 0
        if any(isinstance(inner, nn.Conv1d) for inner in self.module.modules()):  # As each recurrent layer has.
            return 0
        return getattr(self.module.config.get_text_config(), "num_attention_heads", 0)  # type: ignore[operator, union-attr]

    def without_values(self) -> contextlib.AbstractContextManager[None]:
        """The context for its steps on fake tensors. A backward needs it too, since it may recompute."""
        is_of_transformers = any(map(is_pretrained, self.module.modules()))
        return _transformers_without_values() if is_of_transformers else contextlib.nullcontext()

    def loss(self, model: nn.Module) -> Tensor:
        """One forward. Only the loss outlives it."""
        inputs = [torch.zeros((self.batch, *shape), dtype=dtype) for shape, dtype in self.inputs]
        if self.is_on_tokens and _takes_labels(self.module):
            return model(*inputs, labels=inputs[0], use_cache=False).loss  # type: ignore[no-any-return]
        output = model(*inputs)
        tensors: list[Tensor] = [tensor for tensor in trees.leaves(output, Tensor) if tensor.requires_grad]
        if not tensors:
            raise ValueError("The model returned no tensor with a gradient. Let it return its loss or its logits.")
        first = min(tensors, key=lambda tensor: tensor.dim() > 0)
        if self.is_on_tokens and first.shape[:-1] == inputs[0].shape:
            return F.cross_entropy(first.flatten(0, -2).float(), inputs[0].flatten().long())
        return first.float().mean()


@contextlib.contextmanager
def _transformers_without_values() -> Iterator[None]:
    """Have transformers take the ways that it takes on real tensors, or their equals."""
    masking: Any = importlib.import_module("transformers.masking_utils")
    moe: Any = importlib.import_module("transformers.integrations.moe")
    find_packed, can_group = masking.find_packed_sequence_indices, moe._can_use_grouped_mm
    # Where it sees no values, it takes the rows to be packed, and saves a mask in each layer.
    masking.find_packed_sequence_indices = lambda _: None
    # torch knows the shapes of a grouped product only for bfloat16. transformers' own operator saves the same tensors.
    moe._can_use_grouped_mm = lambda x, weight, offs: weight.dtype == torch.bfloat16 and can_group(x, weight, offs)
    try:
        yield
    finally:
        masking.find_packed_sequence_indices, moe._can_use_grouped_mm = find_packed, can_group


@dataclass(frozen=True)
class Build:
    """How to build the model. `source` is `package.module:factory`, or whatever `transformers.AutoConfig` reads."""

    source: str
    dtype: torch.dtype | None = None
    is_mixed: bool = False  # Whether there is a `param_dtype`.
    lora: int | None = None  # Its rank.
    lora_targets: Sequence[str] = ()
    four_bit: bool = False
    compute_type: torch.dtype | None = None

    def module(self) -> nn.Module:
        """A config's model has the types that `from_pretrained` would give it."""
        is_factory = re.fullmatch(r"[\w.]+:[\w.]+", self.source) is not None and not os.path.exists(self.source)
        widens = self.is_mixed and self.dtype is None and not is_factory
        build = _factory(self.source) if is_factory else _from_config(self.source, self.dtype, widens and not self.lora)
        with torch.device("meta"):
            module = build()
        if not isinstance(module, nn.Module):
            raise ValueError(f"{self.source} returned a {type(module).__name__}. Let it return a torch.nn.Module.")
        if self.dtype is not None and is_factory:
            module.to(self.dtype)
        stored = None if is_factory else huggingface.quantization_in(module.config)
        if not is_factory:
            huggingface.forget_quantization(module.config)
            types: list[Any] = [module.config.dtype, self.compute_type]
            for dtype in filter(None, types):
                casting.keep_in_float32(module, dtype)
        if quantized.kind_of(stored) == quantized.FOUR_BIT:
            if not self.lora:
                raise ValueError(f"{self.source} has 4-bit weights, which do not train. Pass --lora RANK.")
            _quantize(module, self.compute_type, stored)
        elif self.four_bit:
            _quantize(module, self.compute_type)
        return _with_lora(module, self.lora, self.lora_targets) if self.lora else module


def load_workload(build: Build, batch: int, length: int, inputs: Sequence[Input]) -> Workload:
    module = build.module()
    if not inputs and not any(isinstance(inner, nn.Embedding) for inner in module.modules()):
        raise ValueError(
            f"{build.source} has no embedding, so it takes no tokens. Give the shape of one sample, as in "
            "--input 3x224x224."
        )
    return Workload(module.train(), batch, inputs or [((length,), torch.int64)], bool(build.lora))


def _library(name: str, option: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(f"{option} needs {name}. Install it.") from error


def _quantize(module: Any, compute_type: torch.dtype | None, stored: dict[str, Any] | None = None) -> None:
    """As its files are, or else as QLoRA does: NF4, with the scales quantized too. Stacked experts stay floats."""
    if not is_pretrained(module):
        raise ValueError("--4bit is for a model of transformers. Pass its config.")
    _library("bitsandbytes", "--4bit")
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    usual = {"load_in_4bit": True, "bnb_4bit_compute_dtype": compute_type or module.dtype, **options}
    config = _library("transformers", "--4bit").BitsAndBytesConfig.from_dict(stored or usual)
    quantizing = importlib.import_module("sharded.integrations.transformers.quantizing")
    for layer in quantizing.Quantizing(module, config, module.dtype, torch.device("meta")).layers.values():
        for constant in vars(layer.weight)[PACKING].constants():
            torch.utils.swap_tensors(constant, torch.zeros_like(constant, device="cpu"))
        layer.support_avx512bf16_for_cpu = False


def _with_lora(module: nn.Module, rank: int, targets: Sequence[str]) -> nn.Module:
    peft = _library("peft", "--lora")
    config = peft.LoraConfig(r=rank, target_modules=list(targets) or "all-linear")
    with torch.device("meta"):
        return peft.get_peft_model(module, config)  # type: ignore[no-any-return]


def _takes_labels(module: nn.Module) -> bool:
    """Whether this is a language model of transformers, perhaps inside PEFT's wrapper. It computes its own loss."""
    return any(map(is_pretrained, module.modules())) and getattr(module, "can_generate", lambda: False)()


def _factory(source: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` puts it on the path, but an installed command does not.
    try:
        return pkgutil.resolve_name(source)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{source} cannot be imported: {error}. Name a function as package.module:factory.") from error


def _from_config(source: str, dtype: torch.dtype | None, at_least_float32: bool) -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ValueError(
            f"{source} is not package.module:factory, and a Hugging Face config needs transformers. Install it."
        ) from error
    try:
        config = _read_config(transformers.AutoConfig, source)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{source} is no Hugging Face config: {str(error).splitlines()[0]}\n"
            "Pass a config.json, its folder, a model's name, or package.module:factory."
        ) from error
    if (stored := quantized.kind_of(huggingface.quantization_in(config))) not in (None, *quantized.KNOWN):
        raise ValueError(str(quantized.refusal(source, str(stored))))
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
    usual = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    kind = next(filter(None, itertools.chain(named, usual)), None)
    if kind is None:
        raise ValueError(f"transformers has no model for {source}. Build it in a package.module:factory.")
    dtype = dtype or config.dtype or torch.float32
    return lambda: kind._from_config(
        config, dtype=torch.promote_types(dtype, torch.float32) if at_least_float32 else dtype
    )


def _read_config(reader: Any, source: str) -> Any:
    path = Path(source).expanduser()
    if not path.exists():
        return reader.from_pretrained(source, trust_remote_code=False)
    # From bytes, JSON's reader copes with a byte-order mark and with UTF-16, which transformers does not.
    values = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        return reader.from_pretrained(folder, trust_remote_code=False)
