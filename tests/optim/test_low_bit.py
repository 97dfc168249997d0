"""8-bit AdamW from torchao and from bitsandbytes."""

import contextlib

import pytest
import torch
from torch import nn

import sharded


def test_the_8_bit_adamw_of_torchao_is_refused_with_a_cure_that_gives_the_plain_result(ranks):
    def train(context):
        from torchao.optim import AdamW8bit

        torch.set_default_dtype(torch.float32)
        model = context.wrap(nn.Linear(64, 64))  # The smallest matrix whose state is quantized.
        optimizer = AdamW8bit(model.parameters())
        warns = pytest.warns(sharded.optim.OptimizerWarning, match="lerp.* keeps the state 'exp_avg' of weight whole")
        with contextlib.nullcontext() if context.plain else warns:
            for step in range(3):
                optimizer.zero_grad()
                context.backward(model(context.randn(4, 64)).square().mean())
                if not context.plain and step == 0:
                    with pytest.raises(sharded.ShardedError, match=r"AdamW8bit compiles its step.*force_eager"):
                        optimizer.step()
                with torch.compiler.set_stance("force_eager"):
                    optimizer.step()

    ranks.assert_same_as_plain(train, worlds=(2,), stages=(3,))


def test_the_8_bit_adamw_of_bitsandbytes_gives_the_plain_result(ranks):
    def train(context):
        from bitsandbytes.optim import AdamW8bit

        torch.set_default_dtype(torch.float32)
        model = context.wrap(nn.Linear(64, 64))
        optimizer = AdamW8bit(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            context.backward(model(context.randn(4, 64)).square().mean())
            optimizer.step()

    ranks.assert_same_as_plain(train, worlds=(2,), stages=(3,))
