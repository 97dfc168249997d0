"""Small Hugging Face models on two ranks, held against one plain process on the same global batch."""

import inspect

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import sharded
from sharded.recompute import recompute

ROWS = 4  # in the global batch
STEPS = 20
WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2}  # An odd size, so that rows do not divide.


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=32, **TOKENS, **dropout))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **TOKENS, **WIDTHS))


def t5():
    sizes = {"vocab_size": 37, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=37, max_position_embeddings=32, **WIDTHS, **NO_DROPOUT))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **WIDTHS, **NO_DROPOUT))


def build(family):
    torch.manual_seed(0)
    return family().double().train()


def batch(family, step, rank=0, world=1):
    generator = torch.Generator().manual_seed(step)
    if family.__name__ == "vit":
        pixels = torch.randn(ROWS, 3, 8, 8, generator=generator, dtype=torch.float64)
        whole = {"pixel_values": pixels, "labels": torch.randint(3, (ROWS,), generator=generator)}
    else:
        tokens = torch.randint(3, 37, (ROWS, 8), generator=generator)
        whole = {"input_ids": tokens, "labels": tokens}
    return {name: tensor.chunk(world)[rank] for name, tensor in whole.items()}


def train(model, family, rank=0, world=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    losses = []
    for step in range(STEPS):
        loss = model(**batch(family, step, rank, world)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def train_sharded(family, options, own_recomputation):
    module = build(family)
    if own_recomputation:
        module.gradient_checkpointing_enable()
    model = sharded.ShardedModule(module, device="cpu", **options)
    return train(model, family, dist.get_rank(), dist.get_world_size()), sharded.full_state_dict(model)


def with_cache(model, cache):
    """transformers has renamed this argument."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, hf.Cache))


def blocks_of(model):
    return [module for module in model.modules() if isinstance(module, hf.GradientCheckpointingLayer)]


@pytest.mark.parametrize("family", [gpt2, llama, t5, bert, vit])
@pytest.mark.parametrize(
    ("options", "own_recomputation"),
    [({"stage": 2}, False), ({"stage": 3}, False), ({"recompute": True}, False), ({}, True)],
    ids=["stage 2", "stage 3", "recomputed", "recomputed by transformers"],
)
def test_two_ranks_follow_one_plain_process(ranks, family, options, own_recomputation):
    plain = build(family)
    expected = train(plain, family)
    (first, weights), (second, _) = ranks.run(train_sharded, family, options, own_recomputation)
    # These models compute their losses and some of their norms in float32, whatever the weights' type.
    torch.testing.assert_close((first + second) / 2, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(weights, dict(plain.state_dict()), rtol=0, atol=1e-5)


def generate(model, family):
    prompt = batch(family, step=0)["input_ids"]
    return model.eval().generate(prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False, pad_token_id=0)


@pytest.mark.parametrize("family", [gpt2, llama, t5])
def test_generate_gives_the_plain_models_tokens(ranks, family):
    expected = generate(build(family), family)
    for tokens in ranks.run(lambda: generate(sharded.ShardedModule(build(family), device="cpu"), family)):
        assert torch.equal(tokens, expected)


@pytest.mark.parametrize("family", [gpt2, llama, t5])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_recomputed_blocks_read_a_key_value_cache_and_extend_it_once(family, compiled):
    def continue_a_prefix(model):
        first = model(**batch(family, 0), use_cache=True)
        second = model(**batch(family, 1), use_cache=True, **with_cache(model, cache_of(first)))
        (first.loss + second.loss).backward()
        return cache_of(second).get_seq_length(), {name: p.grad for name, p in model.named_parameters()}

    torch.compiler.reset()
    model = build(family)
    assert blocks_of(model)
    for block in blocks_of(model):
        recompute(block)
        if compiled:
            block.compile(backend="eager")
    torch.testing.assert_close(continue_a_prefix(model), continue_a_prefix(build(family)), rtol=1e-10, atol=1e-10)


def test_a_cache_that_is_overwritten_in_place_is_an_error_under_recomputation():
    model = build(llama)
    for block in blocks_of(model):
        recompute(block)
    cache = hf.StaticCache(model.config, max_cache_len=16)
    with torch.no_grad():
        model(**batch(llama, 0), **with_cache(model, cache))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(**batch(llama, 1), **with_cache(model, cache)).loss.backward()
