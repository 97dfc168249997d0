"""Real architectures from transformers, small, on ranks that route to other experts or have no image."""

import pytest
import torch
import transformers as hf

from tests.scenarios.models import sgd

VOCABULARY, IMAGE_TOKEN = 37, 36
WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def train(ctx, model, draw_batch, steps):
    """Returns, for each step, the parameters that this rank itself had a use for. Only the plain side can tell."""
    optimizer, reached = sgd(model), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(**draw_batch(step)).loss
        if ctx.plain:
            names, parameters = zip(*model.named_parameters(), strict=True)
            grads = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
            reached.append({name for name, grad in zip(names, grads, strict=True) if grad is not None})
        ctx.backward(loss)
        optimizer.step()
        ctx.record(loss, [parameter.grad is None for parameter in model.parameters()])
    return reached


def assert_ranks_differed(ctx, reached):
    if ctx.plain:
        everyone = [None] * ctx.world
        torch.distributed.all_gather_object(everyone, reached)
        assert everyone[0] != everyone[1]


@pytest.mark.parametrize("units", [None, ["*.expert_?"]], ids=["automatic_units", "a_unit_for_each_expert"])
def test_switch_transformers_trains_when_each_rank_leaves_other_experts_without_a_token(ranks, units):
    def loop(ctx):
        config = hf.SwitchTransformersConfig(
            vocab_size=VOCABULARY,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_heads=2,
            num_layers=2,
            num_decoder_layers=2,
            num_sparse_encoder_layers=1,
            num_sparse_decoder_layers=1,
            num_experts=6,
            decoder_start_token_id=0,
        )
        model = ctx.wrap(hf.SwitchTransformersForConditionalGeneration(config).train())

        def draw_batch(step):
            return {"input_ids": ctx.randint(VOCABULARY, 1, 3), "labels": ctx.randint(VOCABULARY, 1, 2)}

        assert_ranks_differed(ctx, train(ctx, model, draw_batch, steps=4))

    ranks.assert_same_as_plain(loop, worlds=[2], units=units)


def test_mixtral_trains_when_ranks_route_to_other_rows_of_its_stacked_experts(ranks):
    def loop(ctx):
        config = hf.MixtralConfig(
            vocab_size=VOCABULARY,
            num_key_value_heads=1,
            num_local_experts=7,
            output_router_logits=True,
            experts_implementation="eager",  # The grouped kernel has no float64.
            **WIDTHS,
        )
        model = ctx.wrap(hf.MixtralForCausalLM(config).train())
        train(ctx, model, lambda step: dict.fromkeys(["input_ids", "labels"], ctx.randint(VOCABULARY, 1, 3)), steps=4)

    ranks.assert_same_as_plain(loop, worlds=[2])


@pytest.mark.parametrize("recompute", [False, True])
def test_llava_trains_when_one_rank_both_or_neither_has_an_image(ranks, recompute):
    has_image = [(True, False), (False, True), (False, False), (True, True), (False, True)]

    def loop(ctx):
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **WIDTHS),
            text_config=hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=1, **WIDTHS),
            image_token_index=IMAGE_TOKEN,
            image_seq_length=4,
        )
        model = ctx.wrap(hf.LlavaForConditionalGeneration(config).train())

        def draw_batch(step):
            tokens = ctx.randint(IMAGE_TOKEN, 1, 8)
            batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
            if has_image[step][ctx.rank]:
                tokens[:, 1:5] = IMAGE_TOKEN
                batch["pixel_values"] = ctx.randn(1, 3, 8, 8)
            return batch

        assert_ranks_differed(ctx, train(ctx, model, draw_batch, len(has_image)))

    ranks.assert_same_as_plain(loop, worlds=[2], recompute=recompute)
