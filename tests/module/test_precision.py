"""`param_dtype`, `reduce_dtype` and `cast_inputs`."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from tests.support.plain import mean_over_ranks


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.LayerNorm(7), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def data(step=0):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))


@pytest.mark.every_backend
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_are_those_of_a_cast_model_summed_in_float32(ranks, stage, dtype):
    def program():
        model, cast = sharded.ShardedModule(layers(), stage=stage, param_dtype=dtype), layers().to(dtype)
        sums = [torch.zeros(param.shape) for param in cast.parameters()]
        for step in range(3):
            with model.no_sync() if step == 1 else torch.enable_grad():
                output = model(data(step))
                output.float().square().mean().backward()
            expected = cast(data(step).to(dtype))
            assert torch.equal(output, expected)
            grads = torch.autograd.grad(expected.float().square().mean(), cast.parameters())
            for total, grad in zip(sums, grads, strict=True):
                total += grad
        for param, total in zip(model.parameters(), sums, strict=True):
            torch.testing.assert_close(sharded.full(param.grad), mean_over_ranks(total), rtol=1e-6, atol=1e-7)
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step()
        held = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
        assert {tensor.dtype for tensor in held} == {sharded.full(model[0].weight).dtype} == {torch.float32}

    ranks.run(program, world=3)


@pytest.mark.parametrize("backend", ["gloo", "sim", "sim-hosts"])
def test_half_the_bytes_move(ranks):
    def moved(**options):
        model = sharded.ShardedModule(layers(), **options)
        model(data()).sum().backward()
        assert model[0].weight.grad.to_local().dtype == torch.float32
        return sharded.stats(model).bytes_gathered, sharded.stats(model).bytes_reduced

    def program():
        gathered, reduced = moved()
        assert moved(param_dtype=torch.bfloat16) == (gathered // 2, reduced // 2)
        assert moved(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16) == (gathered // 2, reduced // 2)

    ranks.run(program)


@pytest.mark.every_backend
@pytest.mark.parametrize("world", [2, 3])
def test_a_gradient_that_is_wider_than_the_compute_type_loses_nothing_on_its_way(ranks, world):
    def program():
        # Large, packed and uneven tensors. Only rank zero has a sum from no_sync, and then a penalty in float32.
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(6, 701), nn.Linear(701, 701), nn.Linear(701, 3))
        model, cast = sharded.ShardedModule(copy.deepcopy(plain), param_dtype=torch.bfloat16), copy.deepcopy(plain)
        cast.bfloat16()
        for step in range(3):
            model.zero_grad()
            sums = [torch.zeros_like(param) for param in plain.parameters()]
            alone = dist.get_rank() == 0
            for extra in [True, False] if step == 1 and alone else [False]:
                x = data(step + 5 * extra)
                with model.no_sync() if extra else torch.enable_grad():
                    penalty = model[1].weight.square().sum() if step == 2 and alone else 0
                    (model(x).float().square().mean() + penalty).backward()
                grads = torch.autograd.grad(cast(x.bfloat16()).float().square().mean(), cast.parameters())
                sums = [total + grad for total, grad in zip(sums, grads, strict=True)]
            sums[2] += 2 * plain[1].weight.detach() * (step == 2 and alone)
            for param, total in zip(model.parameters(), sums, strict=True):
                torch.testing.assert_close(sharded.full(param.grad), mean_over_ranks(total), rtol=1e-6, atol=1e-7)

    ranks.run(program, world=world)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm1d,
        lambda width: nn.BatchNorm1d(width, affine=False),
        lambda width: nn.InstanceNorm1d(4, track_running_stats=True),
    ],
    ids=["batch", "without weights", "instance"],
)
def test_norm_layers_keep_their_statistics_in_full_precision(ranks, norm):
    def program():
        plain = nn.Sequential(nn.Linear(6, 7), norm(7), nn.Linear(7, 3))
        model = sharded.ShardedModule(copy.deepcopy(plain), param_dtype=torch.bfloat16)
        for one in model, plain:
            one(data()).float().sum().backward()
        torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0.01)
        assert model.eval()(data()).dtype == torch.bfloat16

    ranks.run(program)


def test_a_function_of_the_name_chooses_each_type(ranks):
    def program():
        model = sharded.ShardedModule(
            layers(), param_dtype=lambda name: None if name.startswith(("1.", "4.")) else torch.bfloat16
        )
        first, norm, second, tanh, last = layers()
        expected = last(tanh(second.bfloat16()(norm(first.bfloat16()(data().bfloat16()).float()).bfloat16())).float())
        output = model(data())
        assert torch.equal(output, expected)
        output.sum().backward()
        expected.sum().backward()
        torch.testing.assert_close(sharded.full(model[0].weight.grad), mean_over_ranks(first.weight.grad.float()))

    ranks.run(program)


def test_ignored_parameters_are_not_cast_and_their_layers_still_run(ranks):
    def program():
        model = sharded.ShardedModule(layers(), param_dtype=torch.bfloat16, ignore=["2"])
        model(data()).float().sum().backward()
        assert model[2].weight.dtype == model[2].weight.grad.dtype == torch.float32
        torch.testing.assert_close(model(data()).float(), layers()(data()), rtol=0, atol=0.03)

    ranks.run(program)


def test_attention_takes_the_output_of_a_norm_that_stays_in_float32(ranks):
    def program():
        plain = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, norm_first=True)
        model = sharded.ShardedModule(
            copy.deepcopy(plain), param_dtype=lambda name: None if "norm" in name else torch.bfloat16
        )
        torch.testing.assert_close(model(data()).float(), plain(data()), rtol=0, atol=0.05)

    ranks.run(program)


@dataclasses.dataclass(frozen=True)
class Batch:
    features: torch.Tensor
    labels: torch.Tensor


Pair = collections.namedtuple("Pair", ["first", "second"])


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        return args, kwargs


def test_floating_inputs_are_cast_wherever_they_lie_unless_told_not_to(ranks):
    def program():
        real, whole, cache = torch.ones(2), torch.ones(2, dtype=torch.int64), []
        inputs = Batch(real, whole), Pair([real], collections.OrderedDict(x=real)), cache
        model = sharded.ShardedModule(Echo(2, 2), param_dtype=torch.bfloat16)
        (batch, pair, same), keywords = model(*inputs, mask={"x": real})
        cast = [batch.features, pair.first[0], pair.second["x"], keywords["mask"]["x"]]
        assert {tensor.dtype for tensor in cast} == {torch.bfloat16}
        assert batch.labels is whole
        assert same is cache
        assert inputs[0].features is inputs[1].second["x"] is real
        assert sharded.unwrap(model)(real)[0][0] is real
        assert sharded.ShardedModule(Echo(2, 2), param_dtype=torch.bfloat16, cast_inputs=False)(real)[0][0] is real

    ranks.run(program)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"reduce_dtype": torch.float16}], ids=str)
def test_float16_trains_with_a_scaler_and_all_ranks_skip_one_ranks_overflow(ranks, options):
    def train(model, average):
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=256)
        for step in range(3):
            optimizer.zero_grad()
            overflows = step == 1 and (average or dist.get_rank() == 1)
            loss = model(data(step)).float().square().mean() * (1e38 if overflows else 1)
            scaler.scale(loss).backward()
            for param in model.parameters() if average else ():
                param.grad = mean_over_ranks(param.grad)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        return [sharded.full(param).detach() for param in model.parameters()]

    def program():
        model = sharded.ShardedModule(layers(), param_dtype=torch.float16, **options)
        torch.testing.assert_close(train(model, False), train(layers(), True), rtol=0, atol=2e-4)

    ranks.run(program)


@pytest.mark.parametrize(
    "options", [{"param_dtype": "bfloat"}, {"param_dtype": lambda name: torch.int8}, {"reduce_dtype": torch.int32}]
)
def test_types_that_are_not_floating_are_refused(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))}= gave .* floating-point type"):
        sharded.ShardedModule(layers(), **options)


def test_frozen_float8_weights_are_sharded(ranks):
    def program():
        plain = nn.Linear(4, 6).requires_grad_(False).to(torch.float8_e4m3fn)
        model = sharded.ShardedModule(copy.deepcopy(plain), param_dtype=torch.float32)
        assert model.weight.dtype is torch.float8_e4m3fn
        torch.testing.assert_close(model(torch.ones(4)), plain.float()(torch.ones(4)))

    ranks.run(program)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_rnn_computes_in_the_compute_type_at_every_call_on_the_same_wholes(ranks, frozen):
    def program():
        plain, x = nn.GRU(3, 4).requires_grad_(not frozen), torch.ones(2, 3, dtype=torch.float64)
        model = sharded.ShardedModule(copy.deepcopy(plain), param_dtype=torch.float64)
        with sharded.gathered(model), torch.set_grad_enabled(frozen):
            for _ in range(3):
                torch.testing.assert_close(model(x), plain.double()(x))

    ranks.run(program)


def test_only_the_fields_of_a_dataclass_are_searched_for_inputs(ranks):
    def program():
        batch = Batch(torch.ones(2), torch.ones(2))
        vars(batch)["parent"] = [batch]
        (cast,), _ = sharded.ShardedModule(Echo(2, 2), param_dtype=torch.bfloat16)(batch)
        assert cast.features.dtype is torch.bfloat16 and cast.parent[0] is batch

    ranks.run(program)
