"""Quantized weights, and those that say how they are gathered, held against the unsharded model."""

import copy
from unittest import mock

import bitsandbytes
import pytest
import torch
from torch import nn
from torchao import quantization

import sharded
from sharded.comm.transports import Transport
from tests.support.memory import LiveBytes

pytestmark = pytest.mark.every_backend
KINDS = ["4-bit", "4-bit, scales too", "nf4", "int8"]
WIDTH = 128


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.low, self.base = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        if kind.startswith("4-bit"):
            options = {"quant_type": "nf4", "compress_statistics": kind != "4-bit"}
            self.base = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, **options).to(torch.get_default_device())
        elif kind == "nf4":
            self.base.weight = nn.Parameter(quantization.to_nf4(self.base.weight.detach()), requires_grad=False)
        else:
            quantization.quantize_(self.base, quantization.Int8WeightOnlyConfig())

    def forward(self, x):
        return self.base(x + self.low(x)).tanh()


def build(kind, seed=0, layers=3):
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(seed)
    return nn.Sequential(*(Block(kind) for _ in range(layers)))


def leaves(state):
    """The plain tensors in a state dict, also those inside torchao's."""
    found = {}
    for name, value in state.items():
        inner = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else None
        found |= {name: value} if inner is None else {f"{name}.{part}": getattr(value, part) for part in inner}
    return {name: value.detach().as_subclass(torch.Tensor) for name, value in found.items()}


def train(model, steps=3):
    """All ranks have the same data, so one plain process is the judge."""
    optimizer, losses = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.5), []
    for step in range(steps):
        losses.append(model(torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step))).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach(), leaves(dict(sharded.iter_full(model)))


def plain_result(ranks, make, *arguments):
    """From a rank, which has the same device and so the same kernels and random numbers."""
    return ranks.run(lambda: train(make(*arguments)))[0]


OPTIONS = [{}, {"stage": 2}, {"offload": True}, {"activation_budget": "16KiB"}]


@pytest.mark.parametrize(("world", "options"), [*((2, one) for one in OPTIONS), (3, {"recompute": True}), (1, {})])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_holds_its_share_and_training_gives_the_unsharded_result(ranks, kind, world, options):
    def run():
        # The other ranks start from other weights, and take rank zero's.
        model = sharded.ShardedModule(module := build(kind, torch.distributed.get_rank()), **options)
        held = sum(one.to_local().nbytes for one in module[0].base.parameters())
        assert held <= 1.15 * sum(one.nbytes for one in leaves(build(kind)[0].base.state_dict()).values()) / world
        return train(model)

    expected = plain_result(ranks, build, kind)
    torch.testing.assert_close(ranks.run(run, world=world), [expected] * world, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_wholes_travel_packed_and_do_not_stay_for_the_backward(ranks, kind):
    def run():
        model = sharded.ShardedModule(build(kind, layers=12).requires_grad_(False), units=[nn.Linear])
        with LiveBytes() as memory:
            loss = model(torch.randn(1, WIDTH, requires_grad=True)).sum()
            held, gathered = memory.now, sharded.stats(model).bytes_gathered
        loss.backward()
        return held, gathered - 12 * 4 * WIDTH**2

    for held, gathered in ranks.run(run):
        assert held < 4 * WIDTH**2 and gathered < 12 * WIDTH**2 * (1.1 if kind == "int8" else 0.6)


@pytest.mark.parametrize("kind", KINDS)
def test_saving_loading_copying_and_unwrapping(ranks, tmp_path, kind):
    def save():
        model = sharded.ShardedModule(build(kind))
        sharded.save(tmp_path / "ours", model)
        if torch.distributed.get_rank() == 0:
            torch.save(model.state_dict(), tmp_path / "torch.pt")
        torch.distributed.barrier()
        return train(copy.deepcopy(model)), train(sharded.unwrap(model))

    def load():
        sharded.load(tmp_path / "ours", first := sharded.ShardedModule(build(kind, 1)))
        (second := sharded.ShardedModule(build(kind, 2))).load_state_dict(build(kind).state_dict())
        return train(first), train(second)

    def compare_rank_zeros_file():
        saved = leaves(torch.load(tmp_path / "torch.pt", weights_only=False))
        torch.testing.assert_close(saved, leaves(build(kind).state_dict()), rtol=0, atol=0, check_device=False)

    expected = plain_result(ranks, build, kind)
    for result in *ranks.run(save), *ranks.run(load, world=3):
        torch.testing.assert_close(result, (expected, expected), rtol=0, atol=1e-6)
    ranks.run(compare_rank_zeros_file)


def test_scales_are_never_cast(ranks):
    def run():
        model = sharded.ShardedModule(build("4-bit"), param_dtype=torch.bfloat16)
        output = model(torch.ones(2, WIDTH)).float()
        with pytest.raises(sharded.ShardedError, match="scales of a quantized weight have been cast"):
            sharded.ShardedModule(build("4-bit")).bfloat16()[0].base(torch.ones(2, WIDTH, dtype=torch.bfloat16))
        torch.testing.assert_close(output, build("4-bit")(torch.ones(2, WIDTH)), rtol=0, atol=0.02)

    ranks.run(run)


def float8(gathers_it):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(6)))
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers_it)
    return convert_to_float8_training(module, config=config)


@pytest.mark.parametrize(("world", "recompute"), [(2, False), (3, True)])
def test_float8_training_gathers_one_byte_a_weight(ranks, world, recompute):
    def run(gathers_it):
        model = sharded.ShardedModule(float8(gathers_it), recompute=recompute)
        with LiveBytes() as memory:
            loss = model(torch.randn(1, WIDTH)).sum()
            measured = sharded.stats(model).bytes_gathered, memory.now
        del loss
        result = train(model)
        assert "Float8Cast" in type(sharded.unwrap(model)[0][0].weight).__name__ or not gathers_it
        return result, measured

    (result, (gathered, held)), *_ = ranks.run(run, True, world=world)
    torch.testing.assert_close(result, plain_result(ranks, float8, False), rtol=0, atol=1e-6)
    assert gathered == 6 * WIDTH * (-WIDTH % world + WIDTH) and held < 3 * WIDTH**2


@pytest.mark.parametrize(("options", "all_reduces"), [({}, 1), ({"offload": True}, 1), ({"static": True}, 4)])
def test_float8_weights_take_their_scales_in_one_all_reduce_and_never_use_a_stale_one(ranks, options, all_reduces):
    def run():
        model, plain, x = sharded.ShardedModule(float8(True), **options), float8(False), torch.ones(2, WIDTH)
        optimizer, state = torch.optim.SGD(model.parameters(), 0.5), plain.state_dict()
        counted = mock.patch.object(Transport, "all_reduce", autospec=True, side_effect=Transport.all_reduce)
        for _ in range(3):
            with counted as ours, mock.patch("torchao.float8.float8_utils.all_reduce") as torchaos:
                for _ in range(2):
                    model(x).sum().backward()
            optimizer.step()
        assert (ours.call_count, torchaos.call_count) == (all_reduces, 0)
        assert sharded.stats(model).gathers_by_unit["3"] == 3 * 2 * 2  # The graph has kept no weight.

        def compare():
            torch.testing.assert_close(model(x), plain(x), rtol=0, atol=1e-6)

        # Each edit makes a weight's largest value much larger, so that an old scale would cut it off.
        model.load_state_dict(state)
        compare()
        for one in model.module, plain:
            one[1][0].weight.data.mul_(3)
        compare()
        rows = model.module[2][0].weight.to_local() if torch.distributed.get_rank() == 0 else None
        for _ in range(2):  # One rank edits its rows, in a way that torch does not count.
            plain[2][0].weight.data[: WIDTH // 2] *= 3
            if rows is not None:
                rows.data.mul_(3)
            compare()
        plain[2][0].weight.data[: WIDTH // 2] *= 3
        if rows is not None:
            rows.data.mul_(3)
        del rows
        compare()

    ranks.run(run)


def test_a_subclass_with_its_own_gather_is_honoured_and_one_without_is_refused(ranks):
    def run():
        class Halved(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl

            def detach(self):
                return super().detach().as_subclass(type(self))

        class Gathered(Halved):
            def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
                return (self.bfloat16(),), (mesh.size(), tuple(outer_size))

            def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
                assert metadata == (2, (5, 4))
                return outputs[0].to(param_dtype), outputs

        module = nn.Linear(4, 5)
        module.weight = nn.Parameter(torch.randn(5, 4).as_subclass(Halved))
        with pytest.raises(sharded.ShardedError, match="weight is a Halved"):
            sharded.ShardedModule(module)
        module.weight = nn.Parameter((weight := torch.randn(5, 4)).as_subclass(Gathered))
        output = sharded.ShardedModule(module)(torch.eye(4))
        output.sum().backward()
        torch.testing.assert_close(output, weight.bfloat16().float().T + sharded.full(module.bias))
        assert sharded.full(module.weight.grad).tolist() == [[1] * 4] * 5

    ranks.run(run)
