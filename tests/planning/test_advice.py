"""What `sharded plan` advises, and what it knows of hosts, checkpoints, configs and experts."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import sharded
from benchmarks.memory import peak_tensor_bytes
from sharded.integrations.transformers import from_pretrained
from tests.integrations.hf import llama
from tests.planning.test_plan import run

JOB = "tests.planning.test_advice:blocks --input 64 -w 2 --backend gloo"


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(8)))


def planned(capsys, command):
    capsys.readouterr()
    status, out, err = run(capsys, f"{command} --json")
    assert status in (0, 3), err
    return json.loads(out)


def real_peak(line, batch):
    others = peak_tensor_bytes(lambda: None)
    model = eval(line, {"sharded": sharded, "torch": torch, "model": blocks()})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(torch.zeros(batch, 64)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return peak_tensor_bytes(step) - others


@pytest.mark.parametrize(("share", "option"), [(2, "stage"), (0.8, "activation_budget"), (0.38, "offload")])
def test_the_line_to_paste_fits_in_a_real_run_and_one_sample_more_than_the_largest_batch_does_not(
    ranks, capsys, share, option
):
    capacity = int(share * planned(capsys, f"{JOB} -b 256")["device"]["peak"])
    best, largest = planned(capsys, f"{JOB} -b 256 --capacity {capacity}")["advice"].values()
    assert option in best["options"] and ("offload" in best["options"]) == (option == "offload")
    if option != "offload":  # On CPU ranks the host is the device.
        for advice in best, largest:
            assert ranks.run(real_peak, advice["line"], advice["batch"])[0] <= capacity
    words = " ".join(f"--{name}" for name in largest["options"])
    assert planned(capsys, f"{JOB} -b {largest['batch'] + 1} {words}")["device"]["peak"] > capacity >= largest["peak"]


def test_the_advice_in_words(capsys):
    status, out, _ = run(capsys, f"{JOB} -b 256 --param-dtype bf16 --capacity 1GiB")
    assert status == 0 and "\n  sharded.ShardedModule(model, param_dtype=torch.bfloat16, stage=2)\n" in out
    status, out, _ = run(capsys, f"{JOB} --capacity 1KiB")
    assert status == 3 and "No options make this batch fit" in out and "Not even one sample fits" in out


def test_offloading_does_not_fit_if_the_host_is_too_small(capsys):
    status, out, _ = run(capsys, f"{JOB} --offload --capacity 1GiB --host-memory 1MiB")
    assert status == 3 and "A host of 2 ranks needs" in out and "does not fit in the 1.00 MiB" in out
    assert "to spare" not in out
    assert run(capsys, f"{JOB} --offload --capacity 1GiB --host-memory 1GiB")[0] == 0


def test_the_size_of_a_checkpoint_is_that_of_its_tensors(ranks, capsys, tmp_path):
    def save():
        model = sharded.ShardedModule(blocks())
        model(torch.zeros(64)).sum().backward()
        (optimizer := torch.optim.AdamW(model.parameters())).step()
        sharded.save(tmp_path, model, optimizer)

    ranks.run(save)
    files = [load_file(tmp_path / f"{part}.safetensors") for part in ("model", "optimizer")]
    size = sum(one.nbytes for file in files for one in file.values())
    assert planned(capsys, JOB)["checkpoint"] == pytest.approx(size, abs=4 * 32)  # The counts of steps.


@pytest.mark.parametrize("words", ["", "--param-dtype bf16", "--param-dtype bf16 --dtype bf16"])
def test_the_shards_have_the_type_that_from_pretrained_gives(ranks, capsys, tmp_path, words):
    def held():
        options = {word[2:].replace("-", "_"): torch.bfloat16 for word in words.split()[::2]}
        model = from_pretrained(tmp_path, **options)
        return sum(one.nbytes for one in (*model.parameters(), *model.buffers()))

    llama().bfloat16().save_pretrained(tmp_path)
    assert [planned(capsys, f"{tmp_path} -w 1 -s 4 {words}")["device"]["most"]["weights"]] == ranks.run(held, world=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_under_a_tilde_as_an_editor_saves_it(capsys, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = llama()
    (tmp_path / "config.json").write_text(model.config.to_json_string(), encoding, newline="\r\n")
    for path in "~", "~/config.json":
        assert planned(capsys, f"{path} -w 2 -s 4")["parameters"] == model.num_parameters()


@pytest.mark.parametrize("world", [8, 12, 512])
def test_mixtrals_experts_shard_evenly_and_stay_where_they_are(capsys, tmp_path, world):
    hf.MixtralConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    job = f"{tmp_path} -w {world} -s 4096 --param-dtype bf16"
    gathered, exchanged = planned(capsys, job), planned(capsys, f"{job} --experts")
    for found in gathered, exchanged:
        assert found["device"]["most"]["weights"] <= 1.1 * 4 * found["parameters"] / world
    assert "routed evenly" in exchanged["assumes"] and "assumes" not in gathered
    assert sum(exchanged["moved"].values()) < 0.4 * sum(gathered["moved"].values())


def test_a_file_of_options_is_planned_as_its_flags_are_and_the_advice_has_a_line_for_run(capsys, tmp_path):
    (path := tmp_path / "options.yaml").write_text("param_dtype: bf16\nunits: [Linear]\ntimeout: 60\nstage: 2")
    found = planned(capsys, f"{JOB} --stage 3 --config {path} --capacity 1GiB")
    assert found["device"] == planned(capsys, f"{JOB} --param-dtype bfloat16 --units *.0 *.2")["device"]
    flags = "--units Linear --param-dtype bfloat16 --stage 2 --timeout 60"
    assert found["advice"]["best"]["run"] == f"torchrun ... -m sharded run {flags} SCRIPT"
