"""`offload_activations=True`, on the simulated device. A race fails a test."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import sharded
from sharded.runtime import host_memory
from sharded.runtime.long_context import offloading
from tests import simulator
from tests.long_context.chunked_models import CLASSES, Decoder, next_token_loss, train
from tests.support.memory import LiveBytes

ACTIVATION = 512 * 64 * 4


def stack(**options):
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(12)]
    return sharded.ShardedModule(nn.Sequential(*blocks), **{"offload_activations": True} | options)


@pytest.mark.parametrize(
    "options", [{}, {"recompute": True, "chunk_tokens": 4}, {"activation_budget": 20000, "offload": True}], ids=str
)
def test_training_is_the_plain_models(ranks, options):
    def loop(context):
        model = context.wrap(Decoder(depth=3))
        with mock.patch.object(offloading, "MIN_BYTES", 1):
            train(context, model)
            tokens = context.randint(CLASSES, 2, 9)
            first, second = (next_token_loss(model(one), one) for one in (tokens, tokens.flip(1)))
            context.backward(first, retain_graph=True)
            context.backward(first + second)

    ranks.on("sim").assert_same_as_plain(loop, worlds=[2], stages=[3], offload_activations=True, **options)


def test_activations_leave_the_device_once_weights_stay_and_the_host_never_waits(ranks):
    def run(options, saved):
        model, x = stack(**options), torch.randn(512, 64)
        for _ in range(2):
            model(x).sum().backward()
        model.zero_grad()
        with LiveBytes(x.device) as memory, simulator.watch() as seen:
            loss = model(x).sum()
            assert offloading.HOST_MEMORY.held == saved * ACTIVATION and memory.now < ACTIVATION
            loss.backward()
        assert memory.peak < 10 * ACTIVATION and not seen.waits and not offloading.HOST_MEMORY.held

    ranks.on("sim").run(run, {}, 24)
    ranks.on("sim").run(run, {"recompute": True}, 12)
    ranks.on("sim").run(run, {"activation_budget": 17 * ACTIVATION}, 17)


def test_a_block_computes_between_the_start_of_a_copy_and_the_wait_for_it(ranks):
    def run():
        model, events, stock = stack(recompute=True), [], offloading._Copy

        class Noted(stock):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.began = len(events)

            def for_current_stream(self):
                uploads.append(len(events) - self.began)
                return super().for_current_stream()

            def wait_on(self, stream):
                downloads.append(len(events) - self.began)
                super().wait_on(stream)

        uploads, downloads = [], []
        for block in model.module:
            block[1].register_forward_hook(lambda *_: events.append(1))
        with mock.patch.object(offloading, "_Copy", Noted):
            model(torch.randn(512, 64)).sum().backward()
        assert offloading._copy_stream(torch.empty(0).device) != torch.accelerator.current_stream()
        assert len(downloads) == len(uploads) == 12 and min(downloads) >= 1 and uploads[1:] == [1] * 11

    ranks.on("sim").run(run)


def test_an_edit_of_a_saved_tensor_is_the_plain_error(ranks):
    def run():
        model, x = stack(), torch.randn(512, 64)
        loss = model(x).sum()
        x.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    ranks.on("sim").run(run)


def test_too_little_host_memory_is_an_error_with_the_size(ranks):
    def run():
        model, memory = stack(), host_memory.HostMemory()

        def left():
            return SimpleNamespace(available=4 * ACTIVATION + 5 - memory.held)

        with mock.patch.object(offloading, "HOST_MEMORY", memory), mock.patch("psutil.virtual_memory", left):
            with pytest.raises(sharded.ShardedError, match=r"at least 640\.0 KiB of pinned host memory"):
                model(torch.randn(512, 64))
        model(torch.randn(512, 64)).sum().backward()

    ranks.on("sim").run(run)


def test_little_pinned_memory_is_lost_to_rounding(ranks):
    def run():
        before, size = simulator.pinned_bytes(), 17 * 2**20 + 1
        blocks = host_memory.HostMemory().allocate(size)
        assert sum(map(len, blocks)) == size and simulator.pinned_bytes() - before < 1.125 * size

    ranks.on("sim").run(run)
