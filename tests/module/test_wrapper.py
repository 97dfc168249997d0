"""The wrapper's arguments, and how it stands in for the module."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"stage": 1}, ValueError, "stage=1 is unknown. Pass stage=3"),
        ({"stage": "3"}, ValueError, "stage='3' is unknown"),
        ({"units": [nn.Conv2d]}, ValueError, "units= matches nothing in the model: Conv2d. Pass"),
        ({"units": ["0", "layers.*"]}, ValueError, r"'layers\.\*'.* begin '0', '1', '2'"),
        ({"units": lambda name, module: False}, ValueError, "units= matches nothing"),
        ({"units": []}, ValueError, "units= is empty"),
        ({"units": [3]}, TypeError, "units= cannot use 3. Pass a list"),
        ({"ignore": ["head"]}, ValueError, "ignore= matches nothing"),
        ({"recompute": ["head"]}, ValueError, "recompute= matches nothing"),
        ({"timeout": 0}, ValueError, "timeout=0 will not do"),
        ({"timeout": float("nan")}, ValueError, "number of seconds"),
        ({"static": "no"}, TypeError, "static='no' is not a switch"),
        ({"device": "gpu"}, ValueError, "device='gpu' is not a device"),
        ({"device": "hpu"}, ValueError, "not available here"),
        ({"process_group": [0, 1]}, TypeError, "not a process group that this rank is in"),
        ({"param_dtype": "bf17"}, TypeError, "param_dtype= gave 'bf17'"),
        ({"reduce_dtype": torch.int32}, TypeError, "reduce_dtype= gave torch.int32"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_changes(options, error, words):
    module = network()
    with pytest.raises(error, match=words):
        sharded.ShardedModule(module, **options)
    assert all(type(param) is nn.Parameter for param in module.parameters())
    assert not any(inner._forward_pre_hooks for inner in module.modules())
    assert not dist.is_initialized()


def test_what_cannot_be_wrapped_is_named():
    class Packed(nn.Parameter):
        pass

    module = network()
    module[2].weight = Packed(torch.ones(4, 4))
    with pytest.raises(sharded.ShardedError, match=r"2.weight is a Packed .* ignore=\['2.weight'\]"):
        sharded.ShardedModule(module)
    module[2].weight = nn.Parameter(module[0].weight.T)
    with pytest.raises(sharded.ShardedError, match="0.weight and 2.weight share memory"):
        sharded.ShardedModule(module)
    with pytest.raises(TypeError, match="not a list"):
        sharded.ShardedModule([module])
    with pytest.raises(ValueError, match="already wrapped in a DataParallel"):
        sharded.ShardedModule(nn.DataParallel(network()))


def test_the_wrapper_stands_in_for_the_module(ranks):
    def program():
        module = network()
        params, keys = list(module.parameters()), list(module.state_dict())
        model = sharded.ShardedModule(module)
        assert model.module is module
        assert all(one is other for one, other in zip(model.parameters(), params, strict=True))
        assert list(model.state_dict()) == keys
        assert (len(model), model[1], next(iter(model))) == (3, module[1], module[0])
        model.label = "mine"
        assert (module.label, "label" in dir(model)) == ("mine", True)
        del model.label
        assert not hasattr(module, "label")
        assert not model.eval().training and not module.training

        parent = nn.ModuleDict({"inner": model})
        assert list(parent.state_dict()) == [f"inner.{key}" for key in keys]
        assert next(parent.named_parameters())[0] == "inner.0.weight"
        parent.load_state_dict({key: torch.ones_like(value) for key, value in parent.state_dict().items()})
        assert sharded.full(module[2].weight).sum() == 16
        with pytest.raises(sharded.ShardedError, match="assign=False"):
            model.load_state_dict(model.state_dict(), assign=True)

    ranks.run(program)


def test_state_dict_gives_views_without_communication(ranks):
    def program():
        model = sharded.ShardedModule(network(), stage=2)
        before = sharded.stats(model)
        state = model.state_dict() if dist.get_rank() else model.state_dict(prefix="")
        assert sharded.stats(model) == before
        assert state["0.weight"].to_local().data_ptr() == model[0].weight.to_local().data_ptr()
        torch.testing.assert_close(state["0.weight"].full_tensor(), network()[0].weight)
        data = torch.randn(3, 4)
        kept = model(data)
        state["2.weight"].to_local().zero_()
        torch.testing.assert_close(model(data), sharded.full(model[2].bias).expand(3, 4))
        assert kept.requires_grad

    ranks.run(program)


def test_ranks_of_a_smaller_group_train_among_themselves(ranks):
    def program():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            return None
        model = sharded.ShardedModule(nn.Linear(1, 4, bias=False), process_group=group)
        model(torch.tensor([float(dist.get_rank())])).sum().backward()
        return sharded.full(model.weight.grad).flatten().tolist(), len(model.weight.to_local())

    assert ranks.run(program, world=3) == [None, ([1.5] * 4, 2), ([1.5] * 4, 2)]


def test_ignored_parameters_stay_whole_and_are_averaged(ranks):
    def loop(ctx):
        model = ctx.wrap(network(), ignore=["0.*", nn.BatchNorm1d])
        assert type(model.module[0].weight) is nn.Parameter
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            with model.no_sync():
                ctx.backward(model(ctx.randn(3, 4)).sin().sum())
            ctx.backward(model.module[2 if ctx.rank else 0](ctx.randn(3, 4)).sin().sum())
            ctx.record(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            ctx.record(ctx.grad(model(ctx.randn(3, 4)).sin().sum(), model.parameters()))
            optimizer.step()

    ranks.assert_same_as_plain(loop)


def test_gradients_from_before_wrapping_are_averaged_and_an_older_graph_is_refused(ranks):
    def program():
        module = nn.Linear(1, 2, bias=False)
        module(torch.tensor([float(dist.get_rank())])).sum().backward()
        loss = module(torch.ones(1)).sum()
        model = sharded.ShardedModule(module)
        with pytest.raises(sharded.ShardedError, match="weight as it was before the model was wrapped"):
            loss.backward()
        return sharded.full(model.weight.grad).flatten().tolist()

    assert ranks.run(program) == [[0.5, 0.5]] * 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_activation_may_be_part_of_the_model(ranks):
    def loop(ctx):
        model = ctx.wrap(nn.Sequential(network(), torch.jit.script(nn.GELU())))
        ctx.backward(model(ctx.randn(3, 4)).sum())

    ranks.assert_same_as_plain(loop, worlds=(2,))


class Repeater(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x):
        return self.blocks(x) * self.scale

    @torch.no_grad()
    def generate(self, x):
        return self(self(self(x)))


def test_generate_gathers_once_what_every_call_holds_throughout_and_then_releases_it(ranks):
    def program():
        model = sharded.ShardedModule(Repeater())
        model.generate(torch.ones(4))
        stats = sharded.stats(model)
        assert stats.gathers_by_unit == {"root": 1, "blocks.0": 3, "blocks.1": 3}
        assert stats.whole_bytes == 0

    ranks.run(program)
