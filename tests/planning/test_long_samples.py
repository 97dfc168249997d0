"""What `sharded plan` says of long samples."""

import json

import pytest

from tests.planning.test_advice import planned
from tests.planning.test_plan import run

GIB = 2**30


def job(folder, **changes):
    """Llama 3 8B with one layer."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_key_value_heads": 8}
    config = {"model_type": "llama", "num_hidden_layers": 1, "dtype": "bfloat16", **sizes, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return f"{folder} -w 8 --recompute --host-memory 1TiB"


def test_logits_have_a_line_the_advice_is_chunks_alone_and_the_longest_sample_is_tight(capsys, tmp_path):
    found = planned(capsys, f"{job(tmp_path)} -s 65536 --capacity 76GiB")
    assert found["device"]["at_peak"]["logits"] == 3 * 4 * 65536 * 128256
    assert found["advice"]["best"]["options"] == {"chunk_tokens": 4096, "stage": 2}
    longest = found["advice"]["longest"]
    longer = planned(capsys, f"{job(tmp_path)} -s {longest['tokens'] * 101 // 100}")
    assert longest["peak"] + found["all_to_all"] <= 76 * GIB < longer["device"]["peak"] + found["all_to_all"]


@pytest.mark.slow
def test_a_split_is_advised_when_nothing_else_helps_and_shorter_samples_when_it_does_not(capsys, tmp_path):
    status, out, _ = run(capsys, f"{job(tmp_path)} -s 2000000 --capacity 76GiB")
    assert status == 3 and "\n  logits " in out and "context_parallel=4" in out and "offload" not in out
    _, out, _ = run(capsys, f"{job(tmp_path)} -s 100000000 --capacity 76GiB")
    assert "Not even one sample fits. Try shorter samples.\nThe longest sample that fits" in out


def test_a_split_that_does_not_divide_the_ranks_is_explained(capsys, tmp_path):
    status, _, err = run(capsys, f"{job(tmp_path)} --context-parallel 3")
    assert status == 1 and "does not divide" in err
