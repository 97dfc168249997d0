"""`context_parallel=` on models of one's own, what it refuses, and ranks that do different things."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sharded
from examples.long_context import LanguageModel
from sharded.runtime.long_context.split import Split
from tests.experts.test_own_parallelism import issued


def attend(query, key, value, samples):
    seen = (samples[:, None, :, None] == samples[:, None, None, :]).tril()
    return F.scaled_dot_product_attention(query, key, value, seen, enable_gqa=True)


class Block(nn.Module):
    """Six heads of queries and two of keys, which three or four ranks cut through."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 20), nn.Linear(12, 4)

    def forward(self, x, samples):
        heads = self.qkv(x).unflatten(-1, (10, 2)).transpose(1, 2).split([6, 2, 2], 1)
        return x + self.out(sharded.split_attention(attend, *heads, samples).transpose(1, 2).flatten(2)).tanh()


class Network(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.blocks, self.extra = nn.ModuleList(Block() for _ in range(3)), extra
        self.side, self.skipped, self.peeks = nn.Linear(4, 4), None, False

    def forward(self, x, samples):
        for number, block in enumerate(self.blocks):
            if self.peeks:
                self.side(x)
            x = x if number == self.skipped else block(x, samples)
        return {"x": x if self.extra is None else self.extra(x)}


class Convolution(nn.Conv1d):
    def __init__(self, scale):
        super().__init__(4, 4, 3, padding=1)
        self.weight.data *= scale

    def forward(self, x):
        return x + super().forward(x.transpose(1, 2)).transpose(1, 2)


def batch(size, step=0, length=11):
    """The same on each `size` neighbouring ranks."""
    seed = dist.get_rank() // size
    x = torch.randn(2, length, 4, generator=torch.Generator("cpu").manual_seed(10 * step + seed), device="cpu")
    return x.to(torch.get_default_device()), (torch.arange(length) // 6).expand(2, -1)


def steps(context, model, size, before_each=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        before_each(step)
        optimizer.zero_grad()
        outputs = model(*batch(size, step, length=11 + step))["x"]
        context.record(outputs)
        context.backward(outputs.square().mean())
        optimizer.step()
    assert context.plain or sharded.stats(model).bytes_exchanged > 0


@pytest.mark.parametrize(
    ("world", "size", "options"),
    [
        (2, 2, {"recompute": True, "offload": True, "static": True}),
        (3, 3, {"ignore": ["blocks.1.out"]}),
        pytest.param(4, 4, {"recompute": True}, marks=pytest.mark.slow),
        pytest.param(4, 2, {"mesh": {"replicate": 2, "shard": 2}}, marks=pytest.mark.slow),
        pytest.param(4, 4, {"shard_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_model_of_ones_own_trains_as_the_plain_one(ranks, world, size, options):
    def loop(context):
        steps(context, model := context.wrap(Network()), size)
        assert context.plain or sharded.data_ranks(model) == (context.rank // size, world // size)

    ranks.assert_same_as_plain(loop, worlds=(world,), context_parallel=size, **options)


def test_a_model_may_use_reentrant_checkpoints(ranks):
    class Reentrant(Network):
        def forward(self, x, samples):
            x = self.side(x)
            for block in self.blocks:
                x = checkpoint(block, x, samples, use_reentrant=True)
            return {"x": x}

    def loop(context):
        steps(context, context.wrap(Reentrant()), 2)

    ranks.assert_same_as_plain(loop, worlds=(2,), stages=(3,), context_parallel=2)


def test_a_rank_may_gather_what_the_rest_of_its_group_does_not(ranks):
    def loop(context):
        model = context.wrap(module := Network(), units=[Block, module.side])
        steps(context, model, 2, lambda step: setattr(module, "peeks", step % 2 == context.rank))

    ranks.assert_same_as_plain(loop, worlds=(2,), stages=(3,), context_parallel=2)


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_groups_and_ranks_may_run_other_layers_and_other_numbers_of_batches(ranks, world):
    def loop(context):
        model = context.wrap(module := Network())
        steps(context, model, 2, lambda step: setattr(module, "skipped", (step + context.rank // 2) % 3))
        with model.no_sync():
            context.backward(model(*batch(2))["x"].sum())
        with model.join():  # The last rank has no partner for its last batch, which it then runs unsplit.
            for step in range(1 + context.rank):
                context.backward(model(*batch(2, step))["x"].sum())

    ranks.assert_same_as_plain(loop, worlds=(world,), stages=(3,), context_parallel=2, recompute=True)


@pytest.mark.parametrize("options", [{"stage": 2}, {"memory_budget": "1MiB"}])
def test_training_is_split_after_one_rank_has_validated_and_kept_the_weights(ranks, options):
    def run():
        model = sharded.ShardedModule(Network(), context_parallel=2, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            before = sharded.stats(model).bytes_exchanged
            model(*batch(2, step))["x"].sum().backward()
            assert sharded.stats(model).bytes_exchanged > before
            if step % 2:
                optimizer.step()
            if dist.get_rank() == 0:
                with torch.no_grad():
                    model(*batch(1))
        sharded.all_reduce(model, 0)

    ranks.run(run)


@pytest.mark.slow
def test_the_example_takes_all_three_options_and_compiled_blocks(ranks):
    def loop(context):
        module = LanguageModel(layers=2, width=8, heads=2, context=13)
        model, tokens = context.wrap(module), torch.arange(14)[None]
        if not context.plain:
            module.blocks[0].compile(backend="aot_eager")
        for _ in range(2):
            context.record(losses := model(tokens[:, :-1], tokens[:, :-1], tokens[:, 1:]))
            context.backward(losses.mean())
        assert context.plain or sharded.stats(model).bytes_exchanged > 0

    options = {"context_parallel": 2, "chunk_tokens": 6, "offload_activations": True}
    ranks.assert_same_as_plain(loop, worlds=(2,), stages=(3,), **options)
    ranks.assert_same_as_plain(loop, worlds=(2,), stages=(3,), context_parallel=2, recompute=True)


def test_a_layer_with_one_head_is_not_split_while_one_rank_tries_it_for_chunks(ranks):
    class OneHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.value = nn.Parameter(torch.eye(4)), nn.Parameter(torch.eye(4).flip(0))

        def forward(self, x):
            heads = (one[:, None] for one in (x @ self.query, x, x @ self.value))
            return sharded.split_attention(F.scaled_dot_product_attention, *heads, is_causal=True)[:, 0]

    def loop(context):
        model = context.wrap(nn.Sequential(nn.Linear(4, 4), OneHead()))
        context.backward(model(batch(2)[0]).square().mean())

    ranks.assert_same_as_plain(loop, worlds=(2,), stages=(3,), context_parallel=2, chunk_tokens=10)


def test_exchanges_gathers_and_reduces_have_one_order_and_the_plan_settles(ranks):
    def run():
        model, misses = sharded.ShardedModule(Network(), context_parallel=2, recompute=True), []
        with issued() as log:
            for step in range(4):
                model(*batch(2, step, length=8 + 2 * step))["x"].sum().backward()
                misses.append(sharded.stats(model).plan_misses)
        return [(group, what.split()[0]) for group, what in log], misses

    (first, misses), (second, _) = ranks.on("sim").run(run)
    assert first == second and len({group for group, _ in first}) == 2 and misses[-1] == misses[-2]


def test_a_copy_splits_too_and_an_unwrapped_model_is_plain_again(ranks):
    def run():
        module = Network()
        expected, model = module(*batch(2))["x"], sharded.ShardedModule(module, context_parallel=2)
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            torch.testing.assert_close(other(*batch(2))["x"], expected)
            assert sharded.stats(other).bytes_exchanged > 0
        assert "forward" not in vars(sharded.unwrap(model))

    ranks.run(run)


def test_what_would_be_wrong_in_silence_is_refused_on_every_rank(ranks):
    class Counting(nn.Module):
        def forward(self, x):
            return x + torch.arange(x.shape[1])[:, None]

    class Pooling(nn.Module):
        def forward(self, x):
            return x.mean()

    def run():
        for extra, message in [
            (Convolution(1e-9), "depends on other tokens even without attention.*mixes tokens"),
            (Convolution(0), r"the gradient of extra.weight differs by [\d.]+%.*mixes tokens"),
            (Counting(), "with its place among the tokens.*Make positions"),
            (Pooling(), r'output x has the shape \[\].*reduction="none"'),
        ]:
            model = sharded.ShardedModule(Network(extra), context_parallel=2)
            for _ in range(2):
                with pytest.raises(sharded.ShardedError, match=message):
                    model(*batch(2))
            assert model.training and all(param.grad is None for param in model.parameters())
        with pytest.raises(ValueError, match="extra normalizes over the tokens"):
            sharded.ShardedModule(Network(nn.BatchNorm1d(11)), context_parallel=2)
        with pytest.raises(ValueError, match="context_parallel=3 does not divide the number of ranks, which is 2"):
            sharded.ShardedModule(Network(), context_parallel=3)
        for wrong in 0, True, 2.0, "2", None:
            with pytest.raises(ValueError, match="Pass the number of ranks that split one batch"):
                sharded.ShardedModule(Network(), context_parallel=wrong)

    ranks.run(run)


def test_rotary_positions_that_are_made_inside_a_model_are_refused_in_bfloat16_too(ranks):
    class Rotating(nn.Module):
        """Newly made, it attends nearly evenly, so its positions hardly show in its outputs."""

        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(64, 3 * 64)

        def forward(self, x, positions=None):
            positions = torch.arange(x.shape[1])[None] if positions is None else positions
            angles = positions[:, None, :, None] / 1e6 ** torch.linspace(0, 1, 16)
            cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
            query, key, value = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            halves = query.chunk(2, -1), key.chunk(2, -1)
            query, key = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves)
            mixed = sharded.split_attention(F.scaled_dot_product_attention, query, key, value, is_causal=True)
            return x + mixed.transpose(1, 2).flatten(2)

    def run():
        model, x = sharded.ShardedModule(Rotating().bfloat16(), context_parallel=2), batch(2)[0].repeat(1, 1, 16)
        with pytest.raises(sharded.ShardedError, match="with its place among the tokens.*Make positions"):
            model(x.bfloat16())
        model(x.bfloat16(), torch.arange(11)[None])

    ranks.run(run)


@pytest.mark.slow
def test_a_rank_that_fails_inside_an_exchange_ends_the_job_at_once(ranks):
    def run():
        model = sharded.ShardedModule(Network(), context_parallel=2)
        model(*batch(2))
        if dist.get_rank() == 0:
            Split.send_heads = mock.Mock(side_effect=torch.OutOfMemoryError("no room"))
        model(*batch(2))

    first, second = map(str, ranks.on("gloo").run_throwaway(run))
    assert "OutOfMemoryError" in first and "rank 0 raised OutOfMemoryError" in second


def test_ranks_of_a_group_that_differ_get_an_error_and_can_go_on(ranks):
    def run():
        rank, model = dist.get_rank(), sharded.ShardedModule(module := Network(), context_parallel=2)
        for other in batch(1), batch(2, length=8 + rank):
            with pytest.raises(sharded.DesyncError, match="different batches.*in argument 0.*data_ranks"):
                model(*other)
        model(*batch(2))["x"].sum().backward()
        for module.skipped in (rank, 2 if rank else None):
            with pytest.raises(sharded.DesyncError, match=f"rank {1 - rank} did not.*the same layers"):
                model(*batch(2))
        module.skipped = None
        outputs = [model(*batch(2, step))["x"] for step in range(2)]
        with pytest.raises(sharded.DesyncError, match="the same backwards"):
            outputs[rank].sum().backward()
        model(*batch(2))["x"].sum().backward()

    ranks.run(run)


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
def test_an_accelerator_deals_out_gathers_and_schedules_as_with_a_process_for_each_group(ranks, world):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(11))

    def run(sharding):
        from accelerate import Accelerator, skip_first_batches
        from torch.utils.data import DataLoader

        from sharded.integrations.accelerate import ShardedAccelerator
        from tests.integrations.hf import forgetting_accelerate

        with forgetting_accelerate():
            accelerator = ShardedAccelerator(cpu=True, sharding=sharding) if sharding else Accelerator(cpu=True)
            torch.manual_seed(dist.get_rank())  # Rank zero's order of samples must hold.
            optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1), []
            optimizer, schedule = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
            for loader in DataLoader(range(11), 2, shuffle=True), DataLoader(Stream(), 2):
                loader = accelerator.prepare(loader)
                for samples in loader:
                    optimizer.step()
                    schedule.step()
                    gathered = accelerator.gather_for_metrics(samples), accelerator.gather_for_metrics(samples.tolist())
                    seen.append((samples.tolist(), gathered[0].tolist(), gathered[1], schedule.scheduler.last_epoch))
                seen.append([samples.tolist() for samples in skip_first_batches(loader, 1)])
            if sharding:
                with pytest.warns(UserWarning, match=f"2 times too long. Multiply by {world // 2} instead"):
                    accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, accelerator.num_processes))
            with accelerator.split_between_processes([1, 2, 3, 4]) as own:
                if sharding:
                    with pytest.raises(ValueError, match="has given every rank other data.*gather_object"):
                        accelerator.gather_for_metrics(own)
                assert accelerator.gather(torch.tensor(own)).tolist() == [1, 2, 3, 4]
            return seen

    expected = ranks.on("gloo").run(run, None, world=world // 2)
    result = ranks.on("gloo").run(run, {"context_parallel": 2}, world=world)
    assert result == [one for one in expected for _ in range(2)]
