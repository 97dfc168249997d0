"""The stand-ins for `Accelerator`, `Trainer` and Lightning's strategies, against the stock ones."""

import contextlib
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from tests.run.common import assert_same_under_run, batches, network, under_run, whole

CLOSE = {"rtol": 0, "atol": 1e-5}


@pytest.fixture
def ranks(ranks):
    return ranks.on("gloo")


def accelerated(folder=None, resume=False, clip=None, steps=2, **options):
    from accelerate import Accelerator

    from tests.integrations.hf import forgetting_accelerate

    class Own(Accelerator):
        pass

    with forgetting_accelerate():
        accelerator, model = Own(cpu=True, gradient_accumulation_steps=steps, **options), network()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), eps=1e-3))
        if resume:
            accelerator.load_state(folder)
        for batch in batches(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().sum())
                if clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
        if folder is not None:
            accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return model.state_dict(), accelerator.unwrap_model(model).state_dict()


def test_an_accelerator_keeps_ddps_names_and_its_states_go_both_ways(ranks, tmp_path):
    def program():
        assert_same_under_run(accelerated)
        results = []
        for is_sharded in False, True:
            torch.manual_seed(0)
            accelerated(folder := tmp_path / str(is_sharded))
            with under_run() if is_sharded else contextlib.nullcontext():
                accelerated(folder, resume=True)
            results.append(whole(accelerated(folder, resume=True)))
        torch.testing.assert_close(*results, rtol=0, atol=1e-10)

    ranks.run(program)


def test_an_accelerator_accumulates_and_clips_as_deepspeeds_config_says(ranks):
    def program():
        from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin

        expected = whole(accelerated(clip=0.1, steps=2))
        with under_run():
            torch.manual_seed(0)
            plugin = DeepSpeedPlugin(zero_stage=3, gradient_accumulation_steps=2, gradient_clipping=0.1)
            found = whole(accelerated(clip=5.0, steps=1, deepspeed_plugin=plugin))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
        with under_run() as session:
            torch.manual_seed(0)
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=False)
            found = whole(accelerated(clip=0.1, fsdp_plugin=plugin))
            assert session.translation.options["stage"] == 2
        torch.testing.assert_close(found[0], expected[1], rtol=0, atol=1e-10)  # With no `module.`, as under FSDP.

    ranks.run(program)


def test_an_accelerator_that_never_prepares_a_model_is_an_error_at_the_end(ranks):
    def program():
        from accelerate import Accelerator

        from tests.integrations.hf import forgetting_accelerate

        with under_run() as session, forgetting_accelerate():
            accelerator = Accelerator(cpu=True)
            torch.optim.SGD(network().parameters()).step()
            assert session.finish() == 1
            accelerator.prepare(network())
            assert session.finish() == 0

    ranks.run(program)


def trained(folder, resume=None, optimizers=lambda model: (None, None), **changes):
    import transformers as hf

    from tests.integrations.hf import arguments, llama, rows

    class Own(hf.Trainer):
        pass

    with arguments(folder, save_strategy="steps", save_steps=2, **changes) as args:
        trainer = Own(model := llama(), args, train_dataset=rows(16), optimizers=optimizers(model))
        trainer.train(resume and str(resume))
        if trainer.is_world_process_zero():
            trainer.save_model()
        dist.barrier()
        return trainer


def test_a_trainers_checkpoints_go_both_ways_and_fsdp_is_translated(ranks, tmp_path):
    def program():
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import load_file
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        expected = whole(trained(tmp_path / "plain").model.state_dict())
        config = {"transformer_layer_cls_to_wrap": "LlamaMLP", "fsdp_activation_checkpointing": True}
        with under_run():
            trainer = trained(tmp_path / "run", fsdp="shard_grad_op auto_wrap", fsdp_config=config)
            summary = sharded.summary(trainer.model)
            assert summary.stage == 2 and "model.layers.1.mlp" in [unit.name for unit in summary.units]
            torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), expected, **CLOSE)
            resumed = trained(tmp_path / "there", tmp_path / "plain/checkpoint-2")
            torch.testing.assert_close(whole(resumed.model.state_dict()), expected, **CLOSE)
        back = trained(tmp_path / "back", tmp_path / "run/checkpoint-2")
        torch.testing.assert_close(back.model.state_dict(), expected, **CLOSE)

        # The same checkpoint with FSDP's files, whose optimizer state goes by name: full ones, and then sharded ones.
        folder, optimizer = tmp_path / "plain/checkpoint-2", back.optimizer.optimizer
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
        weights, state = load_file(folder / "model.safetensors"), get_optimizer_state_dict(back.model, optimizer)
        for is_full in True, False:
            dist.barrier()
            if dist.get_rank() == 0:
                for file in *folder.glob("optimizer.*"), *folder.glob("*model*"):
                    file.unlink()
                if is_full:
                    torch.save(state, folder / "optimizer.bin")
                    torch.save(weights, folder / "pytorch_model_fsdp.bin")
                else:
                    dcp.save({"optimizer": state}, checkpoint_id=folder / "optimizer_0", no_dist=True)
                    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
            dist.barrier()
            with under_run():
                resumed = trained(tmp_path / "from-fsdp", folder, fsdp=True)
                torch.testing.assert_close(whole(resumed.model.state_dict()), expected, **CLOSE)

    ranks.run(program)


@pytest.mark.slow
def test_a_trainer_takes_deepspeeds_optimizer_and_schedule_without_deepspeed(ranks, tmp_path):
    automatic = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    warmup = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = {
        "zero_optimization": {"stage": 3, "overlap_comm": True, "stage3_prefetch_bucket_size": "auto"},
        "optimizer": {"type": "AdamW", "params": automatic},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    factors = [0, 0, math.log(2, 3), 1, 1, 2 / 3, 1 / 3]

    def by_hand(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.5)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[step])

    def program():
        expected = trained(tmp_path / "plain", optimizers=by_hand, max_steps=6).model.state_dict()
        with under_run():
            trainer = trained(tmp_path / "run", deepspeed=str(path), weight_decay=0.5, warmup_steps=3, max_steps=6)
            torch.testing.assert_close(whole(trainer.model.state_dict()), expected, **CLOSE)
            with pytest.raises(
                ValueError, match="sets gradient_clipping to 0.5, but the trainer's arguments come to 1"
            ):
                trained(tmp_path, deepspeed=config | {"gradient_clipping": 0.5})
            (partition := tmp_path / "run/checkpoint-2/global_step2").mkdir(exist_ok=True)
            (partition / "zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
            with pytest.raises(sharded.LoadError, match="DeepSpeed's own partitions"):
                trained(tmp_path, partition.parent, deepspeed=config)

    ranks.run(program)


@pytest.mark.slow
def test_under_context_parallel_deepspeeds_batch_size_counts_a_group_once(ranks, tmp_path):
    def program():
        expected = trained(tmp_path / "plain", per_device_train_batch_size=2).model.state_dict()
        with under_run("--context-parallel=2"):
            config = {"zero_optimization": {"stage": 3}, "train_batch_size": 4}
            trainer = trained(tmp_path / "run", per_device_train_batch_size=4, deepspeed=config)
            torch.testing.assert_close(whole(trainer.model.state_dict()), expected, **CLOSE)

    ranks.run(program)


def fitted(package, folder, strategy, epochs, resume=None, is_manual=False):
    pl = pytest.importorskip(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.automatic_optimization = network().float(), not is_manual

        def training_step(self, batch):
            loss = self.layers(batch).square().mean()
            if not is_manual:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

        def validation_step(self, batch):
            self.log("loss", self.layers(batch).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), eps=1e-3)

    torch.manual_seed(0)
    module, loader = Module(), torch.utils.data.DataLoader(torch.randn(16, 4), 2)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    options = {"max_epochs": epochs, "accumulate_grad_batches": 1 if is_manual else 2, **quiet}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, **options)
    # A script imports Lightning only once the stand-ins are in place.
    with mock.patch(f"{package}.strategies.ddp.DistributedDataParallel", nn.parallel.DistributedDataParallel):
        trainer.fit(module, loader, ckpt_path=resume)
    trainer.validate(module, loader, verbose=False)
    trainer.save_checkpoint(path := Path(folder, "last.ckpt"))
    return module.state_dict(), path


@pytest.mark.parametrize("package", ["lightning.pytorch", pytest.param("pytorch_lightning", marks=pytest.mark.slow)])
def test_lightnings_strategies_are_sharded_and_its_files_go_both_ways(ranks, tmp_path, package):
    def program():
        from tests.integrations.launched import as_under_torchrun

        with as_under_torchrun():
            _, half = fitted(package, tmp_path / "half", "ddp", 1)
            expected, _ = fitted(package, tmp_path / "plain", "ddp", 3)
        with under_run():
            state, path = fitted(package, tmp_path / "run", "fsdp", 2, half)
            assert all(isinstance(value, sharded.Shard) for value in state.values())
        with as_under_torchrun():
            torch.testing.assert_close(fitted(package, tmp_path / "back", "ddp", 3, path)[0], expected, **CLOSE)
        assert_same_under_run(lambda: fitted(package, tmp_path, "auto", 1, is_manual=True)[0], tolerance=1e-5)

    ranks.run(program)


def test_fabric_is_sharded_and_saves_its_own_file(ranks, tmp_path):
    def script():
        from lightning.fabric import Fabric, strategies

        fabric = Fabric(accelerator="cpu", strategy=strategies.DDPStrategy(find_unused_parameters=True), devices=2)
        fabric.launch()
        model, optimizer = fabric.setup(module := network().float(), torch.optim.AdamW(module.parameters(), eps=1e-3))
        fabric.backward(model(batches(1)[0].float()).square().sum())
        optimizer.step()
        fabric.save(tmp_path / "state.ckpt", {"model": model, "optimizer": optimizer, "step": 1})
        return module.state_dict(), torch.load(tmp_path / "state.ckpt"), fabric.barrier()

    ranks.run(assert_same_under_run, script, tolerance=1e-5)


def test_under_fabrics_fsdp_an_empty_model_is_initialized_as_it_is_set_up(ranks):
    def program():
        from lightning.fabric import Fabric, strategies

        with under_run():
            strategy = strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, sharding_strategy="HYBRID_SHARD")
            fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
            fabric.launch()
            with fabric.init_module(empty_init=True):
                module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
            assert module[0].weight.is_meta
            fabric.setup(module)
            assert "0" in [unit.name for unit in sharded.summary(module).units]
            assert torch.equal(sharded.full(module[1].weight), torch.ones(4))

    ranks.run(program)
