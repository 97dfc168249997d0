"""Hugging Face folders load, and `from_pretrained` opens ours."""

import json

import pytest
import safetensors.torch
import torch

import sharded
from tests.checkpoint.common import assert_same, names_in, state_of

TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    # Its files hold a matrix for each expert, and its modules one stacked tensor.
    "mixtral": SIZES | {"num_key_value_heads": 2, "num_local_experts": 11, "experts_implementation": "eager"},
}


def auto():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM


def make(kind, seed=0):
    from transformers import AutoConfig

    torch.manual_seed(seed)
    return auto().from_config(AutoConfig.for_model(kind, **CONFIGS[kind])).eval()


def write_bin_files(model, folder):
    state = model.state_dict()
    files = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


WRITERS = {
    "one-file": lambda model, folder: model.save_pretrained(folder),
    "many-files": lambda model, folder: model.save_pretrained(folder, max_shard_size=1000),
    "bin": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
    "many-bins": write_bin_files,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", CONFIGS)
def test_hugging_face_folders_load_into_shards(ranks, tmp_path, kind, writer):
    def run():
        model = sharded.ShardedModule(make(kind, 1), device="cpu")
        sharded.load(tmp_path, model)
        return state_of(model)

    model = make(kind)
    WRITERS[writer](model, tmp_path)
    assert_same(ranks.run(run), [state_of(model)] * 2)


def test_a_file_without_the_head_and_with_obsolete_buffers_loads(tmp_path):
    first, second = make("llama"), make("llama", 1)
    obsolete = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    safetensors.torch.save_file(first.model.state_dict() | obsolete, tmp_path / "model.safetensors")
    sharded.load(tmp_path, second)
    assert_same(state_of(second), state_of(first))


@pytest.mark.parametrize("kind", CONFIGS)
def test_from_pretrained_opens_exports_and_checkpoints_with_the_same_logits(ranks, tmp_path, kind):
    def run():
        model = sharded.ShardedModule(make(kind), device="cpu")
        config = model.config.to_dict()
        sharded.export(tmp_path / "export", model)
        sharded.export(tmp_path / "half", model, dtype=torch.bfloat16)
        sharded.save(tmp_path / "one", model)
        sharded.save(tmp_path / "all", model, writers="all")
        assert model.config.to_dict() == config

    ranks.run(run)
    plain = make(kind)
    for name in ("export", "one", "all"):
        opened, report = auto().from_pretrained(
            tmp_path / name, output_loading_info=True, experts_implementation="eager"
        )
        assert not any(report.values())
        assert_same(opened(TOKENS).logits, plain(TOKENS).logits)
        other = make(kind, 1)
        sharded.load(tmp_path / name, other)
        assert_same(state_of(other), state_of(plain))
    assert auto().from_pretrained(tmp_path / "half").dtype == torch.bfloat16

    plain.save_pretrained(tmp_path / "theirs")
    assert_same(*(safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("export", "theirs")))


def test_a_tie_that_the_config_does_not_declare_survives_from_pretrained(tmp_path):
    model = make("mixtral")
    model.lm_head.weight = model.model.embed_tokens.weight
    sharded.export(tmp_path / "export", model)
    assert_same(state_of(auto().from_pretrained(tmp_path / "export")), state_of(model))


def test_a_part_of_a_model_gets_no_config_for_from_pretrained_to_fill_up(tmp_path):
    sharded.export(tmp_path / "export", make("llama"), only=["*.mlp"])
    assert names_in(tmp_path / "export") == ["manifest.json", "model.safetensors"]


def test_a_hugging_face_model_becomes_a_graph(tmp_path):
    model = make("llama")
    sharded.export(tmp_path / "model.pt2", model, format="pt2", example_inputs={"input_ids": TOKENS})
    graph = torch.export.load(tmp_path / "model.pt2").module()
    assert_same(graph(input_ids=TOKENS).logits, model(TOKENS).logits, 1e-6)
    assert model.config.use_cache
