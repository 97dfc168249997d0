"""Trainers under `context_parallel=`, held against the stock ones with a process for each group."""

import datasets
import lightning as pl
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import sharded
from sharded.integrations.accelerate import ShardedAccelerator
from sharded.integrations.lightning import ShardedStrategy
from sharded.integrations.peft import load_adapter
from sharded.integrations.transformers import from_pretrained, shard_trainer
from tests.integrations import test_qlora as qlora
from tests.integrations.hf import arguments, forgetting_accelerate, llama, rows, save_with_tokenizer
from tests.integrations.launched import as_under_torchrun
from tests.integrations.test_lightning import trainer_with
from tests.integrations.test_trl import DATA, lora

pytestmark = pytest.mark.slow
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
SPLIT = {"context_parallel": 2}
TIMES = ("runtime", "per_second", "time", "flos")


def fit(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert not dist.is_initialized() or sharded.stats(trainer.model).bytes_exchanged > 0
    history = [{k: v for k, v in entry.items() if not k.endswith(TIMES)} for entry in trainer.state.log_history]
    return history[:-1], dict(sharded.iter_full(trainer.model))


@pytest.mark.parametrize(
    ("kind", "options", "adapter"),
    [
        ("SFT", {"gradient_accumulation_steps": 2}, True),
        ("SFT", {"packing": True, "max_length": 32, "average_tokens_across_devices": False}, False),
        ("DPO", {}, False),
    ],
)
def test_sft_and_dpo_equal_the_stock_trainers_and_resume(ranks, tmp_path, kind, options, adapter):
    name = save_with_tokenizer(llama(initializer_range=0.2), tmp_path / "model")
    options = options | {"bf16": False, "save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 4}

    def train(folder, sharding=None, resume=None):
        cls = getattr(trl, f"{kind}Trainer")
        cls, named = (cls, {}) if sharding is None else (shard_trainer(cls), {"sharding": sharding})
        with arguments(tmp_path / folder, getattr(trl, f"{kind}Config"), **options) as args:
            data = datasets.Dataset.from_list(DATA[kind])
            return fit(
                cls(name, args=args, train_dataset=data, peft_config=lora() if adapter else None, **named), resume
            )

    expected = train("stock")
    torch.testing.assert_close(ranks.run(train, "ours", SPLIT), [expected] * 2, **CLOSE)
    resumed = ranks.run(train, "again", SPLIT, tmp_path / "ours/checkpoint-2")
    torch.testing.assert_close(resumed[0][1], train("b", None, tmp_path / "stock/checkpoint-2")[1], **CLOSE)


def test_an_adapter_on_a_four_bit_base_trains_as_unsharded(ranks, tmp_path):
    name, tokens = qlora.write(tmp_path / "model"), torch.arange(3, 21).view(2, 9)

    def losses(model):
        optimizer, found = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.1), []
        for _ in range(2):
            found.append(model.train()(tokens, labels=tokens).loss)
            found[-1].backward()
            optimizer.step()
        return torch.stack(found).detach()

    def run():
        quantized = qlora.config_of("4-bit")
        model = from_pretrained(name, quantization_config=quantized, adapter=qlora.lora(), recompute=True, **SPLIT)
        load_adapter(tmp_path / "start", model)
        return losses(model), sharded.stats(model).bytes_exchanged > 0

    (plain := peft.get_peft_model(qlora.unsharded(name, "4-bit"), qlora.lora())).save_pretrained(tmp_path / "start")
    torch.testing.assert_close(ranks.run(run), [(losses(plain), True)] * 2, **CLOSE)


def test_a_trainer_counts_each_token_and_each_prediction_once(ranks, tmp_path):
    def metrics(prediction):
        return {"count": len(prediction.label_ids), "logits": float(abs(prediction.predictions).mean())}

    def train(cls, wrap):
        options = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "all"}
        with arguments(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, **options) as args:
            data = {"train_dataset": rows(20), "eval_dataset": rows(5, seed=1), "compute_metrics": metrics}
            trainer = cls(wrap(llama()), args, **data)
            return fit(trainer), trainer.get_total_train_batch_size(args)

    result = ranks.run(lambda: train(shard_trainer(hf.Trainer), lambda one: sharded.ShardedModule(one, **SPLIT)))
    torch.testing.assert_close(result, [train(hf.Trainer, lambda one: one)] * 2, **CLOSE)


def test_a_trainer_that_generates_on_each_rank_is_refused(ranks, tmp_path):
    name = save_with_tokenizer(llama(), tmp_path / "model")

    def run():
        with arguments(tmp_path, trl.GRPOConfig, bf16=False, num_generations=2) as args:
            data, reward = datasets.Dataset.from_list(DATA["GRPO"]), lambda completions, **_: [0.0] * len(completions)
            with pytest.raises(ValueError, match="generates its samples on each rank"):
                shard_trainer(trl.GRPOTrainer)(name, reward, args, train_dataset=data, sharding=SPLIT).train()

    ranks.run(run)


def test_lightning_gives_a_group_one_batch(ranks):
    class Language(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(options):
        with trainer_with(options, use_distributed_sampler=True, precision="32-true") as trainer:
            trainer.fit(module := Language(), DataLoader(rows(4), batch_size=4))
            assert options is None or sharded.stats(module).bytes_exchanged > 0
            return dict(sharded.iter_full(module))

    torch.testing.assert_close(ranks.run(run, SPLIT), [run(None)] * 2, **CLOSE)


def test_ranks_that_split_tokens_or_layers_get_one_batch_from_fabric_or_an_error(ranks):
    def run():
        mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))

        def tensor_parallel():
            return parallelize_module(torch.nn.Sequential(torch.nn.Linear(4, 4)), mesh["tp"], {"0": ColwiseParallel()})

        for module, options in (llama(), SPLIT), (tensor_parallel(), {"mesh": mesh["dp"]}):
            with as_under_torchrun():
                (fabric := pl.Fabric(accelerator="cpu", devices=2, strategy=ShardedStrategy(**options))).launch()
                fabric.setup(module)
                assert list(fabric.setup_dataloaders(DataLoader(range(4)))) == [0, 1, 2, 3]
                assert sharded.data_ranks(module) == (0, 1)
        with as_under_torchrun(), pytest.raises(ValueError, match="fabric.setup before fabric.setup_dataloaders"):
            (fabric := pl.Fabric(accelerator="cpu", devices=2, strategy=ShardedStrategy(mesh=mesh["dp"]))).launch()
            fabric.setup_dataloaders(DataLoader(range(4)))
            fabric.setup(tensor_parallel())
        for order in 1, -1:
            with forgetting_accelerate(), pytest.raises(ValueError, match="tensor-parallel layer.*data_ranks"):
                accelerator = ShardedAccelerator(cpu=True, sharding={"mesh": mesh["dp"]})
                accelerator.prepare(*[tensor_parallel(), DataLoader(range(4))][::order])

    ranks.on("gloo").run(run)
