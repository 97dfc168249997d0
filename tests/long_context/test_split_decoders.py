"""`context_parallel=` on transformers' decoders. The judge is the plain model on each group's batch."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import sharded
from benchmarks import zoo
from tests.long_context.decoders import TOLERANCE, batches, decoder, require_split, tokens, train

SAME = {"worlds": (2,), "stages": (3,), "tolerance": TOLERANCE, "context_parallel": 2}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {
    "sdpa": ({}, {}),
    "heads that do not divide": ({"heads": (9, 3), "hidden_size": 18}, {"recompute": True}),
    "one head": ({"heads": (1, 1)}, {"activation_budget": 10**9, "stages": (2,)}),
    "a window": ({"family": "Mistral", "sliding_window": 5, "heads": (4, 1)}, {"recompute": True}),
    "eager, with sinks": ({"family": "GptOss", "attention": "eager", "sliding_window": 5, **MIXTURE}, {}),
    "experts": ({"family": "Mixtral", **MIXTURE}, {"experts": True, "recompute": True}),
    "frequencies by length": ({"rope_parameters": DYNAMIC, "max_position_embeddings": 20}, {}),
    "positions by the mask": ({"family": "OPT", "ffn_dim": 8, "dropout": 0.0, "init_std": 0.3}, {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_split_decoder_trains_as_the_plain_one_with_padding_and_packing(ranks, name):
    built, options = MODELS[name]

    def loop(context):
        model = context.wrap(decoder(**built))
        train(context, model, batches(2))
        require_split(context, model)

    ranks.assert_same_as_plain(loop, **SAME | options)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "options"), [(4, {"shard_size": 2}), (2, {"experts": True, "chunk_tokens": 8})])
def test_four_ranks_split_fewer_key_heads_or_form_two_groups(ranks, size, options):
    def loop(context):
        model = context.wrap(decoder("Mixtral", heads=(6, 2), **MIXTURE))
        for batch in batches(size):
            context.record(loss := model(**batch).loss)
            context.backward(loss)
        require_split(context, model)

    ranks.assert_same_as_plain(loop, **SAME | options | {"worlds": (4,), "context_parallel": size, "recompute": True})


def test_outputs_are_whole_for_a_loss_of_ones_own_and_for_other_heads(ranks):
    def loop(context):
        model, ids = context.wrap(module := decoder()), tokens(2)
        module.gradient_checkpointing_enable()
        embeddings = torch.randn(2, 9, 12, generator=torch.Generator().manual_seed(0), device="cpu")
        embeddings = embeddings.to(context.device).requires_grad_()
        first = model(inputs_embeds=embeddings, output_hidden_states=True)
        context.record(first.logits, first.hidden_states)
        context.backward(first.logits.square().mean() + first.hidden_states[1].sum())
        context.record(embeddings.grad)
        # A split call and an unsplit one in one backward, with another loss on each rank.
        split, short = model(ids, return_dict=False)[0], model(ids[:, :1]).logits
        context.backward(split[:, context.rank :].tanh().mean() + short.mean())
        context.backward(model(ids, labels=ids, num_items_in_batch=5).loss)
        classifier = context.wrap(decoder(head="ForSequenceClassification"))
        train(context, classifier, [{"input_ids": ids, "labels": torch.tensor([0, 1])}])
        require_split(context, classifier)

    ranks.assert_same_as_plain(loop, **SAME)


def test_generation_and_validation_on_one_rank_or_on_other_data_run_unsplit(ranks):
    def loop(context):
        model, ids = context.wrap(decoder(), sync_buffers=False), tokens(2)
        for _ in range(2):
            train(context, model.train(), [{"input_ids": ids, "labels": ids}])
            with torch.no_grad():
                model.eval()
                context.record(model(ids, labels=ids).loss, model(tokens(1), labels=tokens(1)).loss)
                context.record(model.generate(ids, max_new_tokens=2, do_sample=False))
                context.record(model(ids[:, :1], past_key_values=model(ids).cache).logits)
                if context.rank == 0:
                    context.record(model(ids, labels=ids).loss)
        before = 0 if context.plain else sharded.stats(model).bytes_exchanged
        train(context, model.train(), [{"input_ids": ids, "labels": ids}])
        assert context.plain or sharded.stats(model).bytes_exchanged > before

    ranks.assert_same_as_plain(loop, **SAME | {"stages": (2, 3)})


def flash(query, key, value, padding, query_length, is_causal, position_ids=None, sliding_window=None, **_):
    """What the kernels compute, from the arguments that transformers hands to them."""
    index = torch.arange(query_length)
    seen = (index[:, None] >= index) & (index[:, None] - index < sliding_window)
    if padding is not None:
        seen = seen & padding[:, None, None, :] & padding[:, None, :, None]
    else:
        samples = (position_ids == 0).cumsum(1)
        seen = seen & (samples[:, None, :, None] == samples[:, None, None, :])
    tensors = (one.transpose(1, 2) for one in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*tensors, seen, enable_gqa=True).transpose(1, 2)


def test_flash_attention_is_given_the_whole_padding_and_positions(ranks):
    def loop(context):
        module = decoder("Mistral", sliding_window=5)
        module.config._attn_implementation = "flash_attention_2"
        with mock.patch("transformers.integrations.flash_attention._flash_attention_forward", flash):
            train(context, model := context.wrap(module), batches(2))
        require_split(context, model)

    ranks.assert_same_as_plain(loop, **SAME, recompute=True)


def test_no_tensor_grows_with_the_square_of_the_length(ranks):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.dtype is not torch.uint8:
                self.elements = max(self.elements, result.numel())
            return result

    def run():
        ids, sizes = tokens(2, length=1024, rows=1), []
        packed = {"position_ids": (torch.arange(1024) % 1000)[None], "use_cache": False}
        padded = (
            {"attention_mask": (torch.arange(1024) % 1000 > 2)[None]},
            {"attention_mask": torch.arange(1024)[None] < 900},
        )
        for built in {}, {"family": "Mistral", "sliding_window": 600}, {"attention": "eager"}:
            model = sharded.ShardedModule(decoder(heads=(2, 1), num_hidden_layers=1, **built), context_parallel=2)
            for given in {}, packed, *padded:
                with Largest() as largest:
                    model(ids, labels=ids, **given).loss.backward()
                sizes.append(largest.elements)
        return max(sizes)

    assert max(ranks.on("gloo").run(run)) <= 1024**2 / 8


@pytest.mark.slow
def test_adapters_and_compiled_blocks_train_as_on_the_plain_model(ranks):
    def loop(context):
        import peft

        module = decoder(num_hidden_layers=1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = context.wrap(peft.get_peft_model(module, config))
        if not context.plain:
            module.model.layers[0].compile(backend="aot_eager")
        train(context, model, batches(2)[:1] * 2)
        require_split(context, model)

    ranks.on("gloo").assert_same_as_plain(loop, **SAME)


def test_the_trial_tells_rounding_from_mixing_in_bfloat16_and_a_missing_cache_says_why(ranks):
    def run():
        ids, options = tokens(2), {"context_parallel": 2, "param_dtype": torch.bfloat16}
        outputs = sharded.ShardedModule(decoder("Mixtral", **MIXTURE), **options)(ids, labels=ids)
        with pytest.raises(sharded.ShardedError, match="has filled no cache.*use_cache=True"):
            outputs.cache.get_seq_length()
        convolving = decoder("Lfm2", layer_types=["conv", "full_attention"], initializer_range=0.02)
        with pytest.raises(sharded.ShardedError, match="cannot split the tokens of this Lfm2Model.*mixes tokens"):
            sharded.ShardedModule(convolving, **options)(ids, labels=ids)
        model = sharded.ShardedModule(decoder(), **options)
        with pytest.raises(sharded.DesyncError, match="different batches.* in labels\\."):
            model(ids, labels=tokens(1))

    ranks.run(run)


def test_positions_that_leave_out_the_padding_are_found_in_bfloat16_too(ranks):
    def run():
        module, ids, used = decoder("OPT", ffn_dim=8).bfloat16().eval(), tokens(2, length=8), []
        table = module.model.decoder.embed_positions.requires_grad_(False)
        table.weight.mul_(0.1)  # Neighbours are alike once trained, so a shift hardly shows in the outputs.
        table.register_forward_hook(lambda _, args, output: used.append(output))
        given = {"labels": ids, "attention_mask": (torch.arange(8) > 2).long().expand(2, -1)}
        module(ids, **given)
        sharded.ShardedModule(module, context_parallel=2)(ids, **given)
        torch.testing.assert_close(used[-1], used[0].chunk(2, 1)[dist.get_rank()], rtol=0, atol=0)

    ranks.run(run)


def test_neftune_adds_noise_of_the_size_that_it_has_on_the_plain_model(ranks):
    def run():
        from transformers.integrations.neftune import activate_neftune

        model, ids = sharded.ShardedModule(module := decoder(), context_parallel=2), tokens(2, length=12)
        clean = model(ids, output_hidden_states=True).hidden_states[0]
        activate_neftune(module, 12.0)  # Which bounds the noise by 12 / sqrt(12 tokens * a width of 12).
        return [float((model(ids, output_hidden_states=True).hidden_states[0] - clean).abs().max()) for _ in range(2)]

    assert all(0.9 < largest <= 1 for each in ranks.run(run) for largest in each)


@pytest.mark.parametrize("name", ["gpt2", "falcon", "deepseek_v3", "bloom", "jamba"])
def test_a_language_model_of_the_zoo_equals_the_plain_one_or_is_refused_as_the_manual_says(ranks, name):
    def run():
        try:
            return max(zoo.check_long_context(name, context_parallel=2, recompute=True, **zoo.LONG_CONTEXT).values())
        except zoo.Refused:
            return None

    (listed,) = re.findall(
        r"^\| refused \|(.*)", (Path(__file__).parents[2] / "docs/long-context.md").read_text(), re.M
    )
    for gap in ranks.on("gloo").run(run):
        assert gap is None if f"`{name}`" in listed else gap <= zoo.SPLIT_TOLERANCE
