"""Every Python block in the README and the manual runs on live ranks, and their links lead somewhere.

A block is run by the scenario that quotes a piece of it. The scenario supplies the names that the page takes for
granted, and checks what the block did. Scenarios import the trainers themselves, which spares the other ranks seconds.
"""

import copy
import functools
import os
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

import sharded
from examples.gpt import GPT
from tests.integrations.launched import as_under_torchrun

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
BLOCKS = {
    f"{page.name}-{number}": (page.name, code)
    for page in PAGES
    for number, code in enumerate(FENCE.findall(page.read_text()), 1)
}
SCENARIOS = []
CLOSE = {"rtol": 1e-10, "atol": 1e-10}
EXACT = {"rtol": 0, "atol": 0}


def runs(page, quote, world=2):
    """Marks the scenario of the block on `page` that holds `quote`."""

    def register(function):
        SCENARIOS.append(SimpleNamespace(page=page, quote=quote, world=world, function=function))
        return function

    return register


def scenarios_of(block):
    page, code = BLOCKS[block]
    return [scenario for scenario in SCENARIOS if scenario.page == page and scenario.quote in code]


def play(scenario, block, code, folder):
    """Call a scenario in `folder`, with a function that runs the block on some names and returns all its names."""
    calls = []

    def run(**given):
        calls.append(block)
        names = {"torch": torch, "sharded": sharded, **given}
        exec(compile(code, block, "exec"), names)
        return SimpleNamespace(**names)

    before = os.getcwd()
    os.chdir(folder)
    try:
        with as_under_torchrun():
            scenario(run)
    finally:
        os.chdir(before)
    assert calls, f"{scenario.__name__} never ran its block."


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_does_what_its_page_says(ranks, tmp_path, block):
    found = scenarios_of(block)
    assert len(found) == 1, f"Give this block exactly one scenario, marked with @runs:\n{BLOCKS[block][1]}"
    ranks.run(play, found[0].function, block, BLOCKS[block][1], tmp_path, world=found[0].world)


def test_every_scenario_has_one_block():
    used = [scenario.function.__name__ for block in BLOCKS for scenario in scenarios_of(block)]
    assert sorted(used) == sorted(scenario.function.__name__ for scenario in SCENARIOS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_to_their_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}, (file, anchor)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def batches(count=2):
    return torch.randn(count, 3, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def tokens():
    return torch.arange(3, 11)[None]


def after_a_step():
    model = sharded.ShardedModule(network())
    optimizer = torch.optim.AdamW(model.parameters())
    model(batches()).square().mean().backward()
    optimizer.step()
    return model, optimizer


def weights(model):
    return dict(sharded.iter_full(model))


def gradients(model):
    return [sharded.full(parameter.grad) for parameter in model.parameters()]


def is_sharded(model):
    return all(isinstance(parameter, sharded.Shard) for parameter in model.parameters())


def published(folder, **sizes):
    """A tiny Llama, whose files are in `folder`."""
    from tests.integrations.hf import llama

    module = llama(**sizes).eval()
    module.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return module


def published_with_tokenizer(folder):
    from tests.integrations.hf import tokenizer

    if dist.get_rank() == 0:
        tokenizer().save_pretrained(folder)
    return published(folder)


@runs("README.md", "sharded.ShardedModule(")
def the_first_script_trains_and_saves(run):
    published_with_tokenizer("distilbert/distilgpt2")  # A folder is looked for before the Hub is.
    done = run()
    assert is_sharded(done.model) and all(state["step"] == 3 for state in done.optimizer.state.values())
    torch.testing.assert_close(load_file("runs/first/model.safetensors"), weights(done.model), **EXACT)


@runs("tutorial.md", "model.generate(")
def the_result_opens_as_a_plain_model(run):
    """tests/test_tutorial.py runs the page's commands, and then this block on what they wrote."""
    start = published_with_tokenizer("runs/tutorial/model")
    torch.testing.assert_close(run().model.state_dict(), start.state_dict(), **EXACT)


@runs("api.md", "model.join()")
def uneven_batches_are_averaged_over_ranks(run):
    plain, model, data = network(), sharded.ShardedModule(network()), batches()
    run(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), batches=data, job=sharded.init())
    (plain(data[[0, 0, 1]]).sum() / 2).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    torch.testing.assert_close(weights(model), plain.state_dict(), **CLOSE)


@runs("api.md", "sharded.gathered(")
def the_functions_give_the_mean_loss_and_the_whole_state(run):
    plain = network()
    done = run(model=sharded.ShardedModule(network()), batches=batches()[dist.get_rank() :])
    torch.testing.assert_close(done.mean_loss, plain(batches()).square().mean(), **CLOSE)
    torch.testing.assert_close(done.state, plain.state_dict() if dist.get_rank() == 0 else {}, **EXACT)


@runs("slow.md", "sharded.report(")
def rank_zero_alone_starts_the_measurement(run):
    model, optimizer = after_a_step()
    run(model=model, optimizer=optimizer, loader=batches(3), job=sharded.init())
    if dist.get_rank() == 0:
        report = sharded.report(model)
        assert (report.steps, report.silent_ranks) == (2, ())
    dist.barrier()


@runs("divergence.md", "detect_nonfinite(")
def the_rank_with_the_bad_batch_saves_it_and_no_rank_steps(run):
    model, batch = sharded.ShardedModule(network()), batches()[0] / (1 - dist.get_rank()) * 0
    run(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), batch=batch, job=sharded.init())
    dist.barrier()
    assert os.listdir() == ["bad-batch-1.pt"]
    torch.testing.assert_close(weights(model), network().state_dict(), **EXACT)


@runs("divergence.md", "grad_norms(")
def the_norms_are_the_plain_models(run):
    plain, model = network(), sharded.ShardedModule(network())
    for one in plain, model:
        one(batches()).sum().backward()
    assert run(model=model).values == pytest.approx(
        {name: p.grad.norm().item() for name, p in plain.named_parameters()}
    )


@runs("checkpoints.md", "sharded.latest(")
def a_second_run_resumes_from_the_first(run):
    model, optimizer = after_a_step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scheduler.last_epoch = 5
    assert run(model=model, optimizer=optimizer, scheduler=scheduler).path is None

    fresh = sharded.ShardedModule(network())
    optimizer = torch.optim.AdamW(fresh.parameters())
    done = run(model=fresh, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert done.path.name == "step-0" and done.scheduler.last_epoch == 5 and len(optimizer.state) == 4
    torch.testing.assert_close(weights(fresh), weights(model), **EXACT)


@runs("checkpoints.md", "background=True")
def a_background_save_arrives(run):
    model, optimizer = after_a_step()
    done = run(path="saved", model=model, optimizer=optimizer)
    torch.testing.assert_close(load_file(done.future.result() / "model.safetensors"), weights(model), **EXACT)


@runs("export.md", "example_inputs=")
def each_export_opens_without_the_library(run):
    plain = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11))
    run(model=sharded.ShardedModule(copy.deepcopy(plain)), tokens=tokens())
    if dist.get_rank() == 0:
        import onnxruntime

        state, logits = plain.state_dict(), plain(tokens())
        narrow = {name: value.bfloat16() for name, value in state.items()}
        torch.testing.assert_close(load_file("out/model/model.safetensors"), narrow, **EXACT)
        torch.testing.assert_close(torch.load("out/model.pt", weights_only=True), state, **EXACT)
        torch.testing.assert_close(torch.export.load("out/serving/model.pt2").module()(tokens()), logits)
        session = onnxruntime.InferenceSession("out/serving/model.onnx")
        (served,) = session.run(None, {session.get_inputs()[0].name: tokens().numpy()})
        torch.testing.assert_close(torch.from_numpy(served), logits)


@runs("transformers.md", "ShardedTrainer(")
def the_hugging_face_trainer_tunes_and_saves(run):
    import transformers as hf

    from tests.integrations.hf import forgetting_accelerate, rows

    start = published("distilbert/distilgpt2")  # A folder is looked for before the Hub is.
    with forgetting_accelerate():
        done = run(TrainingArguments=hf.TrainingArguments, rows=rows(16))
    tuned = hf.AutoModelForCausalLM.from_pretrained("runs/tuned")
    assert is_sharded(done.model) and done.trainer.state.global_step == 3
    assert not torch.equal(tuned.lm_head.weight, start.lm_head.weight)
    torch.testing.assert_close(tuned.state_dict(), weights(done.model), **EXACT)


@runs("accelerate.md", "ShardedAccelerator(")
def the_accelerator_trains_and_saves(run):
    from tests.integrations.hf import forgetting_accelerate

    with forgetting_accelerate():
        done = run(model=network(), loader=torch.utils.data.DataLoader(batches(4)))
    sharded.load("runs/last/sharded", {"model_0": (saved := network())})
    assert is_sharded(done.model) and not torch.equal(saved[0].weight, network()[0].weight)
    torch.testing.assert_close(saved.state_dict(), weights(done.model), **EXACT)


@runs("transformers.md", "shard_trainer(SFTTrainer)")
def trl_tunes_a_model_by_its_name(run):
    import datasets
    import transformers as hf

    from tests.integrations.hf import forgetting_accelerate

    start = published_with_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    with forgetting_accelerate():
        model = run(rows=datasets.Dataset.from_list([{"text": "one and one"}] * 16)).trainer.model
    tuned = hf.AutoModelForCausalLM.from_pretrained("runs/sft")
    assert is_sharded(model) and not torch.equal(tuned.lm_head.weight, start.lm_head.weight)
    torch.testing.assert_close(tuned.state_dict(), weights(model), **EXACT)


@runs("transformers.md", "shard_trainer(SentenceTransformerTrainer)")
def sentence_transformers_writes_a_folder_that_it_opens(run):
    from tests.integrations import test_sentence_transformers as given
    from tests.integrations.hf import tokenizer

    if dist.get_rank() == 0:
        given.st.SentenceTransformer(modules=[given.modules.StaticEmbedding(tokenizer(), embedding_dim=4)]).save(
            "model"
        )
    dist.barrier()
    model = given.st.SentenceTransformer("model", device="cpu")
    rows, loss = given.datasets.Dataset.from_list(given.PAIRS), given.losses.MultipleNegativesRankingLoss(model)
    with given.arguments("runs", given.st.SentenceTransformerTrainingArguments) as arguments:
        run(model=model, arguments=arguments, rows=rows, loss=loss, evaluator=None)
    assert is_sharded(model)
    torch.testing.assert_close(given.opened("runs"), weights(model), **EXACT)


@runs("transformers.md", "iter_weights(")
def an_engine_gets_the_tensors_of_the_models_files(run):
    sent, model = {}, sharded.ShardedModule(published("base"))
    run(model=model, engine=SimpleNamespace(load_weights=sent.update))
    expected = {name: value.bfloat16() for name, value in load_file("base/model.safetensors").items()}
    torch.testing.assert_close(sent, expected, **EXACT)


@runs("transformers.md", "adapter=LoraConfig(")
def lora_saves_only_adapters_and_exports_both_ways(run):
    import peft
    import transformers as hf

    start = published("base").bfloat16()
    done = run(name="base", LoraConfig=peft.LoraConfig, tokens=tokens())
    trained = dict(sharded.iter_full(done.model, only="trainable"))
    assert all("lora_" in name and value.dtype == torch.float32 and value.any() for name, value in trained.items())
    torch.testing.assert_close(load_file("runs/step-1/model.safetensors"), trained, **EXACT)
    expected = peft.PeftModel.from_pretrained(start, "runs/adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained("runs/merged").state_dict(), expected, **EXACT)


@runs("quantized.md", "load_in_4bit=True")
def qlora_shards_the_packed_base_and_trains_the_adapters(run):
    import peft
    import transformers as hf

    published("base", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    model = run(
        name="base", BitsAndBytesConfig=hf.BitsAndBytesConfig, LoraConfig=peft.LoraConfig, tokens=tokens()
    ).model
    layer = model.get_base_model().model.layers[0].self_attn.v_proj
    assert is_sharded(model) and layer.base_layer.weight.dtype is torch.uint8 and gradients(layer.lora_B)[0].any()


@runs("experts.md", "experts=True")
def experts_get_the_plain_gradients_with_no_gather(run):
    from tests.experts.test_experts import expert_traffic
    from tests.experts.test_transformers import mixtral

    model, plain = run(module=mixtral(), tokens=tokens()).model, mixtral()
    plain(tokens(), labels=tokens()).loss.backward()
    assert expert_traffic(model) == 0
    torch.testing.assert_close(gradients(model), gradients(plain))


@runs("long-context.md", "data_ranks")
def a_group_shares_its_batches_and_gets_the_plain_gradients(run):
    from tests.long_context.decoders import decoder

    dataset, plain = torch.arange(18).view(2, 9), decoder()
    model = run(module=decoder(), dataset=dataset).model
    for row in dataset:
        plain(row[None], labels=row[None]).loss.backward()
    assert sharded.stats(model).bytes_exchanged > 0
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-4)


@runs("long-context.md", "split_attention")
def attention_of_ones_own_gets_the_plain_gradients(run):
    names = run(x=(x := torch.randn(2, 5, 8)))
    (plain := names.Attention(8, 24)).load_state_dict(weights(names.model))
    plain(x).square().mean().backward()
    assert sharded.stats(names.model).bytes_exchanged > 0
    torch.testing.assert_close(gradients(names.model), gradients(plain))


@runs("optimizers.md", "elementwise(AdamW8bit)")
def eight_bit_state_is_sharded(run):
    model = sharded.ShardedModule(nn.Linear(64, 64, bias=False))
    optimizer = run(model=model).optimizer
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["state1"].to_local().shape == (32, 64)


@runs("lightning.md", "lightning.Trainer(")
def lightning_fits_and_writes_a_checkpoint_folder(run):
    import lightning

    from tests.integrations.test_lightning import Regression, data

    done = run(lightning=lightning, module=Regression(), loader=torch.utils.data.DataLoader(data().float(), 4))
    assert is_sharded(done.module) and done.trainer.global_step == 2
    saved = load_file(Path(done.trainer.checkpoint_callback.best_model_path, "model.safetensors"))
    torch.testing.assert_close(saved, weights(done.module), **EXACT)


@runs("lightning.md", "lightning.Fabric(")
def fabric_steps_and_saves(run):
    import lightning

    from sharded.integrations.lightning import ShardedStrategy

    plain, data = network().float(), batches().float()
    module = copy.deepcopy(plain)
    done = run(lightning=lightning, ShardedStrategy=ShardedStrategy, module=module, batch=data[dist.get_rank()])
    plain(data).square().mean().backward()
    torch.optim.AdamW(plain.parameters()).step()
    assert is_sharded(module) and done.fabric.load("runs/step-1", {"model": done.model}) == {"step": 1}
    torch.testing.assert_close(weights(module), plain.state_dict())


@runs("large-models.md", 'torch.device("meta")')
def a_model_on_the_meta_device_is_filled_from_its_folder(run):
    import transformers as hf

    start = published("base")
    done = run(folder="base", AutoModelForCausalLM=hf.AutoModelForCausalLM, AutoConfig=hf.AutoConfig)
    torch.testing.assert_close(weights(done.model), start.state_dict(), **EXACT)
    output = done.model(tokens(), labels=tokens())
    output.loss.backward()
    done.optimizer.step()
    assert output.logits.dtype == torch.bfloat16 and done.model(tokens(), labels=tokens()).loss < output.loss


@runs("large-models.md", "sharded.offloaded(")
def an_engine_gets_the_weights_of_an_offloaded_model(run):
    model, optimizer = after_a_step()
    served = {}
    engine = SimpleNamespace(load_weights=served.update, generate=lambda prompts: prompts)
    run(model=model, optimizer=optimizer, engine=engine, prompts=[])
    torch.testing.assert_close(served, {name: value.bfloat16() for name, value in weights(model).items()}, **EXACT)
    model(batches()).sum().backward()
    optimizer.step()


class WithLoss(nn.Sequential):
    def forward(self, x):
        return SimpleNamespace(loss=super().forward(x).square().mean())


@runs("large-models.md", '("replicate", "shard")', world=4)
def replicas_give_the_plain_gradients(run):
    plain, (first, last) = WithLoss(*network()), batches(8).chunk(2)
    done = run(init_device_mesh=init_device_mesh, nodes=2, module=copy.deepcopy(plain))
    with done.model.no_sync(replicas_only=True):
        done.model(first[dist.get_rank()]).loss.backward()
    done.model(last[dist.get_rank()]).loss.backward()
    (plain(first).loss + plain(last).loss).backward()
    assert done.module[0].weight.to_local().shape == (3, 4)
    torch.testing.assert_close(gradients(done.model), gradients(plain), **CLOSE)


def assert_plain_gradients_in_bfloat16(model, *micro_batches):
    plain = WithLoss(*network()).float()
    sum(plain(batch).loss for batch in micro_batches).backward()
    for ours, theirs in zip(gradients(model), gradients(plain), strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@runs("nodes.md", "node_cache=")
def micro_batches_whose_sums_are_put_off_give_the_plain_gradients(run):
    module, data = WithLoss(*network()).float(), batches(4).float().chunk(2)
    optimizer = torch.optim.SGD(module.parameters())
    done = run(module=module, optimizer=optimizer, micro_batches=[{"x": both[dist.get_rank()]} for both in data])
    assert_plain_gradients_in_bfloat16(done.model, *data)


@runs("nodes.md", "shard_size=", world=4)
def each_node_holds_one_copy(run):
    done, data = run(module=WithLoss(*network()).float(), gpus_per_node=2), batches(4).float()
    done.model(data[dist.get_rank()]).loss.backward()
    assert done.module[0].weight.to_local().shape == (3, 4)
    assert_plain_gradients_in_bfloat16(done.model, data)


@runs("large-models.md", "parallelize_module(", world=4)
def tensor_parallel_layers_take_the_plain_step(run):
    names = {"init_device_mesh": init_device_mesh, "parallelize_module": parallelize_module, "job": sharded.init()}
    done = run(nodes=2, module=network(), plan={"0": ColwiseParallel(), "2": RowwiseParallel()}, **names)
    done.model(batches()[done.mesh["dp"].get_local_rank()]).square().mean().backward()
    done.optimizer.step()
    plain = network()
    plain(batches()).square().mean().backward()
    torch.optim.AdamW(plain.parameters()).step()
    assert done.module[0].weight.to_local().numel() <= 2 * 4
    torch.testing.assert_close(weights(done.model), plain.state_dict(), **CLOSE)


@runs("moving-over.md", "clip_grad_norm_(")
def the_loop_takes_the_plain_step_and_saves(run):
    run(build_model=network, batch=100 * batches()[dist.get_rank()])
    plain = network()
    plain(100 * batches()).square().mean().backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters(), lr=1e-3).step()
    torch.testing.assert_close(load_file("runs/step-1/model.safetensors"), plain.state_dict(), **CLOSE)


@runs("clusters.md", "told_to_stop")
def one_rank_that_is_told_to_stop_makes_all_save_and_exit(run):
    model, optimizer = after_a_step()
    told = threading.Event()
    names = {"model": model, "optimizer": optimizer, "told_to_stop": told, "folder": Path("run"), "sys": sys}
    run(step=1, **names)
    if dist.get_rank() == 1:
        told.set()
    with pytest.raises(SystemExit, match="75"):
        run(step=2, **names)
    assert [path.name for path in Path("run").glob("step-*")] == ["step-2"]


def starts_and_flops(model):
    """How often the first block starts in a forward and a backward, and the arithmetic of the linear layers."""
    calls = []
    model.blocks[0].attention_norm.register_forward_pre_hook(lambda *_: calls.append(None))
    with FlopCounterMode(display=False) as counter:
        model(tokens()).sum().backward()
    # Not the total: some versions of torch count attention on a CPU too, which is recomputed.
    flops = counter.get_flop_counts()["Global"]
    return len(calls), flops[torch.ops.aten.mm] + flops[torch.ops.aten.addmm]


@runs("recompute.md", "recompute=True")
def the_wrapper_recomputes_its_units(run):
    assert starts_and_flops(run(module=GPT(2, 16)).model)[0] == 2


@runs("recompute.md", "activation_budget=")
def a_budget_that_is_large_enough_recomputes_nothing(run):
    assert starts_and_flops(run(module=GPT(2, 16)).model)[0] == 1


@runs("recompute.md", "early_stop=False")
def modules_are_recomputed_one_by_one(run):
    assert starts_and_flops(run(module=GPT(2, 16)).module)[0] == 2


@runs("recompute.md", "create_selective_checkpoint_contexts")
def selective_recomputation_repeats_no_product(run):
    module = GPT(1, 16)
    run(block=module.blocks[0], functools=functools)
    assert starts_and_flops(module) == (2, starts_and_flops(GPT(1, 16))[1])
