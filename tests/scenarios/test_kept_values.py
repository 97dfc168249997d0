"""Copies of weights that a script keeps while it trains on: on one rank alone, or from another step on each."""

import copy
import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import sharded
from tests.scenarios.models import IN, Net, batch, loss_of, saved_and_loaded, sgd, train, wrap
from tests.support.context import Context

pytestmark = pytest.mark.last_backend

COPIES = {
    "deepcopy": lambda model: copy.deepcopy(model.state_dict()),
    "clone": lambda model: {name: value.detach().clone() for name, value in model.named_parameters()},
    "to_host": lambda model: {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()},
    "half": lambda model: {name: value.half() for name, value in model.state_dict().items()},
}


@pytest.mark.parametrize("keeper", [0, 1])
@pytest.mark.parametrize("how", COPIES)
def test_one_rank_keeps_its_best_weights_and_saves_them_after_the_run(ranks, how, keeper):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1))
        optimizer = sgd(model)
        for step in range(4):
            train(ctx, model, optimizer, steps=1)
            if ctx.rank == keeper and step in (0, 1):
                best = COPIES[how](model)
        if ctx.rank == keeper:
            ctx.record(saved_and_loaded(best))
        dist.barrier()

    ranks.assert_same_as_plain(loop, stages=[3])


def test_one_rank_saves_a_state_dict_that_has_outlived_its_module(ranks):
    def train():
        model = sharded.ShardedModule(nn.Linear(4, 4), timeout=60)
        model(torch.ones(4)).sum().backward()
        sgd(model).step()
        return model.state_dict(), sharded.full(model.weight).tolist(), weakref.ref(model.weight.owner())

    def program():
        state, expected, owner = train()
        if dist.get_rank() == 0:
            gc.collect()
            assert saved_and_loaded(state)["weight"].tolist() == expected
        del state
        gc.collect()
        assert owner() is None
        dist.barrier()

    ranks.run(program)


@pytest.mark.parametrize("end", ["delete", "delete_and_train_another", "unwrap", "wrap_again", "new_layer"])
def test_a_copy_of_the_last_weights_on_one_rank_outlives_their_model(ranks, end):
    def program(keeper):
        torch.manual_seed(0)
        model = sharded.ShardedModule(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        expected = {name: sharded.full(value).tolist() for name, value in model.state_dict().items()}
        best = copy.deepcopy(model.state_dict()) if dist.get_rank() == keeper else {}
        if end == "unwrap":
            model = sharded.unwrap(model)
        elif end == "wrap_again":
            model = sharded.ShardedModule(model.module)
        elif end == "new_layer":
            model.module[1] = nn.Linear(4, 2)
        else:
            del model
            gc.collect()
        if end == "delete_and_train_another":
            model = sharded.ShardedModule(nn.Linear(4, 4))
        if end != "delete":
            model(torch.ones(4)).sum().backward()
            sgd(model).step()
        dist.barrier()
        found = {name: value.tolist() for name, value in saved_and_loaded(best).items()}
        dist.barrier()
        return found == expected

    for keeper in 0, 1:
        assert ranks.run(functools.partial(program, keeper))[keeper]


@pytest.mark.parametrize("update", ["lerp", "mul_add", "new_tensors", "lists"])
def test_rank_zero_alone_keeps_a_moving_average(ranks, update):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1))
        optimizer = sgd(model)
        average = COPIES["clone"](model) if ctx.rank == 0 else {}
        for _ in range(4):
            train(ctx, model, optimizer, steps=1)
            weights = model.state_dict()
            for name, value in average.items():
                if update == "lerp":
                    value.lerp_(weights[name], 0.1)
                elif update == "mul_add":
                    value.mul_(0.9).add_(weights[name], alpha=0.1)
                elif update == "new_tensors":
                    average[name] = 0.9 * value + 0.1 * weights[name]
            if update == "lists" and average:
                torch._foreach_lerp_(list(average.values()), [weights[name] for name in average], 0.1)
        ctx.record(saved_and_loaded(average))
        dist.barrier()

    ranks.assert_same_as_plain(loop, stages=[3])


@pytest.mark.parametrize("averaged", [False, True])
def test_rank_zero_alone_keeps_a_copy_of_the_model_and_runs_it_later(ranks, averaged):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1, dropout=0))
        optimizer = sgd(model)
        train(ctx, model, optimizer, steps=1)
        if ctx.rank == 0 and averaged:
            kept = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        elif ctx.rank == 0:
            kept = copy.deepcopy(model.module)
        for _ in range(3):
            train(ctx, model, optimizer, steps=1)
            if ctx.rank == 0 and averaged:
                kept.update_parameters(model.module)
        if ctx.rank == 0:
            with torch.no_grad():
                ctx.record(kept(torch.ones(1, IN)), saved_and_loaded(kept.state_dict()))
        dist.barrier()
        train(ctx, model, optimizer, steps=1)

    ranks.assert_same_as_plain(loop, stages=[3])


def best_by_own_loss(ctx, model):
    """Rank r keeps the weights after step r."""
    optimizer = sgd(model)
    for step in range(ctx.world + 1):
        train(ctx, model, optimizer, steps=1)
        if step <= ctx.rank:
            best = copy.deepcopy(model.state_dict())
    return best


def test_each_rank_saves_the_weights_that_were_best_by_its_own_loss(ranks):
    def loop(ctx):
        ctx.record(saved_and_loaded(best_by_own_loss(ctx, wrap(ctx, Net(depth=1)))))
        dist.barrier()

    ranks.assert_same_as_plain(loop, stages=[3])


def test_loading_weights_of_another_step_on_each_rank_is_refused_and_changes_nothing(ranks):
    def program():
        ctx = Context(3)
        model = wrap(ctx, Net(depth=1))
        best = best_by_own_loss(ctx, model)
        before = sharded.full(model.stem.weight).clone()
        with pytest.raises(sharded.DesyncError, match="all_reduce"):
            model.load_state_dict(best)
        assert torch.equal(sharded.full(model.stem.weight), before)
        train(ctx, model)

    ranks.run(program)


def test_a_checkpoint_of_copies_from_another_step_on_each_rank_is_refused(ranks, tmp_path):
    def program():
        ctx = Context(3)
        model = wrap(ctx, Net(depth=1))
        optimizer = sgd(model)
        train(ctx, model, optimizer, steps=1)
        optimizer.state[model.stem.weight]["best"] = best_by_own_loss(ctx, model)["stem.weight"]
        with pytest.raises(sharded.SaveError, match="another step.*all_reduce"):
            sharded.save(tmp_path / "mixed", model, optimizer)

    ranks.run(program)
    assert not (tmp_path / "mixed").exists()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zeroing_gradients_on_one_rank_during_accumulation_is_refused(ranks, set_to_none):
    def program():
        ctx = Context(3)
        model = wrap(ctx)
        optimizer = sgd(model)
        loss_of(model(batch(ctx))).backward()
        if ctx.rank == 1:
            optimizer.zero_grad(set_to_none)
        with pytest.raises(sharded.DesyncError, match="zero_grad"):
            loss_of(model(batch(ctx))).backward()
            optimizer.step()

    ranks.run(program)


@pytest.mark.parametrize("what", ["gradients", "state", "average"])
def test_safetensors_leaves_the_shards_that_it_saves_as_they_were(ranks, tmp_path, what):
    def loop(ctx):
        model = wrap(ctx, Net(depth=1))
        optimizer, average = sgd(model), COPIES["clone"](model)
        for _ in range(2):
            train(ctx, model, optimizer, steps=1)
            tensors = {}
            for name, weight in model.named_parameters():
                average[name].lerp_(weight.detach(), 0.1)
                momentum = optimizer.state[weight]["momentum_buffer"]
                tensors[name] = {"gradients": weight.grad, "state": momentum, "average": average[name]}[what]
            if ctx.rank == 0:
                save_file(tensors, tmp_path / "file")
                ctx.record(load_file(tmp_path / "file"))
            dist.barrier()
            assert ctx.plain or all(type(tensor) is sharded.Shard for tensor in tensors.values())

    ranks.assert_same_as_plain(loop, stages=[3])


def test_the_error_that_comes_through_safetensors_names_the_cause(ranks, tmp_path):
    def program():
        ctx = Context(3)
        model = wrap(ctx)
        doubled = model.head.weight.detach() * 2
        doubled.to_local().add_(ctx.rank)
        if ctx.rank == 0:
            with pytest.raises(sharded.DesyncError, match="head.weight"):
                save_file({"doubled": doubled}, tmp_path / "file")
        with pytest.raises(sharded.DesyncError) if ctx.rank else torch.no_grad():
            sharded.all_reduce(model, 0)

    ranks.run_throwaway(program)
    assert not (tmp_path / "file").exists()


def test_rank_zero_validates_between_swapping_a_moving_average_in_and_out(ranks):
    def loop(ctx):
        module = Net(depth=1, dropout=0)
        average = [weight.detach().clone().fill_(0.1) for weight in module.parameters()]
        model = wrap(ctx, module)
        optimizer = sgd(model)
        for _ in range(2):
            train(ctx, model, optimizer, steps=1)
            kept = [weight.detach().cpu().clone() for weight in model.parameters()]
            for weight, value in zip(model.parameters(), average, strict=True):
                weight.data.copy_(value)
            if ctx.rank == 0:
                with torch.no_grad():
                    ctx.record(module(torch.ones(1, IN)))
            for weight, value in zip(model.parameters(), kept, strict=True):
                weight.data.copy_(value)

    ranks.assert_same_as_plain(loop)


@pytest.mark.parametrize("read", ["norm", "forward"])
def test_a_thread_reads_while_the_loop_trains(ranks, read):
    """What it reads was the value at some moment, and the training is undisturbed."""

    def loop(ctx):
        model, done = wrap(ctx, nn.Sequential(nn.Linear(IN, 7), nn.Linear(7, 2)), units=[nn.Linear]), threading.Event()
        optimizer, ones, layer = sgd(model), torch.ones(IN), model.module[0]

        def look():
            with torch.no_grad():
                return (layer.weight.norm() if read == "norm" else model.module(ones).sum()).item()

        def watch():
            seen = [look()]
            while not done.wait(0.002):
                seen.append(look())
            return seen

        true = [look()]
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(watch if ctx.rank == 0 and not ctx.plain else list)
            try:
                for _ in range(15):
                    train(ctx, model, optimizer, steps=1)
                    true.append(look())
            finally:
                done.set()
            for value in watching.result():
                assert value in [pytest.approx(one, rel=1e-9) for one in true]
        ctx.all_reduce(model, torch.zeros(()))

    ranks.assert_same_as_plain(loop, stages=[3])


@pytest.mark.parametrize("during", ["recomputation", "another_model"])
def test_a_threads_call_of_the_model_waits_for_any_call_of_the_trainers(ranks, during):
    def program():
        inner, calls, ones = nn.Linear(4, 4), [], torch.ones(4)
        trained = sharded.ShardedModule(nn.Sequential(sharded.recompute(nn.Sequential(inner, nn.Tanh()))))
        read = trained if during == "recomputation" else sharded.ShardedModule(nn.Linear(4, 4))
        look = torch.no_grad()(lambda: read(ones).tolist())
        expected, is_armed = look(), threading.Event()

        def call_from_a_thread(*_):
            if is_armed.is_set():
                is_armed.clear()
                calls.append(thread.submit(look))
                wait(calls, timeout=0.2)

        inner.register_forward_hook(call_from_a_thread)
        with ThreadPoolExecutor(1) as thread:
            if during == "another_model":
                is_armed.set()
            loss = trained(ones).sum()
            if during == "recomputation":
                is_armed.set()
            loss.backward()
            found = calls[0].result()
        dist.barrier()
        return found == expected

    assert ranks.run(program) == [True, True]
