"""`chunk_tokens=`, held against the plain model."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sharded
from tests.long_context.chunked_models import (
    CLASSES,
    WIDTH,
    Decoder,
    causal,
    feed_forward,
    next_token_loss,
    train,
    warnings_of_chunks,
)
from tests.support.memory import LiveBytes


def same_as_plain(ranks, loop, **options):
    ranks.assert_same_as_plain(loop, **{"worlds": [2], "stages": [3], "chunk_tokens": 4} | options)


class Largest(TorchDispatchMode):
    """For each width, the most rows that a product has had. A probe has as many as 74."""

    def __init__(self):
        super().__init__()
        self.rows, self.operators = {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators.add(func.namespace)
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.rows[result.shape[1]] = max(self.rows.get(result.shape[1], 0), result.shape[0])
        return result


MIXTURE = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
CAUSAL = {
    "tied": ("llama", {"tie_word_embeddings": True}, {"recompute": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 0.3, "head_dim": 8}, {"activation_budget": 20000}),
    "scaled": ("granite", {"logits_scaling": 0.2}, {"stages": [2]}),
    "router loss": ("mixtral", MIXTURE, {}),
    "experts": ("mixtral", MIXTURE, {"experts": True, "recompute": True}),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_causal_models_train_as_they_are(ranks, name):
    kind, changes, options = CAUSAL[name]

    def loop(context):
        model = context.wrap(causal(kind, **changes))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with warnings_of_chunks() as warned:
            for more in {}, {"num_items_in_batch": torch.tensor(11)}:
                tokens = context.randint(CLASSES, 2, 7 + 3 * context.rank)
                labels = tokens.masked_fill(tokens % 3 == 0, -100)
                labels[0, :6] = -100  # All of one chunk.
                output = model(tokens, labels=labels, **more)
                context.backward(output.loss)
                context.record(output.loss, output.logits.argmax(-1), output.logits + 0)
                optimizer.step()
        assert not warned

    same_as_plain(ranks, loop, tolerance=1e-6, **options)  # transformers takes its loss in float32.


def test_a_batch_without_any_label_has_gradients_of_zero_as_on_the_plain_model(ranks):
    def loop(context):
        model, tokens = context.wrap(causal("llama").float()), context.randint(CLASSES, 2, 9)
        context.backward(model(tokens, labels=torch.full_like(tokens, -100)).loss)
        assert not any(param.grad.any() for param in model.parameters())

    same_as_plain(ranks, loop)


def test_adapters_on_the_head_and_the_layers_train_and_logits_remember_them(ranks):
    def loop(context):
        import peft

        config = peft.LoraConfig(r=2, target_modules=["lm_head", "up_proj"], init_lora_weights=False)
        model = context.wrap(peft.get_peft_model(causal("llama"), config))
        tokens = context.randint(CLASSES, 2, 9)
        with warnings_of_chunks() as warned:
            with model.disable_adapter(), torch.no_grad():
                without = model(input_ids=tokens, labels=tokens)
            output = model(input_ids=tokens, labels=tokens)
            context.backward(output.loss + (output.logits - without.logits).square().mean())
        assert not warned
        return output.loss, without.loss

    same_as_plain(ranks, loop, tolerance=1e-6, recompute=True)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def edited_in_place(logits, tokens):
    view, scaled = logits[:, 1:], logits * 2
    logits[..., 3] = 0.0
    return view.square().mean() + scaled.square().mean()


def read_without_autograd_first(logits, tokens):
    with torch.no_grad():
        largest = logits[:, 1].max()
    return largest * next_token_loss(logits, tokens) + next_token_loss(logits.detach(), tokens)


LOSSES = [
    next_token_loss,
    lambda z, t: F.cross_entropy((3 * torch.tanh(z / 3)).flatten(0, 1), t.flatten(), label_smoothing=0.1),
    lambda z, t: F.cross_entropy(z[..., :30].flatten(0, 1), t.flatten() % 30, ignore_index=2, reduction="sum"),
    lambda z, t: (F.cross_entropy(z[t > 9], t[t > 9], reduction="none") * t[t > 9]).mean(),
    lambda z, t: F.cross_entropy(z.flatten(0, 1), t.flatten(), weight=torch.arange(CLASSES) + 1.0),
    lambda z, t: F.cross_entropy(z.transpose(1, 2), t) + next_token_loss(z, t),
    lambda z, t: next_token_loss(z.detach(), t) * next_token_loss(Doubling.apply(z), t),
    edited_in_place,
    read_without_autograd_first,
]


def test_any_loss_on_the_logits_of_ones_own_model_is_the_plain_one(ranks):
    def loop(context):
        model = context.wrap(Decoder(depth=1))
        for loss_of in LOSSES:
            train(context, model, lambda *both, loss_of=loss_of: loss_of(*both) / 20, steps=1)

    same_as_plain(ranks, loop)


@pytest.mark.parametrize("options", [{"units": [nn.Linear]}, {"ignore": ["*.bias"], "recompute": True}], ids=str)
def test_other_units_retained_graphs_and_checkpoints_go_with_chunks(ranks, options):
    def loop(context):
        model = context.wrap(Decoder())
        tokens = context.randint(CLASSES, 2, 7)
        loss = next_token_loss(model(tokens), tokens)
        context.backward(loss, retain_graph=True)
        context.backward(loss)
        for reentrant in False, True:
            logits = checkpoint(model.head, model.embed(tokens), use_reentrant=reentrant)
            context.backward(next_token_loss(logits, tokens))

    same_as_plain(ranks, loop, **options)


class Odd(nn.Module):
    """A feed-forward layer with something in its middle. Its result starts as zeros, which hides that from a probe."""

    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle, self.calls = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH), middle, 0
        nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return self.down(self.middle(self, self.up(x)))


def keeps_a_loss(layer, x):
    layer.kept = x.square()
    return x


def counts_calls(layer, x):
    layer.calls += 1
    return x * layer.calls


MIDDLES = {
    "a running sum": (lambda _, x: x.cumsum(-2), None),
    "a shift": (lambda _, x: x.roll(1, -2), None),
    "a mean over tokens": (lambda _, x: x - x.mean(-2, keepdim=True), None),
    "a mean over samples": (lambda _, x: x - x.mean(0, keepdim=True) / 2, None),
    "positions": (lambda _, x: x * torch.arange(x.shape[-2])[:, None], None),
    "routing": (lambda _, x: x * x.topk(2).values[..., 1:], None),
    "dropout": (lambda _, x: F.dropout(x, 0.5), "random numbers"),
    "a kept loss": (keeps_a_loss, "keeps something"),
    "a counter": (counts_calls, "keeps something"),
}


def test_a_layer_that_chunks_would_change_takes_all_tokens_at_once(ranks):
    def loop(context):
        for name, (middle, warning) in MIDDLES.items():
            model = context.wrap(Decoder(lambda middle=middle: Odd(middle), depth=1))
            with warnings_of_chunks() as warned:
                train(context, model)
            assert context.plain or [warning in one for one in warned] == [True] * bool(warning), (name, warned)
            context.record(getattr(model.blocks[0].layer, "kept", None), torch.rand(1))
            context.models.pop()

    same_as_plain(ranks, loop)


def test_a_layer_with_a_layer_inside_it_is_chunked_as_one(ranks):
    def loop(context):
        with warnings_of_chunks() as warned:
            train(context, context.wrap(Decoder(lambda: nn.Sequential(feed_forward(), nn.Linear(WIDTH, WIDTH)))))
        assert not warned

    same_as_plain(ranks, loop)


def test_dropout_and_hooks_that_come_later_are_seen(ranks):
    def loop(context):
        model = context.wrap(Decoder(lambda: feed_forward(nn.Dropout(0.0))))
        train(context, model, steps=1)
        model.blocks[0].layer[2].p = 0.5
        model.blocks[1].layer[1].register_forward_hook(lambda module, args, output: context.record(output))
        with warnings_of_chunks() as warned:
            train(context, model, steps=1)
        assert context.plain or len(warned) == 2

    same_as_plain(ranks, loop)


def test_logits_are_there_until_the_step_and_then_name_the_cure(ranks):
    def run():
        plain, tokens = Decoder(), torch.randint(CLASSES, (2, 9))
        expected = plain(tokens).detach()
        model = sharded.ShardedModule(plain, chunk_tokens=4)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with torch.no_grad():
            kept = model(tokens)
        read, unread = model(tokens), model(tokens)
        next_token_loss(read, tokens).backward()
        if torch.distributed.get_rank() == 0:
            torch.testing.assert_close(read, expected)
        optimizer.step()
        assert type(kept) is torch.Tensor and unread.shape == expected.shape
        torch.testing.assert_close(kept, expected)
        with pytest.raises(sharded.ShardedError, match=r"head have changed.*before optimizer\.step"):
            unread.sum()

    ranks.run(run)


def test_whole_logits_never_exist_and_the_head_is_reduced_once(ranks):
    def run(dtype):
        model = sharded.ShardedModule(causal("llama", vocab_size=4000), chunk_tokens=80, param_dtype=dtype)
        tokens = torch.randint(4000, (4, 300))
        model(tokens, labels=tokens).loss.backward()
        model.resize_token_embeddings(4001, mean_resizing=False)
        with LiveBytes() as memory, Largest() as largest:
            output = model(tokens, labels=tokens)
        output.loss.backward()
        assert memory.peak < tokens.numel() * 4000 * 2 and largest.rows[24] == 80 >= largest.rows[4001]
        assert set(sharded.stats(model).reduces_by_unit.values()) == {1}
        return "torch_nn" in largest.operators

    assert ranks.run(run, None) == [hasattr(F, "linear_cross_entropy")] * 2
    assert ranks.run(run, torch.bfloat16) == [False] * 2


def test_many_chunks_in_bfloat16_are_as_exact_as_one(ranks):
    def run():
        plain, tokens = Decoder(depth=0), torch.randint(CLASSES, (1, 500))
        errors, copies = [], [copy.deepcopy(plain) for _ in range(2)]
        next_token_loss(plain(tokens), tokens).backward()
        for module, size in zip(copies, [None, 4], strict=True):
            model = sharded.ShardedModule(module, param_dtype=torch.bfloat16, chunk_tokens=size)
            next_token_loss(model(tokens).float(), tokens).backward()
            errors.append((sharded.full(model.head.weight.grad) - plain.head.weight.grad).norm())
        assert errors[1] < 1.5 * errors[0], errors

    ranks.run(run)


def test_a_copy_chunks_too_and_unwrapping_leaves_nothing(ranks):
    def run():
        model = sharded.ShardedModule(Decoder(), chunk_tokens=80, recompute=True, offload_activations=True)
        model, tokens = sharded.ShardedModule(model, chunk_tokens=75), torch.randint(CLASSES, (1, 200))
        expected = next_token_loss(model(tokens), tokens)
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            with Largest() as largest:
                torch.testing.assert_close(next_token_loss(other(tokens), tokens), expected)
            assert largest.rows.get(CLASSES, 0) <= 75
        for module in sharded.unwrap(model).modules():
            assert "forward" not in vars(module) and not module._forward_hooks and not module._forward_pre_hooks

    ranks.run(run)


@pytest.mark.parametrize("size", [0, -1, 1.5, True, "4096"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="Pass a number of tokens"):
        sharded.ShardedModule(Decoder(), chunk_tokens=size)


def test_a_model_with_nothing_to_chunk_is_refused():
    with pytest.raises(ValueError, match="get_output_embeddings"):
        sharded.ShardedModule(nn.Conv1d(2, 2, 2), chunk_tokens=4)


def test_one_rank_may_have_no_chunks_and_inference_has_them_too(ranks):
    def loop(context):
        train(context, model := context.wrap(Decoder()))
        tokens = context.randint(CLASSES, 3, 9)
        with torch.inference_mode():
            return model(tokens)

    same_as_plain(ranks, loop, chunk_tokens=14)


def test_chunks_keep_the_autocast_of_their_forward(ranks):
    def run():
        plain, tokens = Decoder(), torch.randint(CLASSES, (2, 9))
        model, found = sharded.ShardedModule(copy.deepcopy(plain), chunk_tokens=4), []
        for one in model, plain:
            with torch.autocast(tokens.device.type, torch.bfloat16):
                logits = one(tokens)
            (loss := next_token_loss(logits.float(), tokens)).backward()
            found.append([loss, logits.detach(), sharded.full(one.blocks[0].layer[0].weight.grad)])
        torch.testing.assert_close(*found, rtol=0.02, atol=1e-3)

    ranks.run(run)


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_goes_with_chunks(ranks):
    def loop(context):
        model = context.wrap(Decoder(depth=1))
        train(context, model if context.plain else torch.compile(model, backend="aot_eager"))

    same_as_plain(ranks, loop, offload_activations=True)
