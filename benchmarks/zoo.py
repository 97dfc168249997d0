"""Hold small transformers architectures against the plain model: two steps, an export, and two ways of reloading.

    python -m benchmarks.zoo                  # all of them, on two ranks
    python -m benchmarks.zoo mamba whisper --ranks 3 --stage 2 --recompute
    python -m benchmarks.zoo --long-context   # the language models under that page's options, and which are refused

Dropout, layer drop and masking stay on, with another seed on each rank, so ranks do run different parts of a model.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.launch import is_reporter, launch

TOLERANCE = 1e-10
SPLIT_TOLERANCE = 2e-6  # transformers sums a loss in float32, and a split or chunked sum has another order.
LONG_CONTEXT: dict[str, Any] = {"chunk_tokens": 5, "offload_activations": True}
REFUSED = "refused: "
VOCABULARY = 67  # Odd, so that rows do not divide.
IMAGE_TOKEN = VOCABULARY - 1

# Small values under the names that configs use. Each config takes those that it has.
SMALL = {
    key: value
    for value, keys in [
        (VOCABULARY, "vocab_size decoder_vocab_size"),
        (16, "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim projection_dim"),
        (24, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner moe_intermediate_size"),
        (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"),
        (2, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok eos_token_id"),
        (8, "head_dim d_kv d_head image_size"),
        (5, "num_experts num_local_experts"),
        (4, "patch_size"),
        (64, "max_position_embeddings n_positions"),
        (1, "bos_token_id decoder_start_token_id"),
        (0, "pad_token_id"),
    ]
    for key in keys.split()
}
WAVES = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 4}
WAVES |= {"num_conv_pos_embedding_groups": 2, "layerdrop": 0.4, "mask_time_length": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "image_size": 16}
MAMBA = {"mamba_d_state": 4, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_chunk_size": 4, "use_mamba_kernels": False}

# By kind: the model's class, what it is fed, and what its config needs besides the small values.
ZOO: dict[str, dict[str, tuple[str, str, dict[str, Any]]]] = {
    "decoder": {
        "gpt2": ("GPT2LMHeadModel", "text", {}),
        "llama": ("LlamaForCausalLM", "text", {}),
        "mistral": ("MistralForCausalLM", "text", {"sliding_window": 4}),
        "qwen3": ("Qwen3ForCausalLM", "text", {"tie_word_embeddings": True}),
        "gemma2": ("Gemma2ForCausalLM", "text", {}),
        "phi3": ("Phi3ForCausalLM", "text", {}),
        "gpt_neox": ("GPTNeoXForCausalLM", "text", {}),
        "gptj": ("GPTJForCausalLM", "text", {"rotary_dim": 4}),
        "opt": ("OPTForCausalLM", "text", {"layerdrop": 0.4}),
        "bloom": ("BloomForCausalLM", "text", {}),
        "falcon": ("FalconForCausalLM", "text", {}),
        "olmo2": ("Olmo2ForCausalLM", "text", {}),
    },
    "encoder": {
        "bert": ("BertForMaskedLM", "text", {}),
        "roberta": ("RobertaForMaskedLM", "text", {}),
        "albert": ("AlbertForMaskedLM", "text", {}),
        "distilbert": ("DistilBertForMaskedLM", "text", {}),
        "deberta_v2": ("DebertaV2ForMaskedLM", "text", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
        "modernbert": ("ModernBertForMaskedLM", "text", {"cls_token_id": 1, "sep_token_id": 2}),
        "mobilebert": ("MobileBertForMaskedLM", "text", {"embedding_size": 8, "intra_bottleneck_size": 8}),
        "xlnet": ("XLNetLMHeadModel", "text", {}),
        "longformer": ("LongformerForMaskedLM", "text", {"attention_window": 4}),
    },
    "encoder-decoder": {
        "t5": ("T5ForConditionalGeneration", "text", {"decoder_start_token_id": 0}),
        "bart": ("BartForConditionalGeneration", "text", {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4}),
        "marian": ("MarianMTModel", "text", {}),
        "pegasus": ("PegasusForConditionalGeneration", "text", {}),
        "m2m_100": ("M2M100ForConditionalGeneration", "text", {}),
    },
    "mixture of experts": {
        "mixtral": ("MixtralForCausalLM", "text", {"output_router_logits": True}),
        "qwen2_moe": ("Qwen2MoeForCausalLM", "text", {"shared_expert_intermediate_size": 24}),
        "olmoe": ("OlmoeForCausalLM", "text", {}),
        "granitemoe": ("GraniteMoeForCausalLM", "text", {}),
        "gpt_oss": ("GptOssForCausalLM", "text", {}),
        "deepseek_v3": (
            "DeepseekV3ForCausalLM",
            "text",
            {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8}
            | {"q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8},
        ),
        "switch": (
            "SwitchTransformersForConditionalGeneration",
            "text",
            {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "decoder_start_token_id": 0},
        ),
    },
    "state-space": {
        "mamba": ("MambaForCausalLM", "text", {"state_size": 4}),
        "mamba2": ("Mamba2ForCausalLM", "text", {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 4}),
        "falcon_mamba": ("FalconMambaForCausalLM", "text", {"state_size": 4}),
        "jamba": ("JambaForCausalLM", "text", MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1}),
        "bamba": ("BambaForCausalLM", "text", MAMBA | {"attn_layer_indices": [1]}),
        "rwkv": ("RwkvForCausalLM", "text", {}),
    },
    "vision": {
        "vit": ("ViTForImageClassification", "image", {}),
        "beit": ("BeitForImageClassification", "image", {"use_relative_position_bias": True}),
        "dinov2": ("Dinov2ForImageClassification", "image", {}),
        "swin": (
            "SwinForImageClassification",
            "image",
            STAGES | {"embed_dim": 8, "num_heads": [1, 2], "window_size": 2},
        ),
        "convnext": ("ConvNextForImageClassification", "image", STAGES | {"num_stages": 2}),
        "resnet": ("ResNetForImageClassification", "image", STAGES),
        "mobilenet_v2": ("MobileNetV2ForImageClassification", "image", {"depth_multiplier": 0.1, "image_size": 64}),
    },
    "audio": {
        "whisper": (
            "WhisperForConditionalGeneration",
            "speech",
            {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16, "begin_suppress_tokens": None},
        ),
        "wav2vec2": ("Wav2Vec2ForCTC", "wave", WAVES),
        "hubert": ("HubertForCTC", "wave", WAVES),
        "wavlm": ("WavLMForCTC", "wave", WAVES),
        "wav2vec2_conformer": ("Wav2Vec2ConformerForCTC", "wave", WAVES | {"conv_depthwise_kernel_size": 3}),
    },
    "multimodal": {
        "clip": ("CLIPModel", "pairs", {}),
        "siglip": ("SiglipModel", "pairs", {}),
        "blip": ("BlipForConditionalGeneration", "captions", {"text_config": {"encoder_hidden_size": 16}}),
        "git": ("GitForCausalLM", "captions", {}),
        "llava": (
            "LlavaForConditionalGeneration",
            "chat",
            {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1}
            | {"text_config": {"model_type": "llama"}, "vision_config": {"model_type": "clip_vision_model"}},
        ),
    },
}
ARCHITECTURES = {name: entry for entries in ZOO.values() for name, entry in entries.items()}
LANGUAGE_MODELS = [
    name for kind in ("decoder", "mixture of experts", "state-space") for name in ZOO[kind] if name != "switch"
]


def small_options(config_class: Any, given: dict[str, Any]) -> dict[str, Any]:
    import transformers

    fields = {field.name for field in dataclasses.fields(config_class)}
    options = {key: value for key, value in SMALL.items() if key in fields} | given
    for key, inner_class in config_class.sub_configs.items():
        inner = given.get(key, {})
        if "model_type" in inner:
            inner_class = transformers.CONFIG_MAPPING[inner["model_type"]]
        options[key] = small_options(inner_class, inner)
    return options


def build(name: str) -> Any:
    """The architecture, small and in float64."""
    import torch
    import transformers

    class_name, _, given = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**small_options(model_class.config_class, given))
    # The default kernel for experts takes no float64.
    return model_class._from_config(config, experts_implementation="eager").to(torch.float64).train()


def batch(name: str, config: Any, with_image: bool) -> dict[str, Any]:
    import torch

    kind = ARCHITECTURES[name][1]
    tokens = torch.randint(3, IMAGE_TOKEN, (2, 8))
    size = getattr(getattr(config, "vision_config", config), "image_size", 16)
    pixels = torch.randn(2, 3, size, size, dtype=torch.float64)
    if kind == "chat" and with_image:
        tokens[:, 1:5] = IMAGE_TOKEN
    text = {"input_ids": tokens, "labels": tokens}
    return {
        "text": text,
        "image": {"pixel_values": pixels, "labels": torch.randint(2, (2,))},
        "speech": {"input_features": torch.randn(2, 8, 16, dtype=torch.float64), "labels": tokens},
        "wave": {"input_values": torch.randn(2, 160, dtype=torch.float64), "labels": tokens},
        "pairs": {"input_ids": tokens, "pixel_values": pixels, "return_loss": True},
        "captions": text | {"pixel_values": pixels},
        "chat": text | {"pixel_values": pixels if with_image else None},
    }[kind]


def train(name: str, model: Any, after_backward: Any = lambda: None) -> list[Any]:
    """Two steps and an evaluation. Returns their losses."""
    import torch
    import torch.distributed as dist
    import transformers

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    transformers.set_seed(1 + dist.get_rank())
    losses = []
    for step in range(2):
        loss = model(**batch(name, model.config, with_image=(step + dist.get_rank()) % 2 == 0)).loss
        loss.backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad():
        return [*losses, model.eval()(**batch(name, model.config, with_image=True)).loss]


def check(name: str, folder: Path, stage: int = 3, recompute: bool = False, experts: bool = False) -> dict[str, Any]:
    """Run on every rank. Returns by how much each result differs from the plain model's."""
    import torch
    from safetensors.torch import load_file

    import sharded
    from sharded.integrations.transformers import from_pretrained, iter_weights
    from tests.support.plain import Plain

    def distance(actual: Any, expected: Any) -> float:
        if actual.keys() != expected.keys():
            raise AssertionError(f"The names differ in {sorted(actual.keys() ^ expected.keys())}.")
        gaps = [(actual[key].double() - value.double()).abs().max() for key, value in expected.items() if value.numel()]
        return float(torch.stack(gaps).max())

    torch.manual_seed(0)
    module = build(name)
    plain = Plain(copy.deepcopy(module))
    expected_losses = train(name, plain, plain.after_backward)
    model = sharded.ShardedModule(module, stage=stage, recompute=recompute, experts=experts, device="cpu")
    losses = train(name, model)
    if experts and any("experts" in unit for unit in sharded.stats(model).gathers_by_unit):
        raise AssertionError("The experts were gathered.")
    expected = plain.state_dict()
    result = {"loss": distance(dict(enumerate(losses)), dict(enumerate(expected_losses)))}
    result["weights"] = distance(dict(sharded.iter_full(model)), expected)

    sharded.export(folder / name, model)
    reopened = type(module).from_pretrained(folder / name, dtype=torch.float64)
    opened = reopened.state_dict()
    # Some architectures keep a few tensors in float32, whatever type is asked for.
    result["export"] = distance(opened, {key: value.to(opened[key].dtype) for key, value in expected.items()})
    files = {
        key: value for file in (folder / name).glob("model*.safetensors") for key, value in load_file(file).items()
    }
    result["engine"] = distance(dict(iter_weights(model)), files)

    initialize = type(module).initialize_weights

    def initialize_with_a_seed(loading: Any) -> None:
        """Only now, since some constructors draw numbers even on the meta device."""
        torch.manual_seed(0)
        initialize(loading)

    def reloaded(path: Path) -> float:
        """Every weight and buffer from our from_pretrained, against transformers'."""
        states = []
        for load in (
            type(module).from_pretrained,
            functools.partial(from_pretrained, model_class=type(module), device="cpu"),
        ):
            with mock.patch.object(type(module), "initialize_weights", initialize_with_a_seed):
                loaded = load(path, dtype=torch.float64)
            states.append(dict(sharded.iter_full(loaded)) | dict(loaded.named_buffers()))
        return distance(*states)

    result["reload"] = reloaded(folder / name)
    # The files of the model without its head. One that is all base, as CLIP is, loses its projections.
    headless = reopened.base_model
    state = headless.state_dict()
    if headless is reopened:  # BLIP keeps its tied bias, which transformers would leave as uninitialized memory.
        state = {key: value for key, value in state.items() if not re.search("projection|logit_|cls.*weight", key)}
    headless.save_pretrained(folder / f"{name}-base", state_dict=state)
    torch.distributed.barrier()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* newly initialized")
        result["new head"] = reloaded(folder / f"{name}-base")
    return result


def check_long_context(name: str, **options: Any) -> dict[str, Any]:
    """Run on every rank. Two steps on a padded batch that all share, without dropout. Raises `Refused`."""
    import torch

    import sharded

    def losses_of(model: Any) -> Any:
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(2):
            tokens = torch.randint(3, IMAGE_TOKEN, (2, 13), generator=torch.Generator().manual_seed(step))
            mask = torch.ones_like(tokens)
            mask[0, -3:] = 0
            losses.append(model(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    torch.manual_seed(0)
    plain = build(name).eval()
    try:
        model = sharded.ShardedModule(copy.deepcopy(plain), device="cpu", **options)
        losses = losses_of(model)
    except (sharded.ShardedError, ValueError) as error:
        if "context_parallel= cannot" in str(error):
            raise Refused(str(error).partition(". So ")[0]) from error
        raise
    if options.get("context_parallel", 1) > 1 and not sharded.stats(model).bytes_exchanged:
        raise AssertionError("The tokens were not split.")
    gap, expected = float((losses - losses_of(plain)).abs().max()), plain.state_dict()
    gaps = [float((whole - expected[key]).abs().max()) for key, whole in sharded.iter_full(model)]
    return {"loss": gap, "weights": max(gaps)}


class Refused(Exception):
    """The library has said that it cannot split this architecture's tokens."""


def sweep(device: Any, names: list[str], folder: str, long_context: bool, **options: Any) -> dict[str, Any]:
    """Each architecture's differences, or its error."""
    import torch.distributed as dist

    results: dict[str, Any] = {}
    options |= LONG_CONTEXT | {"context_parallel": dist.get_world_size()} if long_context else {}
    for name in names:
        try:
            mine: Any = check_long_context(name, **options) if long_context else check(name, Path(folder), **options)
        except Refused as refusal:
            mine = f"{REFUSED}{refusal}"
        except Exception:
            mine = traceback.format_exc(limit=-4)
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, mine)
        errors = [result for result in everyones if isinstance(result, str)]
        results[name] = errors[0] if errors else {key: max(result[key] for result in everyones) for key in mine}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--stage", type=int, choices=(2, 3), default=3)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--long-context", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - set(ARCHITECTURES):
        parser.error(f"{', '.join(sorted(unknown))} is not in the zoo. See --help.")
    with tempfile.TemporaryDirectory() as folder:
        names = args.names or (LANGUAGE_MODELS if args.long_context else list(ARCHITECTURES))
        options = {"names": names, "stage": args.stage, "recompute": args.recompute, "long_context": args.long_context}
        results = launch("benchmarks.zoo:sweep", args.ranks, "cpu", folder=folder, **options)
    passed, refused, tolerance = 0, 0, SPLIT_TOLERANCE if args.long_context else TOLERANCE
    for name, result in results.items():
        good = not isinstance(result, str) and all(gap <= tolerance for gap in result.values())
        is_refused = isinstance(result, str) and result.startswith(REFUSED)
        passed, refused = passed + good, refused + is_refused
        text = result if isinstance(result, str) else "  ".join(f"{key} {gap:.0e}" for key, gap in result.items())
        if is_reporter():
            print(f"{name:<20} {'ok    ' if good else '      ' if is_refused else 'FAILED'}  {text}")
    if is_reporter():
        print(f"{passed} of {len(results)} architectures are within {tolerance} of the plain model.")
    sys.exit(passed + refused < len(results))


if __name__ == "__main__":
    main()
