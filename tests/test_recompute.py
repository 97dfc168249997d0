"""`sharded.recompute`, held against the same module without it."""

import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import CheckpointError, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import sharded
from sharded.errors import ShardedError
from sharded.recompute import is_recomputed, recompute, undo_recompute
from tests.support.memory import LiveBytes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_collector():
    """Whatever is freed in the test is freed by reference counts alone."""
    recompute(Block())(torch.randn(1, 4))  # The first call imports the compiler, and imports leave cycles.
    gc.disable()
    yield
    gc.enable()


class Block(nn.Module):
    def __init__(self, width=4, dropout=0.5):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = dropout

    def forward(self, x: torch.Tensor, *, scale: float = 1.0) -> torch.Tensor:
        return x + scale * self.down(F.dropout(F.gelu(self.up(x)), self.dropout, self.training))


class Scripted(nn.Module):
    """Runs `script(self, x)`, and counts its runs."""

    def __init__(self, script):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.script = script
        self.runs = 0

    def forward(self, x):
        self.runs += 1
        return self.script(self, x)


def one_step(model):
    x = torch.randn(6, 4, requires_grad=True)
    output = model(x)
    output.square().sum().backward()
    return output, x.grad


def two_forwards_then_two_backwards(model):
    loss = model(torch.randn(6, 4)).square().sum() + model(torch.randn(6, 4)).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return loss


def observe(model, loop):
    torch.manual_seed(1)
    returned = loop(model)
    return returned, {name: p.grad for name, p in model.named_parameters()}, model.state_dict(), torch.get_rng_state()


def assert_changes_nothing(build, loop=one_step, apply=recompute):
    """Results, gradients, buffers and the generator's final state are equal bit for bit."""
    torch.manual_seed(0)
    expected = observe(build(), loop)
    torch.manual_seed(0)
    torch.testing.assert_close(observe(apply(build()), loop), expected, rtol=0, atol=0)


def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))


# The module stays what it was.


def test_the_module_keeps_its_identity_class_names_and_signature():
    block = Block()
    before = list(block.state_dict()), inspect.signature(block.forward), repr(block)
    assert recompute(block) is block
    assert type(block) is Block
    assert (list(block.state_dict()), inspect.signature(block.forward), repr(block)) == before


def test_undoing_gives_back_the_old_forward():
    block = recompute(Scripted(lambda self, x: self.layer(x)))
    assert is_recomputed(block) and not is_recomputed(block.layer)
    undo_recompute(block)
    undo_recompute(block)
    one_step(block)
    assert block.runs == 1 and not is_recomputed(block)


def test_a_forward_already_on_the_instance_is_recomputed_and_given_back():
    module = nn.Module()
    module.forward = torch.sin
    assert torch.equal(recompute(module)(torch.ones(1)), torch.ones(1).sin())
    undo_recompute(module)
    assert module.forward is torch.sin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_recomputes_with_its_own_weights(duplicate):
    original = recompute(Block(), early_stop=False)
    twin = duplicate(original)
    nn.init.zeros_(twin.down.weight)
    x = torch.randn(2, 4)
    output = twin(x)
    output.sum().backward()
    assert is_recomputed(twin)
    assert torch.equal(output, x + twin.down.bias)
    assert twin.down.weight.grad is not None and original.down.weight.grad is None


def test_a_deleted_model_is_freed_at_once(no_collector):
    model = recompute(with_batch_norm())
    one_step(model)
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_a_graph_outlives_its_deleted_model():
    x = torch.randn(2, 4, requires_grad=True)
    recompute(Block())(x).sum().backward()
    assert x.grad is not None


def test_the_forward_of_a_deleted_module_says_so():
    forward = recompute(Block()).forward
    with pytest.raises(ShardedError, match="has been deleted"):
        forward(torch.randn(2, 4))


def test_the_modules_own_hooks_fire_once():
    block, fired = recompute(Block()), []
    block.register_forward_pre_hook(lambda *_: fired.append("before"))
    block.register_forward_hook(lambda *_: fired.append("after"))
    one_step(block)
    assert fired == ["before", "after"]


# Results.


@pytest.mark.parametrize("loop", [one_step, two_forwards_then_two_backwards])
def test_dropout_draws_the_same_masks(loop):
    assert_changes_nothing(Block, loop)


def test_autocast_applies_to_the_recomputation():
    def loop(model):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(torch.randn(6, 4))
        output.sum().backward()
        return output

    assert_changes_nothing(Block, loop)


def test_recomputed_modules_nest():
    def apply(model):
        recompute(model[0])
        recompute(model[1][1])
        return recompute(model)

    assert_changes_nothing(lambda: nn.Sequential(Block(), with_batch_norm()), two_forwards_then_two_backwards, apply)


def test_a_gradient_penalty_is_right():
    def loop(model):
        x = torch.randn(6, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope

    assert_changes_nothing(Block, loop)


def test_nested_inputs_outputs_and_keywords_pass_through():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    class Many(Block):
        def forward(self, pair, batch, *, extra, debug, function):  # The last two are names that torch's call takes.
            hidden = super().forward(pair[0] * pair[1][0] + batch.x, scale=debug)
            return {"a": hidden * extra["mask"], "b": (function(hidden), 3)}

    def loop(model):
        a, b, c, d = inputs = [torch.randn(6, 4, requires_grad=True) for _ in range(4)]
        output = model((a, [b]), Batch(c), extra={"mask": d, "name": "text"}, debug=2.0, function=torch.sin)
        (output["a"].sum() + output["b"][0].sum()).backward()
        return output, [tensor.grad for tensor in inputs]

    assert_changes_nothing(Many, loop)


def test_one_tensor_passed_three_times_is_still_one_tensor():
    def loop(model):
        x = torch.randn(3, 2, 4)
        model(x, x, x)[0].square().sum().backward()
        return x

    assert_changes_nothing(lambda: nn.MultiheadAttention(4, 2), loop)


def test_a_list_that_the_forward_and_its_caller_extend_is_seen_as_it_was():
    def dense(self, features):
        features.append(self.layer(sum(features)).tanh())

    def loop(model):
        features = [torch.randn(6, 4)]
        model(features)
        features.append(torch.randn(6, 4))
        model(features)
        features[-1].sum().backward()
        return features

    assert_changes_nothing(lambda: Scripted(dense), loop)


def test_an_input_edited_in_place_is_an_error():
    model = recompute(nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(4, 4)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(input=torch.randn(2, 4)).sum().backward()


# State.


@pytest.mark.parametrize(
    "build",
    [
        with_batch_norm,
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4), n_power_iterations=1),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh()),
        lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout()),
    ],
    ids=["batch norm", "spectral norm", "spectral norm by its own hook", "spectral norm by a child's hook", "lazy"],
)
def test_buffers_move_once_and_the_recomputation_sees_what_the_forward_saw(build):
    assert_changes_nothing(lambda: nn.Sequential(nn.Linear(4, 4), build()), two_forwards_then_two_backwards)

    def apply(model):
        recompute(model[1])
        return model

    assert_changes_nothing(lambda: nn.Sequential(nn.Linear(4, 4), build()), two_forwards_then_two_backwards, apply)


@pytest.mark.parametrize("rows", [1, 100_000])
def test_a_buffer_edited_through_data_is_rewound_whatever_its_size(rows):
    def average(self, x):
        output = self.layer(x + self.mean[0]).tanh()
        self.mean.data.lerp_(x.detach().mean(0), 0.5)
        return output

    def build():
        model = Scripted(average)
        model.register_buffer("mean", torch.zeros(rows, 4))
        return model

    assert_changes_nothing(build, two_forwards_then_two_backwards)


def test_a_large_constant_buffer_is_not_kept_twice():
    block = recompute(Block())
    block.register_buffer("mask", torch.ones(1024, 1024))
    with LiveBytes() as memory:
        output = block(torch.randn(2, 4))
    assert output.requires_grad and memory.now < block.mask.nbytes / 10


def test_a_table_that_grows_with_the_input_is_rewound_with_its_length():
    def positions(self, x):
        if len(x) > getattr(self, "length", 0):
            self.length, self.table = len(x), torch.arange(len(x))[:, None]
        return self.layer(x * self.table[: len(x)]).tanh()

    def loop(model):
        sum(model(torch.randn(rows, 4)).sum() for rows in (2, 5, 3)).backward()
        return model.length, model.table

    assert_changes_nothing(lambda: Scripted(positions), loop)


def test_a_switch_to_eval_before_the_backward_does_not_reach_the_recomputation():
    def loop(model):
        loss = model(torch.randn(6, 4)).square().sum()
        model.eval()
        loss.backward()
        return [each.training for each in model.modules()]

    assert_changes_nothing(lambda: nn.Sequential(Block(), with_batch_norm()), loop)


def test_weights_lent_by_functional_call_are_the_ones_recomputed():
    def loop(model):
        lent = {name: 2 * parameter for name, parameter in model.named_parameters()}
        torch.func.functional_call(model, lent, torch.randn(6, 4)).square().sum().backward()
        return lent

    assert_changes_nothing(Block, loop)


def test_a_loss_left_on_an_attribute_trains_and_does_not_chain_graphs():
    def with_side_loss(self, x):
        self.side_loss = self.layer(x).square().mean()
        return self.layer(x).tanh()

    def loop(model):
        output = model(torch.randn(6, 4))
        side_loss = model.side_loss
        (output.sum() + side_loss).backward()
        return model.side_loss is side_loss

    assert_changes_nothing(lambda: Scripted(with_side_loss), loop)
    model, sizes = recompute(Scripted(with_side_loss)), []
    with LiveBytes() as memory:
        for _ in range(5):
            model(torch.randn(6, 4))
            sizes.append(memory.now)
    assert sizes[-1] == sizes[1]


# Options.


def test_without_preserve_rng_state_the_recomputation_draws_anew():
    with pytest.raises(AssertionError, match="not equal"):
        assert_changes_nothing(Block, apply=functools.partial(recompute, preserve_rng_state=False))


def test_each_context_surrounds_its_own_run():
    seen = []

    @contextlib.contextmanager
    def note(name):
        seen.append(name)
        yield

    one_step(recompute(Block(), context_fn=lambda: (note("forward"), note("recomputation")), use_reentrant=False))
    assert seen == ["forward", "recomputation"]


def test_a_selective_policy_spares_the_operators_that_it_saves():
    def backward_flops(model):
        loss = model(torch.randn(6, 4)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    saved = [torch.ops.aten.addmm.default, torch.ops.aten.clone.default]
    selective = functools.partial(recompute, context_fn=lambda: create_selective_checkpoint_contexts(saved))
    assert_changes_nothing(with_batch_norm, apply=selective)
    plain = backward_flops(with_batch_norm())
    assert backward_flops(selective(with_batch_norm())) == plain < backward_flops(recompute(with_batch_norm()))


def test_a_context_may_not_swallow_an_exception():
    block = recompute(Block(), context_fn=lambda: (contextlib.suppress(RuntimeError), contextlib.nullcontext()))
    with pytest.raises(ShardedError, match="suppressed an exception"):
        block(torch.randn(2, 5))


@pytest.mark.parametrize(("early_stop", "finished"), [(True, 1), (False, 2)])
def test_early_stop_skips_what_no_gradient_needs(early_stop, finished):
    ends = []
    one_step(recompute(Scripted(lambda self, x: (self.layer(x), ends.append(1))[0]), early_stop=early_stop))
    assert len(ends) == finished


def changing_shape():
    return Scripted(lambda self, x: (x if self.runs == 1 else x[:1]).sin())


def test_other_shapes_in_the_recomputation_are_an_error_unless_the_check_is_off():
    with pytest.raises(CheckpointError, match="different metadata"):
        one_step(recompute(changing_shape()))
    _, gradient = one_step(recompute(changing_shape(), determinism_check="none"))
    assert gradient.shape == (6, 4)


def test_debug_adds_the_operators_to_the_error():
    with pytest.raises(CheckpointError, match="Operations executed during recomputation"):
        one_step(recompute(changing_shape(), debug=True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"use_reentrant": True}, NotImplementedError, "use_reentrant=True"),
        ({"offload_to_cpu": True}, ValueError, "no option offload_to_cpu"),
        ({"determinism_check": "strict"}, ValueError, "'default' or 'none', not 'strict'"),
        ({"early_stop": "no"}, TypeError, "early_stop must be True or False"),
        ({"context_fn": 3}, TypeError, "context_fn must be a function"),
        ({"debug": True, "context_fn": tuple}, ValueError, "incompatible with a context_fn"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, error, message):
    block = Block()
    with pytest.raises(error, match=message):
        recompute(block, **options)
    assert not is_recomputed(block)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_cannot_be_recomputed_is_refused():
    with pytest.raises(ValueError, match="Block is already recomputed"):
        recompute(recompute(Block()))
    with pytest.raises(TypeError, match="takes an nn.Module"):
        recompute(torch.sin)
    with pytest.raises(TypeError, match="ModuleList has no forward"):
        recompute(nn.ModuleList([Block()]))
    with pytest.raises(TypeError, match="TorchScript"):
        recompute(torch.jit.script(nn.Tanh()))


# Failures, modes and memory.


@pytest.mark.parametrize("failing_run", [1, 2], ids=["forward", "recomputation"])
def test_an_exception_leaves_nothing_behind(failing_run, no_collector):
    def script(self, x):
        hidden = self.norm(self.layer(x)).tanh()
        if self.runs == failing_run:
            raise KeyError("planned")
        return hidden.sin()

    model = Scripted(script)
    model.norm = nn.BatchNorm1d(4)
    plain = copy.deepcopy(model)
    plain.runs = 2
    recompute(model)
    buffers = list(model.buffers())
    with LiveBytes() as memory:
        try:
            model(torch.randn(6, 4)).sum().backward()
        except KeyError:
            model.runs = 2
    assert memory.now == 0
    assert model.norm.num_batches_tracked == 1
    assert all(now is before for now, before in zip(model.buffers(), buffers, strict=True))
    torch.testing.assert_close(observe(model, one_step)[:2], observe(plain, one_step)[:2], rtol=0, atol=0)


def test_it_runs_on_fake_tensors():
    with FakeTensorMode():
        model = nn.Sequential(Block(), with_batch_norm())
        model.register_buffer("mask", torch.ones(1024, 1024))
        one_step(recompute(model))
    assert all(p.grad.shape == p.shape for p in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_runs_the_plain_operators_and_no_other(mode):
    def operators(model):
        with mode(), torch.profiler.profile() as profile:
            model(torch.ones(2, 4))
        return [event.name for event in profile.events()]

    assert operators(recompute(with_batch_norm(), context_fn=pytest.fail)) == operators(with_batch_norm())


def test_only_each_blocks_input_stays_alive_until_the_backward():
    def kept(model):
        with LiveBytes() as memory:
            output = model(x)
        return memory.now // output.nbytes

    x = torch.randn(4096, 16)
    assert kept(nn.Sequential(*(Block(16) for _ in range(6)))) >= 6 * 9
    assert kept(nn.Sequential(*(recompute(Block(16)) for _ in range(6)))) == 6


@pytest.mark.gpu
def test_peak_device_memory_shrinks_and_dropout_repeats():
    def run(apply):
        torch.manual_seed(0)
        model = nn.Sequential(*(apply(Block(64)) for _ in range(12))).cuda()
        x = torch.randn(65536, 64, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x).square().mean().backward()
        return torch.cuda.max_memory_allocated() - before, model[0].up.weight.grad

    (plain_peak, expected), (peak, gradient) = run(lambda block: block), run(recompute)
    assert peak < plain_peak / 2
    torch.testing.assert_close(gradient, expected)


# The compiler.


def compiled(model, **options):
    torch.compiler.reset()
    model.compile(backend="aot_eager", **options)
    return model


def test_it_compiles_into_one_graph_that_keeps_no_activations():
    def build(apply):
        torch.manual_seed(0)
        return nn.Sequential(apply(Block(dropout=0.0)), nn.Tanh(), apply(with_batch_norm()))

    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape) or t, lambda t: t):
            model(torch.randn(6, 4, requires_grad=True))
        return sizes

    plain, model = build(lambda block: block), nn.Sequential(build(recompute))
    expected = observe(nn.Sequential(plain), one_step)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(observe(model, one_step), expected)
    assert (6, 16) in kept(plain) and (6, 16) not in kept(model)


def test_a_graph_break_inside_still_moves_buffers_once():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = with_batch_norm()

        def forward(self, x):
            torch._dynamo.graph_break()
            return self.body(x)

    assert_changes_nothing(Broken, two_forwards_then_two_backwards, lambda model: compiled(recompute(model)))


def test_a_recomputed_module_exports():
    block, x = recompute(Block()).eval(), torch.randn(2, 4)
    assert torch.equal(torch.export.export(block, (x,)).module()(x), block(x))


# With sharding.


def stack():
    return nn.Sequential(Block(), with_batch_norm(), Block())


@pytest.mark.parametrize("when", ["before wrapping", "by the wrapper", "after wrapping", "around all units"])
def test_a_sharded_model_trains_as_the_plain_one_without_recomputation(ranks, when):
    def loop(context):
        module = stack()
        targets = [] if context.plain else [module] if when == "around all units" else list(module)
        for target in targets if when in ("before wrapping", "around all units") else []:
            sharded.recompute(target)
        model = context.wrap(module, units=list(module), recompute=when == "by the wrapper")
        for target in targets if when == "after wrapping" else []:
            sharded.recompute(target)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            context.backward(model(context.randn(6, 4)).square().mean())
            optimizer.step()

    ranks.assert_same_as_plain(loop)


def test_stage_3_gathers_a_unit_once_for_its_recomputation_and_its_backward(ranks):
    def gathers_in_backward():
        module = nn.Sequential(*(Block() for _ in range(6)))
        model = sharded.ShardedModule(module, units=[Block], recompute=True, device="cpu")
        for _ in range(3):
            loss = model(torch.randn(6, 4)).sum()
            before = dict(sharded.stats(model).gathers_by_unit)
            loss.backward()
        return [count - before[name] for name, count in sharded.stats(model).gathers_by_unit.items()]

    for counts in ranks.run(gathers_in_backward):
        assert max(counts) == 1
