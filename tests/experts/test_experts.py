"""`experts=`, held against the plain model."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import sharded
from sharded.comm import Transfer
from sharded.comm.transports import Transport
from tests.experts.models import WIDTH, Experts, Mixture
from tests.support.memory import LiveBytes

pytestmark = pytest.mark.every_backend
OPTIONS = {"experts": [Experts], "stages": [3]}


def train(ctx, model, steps=3, loss=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        value = model(ctx.randn(3 + 2 * ctx.rank + step, WIDTH)) if loss is None else loss(step)
        ctx.backward(value)
        ctx.record(value, nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()


def expert_traffic(model):
    """How often experts have been gathered or reduced whole."""
    stats = sharded.stats(model)
    units = (*stats.gathers_by_unit.items(), *stats.reduces_by_unit.items())
    return sum(count for name, count in units if name.endswith("experts"))


def assert_they_stayed(ctx, model):
    assert ctx.plain or ctx.world == 1 or (expert_traffic(model) == 0 and sharded.stats(model).bytes_exchanged)


@pytest.mark.parametrize(
    ("count", "top", "world"), [(4, 1, 2), (4, 2, 2), (4, 4, 1), (5, 3, 2), (4, 2, 3), (2, 2, 3), (1, 1, 2), (25, 2, 2)]
)
def test_any_number_of_experts_and_choices_on_uneven_tokens(ranks, count, top, world):
    def loop(ctx):
        train(ctx, model := ctx.wrap(Mixture(count, top)))
        assert_they_stayed(ctx, model)

    ranks.assert_same_as_plain(loop, experts=[Experts], worlds=[world])


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"stage": 2}, {"static": True}])
def test_reduces_overlap_compute_and_no_exchange_queues_behind_one(ranks, options):
    def program():
        model, reduces = sharded.ShardedModule(Mixture(), experts=[Experts], **options), []
        behind_exchanges, beside_compute = [], []
        start, all_to_all = Transfer.__init__, Transport.all_to_all

        def running():
            return sum(not transfer.done for transfer in reduces)

        def note_transfer(transfer, stages, verb="", names=""):
            start(transfer, stages, verb, names)
            if verb == "reduce":
                reduces.append(transfer)

        def note_exchange(*arguments):
            behind_exchanges.append(running())
            return all_to_all(*arguments)

        def watch_backward(router, args, scores):
            if scores.requires_grad:
                scores.register_hook(lambda grad: beside_compute.append(running()))

        for block in model.blocks:
            block.router.register_forward_hook(watch_backward)
        model(torch.randn(8, WIDTH)).backward()
        beside_compute.clear()
        with mock.patch.object(Transfer, "__init__", note_transfer):
            with mock.patch.object(Transport, "all_to_all", note_exchange):
                model(torch.randn(8, WIDTH)).backward()
        return set(behind_exchanges), beside_compute

    # The last block's backward has no reduce before it.
    assert ranks.run(program) == [({0}, [0, 1, 1])] * 2


def test_experts_and_ranks_without_tokens(ranks):
    def loop(ctx):
        model, counts = ctx.wrap(Mixture(6, 1)), [3, 0 if ctx.rank else 2, 0 if not ctx.rank else 1]
        train(ctx, model, loss=lambda step: model(ctx.randn(counts[step], WIDTH), among=1 + step))
        assert_they_stayed(ctx, model)

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.parametrize("how", ["units", "experts", "reentrant", "offloaded activations"])
@pytest.mark.parametrize("count", [4, 3])
def test_recomputation_and_saved_tensor_hooks(ranks, how, count):
    def loop(ctx):
        model = ctx.wrap(Mixture(count, 1), recompute={"units": True, "experts": [Experts]}.get(how, False))

        def loss(step):
            tokens = ctx.randn(4, WIDTH).requires_grad_()
            if how == "reentrant":
                return checkpoint(model, tokens, 1 + step, use_reentrant=True)
            if how != "offloaded activations":
                return model(tokens, among=1 + step)
            with torch.autograd.graph.saved_tensors_hooks(lambda one: one.detach().clone(), lambda one: one):
                return model(tokens, among=1 + step)

        train(ctx, model, loss=loss)
        assert_they_stayed(ctx, model)

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.parametrize("frozen", ["experts", "bias", "router shared"])
def test_accumulation_and_frozen_parts(ranks, frozen):
    def loop(ctx):
        model = ctx.wrap(Mixture(3))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in frozen.split()))
        for replicas_only in True, False, False:
            with model.no_sync(**{} if ctx.plain else {"replicas_only": replicas_only}):
                ctx.backward(model(ctx.randn(3, WIDTH)))
            ctx.backward(model(ctx.randn(2, WIDTH)))
            if replicas_only or frozen == "experts":
                assert_they_stayed(ctx, model)

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"stage": 2}])
def test_a_backward_under_no_sync_is_each_ranks_own(ranks, options):
    def loop(ctx):
        model = ctx.wrap(Mixture(3), **options)
        if ctx.rank == 0:
            with model.no_sync():
                ctx.backward(model(ctx.randn(4, WIDTH)))
        model.zero_grad()
        with model.no_sync():
            ctx.backward(model(ctx.randn(3, WIDTH)))
        if ctx.rank == 1:
            model.zero_grad()
        ctx.backward(model(ctx.randn(2, WIDTH)))

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.parametrize("options", [{"static": True}, {"recompute": True}])
def test_accumulation_under_no_sync_with_a_static_plan_or_with_dropout(ranks, options):
    def loop(ctx):
        model = ctx.wrap(Mixture(dropout=0.5 if "recompute" in options else 0.0), **options)
        for _ in range(3):
            with model.train().no_sync():
                ctx.backward(model(ctx.randn(3, WIDTH)))
            ctx.backward(model.train("static" in options)(ctx.randn(2, WIDTH)))

    ranks.assert_same_as_plain(loop, **OPTIONS)


def test_saved_tensor_hooks_that_return_their_tensor_keep_no_activations(ranks):
    def run():
        model, sizes = sharded.ShardedModule(Mixture(), experts=[Experts]), []
        with LiveBytes() as memory:
            for _ in range(4):
                with torch.autograd.graph.saved_tensors_hooks(lambda one: one, lambda one: one):
                    loss = model(torch.ones(50, WIDTH))
                loss.backward()
                sizes.append(memory.now)
        return sizes

    for sizes in ranks.run(run):
        assert sizes[-1] == sizes[1]


def test_several_backwards_gradients_of_inputs_hooks_and_weights_in_the_loss(ranks):
    def loop(ctx):
        model, tokens = ctx.wrap(Mixture()), ctx.randn(3, WIDTH).requires_grad_()
        first, second = model(tokens), model(ctx.randn(2, WIDTH))
        ctx.record(torch.autograd.grad(first, tokens, retain_graph=True))
        ctx.record(ctx.grad(first, [model.blocks[1].experts.up, model.blocks[0].shared.bias], retain_graph=True))
        ctx.backward(first, retain_graph=True, inputs=[model.blocks[2].experts.down])
        ctx.backward(first + second)
        assert_they_stayed(ctx, model)
        ctx.backward(model(tokens) + model.blocks[0].experts.up.square().sum())
        ctx.average_before_hooks(up := model.blocks[1].experts.up)
        up.register_hook(lambda grad: grad * 2)
        ctx.backward(model(tokens))

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("how", ["skipped", "swapped", "backwards swapped", "a forward more", "joined", "no_sync"])
def test_ranks_that_disagree_gather_the_experts_and_get_the_plain_result(ranks, how, recompute):
    def loop(ctx):
        model, is_odd = ctx.wrap(Mixture(), recompute=recompute), ctx.rank == 1
        for is_irregular in True, False, True:
            differs, tokens = is_odd and is_irregular, ctx.randn(3, WIDTH)
            if how == "backwards swapped":
                for loss in [model(tokens), model(tokens * 2)][:: -1 if differs else 1]:
                    ctx.backward(loss)
            elif how == "joined":
                with model.join():
                    for _ in range(1 + differs):
                        ctx.backward(model(tokens))
            else:
                if differs and how == "a forward more":
                    ctx.record(model(tokens * 2))
                if differs and how == "no_sync":
                    with model.no_sync():
                        ctx.backward(model(tokens * 2))
                layers = {"skipped": (0, 2), "swapped": (1, 0, 2)}.get(how if differs else "", (0, 1, 2))
                ctx.backward(model(tokens, layers=layers))
        before = ctx.plain or expert_traffic(model)
        ctx.backward(model(tokens))
        # The plans have not kept the gathers. A world of one has no exchanges, and always gathers.
        assert ctx.plain or ctx.world == 1 or expert_traffic(model) == before

    ranks.assert_same_as_plain(loop, **OPTIONS)


def test_evaluation_on_all_ranks_exchanges_and_one_ranks_validation_gathers(ranks):
    def loop(ctx):
        train(ctx, model := ctx.wrap(Mixture(3)), steps=1)
        with torch.inference_mode():
            ctx.record(model(ctx.randn(2, WIDTH)))
        assert_they_stayed(ctx, model)
        with torch.no_grad():
            ctx.record([model(ctx.randn(2, WIDTH)) for _ in range(1 + ctx.rank)])
            if ctx.rank == 0:
                ctx.record(model.eval()(ctx.randn(2, WIDTH)))
                ctx.record(model.blocks[1].experts(ctx.randn(2, WIDTH), ctx.randint(3, 2, 2), ctx.randn(2, 2)))
        dist.barrier()
        train(ctx, model.train(), steps=1)

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.parametrize("options", [{"static": True}, {"offload": True}, {"memory_budget": 400}])
def test_other_options(ranks, options):
    def loop(ctx):
        train(ctx, model := ctx.wrap(Mixture(5), **options), steps=4)
        assert_they_stayed(ctx, model)

    ranks.assert_same_as_plain(loop, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "shape"), [(3, (2, 2)), (2, (1, 4))])
def test_replicas_and_pairs_of_ranks_that_share_an_expert(ranks, count, shape):
    def loop(ctx):
        mesh = None if ctx.plain else init_device_mesh(ctx.device.type, shape, mesh_dim_names=("replicate", "shard"))
        model = ctx.wrap(Mixture(count), mesh=mesh)
        train(ctx, model)
        for replicas_only in True, False:
            with model.no_sync(**{} if ctx.plain else {"replicas_only": replicas_only}):
                ctx.backward(model(ctx.randn(3, WIDTH)))
            ctx.backward(model(ctx.randn(3, WIDTH)))
            if replicas_only:
                assert_they_stayed(ctx, model)

    ranks.assert_same_as_plain(loop, worlds=[4], **OPTIONS)


@pytest.mark.parametrize("how", ["param_dtype", "autocast"])
def test_mixed_precision_is_as_near_to_float32_as_with_gathered_experts(ranks, how):
    def gradients(is_mixed, experts):
        options = {"param_dtype": torch.bfloat16} if is_mixed and how == "param_dtype" else {}
        model = sharded.ShardedModule(Mixture(3, 3), experts=experts, **options)
        torch.manual_seed(dist.get_rank())
        with torch.autocast(
            torch.get_default_device().type, torch.bfloat16, enabled=bool(is_mixed) and how == "autocast"
        ):
            loss = model(torch.randn(64, WIDTH))
        loss.backward()
        return torch.cat([sharded.full(one.grad).flatten() for one in model.parameters()])

    exact, gathered, exchanged = (ranks.run(gradients, *one)[0] for one in ((0, None), (1, None), (1, [Experts])))
    assert exchanged.dtype == torch.float32
    assert 0 < (exchanged - exact).norm() < 2 * (gathered - exact).norm()


def test_the_meta_device_checkpoints_copies_changes_and_unwrapping(ranks, tmp_path):
    def loop(ctx):
        if ctx.plain:
            model = ctx.wrap(Mixture(3))
        else:
            sharded.save(tmp_path, sharded.ShardedModule(Mixture(3), experts=[Experts]))
            with torch.device("meta"):
                module = Mixture(3)
            model = ctx.wrap(module, init=tmp_path)
        train(ctx, model, steps=1)
        model.zero_grad()
        model.blocks[1].shared = copy.deepcopy(Mixture().blocks[0].router)
        train(ctx, model, steps=1)
        assert_they_stayed(ctx, model)
        tokens = ctx.randn(3, WIDTH)
        for other in copy.deepcopy(model.module), pickle.loads(pickle.dumps(model.module)):
            ctx.record(other(tokens))
            assert_they_stayed(ctx, other)
        plain = other if ctx.plain else sharded.unwrap(other)
        assert "forward" not in vars(plain.blocks[0].experts)
        return plain(tokens)

    ranks.assert_same_as_plain(loop, **OPTIONS)


def test_no_cast_of_the_experts_outlives_the_forward(ranks):
    def run():
        module = Mixture(4)
        for block in module.blocks:
            block.experts.up.data, block.experts.down.data = torch.randn(4, 4096, WIDTH), torch.randn(4, WIDTH, 4096)
            block.experts.bias.data = torch.randn(4, 4096)
        model = sharded.ShardedModule(module, experts=[Experts], param_dtype=torch.bfloat16)
        model(torch.randn(1, WIDTH)).backward()
        with LiveBytes() as memory:
            loss = model(torch.randn(1, WIDTH))
            held = memory.now
            loss.backward()
        return held

    one_layers_cast = 2 * 2 * 4096 * (2 * WIDTH + 1)
    assert max(ranks.run(run)) < one_layers_cast


def test_experts_with_dropout_run_again_with_the_same_masks_or_raise(ranks):
    def alone(ctx):
        model = ctx.wrap(Mixture(dropout=0.5))
        with model.join():
            if ctx.rank == 0:
                ctx.backward(model(ctx.randn(3, WIDTH)))
        return torch.rand(())

    def swapped():
        model = sharded.ShardedModule(Mixture(dropout=0.5), experts=[Experts])
        losses = [model(torch.randn(3, WIDTH)) for _ in range(2)]
        with pytest.raises(sharded.DesyncError, match="draws random numbers"):
            losses[dist.get_rank()].backward()

    ranks.assert_same_as_plain(alone, **OPTIONS)
    assert [outcome.error for outcome in ranks.run_throwaway(swapped)] == [None, None]


def test_a_module_that_breaks_the_convention_is_refused_when_it_is_wrapped(ranks):
    def run():
        uneven, buffered, tied = Mixture(), Mixture(), Mixture()
        uneven.blocks[1].experts.scale = nn.Parameter(torch.ones(7))
        buffered.blocks[0].experts.register_buffer("scales", torch.ones(4))
        tied.blocks[1].experts.up = tied.blocks[0].experts.up
        for module, experts, cause in (
            (Mixture(), True, "finds none of transformers'"),
            (Mixture(), ["*.router"], r"blocks.0.router: its forward takes \(input\)"),
            (Mixture(), ["blocks"], "no parameters of its own"),
            (uneven, [Experts], r"blocks.1.experts: its parameters differ in dimension 0.*scale is \[7\]"),
            (buffered, [Experts], "a buffer for each expert"),
            (tied, [Experts], "tied to another module"),
        ):
            with pytest.raises(ValueError, match=f"{cause}.*experts.tokens, expert_index, expert_weight."):
                sharded.ShardedModule(module, experts=experts)
            assert not any(isinstance(one, sharded.Shard) for one in module.parameters())

    ranks.run(run)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("counts", "fails on a part"), ("index", "is not from 0 to 3")],
)
def test_what_only_a_call_can_show_is_refused_at_the_first(ranks, fault, cause):
    def run():
        class Odd(Experts):
            def forward(self, tokens, index, weight):
                return super().forward(tokens, index, weight) + 0 * (self.up[3].sum() if fault == "counts" else 0)

        model = sharded.ShardedModule(Odd(4), experts=[Odd])
        index = torch.tensor([[0, 4 if fault == "index" and dist.get_rank() else 1]])
        with pytest.raises(sharded.ShardedError, match=cause):
            model(torch.randn(1, WIDTH), index, torch.rand(1, 2))

    assert [outcome.error for outcome in ranks.run_throwaway(run)] == [None, None]


def test_the_probe_sees_past_zero_weights_a_single_expert_a_rank_and_a_short_first_call(ranks):
    class Odd(Experts):
        def forward(self, tokens, index, weight):
            if self.fault == "normalizes":
                weight = weight / weight.sum(-1, keepdim=True)
            if self.fault == "numbers its experts":
                weight = weight * (1 + 0.05 * index.to(weight.dtype))
            if self.fault == "has a capacity in training" and self.training:
                place = (nn.functional.one_hot(index.flatten()).cumsum(0)).gather(1, index.view(-1, 1)).view_as(index)
                weight = weight * (place <= max(4, 1.25 * index.numel() / self.num_experts))
            return super().forward(tokens, index, weight)

    def run():
        causes = dict.fromkeys(["normalizes", "numbers its experts", "has a capacity in training"], "another result")
        for fault, cause in (causes | {"has a scale": "plain tensor scale, with an entry for each expert"}).items():
            module = Odd(4 if "capacity" in fault else 2)
            module.fault, module.scale = fault, torch.ones(2) if "scale" in fault else None
            nn.init.zeros_(module.down)
            model = sharded.ShardedModule(module, experts=[Odd])
            # Under no_sync the probe comes before any exchange, so its error does not end the job.
            with pytest.raises(sharded.ShardedError, match=cause), model.no_sync():
                model(torch.randn(1, WIDTH), torch.tensor([[0, 1]]), torch.rand(1, 2))

    ranks.run(run)
