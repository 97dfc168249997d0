"""The command line of `sharded run`, and the files and settings that it translates."""

import json
import os
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch

from sharded import cli
from sharded.integrations.stand_ins import command, flags
from sharded.integrations.stand_ins.settings import files, training
from sharded.module.wrapper import option_names

SCRIPT = """
import atexit, os, pickle, sys
import neighbour

class Kept: pass

atexit.register(lambda: print(pickle.loads(pickle.dumps(Kept())).__class__ is Kept))
print(__name__, __file__, __spec__, sys.argv, sys.path[0], "transformers" in sys.modules)
open(sys.argv[1])
"""
ACCELERATE = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: 8
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: Block, Head
  fsdp_sharding_strategy: 2
  fsdp_offload_params: true
  fsdp_backward_prefetch: BACKWARD_PRE
  fsdp_state_dict_type: SHARDED_STATE_DICT
"""


def options_of(*words, **variables):
    with mock.patch.dict(os.environ, variables):
        session = command.start_session(command.parse([*map(str, words), __file__]))
        assert "ACCELERATE_USE_FSDP" not in os.environ and "ACCELERATE_USE_DEEPSPEED" not in os.environ
        return session.options_for_trainer({}, os.environ.get("ACCELERATE_MIXED_PRECISION"))


def test_a_script_runs_and_fails_as_under_python(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT)
    arguments = [f"{tmp_path.name}/script.py", "missing", "--stage", "--", "-h"]
    plain, under_run = (
        subprocess.run([sys.executable, *start, *arguments], cwd=tmp_path.parent, capture_output=True, timeout=300)
        for start in ([], ["-m", "sharded", "run", "--offload"])
    )
    assert plain.returncode == 1 and b"FileNotFoundError" in plain.stderr and plain.stdout.endswith(b"True\n")
    assert (under_run.returncode, under_run.stdout, under_run.stderr) == (1, plain.stdout, plain.stderr)


def test_flags_are_read_up_to_the_script_and_can_be_written_again():
    words = "--stage 2 --no-sync-buffers --offload true --units A,*.b --units=C --timeout 1e3 --experts --recompute B"
    parsed = command.parse([*words.split(), "--param-dtype", "{head.*: fp32}", "-m", "train", "--stage", "1"])
    expected = {"stage": 2, "sync_buffers": False, "offload": True, "units": ["A", "*.b", "C"], "timeout": 1000}
    expected |= {"experts": True, "recompute": ["B"], "param_dtype": {"head.*": "fp32"}}
    assert parsed.options == expected
    assert (parsed.script.name, parsed.script.arguments, parsed.script.is_module) == ("train", ["--stage", "1"], True)
    assert command.parse([*shlex.split(flags.as_words(expected)), __file__]).options == expected
    assert command.parse(["--recompute", __file__]).options == {"recompute": True}


def test_each_option_of_the_wrapper_has_a_flag_with_a_description(capsys):
    assert cli.main(["run", "--help"]) == 0
    printed = capsys.readouterr().out
    for name in option_names():
        assert flags.all_flags()[name].about and f"--{name.replace('_', '-')}" in printed, name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--param-type bf16", "Did you mean 'param_dtype'"),
        ("--reshard-after-forward false", "stage=2 in place of False"),
        ("--param-dtype bf17", "gave 'bf17'"),
        ("--stage 1", "stage=1 is unknown"),
        ("--memory-budget lots", "is not a size"),
        ("--units A B", "no script 'B'.*commas"),
        ("--report 0", "number of steps"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_a_bad_flag_is_refused_before_the_script_starts(capsys, words, message):
    assert cli.main(["run", *words.split(), __file__]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_an_accelerate_file_and_its_variables_come_to_the_same_options(tmp_path):
    (path := tmp_path / "fsdp.yaml").write_text(ACCELERATE)
    expected = {"param_dtype": torch.bfloat16, "stage": 2, "offload": True, "units": ["Block", "Head"]}
    expected |= {"stock_files": False}
    assert options_of("--config", path) == expected
    variables = {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_MIXED_PRECISION": "bf16", "FSDP_SHARDING_STRATEGY": "None"}
    variables |= {"FSDP_RESHARD_AFTER_FORWARD": "false", "FSDP_OFFLOAD_PARAMS": "true", "FSDP_MIN_NUM_PARAMS": "1e8"}
    variables |= {"FSDP_TRANSFORMER_CLS_TO_WRAP": "Block,Head", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}
    assert options_of(**variables) == expected
    (own := tmp_path / "own.json").write_text('{"stage": "3", "offload": "false", "timeout": 5}')
    found = options_of("--config", own, "--config", path, "--timeout=6")
    assert found == expected | {"stage": 3, "offload": False, "timeout": 6}


def test_deepspeeds_settings_are_translated(tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "zero_quantized_weights": False}
    config = {"zero_optimization": zero, "bf16": {"enabled": True}, "communication_data_type": "fp32", "amp": {}}
    config["_comment"] = "For two nodes."
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    expected = {"stage": 3, "offload": True, "param_dtype": torch.bfloat16, "reduce_dtype": "fp32", "stock_files": True}
    assert options_of("--config", path) == expected
    assert options_of(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(path)) == expected
    assert options_of(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE="1")["stage"] == 2


def test_the_flags_of_accelerate_launch_fill_what_a_deepspeed_file_leaves_to_them(tmp_path):
    zero = {"stage": "auto", "offload_optimizer": {"device": "auto"}}
    config = {"zero_optimization": zero, "gradient_accumulation_steps": "auto", "gradient_clipping": 0.5}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    variables = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(path)}
    variables |= {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}
    variables |= {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "5", "ACCELERATE_GRADIENT_CLIPPING": "2.0"}
    found = files.take_environment(variables)
    assert found.options == {"stage": 3, "offload": True}
    assert (found.deepspeed["gradient_accumulation_steps"], found.deepspeed["gradient_clipping"]) == (5, 0.5)


def test_a_schedule_may_spell_out_a_default_that_has_no_match():
    def settings(first):
        config = {"scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": first, "warmup_max_lr": 1}}}
        return training.settings_of(config, "scheduler", {}, "ds.json")

    assert settings(-1) == ("warmuplr", {"warmup_max_lr": 1})
    with pytest.raises(ValueError, match="last_batch_iteration to 7"):
        settings(7)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_optimization.zero_quantized_gradients"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.device"),
        ({"zero_optimization": {}, "progressive_layer_drop": {"enabled": True}}, "progressive_layer_drop"),
        ({"zero_optimization": {}, "tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"zero_optimization": {}, "gradient_clipping": "n/a"}, "gradient_clipping"),
        ({"distributed_type": "FSDP."}, "distributed_type"),
        ({"zero_optimization": 3}, "zero_optimization to 3"),
        ({"distributed_type": "FSDP", "fsdp_config": {"fsdp_xla": True}}, "xla"),
        ({"distributed_type": "FSDP", "mixed_precision": "fp8"}, "mixed_precision"),
        ({"distributed_type": "FSDP", "parallelism_config": {"parallelism_config_tp_size": 2}}, "tp_size"),
    ],
)
def test_a_setting_without_a_match_is_refused_by_name(tmp_path, settings, name):
    (path := tmp_path / "settings.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"settings.json sets .*{name}"):
        options_of("--config", path)


@pytest.mark.parametrize(
    ("kind", "settings", "rates"),
    [
        ("warmuplr", {"warmup_min_lr": 1, "warmup_max_lr": 3, "warmup_type": "linear"}, [1, 1, 2, 3, 3, 3]),
        ("warmupdecaylr", {"warmup_max_lr": 4, "total_num_steps": 4}, [0, 0, 4, 4, 2, 0]),
        ("warmupcosinelr", {"warmup_min_ratio": 0.5, "cos_min_ratio": 0, "total_num_steps": 4}, [0, 1, 2, 1, 0, 0]),
    ],
)
def test_deepspeeds_schedules_give_its_rates(kind, settings, rates):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    scheduler, found = training.make_scheduler(kind, settings | {"warmup_num_steps": 2}, optimizer), []
    for _ in rates:
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert found == pytest.approx(rates)


def test_under_srun_a_script_finds_the_variables_of_torchrun():
    slurm = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "11", "SLURM_LOCALID": "3", "SLURM_NODELIST": "gpu[07-08]"}
    with mock.patch.dict(os.environ, slurm, clear=True):
        command.export_torchrun_variables()
        assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["11", "16", "3"]
        assert os.environ["MASTER_ADDR"] == "gpu07" and os.environ["MASTER_PORT"]


def test_settings_for_several_nodes_find_their_options(tmp_path):
    zero = {"stage": 3, "mics_shard_size": 4, "zero_hpz_partition_size": 8}
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    assert options_of("--config", path).items() >= {"shard_size": 4, "node_cache": "1024TiB"}.items()
    found = options_of(ACCELERATE_USE_FSDP="true", FSDP_RESHARD_AFTER_FORWARD="hybrid_shard", LOCAL_WORLD_SIZE="6")
    assert found == {"stage": 3, "shard_size": 6, "stock_files": True}
