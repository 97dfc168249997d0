"""With `report=True`, the figures reach whatever a trainer logs to."""

import pytest
import torch

pytestmark = pytest.mark.slow


def test_the_transformers_trainer_adds_them_to_each_log_of_training_steps(ranks, tmp_path):
    def program():
        import sharded
        from sharded.integrations.transformers import ShardedTrainer
        from tests.integrations.hf import arguments, llama, rows

        with arguments(tmp_path, logging_steps=2, gradient_accumulation_steps=2) as args:
            trainer = ShardedTrainer(llama(), args, train_dataset=rows(16), sharding={"report": True})
            sharded.report(trainer.model)
            trainer.train()
            trainer.evaluate(rows(4))
        assert sharded.report(trainer.model).steps == 4  # The user's own calls keep their own span.
        return [entry for entry in trainer.state.log_history if "sharded/step_seconds" in entry]

    logs, others = ranks.on("gloo").run(program)
    assert [entry["step"] for entry in logs] == [2, 4] and others == []
    for entry in logs:  # Two micro-batches of four samples of eight tokens.
        assert entry["sharded/tokens_per_second"] * entry["sharded/step_seconds"] == pytest.approx(2 * 4 * 8)


def test_so_does_a_trainer_of_trl(ranks, tmp_path):
    def program():
        import datasets
        import trl

        from sharded.integrations.transformers import shard_trainer
        from tests.integrations.hf import arguments, llama, logged, tokenizer

        rows = datasets.Dataset.from_list([{"text": "one and one"}] * 8)
        with arguments(tmp_path, trl.SFTConfig, max_steps=2, bf16=False) as args:
            given = {"train_dataset": rows, "processing_class": tokenizer(), "sharding": {"report": True}}
            trainer = shard_trainer(trl.SFTTrainer)(llama(), args, **given)
            trainer.train()
        return len(logged(trainer, "sharded/tokens_per_second"))

    assert ranks.on("gloo").run(program) == [2, 0]


def test_the_accelerator_adds_them_to_what_it_logs(ranks):
    def program():
        from accelerate.tracking import GeneralTracker

        from sharded.integrations.accelerate import ShardedAccelerator
        from tests.integrations.hf import forgetting_accelerate

        class Tracker(GeneralTracker):
            name, requires_logging_directory, tracker = "list", False, []

            def log(self, values, step=None):
                self.tracker.append((step, sorted(values)))

        with forgetting_accelerate():
            with pytest.raises(TypeError, match="report=10 is not a switch"):
                ShardedAccelerator(cpu=True, sharding={"report": 10})
            accelerator = ShardedAccelerator(cpu=True, log_with=Tracker(), sharding={"report": True})
            accelerator.init_trackers("run")
            module = torch.nn.Linear(2, 2)
            model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters()))
            accelerator.backward(model(torch.ones(2)).sum())
            optimizer.step()
            accelerator.log({"loss": 1.0}, step=0)
            accelerator.log({"accuracy": 1.0}, step=0)
        return Tracker.tracker

    ((step, first), second), others = ranks.on("gloo").run(program)
    assert {"loss", "sharded/wait_gathers", "sharded/slowest_rank"} <= set(first) and step == 0
    assert second == (0, ["accuracy"]) and others == []


def test_lightning_gives_them_to_its_loggers_and_fabric_names_the_call(ranks, tmp_path):
    def program():
        import lightning

        from sharded.integrations.lightning import ShardedStrategy
        from tests.integrations.test_lightning import Regression, dealt, trainer_with

        logger = lightning.pytorch.loggers.CSVLogger(tmp_path, version=0)
        with trainer_with({"report": True}, logger=logger, log_every_n_steps=2, accumulate_grad_batches=2) as trainer:
            trainer.fit(Regression(), dealt())
        with pytest.raises(ValueError, match=r"fabric.log_dict\(sharded.report"):
            lightning.Fabric(accelerator="cpu", strategy=ShardedStrategy(report=True))

    ranks.on("gloo").run(program)
    header, *lines = [
        line.split(",") for line in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split()
    ]
    assert "sharded/step_seconds" in header and [line[header.index("step")] for line in lines] == ["1", "3"]
