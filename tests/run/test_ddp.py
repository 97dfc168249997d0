"""The stand-ins for DDP, `Join`, ZeRO and fairscale, each against the class that it replaces."""

import contextlib
import copy
import io
import pickletools
import runpy
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import sharded
from tests.integrations.launched import as_under_torchrun
from tests.run.common import assert_same_under_run, batches, device_ids, network, under_run, whole

SCRIPTS = Path(__file__).parents[2] / "benchmarks/scripts"


def ddp(module, **options):
    return nn.parallel.DistributedDataParallel(module, device_ids(), **options)


def habits():
    model = ddp(network(norm=True), find_unused_parameters=True)
    assert type(model) is nn.parallel.DistributedDataParallel and model.require_backward_grad_sync
    optimizer = torch.optim.AdamW(model.parameters())
    first, second, third = batches(3)
    with model.no_sync():
        for _ in range(dist.get_rank() + 1):  # Such backwards need no other rank.
            model(first).square().sum().backward()
    loss = model(second).square().sum()
    with model.no_sync():  # The forward decides.
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = model(third).square().sum()
    loss.backward()
    optimizer.step()
    model.load_state_dict(copy.deepcopy(model).state_dict())
    return dict(model.named_parameters()), optimizer.state_dict()["state"]


def own_buffers():
    module = network(norm=True)
    module[1].running_mean += dist.get_rank()
    model = ddp(module, broadcast_buffers=False)
    model(batches(1)[0]).square().sum().backward()
    return model.state_dict(), [param.grad for param in model.parameters()]


def around_a_wrapped_part():
    inner = ddp(network(), static_graph=True).module
    model = ddp(nn.Sequential(inner, network()))
    model._set_static_graph()
    model(batches(1)[0]).square().sum().backward()
    return [param.grad for param in model.module[1].parameters()]


def measuring_own_gradients():
    model, numbers = ddp(network()), []
    for at, batch in enumerate(batches(4)):
        with contextlib.nullcontext() if at % 2 else model.no_sync():
            model(batch).square().sum().backward()
        grads = [param.grad for param in model.parameters()]
        if at or dist.get_rank() == 0:
            numbers += [grads[0].norm(), grads[1].data.view(-1).max(), nn.utils.get_total_norm(grads)]
    return grads, numbers


@pytest.mark.parametrize("script", [habits, own_buffers, around_a_wrapped_part, measuring_own_gradients])
def test_ddp_keeps_its_habits(ranks, script):
    ranks.run(assert_same_under_run, script)


def test_no_tensor_comes_of_a_ranks_own_gradient(ranks):
    def program():
        with under_run():
            model = ddp(network())
            with model.no_sync():
                model(batches(1)[0]).square().sum().backward()
            weight = model.module[0].weight
            for use in lambda grad: grad * 2, lambda grad: grad.sum(0), lambda _: nn.utils.clip_grad_norm_(weight, 1):
                with pytest.raises(sharded.ShardedError, match="still unreduced"):
                    use(weight.grad)

    ranks.run(program)


def test_hooks_that_compress_set_the_type_of_the_sum_and_others_are_refused(ranks):
    def program():
        with under_run():
            for hook in (
                default_hooks.bf16_compress_hook,
                default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook),
            ):
                (model := ddp(network().float())).register_comm_hook(None, hook)
                model(batches(1)[0].float()).square().sum().backward()
                assert all(torch.equal(grad, grad.bfloat16().float()) for grad in whole([model.module[0].weight.grad]))
            with pytest.raises(sharded.ShardedError, match="powerSGD_hook .* no match"):
                model.register_comm_hook(None, powerSGD_hook.powerSGD_hook)

    ranks.run(program)


def uneven(short_rank, **options):
    model = ddp(network(norm=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        with model.join(**options):
            for at, batch in enumerate(batches(epoch + 1 if dist.get_rank() == short_rank else 3)):
                loss = model(batch).square().sum()
                (optimizer if epoch else model).zero_grad()
                loss.backward()
                optimizer.param_groups[0]["lr"] = 0.1 / (at + 1)
                nn.utils.clip_grad_norm_(model.parameters(), 3.0)
                optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(("short_rank", "options"), [(0, {}), (1, {"divide_by_initial_world_size": False})])
def test_join_takes_a_step_for_each_batch(ranks, short_rank, options):
    ranks.on("gloo").run(assert_same_under_run, lambda: uneven(short_rank, **options))


def test_a_rank_without_a_batch_keeps_its_optimizer_state_up_to_date(ranks):
    """The judge is the plain model, since DDP's own idle rank steps with gradients that are out of date."""

    def program():
        plain, data = network(), torch.randn(3, 2, 4, dtype=torch.float64)
        with under_run():
            from torch.distributed.algorithms.join import Join
            from torch.distributed.optim import ZeroRedundancyOptimizer

            model = ddp(copy.deepcopy(plain))
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, eps=0.1)
            with Join([model, optimizer]):
                for batch in data if dist.get_rank() else []:
                    model(batch).square().sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            found = whole(model.module.state_dict())
        optimizer = torch.optim.Adam(plain.parameters(), eps=0.1)
        for batch in data:
            (plain(batch).square().sum() / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(found, whole(plain.state_dict()), rtol=0, atol=1e-10)

    ranks.run(program)


@pytest.mark.parametrize("backend", ["gloo", "sim"])
def test_a_rank_without_a_batch_follows_the_others_grad_scaler(ranks, backend):
    def train(model, data, share):
        scaler = torch.amp.GradScaler(torch.get_default_device().type, growth_interval=2)
        optimizer = torch.optim.Adam(model.parameters(), eps=0.1)
        with model.join() if share == 1 else contextlib.nullcontext():
            for at, batch in enumerate(data):
                optimizer.zero_grad()
                scaler.scale(model(batch).square().sum() * (torch.inf if at == 1 else share)).backward()
                if at % 2:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
        return whole(list(model.parameters())), scaler.state_dict()

    def program():
        plain, data = network().float(), torch.randn(5, 2, 4)
        with under_run():
            found = train(ddp(copy.deepcopy(plain)), data if dist.get_rank() else [], 1)
        torch.testing.assert_close(found, train(plain, data, 1 / 2))

    ranks.on(backend).run(program)


def test_join_runs_on_the_device_and_can_raise_on_all_ranks(ranks):
    def program():
        with under_run():
            state = whole(uneven(0))
            with pytest.raises(RuntimeError, match="Rank 1 exhausted all inputs"):
                uneven(1, throw_on_early_termination=True)
        return state

    first, second = ranks.run(program)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["module.1.num_batches_tracked"] == 6


def zero_and_scheduler():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ddp(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.AdamW, lr=0.1)
    assert isinstance(optimizer, ZeroRedundancyOptimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for batch in batches(2):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
        scheduler.step()
    optimizer.consolidate_state_dict(to=0)
    torch.save(optimizer.state_dict() if dist.get_rank() == 0 else None, file := io.BytesIO())
    dist.barrier()
    return model.state_dict(), torch.load(io.BytesIO(file.getvalue()))


def oss():
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS
    from fairscale.optim.grad_scaler import ShardedGradScaler

    module, scaler = network().float(), ShardedGradScaler()
    optimizer = OSS(module.parameters(), optim=torch.optim.AdamW, lr=0.1, force_broadcast_object=True)
    model, norms = ShardedDataParallel(module, optimizer, reduce_buffer_size=0), []
    for batch in map(torch.Tensor.float, batches(2)):
        model.zero_grad()
        with model.no_sync():
            model(batch + 1).square().sum().backward()
        scaler.scale(model(batch).square().sum()).backward()
        norms.append(optimizer.clip_grad_norm(0.5))
        scaler.step(optimizer)
    optimizer.consolidate_state_dict(recipient_rank=-1)
    return model.state_dict(), optimizer.state_dict()["state"], norms


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", [zero_and_scheduler, oss])
def test_partitioned_optimizers_keep_their_methods_and_their_state_dicts(ranks, script):
    ranks.on("gloo").run(assert_same_under_run, script, tolerance=1e-5)  # fairscale takes only float32.


def test_fairscales_nested_wrappers_become_units_and_its_optimizer_state_loads_again(ranks):
    def train(model, optimizer, clip):
        for batch in batches(2):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            clip(0.5)
            optimizer.step()

    def program():
        plain = ddp(copy.deepcopy(module := network()))
        expected = torch.optim.AdamW(plain.parameters())
        for _ in range(2):
            train(plain, expected, lambda limit: nn.utils.clip_grad_norm_(plain.parameters(), limit))
        with under_run():
            from fairscale.nn import FullyShardedDataParallel, enable_wrap, wrap
            from fairscale.optim.grad_scaler import ShardedGradScaler

            with enable_wrap(wrapper_cls=FullyShardedDataParallel, flatten_parameters=True):
                module[0] = wrap(module[0])
            model = FullyShardedDataParallel(module)
            assert isinstance(model, FullyShardedDataParallel) and len(sharded.summary(model).units) == 2
            assert ShardedGradScaler().is_enabled() == torch.accelerator.is_available()
            train(model, optimizer := torch.optim.AdamW(model.parameters()), model.clip_grad_norm_)
            saved = [whole(model.gather_full_optim_state_dict(optimizer))]
            dist.broadcast_object_list(saved, device=torch.device("cpu"))
            assert saved[0]["param_id_map"] == {0: 0, 1: 0, 2: 1, 3: 1}
            assert saved[0]["state"][0]["exp_avg"].shape == (4, 6)  # The outer wrapper's parameters come first.
            optimizer = torch.optim.AdamW(model.parameters())
            optimizer.load_state_dict(model.get_shard_from_optim_state_dict(saved[0]))
            model.load_state_dict(whole(model.state_dict()))
            train(model, optimizer, model.clip_grad_norm_)
            torch.testing.assert_close(whole(model.state_dict()), whole(plain.module.state_dict()), rtol=0, atol=1e-10)

    ranks.run(program)


def test_a_pickle_of_the_model_itself_opens_without_the_library(ranks):
    def program():
        (batch,), file = batches(1), io.BytesIO()
        with under_run("--recompute"):
            model = ddp(network())
            torch.save(model, file)
            expected = model(batch)
            expected.sum().backward()
        with zipfile.ZipFile(file) as archive:
            texts = [str(text) for _, text, _ in pickletools.genops(archive.read("archive/data.pkl"))]
        assert [text for text in texts if "sharded" in text] == []
        file.seek(0)
        torch.testing.assert_close(torch.load(file, weights_only=False)(batch), expected)

    ranks.on("gloo").run(program)


def test_what_cannot_be_sharded_is_refused_at_its_line(ranks):
    def program():
        with under_run():
            from torch.distributed import fsdp

            for wrap in fsdp.fully_shard, fsdp.FullyShardedDataParallel:
                with pytest.raises(sharded.ShardedError, match=r"model = sharded.ShardedModule\(model\)"):
                    wrap(network())
            with pytest.raises(sharded.ShardedError, match="Nothing was sharded before the first optimizer step"):
                torch.optim.SGD(network().parameters()).step()
            (module := network())._ddp_params_and_buffers_to_ignore = ["0.bias"]
            with pytest.raises(sharded.ShardedError, match="0.bias is in _ddp_params"):
                ddp(module)
        with under_run("--context-parallel", 2), pytest.raises(sharded.ShardedError, match="sharded.data_ranks"):
            ddp(network())
        assert not isinstance(next(ddp(network()).parameters()), sharded.Shard)

    ranks.on("gloo").run(program)


def run_script(name, *arguments, sharding):
    """The pool's ranks have their process group, and keep it."""
    dist.barrier()
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=lambda: dist.barrier()),
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        under_run("--report=2") if sharding else as_under_torchrun(),
        contextlib.redirect_stderr(printed := io.StringIO()),
        torch.device("cpu"),
    ):
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
    return printed.getvalue()


@pytest.mark.parametrize(
    ("name", "flag", "half"), [("language.py", "--steps", 3), ("classification.py", "--epochs", 1)]
)
def test_a_scripts_checkpoints_go_both_ways(ranks, tmp_path, name, flag, half):
    def program():
        for folder, first, second in ("plain", False, False), ("there", False, True), ("back", True, False):
            printed = run_script(name, "--out", tmp_path / folder, flag, half, sharding=first)
            run_script(name, "--out", tmp_path / folder, flag, 2 * half, "--resume", sharding=second)
        return printed

    printed, of_rank_one = ranks.run(program)
    expected, *others = (
        torch.load(tmp_path / folder / "checkpoint.pt", "cpu", weights_only=False)
        for folder in ("plain", "there", "back")
    )
    for found in others:
        for part in {"model", "average"} & expected.keys():
            torch.testing.assert_close(found[part], expected[part], rtol=0, atol=1e-5)
        torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=1e-5)
    assert "DistributedDataParallel is replaced" in printed and "options: --stage 3" in printed
    assert "(50.0%)" in printed or "(50.1%)" in printed
    assert "forward" in printed and "sharded run" not in of_rank_one
