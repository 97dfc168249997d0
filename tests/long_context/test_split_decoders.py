"""`context_parallel=` on transformers' decoders. The judge is the plain model on each group's batch."""

import pytest
import torch

import sharded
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
