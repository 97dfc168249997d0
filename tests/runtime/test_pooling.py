"""The memory that the wholes of CPU ranks are given, and which of them get the same again at the next step."""

import weakref

import pytest
import torch
from torch import nn

import sharded
from sharded.comm.pool import ANCHOR_BYTES, POOLED_BYTES, SLACK_BYTES
from tests.scenarios.models import WIDTH, Block


@pytest.mark.parametrize("frozen", [True, False])
def test_a_large_embedding_keeps_its_buffer_between_steps_only_if_it_is_frozen(ranks, frozen):
    def program():
        torch.manual_seed(0)
        embedding = nn.Embedding(POOLED_BYTES // (4 * WIDTH) + 1, WIDTH, dtype=torch.float32)
        module = nn.Sequential(embedding.requires_grad_(not frozen), *(Block(dropout=0).float() for _ in range(3)))
        tokens = torch.tensor([0, 5, embedding.num_embeddings - 1])
        expected = module(tokens).detach()
        model, storages = sharded.ShardedModule(module, units=[Block]), []
        embedding.register_forward_pre_hook(lambda m, args: storages.append(weakref.ref(m.weight.untyped_storage())))
        for _ in range(2):
            output = model(tokens)
            assert torch.equal(output, expected)
            output.sum().backward()
        first, second = (storage() for storage in storages)
        assert first is second and (first is not None) == frozen

    ranks.on("gloo").run(program)


def test_a_whole_has_bytes_to_spare_in_a_pass_but_not_where_the_user_keeps_it(ranks):
    def program():
        torch.manual_seed(0)
        module = nn.Linear(ANCHOR_BYTES // (4 * 600) + 1, 600, dtype=torch.float32)  # 600 rows need no padding.
        x, spare = torch.ones(module.in_features, dtype=torch.float32), []
        weight, expected = module.weight.detach().clone(), module(x).detach()
        model = sharded.ShardedModule(module)
        module.register_forward_pre_hook(lambda m, args: spare.append(m.weight.untyped_storage().nbytes()))
        assert torch.equal(model(x), expected)
        assert spare == [weight.nbytes + SLACK_BYTES]
        for whole in sharded.full(module.weight), dict(sharded.iter_full(model))["weight"]:
            assert torch.equal(whole, weight) and whole.untyped_storage().nbytes() == weight.nbytes

    ranks.on("gloo").run(program)
