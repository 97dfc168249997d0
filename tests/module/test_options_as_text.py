"""Options as they come out of YAML or JSON, and what is said of those that are not ours."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded
from sharded.module import text

FILE = """
param_dtype: {"0.*": fp32, "*": torch.bfloat16}
reduce_dtype: BF16
units: [Linear]
ignore: [torch.nn.modules.normalization.LayerNorm]
memory_budget: 1e6
timeout: 6e1
mesh: {replicate: 2, shard: 1}
"""


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 4)))


def test_a_file_names_types_classes_and_ranks(ranks, tmp_path):
    (path := tmp_path / "options.yaml").write_text(FILE)

    def program():
        model = sharded.ShardedModule(layers(), **text.read_file(path))
        types = []
        for layer in model[0], model[2][0]:
            layer.register_forward_hook(lambda layer, inputs, output: types.append(output.dtype))
        model(torch.ones(4))
        assert types == [torch.float32, torch.bfloat16]
        assert [unit.name for unit in sharded.summary(model).units] == ["0", "2.0"]
        assert model[0].weight.to_local().shape == (4, 4) and not isinstance(model[1].weight, sharded.Shard)
        assert sharded.summary(sharded.ShardedModule(layers(), process_group=[[0], [1]])).world_size == 1
        for wrong in {"mesh": {"replicate": 3}}, {"mesh": {"dp": 2}}, {"process_group": [[0], [0]]}:
            with pytest.raises(ValueError, match=f"the {dist.get_world_size()} ranks"):
                sharded.ShardedModule(layers(), **wrong)

    ranks.on("gloo").run(program)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", ['{\n\t"stage": 2,\n\t"timeout": 1e2\n}', "# Ours.\nstage: 2\ntimeout: 1e2\n"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, content):
    (tmp_path / "options").write_text(content, encoding, newline="\r\n")
    assert text.read_file(tmp_path / "options") == {"stage": 2, "timeout": 100}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stage: 2\nstage: 3", "stage is given twice.*line 2"),
        ('{"stage": 2, "stage": 3}', "stage is given twice"),
        ("units: [a", "not valid YAML or JSON"),
        ("- stage", "no mapping of options"),
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "options.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"options.yaml.*{message}"):
        text.read_file(tmp_path / "options.yaml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_type": "bf16"}, "no option 'param_type'. Did you mean 'param_dtype'"),
        ({"reshard_after_forward": False}, "stage=2 in place of False"),
        ({"find_unused_parameters": True}, "Leave it out"),
        ({"colour": 1}, "It takes stage, units"),
        ({"units": ["Linaer"]}, "Did you mean 'Linear'"),
    ],
)
def test_a_wrong_name_is_told_the_right_one(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sharded.ShardedModule(layers(), **options)


def test_what_is_left_of_ddp_or_fsdp_names_its_cure(ranks):
    def program():
        from torch.distributed.algorithms.join import Join
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = sharded.ShardedModule(layers())
        model(torch.ones(4)).sum().backward()
        for cure, call in {
            "reduce_dtype": lambda: model.register_comm_hook(None, print),
            "no_sync": lambda: model.set_requires_gradient_sync(False),
            "torch.nn.utils.clip_grad_norm_": lambda: model.clip_grad_norm_(1.0),
            "model.join": lambda: Join([model]),
            "by fully_shard": lambda: sharded.ShardedModule(fully_shard(layers())),
            "ZeroRedundancyOptimizer cannot": ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD).step,
        }.items():
            with pytest.raises((AttributeError, ValueError, sharded.ShardedError), match=cure):
                call()

    ranks.on("gloo").run(program)
