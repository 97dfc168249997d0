"""Which wholes of CPU ranks come back in the memory that they had at the last step."""

import weakref

import pytest
import torch
from torch import nn

import sharded
from sharded.comm.pool import POOLED_BYTES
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
