"""The modelled clock of `benchmarks.waiting`."""

import pytest

from benchmarks import clock, waiting
from benchmarks.clock import Hardware, Task
from sharded.checking.llama import Shape, language_model

SHAPE = Shape(2, 256, 128, 512, vocabulary=512)


def test_tasks_wait_for_those_before_them_and_collectives_share_a_link():
    gather, reduce, inside = Task("", [], network=2), Task("", [], network=4), Task("", [], nvlink=3)
    first = Task("", [], on_compute_stream=True, flops=1)
    second = Task("", [first, gather], on_compute_stream=True, flops=1, memory=3)
    # The gather has half the link, and so ends at 4. The second kernel is bound by memory.
    assert clock.play([gather, reduce, inside, first, second], Hardware(1, 1, 1, 1)) == (7, 3, 6)


# The bytes that leave a node for each parameter, in two micro-batches on two nodes. With the cache, those are one ring
# of weights and one all-to-all of sums. FSDP2 has two rings in each micro-batch.
@pytest.mark.parametrize(("system", "crossing"), [("cache-all", 2 * 15 / 16 + 2 / 2), ("fsdp2-node", 4 * 2 * 15 / 16)])
def test_a_recording_has_each_librarys_own_bytes_and_overlap(system, crossing):
    (tasks,) = waiting.record(system, 16, SHAPE, [(64, 2)])
    parameters = sum(param.numel() for param in language_model(SHAPE).parameters())
    assert sum(task.network for task in tasks) * clock.NODE / parameters == pytest.approx(crossing, rel=0.01)

    # Only products take time here, and the link needs a tenth of that. Part of it is hidden, but not the first gather.
    flops = sum(task.flops for task in tasks)
    hardware = Hardware(10 * sum(task.network for task in tasks), nvlink=1e30, flops=flops, memory=1e30)
    times = clock.play(tasks, hardware)
    assert times.step - times.waiting == pytest.approx(1) and times.sending == pytest.approx(0.1)
    assert 0.005 < times.waiting < 0.07


@pytest.mark.slow
def test_the_straight_line_through_two_shallow_models_meets_a_deeper_one():
    shape, load, hardware = waiting.llama.SHAPES["8B"]._replace(layers=10), [(2048, 1)], Hardware(25e9 / 8)
    (extended,) = waiting.modelled("sharded", 64, shape, load, [hardware])
    (tasks,) = waiting.record("sharded", 64, shape, load)
    assert extended == pytest.approx(clock.play(tasks, hardware), rel=0.01)
