"""Any program gives the plain model's result, and leaves nothing behind.

`SHARDED_SEEDS=1000:3000 pytest tests/properties/test_programs.py` runs other seeds than the first few.
"""

import contextlib
import functools
import gc
import os
import pprint
import random
from unittest import mock

import pytest
import torch

import sharded
from sharded import runtime
from tests import simulator
from tests.properties.programs import Interpreter, Program, draw_program

BACKENDS = ("gloo", "collectives", "sim", "sim-hosts", "renamed")
SEEDS = range(*map(int, os.environ.get("SHARDED_SEEDS", "0:32").split(":")))

# Tiny models come near none of the library's thresholds, so each seed moves some of them.
THRESHOLDS = {
    "sharded.comm.transports.PointToPoint.own_bucket_bytes": 64,
    "sharded.comm.transports.Collectives.own_bucket_bytes": 64,
    "sharded.schedule.plans.BATCH_SHARE": 0.6,
    "sharded.schedule.plans.EXPIRY": 2,
}


def run_and_check_leftovers(program: Program, thresholds: dict, ctx) -> None:
    with contextlib.ExitStack() as stack:
        for name, value in thresholds.items():
            stack.enter_context(mock.patch(name, value))
        Interpreter(ctx, program).run()
        if not ctx.plain:
            with ctx.models[0].join():  # No rank puts the thresholds back while it still has to serve another.
                pass
            assert_nothing_is_left(ctx.models)


def assert_nothing_is_left(models) -> None:
    # After a backward that raised, torch leaves the nodes that were ready in its queue until the next one.
    torch.ones((), requires_grad=True).exp().backward()
    gc.collect()  # A caught exception's traceback is a cycle, and holds the activations of its frames.
    for model in models:
        stats, state = sharded.stats(model), runtime.model_of(model)
        assert (stats.whole_bytes, stats.pending) == (0, 0), stats
        assert not state.coordinator.open_verb and not state.forward.calls and not state.gradients._waiting
        assert not state.forward.backward.records and not state.wholes.bindings
    assert not [thing for thing in gc.get_objects() if type(thing).__name__ == "GatherNodeBackward"]
    assert torch.get_default_device().type != "sim" or not simulator.unwaited_collectives()


def draw_case(seed: int) -> tuple[Program, dict, int, str]:
    rng = random.Random(seed)
    thresholds = {name: value for name, value in THRESHOLDS.items() if rng.random() < 0.5}
    world = rng.choice([1, 2, 2, 2, 3, 3])
    return draw_program(rng), thresholds, world, rng.choice(BACKENDS) if world > 1 else "gloo"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_the_plain_result_and_leaves_nothing_behind(ranks, seed):
    program, thresholds, world, backend = draw_case(seed)
    print(f"{world} ranks on {backend}, with {thresholds}\n{pprint.pformat(program, width=120, compact=True)}")
    loop = functools.partial(run_and_check_leftovers, program, thresholds)
    ranks.on(backend).assert_same_as_plain(loop, worlds=[world])


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_so_it_does_on_two_nodes_with_a_cache_of_any_size(ranks, seed):
    rng = random.Random(seed)
    program, thresholds, room = draw_program(rng, ranks=4), draw_case(seed)[1], rng.choice([400, 2000, 2**20])
    print(f"node_cache={room}, with {thresholds}\n{pprint.pformat(program, width=120, compact=True)}")
    loop = functools.partial(run_and_check_leftovers, program, thresholds)
    backend = "sim-nodes" if seed % 2 else "gloo-nodes"
    ranks.on(backend).assert_same_as_plain(loop, worlds=[4], stages=[2 + (seed % 4 > 0)], node_cache=room)
