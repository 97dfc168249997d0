"""What a step costs on the path that NCCL takes. These counts repeat exactly, so they can be held to bounds."""

import pytest

from benchmarks import counts, llama, peaks


def test_on_one_host_a_block_takes_few_calls_kernels_and_bytes():
    found = counts.added(["sharded-3"], 8, width=512, layers=16)["sharded-3"]
    assert found["calls"] <= 850 and found["kernels"] <= 6
    assert found["written"] <= 7 and found["sent"] <= 6


def test_large_tensors_are_neither_packed_nor_unpacked():
    found = counts.added(["sharded-3"], 2, width=1024, layers=2)["sharded-3"]
    assert found["kernels"] <= 7
    assert found["written"] < 4  # Half of each whole is this rank's to cast in, and half of the sum its to keep.


def test_across_hosts_a_block_takes_fewer_calls_and_bytes_than_fsdp2s_and_one_more_collective():
    ours, theirs = counts.added(["sharded-3", "fsdp2"], 64, width=512, layers=2).values()
    assert all(ours[name] < theirs[name] for name in ("calls", "written", "sent", "across")), (ours, theirs)
    assert ours["kernels"] <= 7 and ours["collectives"] <= theirs["collectives"] + 1


def test_across_hosts_no_whole_gradient_is_copied_to_float32():
    found = counts.added(["sharded-3"], 32, width=1024, layers=2)["sharded-3"]
    assert found["written"] < 4 and found["across"] <= 6


def test_with_a_node_cache_each_byte_crosses_once_a_step():
    found = counts.added(["sharded-3", "sharded-3-cache"], 32, width=256, layers=2, micro_batches=4)
    assert found["sharded-3"]["across"] <= 24 and found["sharded-3-cache"]["across"] <= 4


@pytest.mark.parametrize(("model", "world_size"), [("8B", 8), ("70B", 64), ("70B", 1024)])
@pytest.mark.slow
def test_peak_memory_is_no_higher_than_fsdp2s(model, world_size):
    shape = llama.SHAPES[model]._replace(layers=4)
    assert peaks.peak("sharded-3", world_size, shape, 4096) <= peaks.peak("fsdp2", world_size, shape, 4096)


def test_the_last_steps_gradients_are_gone_by_the_next_peak():
    shape = llama.SHAPES["8B"]._replace(layers=12)  # On two ranks, shards are most of its memory.
    assert peaks.peak("sharded-3", 2, shape, 1) <= peaks.peak("fsdp2", 2, shape, 1)
