"""The three options at once, and with the other features."""

import copy
from unittest import mock

import pytest
import torch

import sharded
from sharded.runtime.long_context import offloading
from tests.long_context.chunked_models import CLASSES, causal, warnings_of_chunks

ALL = {"context_parallel": 2, "chunk_tokens": 4, "offload_activations": True}


def with_lora(module):
    import peft

    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def mixture():
    return causal("mixtral", num_local_experts=3, output_router_logits=True, router_aux_loss_coef=0.5)


def compile_blocks(model):
    for block in model.model.layers:
        block.compile(backend="aot_eager")


def batch(number):
    """17 tokens leave one rank 9 and the other 8."""
    tokens = torch.randint(CLASSES, (1, 17), generator=torch.Generator().manual_seed(number), device="cpu")
    return dict.fromkeys(["input_ids", "labels"], tokens.to(torch.get_default_device()))


def assert_trains_alike(model, plain, tolerance=1e-5):
    rank, size = sharded.data_ranks(model)
    optimizers = [torch.optim.SGD([p for p in one.parameters() if p.requires_grad], lr=0.1) for one in (model, plain)]
    for step in range(2):
        with mock.patch.object(offloading, "MIN_BYTES", 1), warnings_of_chunks() as warned:
            loss = model(**batch(step * size + rank)).loss
            assert offloading.HOST_MEMORY.held
            loss.backward()
        assert not warned
        expected = [plain(**batch(step * size + group)).loss for group in range(size)]
        (sum(expected) / size).backward()
        torch.testing.assert_close(loss, expected[rank], rtol=tolerance, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for (name, ours), theirs in zip(trained(model), dict(trained(plain)).values(), strict=True):
        torch.testing.assert_close(sharded.full(ours), sharded.full(theirs), rtol=0, atol=tolerance, msg=name)


def trained(model):
    return [(name, param) for name, param in model.named_parameters() if param.requires_grad]


CASES = {
    "lora": (lambda: with_lora(causal("llama")), {"recompute": True}),
    "experts": (mixture, {"experts": True, "recompute": True}),
    "adapted experts": (lambda: with_lora(mixture()), {"experts": True}),
    "budget": (lambda: causal("llama", tie_word_embeddings=True), {"activation_budget": 12000}),
    "compiled": pytest.param(lambda: causal("llama"), {"compiled": True}, marks=pytest.mark.slow),
    "compiled, recomputed": pytest.param(
        lambda: causal("llama"), {"compiled": True, "recompute": True}, marks=pytest.mark.slow
    ),
    "replicas": pytest.param(lambda: causal("llama"), {"shard_size": 2}, marks=pytest.mark.slow),
}


@pytest.mark.parametrize(("build", "options"), CASES.values(), ids=CASES)
def test_all_three_train_as_the_plain_model(ranks, build, options):
    def run(compiled=False, **options):
        plain = copy.deepcopy(module := build())
        model = sharded.ShardedModule(module, **ALL, **options)
        if compiled:
            compile_blocks(model)
        assert_trains_alike(model, plain)

    ranks.on("sim").run(run, world=4 if "shard_size" in options else 2, **options)


def test_all_three_train_an_adapter_on_a_four_bit_base(ranks, tmp_path):
    def run():
        import peft
        import transformers

        from sharded.integrations.transformers import from_pretrained

        def load(**options):
            torch.manual_seed(0)
            adapter = peft.LoraConfig(r=2, target_modules="all-linear")
            four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            return from_pretrained(tmp_path, quantization_config=four_bits, adapter=adapter, **options).train()

        assert_trains_alike(load(recompute=True, **ALL), load())

    causal("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    ranks.on("sim").run(run)


def test_logits_of_a_split_training_call_name_the_cure_and_those_of_a_validation_are_there(ranks):
    def run():
        plain = copy.deepcopy(module := causal("llama"))
        model = sharded.ShardedModule(module, **ALL | {"chunk_tokens": 8})  # One rank has more tokens, and one has not.
        logits = model(**batch(0)).logits.float()
        with pytest.raises(sharded.ShardedError, match="without labels"):
            logits.argmax(-1)
        with torch.no_grad():
            torch.testing.assert_close(model(**batch(0)).logits, plain(**batch(0)).logits)

    ranks.run(run)
