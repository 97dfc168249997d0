"""Ballots, plans and their stored form."""

import json
import random

import pytest

from sharded.schedule import Entry, Key, Plan, Schedule, name_ranks, partners
from tests.support.scripted import Job, backward, entry, training_step


@pytest.mark.parametrize("size", [*range(1, 18), 100])
def test_a_meeting_carries_every_ranks_word_to_every_other(size):
    heard = [{rank} for rank in range(size)]
    for links in zip(*(partners(rank, size) for rank in range(size)), strict=True):
        assert all(links[to][1] == rank for rank, (to, _) in enumerate(links))
        heard = [heard[rank] | heard[source] for rank, (_, source) in enumerate(links)]
    assert heard == [set(range(size))] * size


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([3], "rank 3"),
        ([2, 0], "ranks 0 and 2"),
        ([0, 1, 2, 3, 4, 5, 7, 9], "ranks 0-5, 7 and 9"),
        (list(range(0, 1024, 2)), "ranks 0, 2, 4, 6, 8, 10, 12 and others"),
    ],
)
def test_ranks_are_named_briefly(ranks, words):
    assert name_ranks(ranks) == words


def issue_order(plan):
    return [" ".join(f"{key.entry.op} {key.entry.unit}" for key in batch) for batch in plan.batches]


def test_a_prefetch_goes_out_before_the_reduce_that_is_ready_beside_it():
    plan = Plan([Key(one, 0) for one in backward([0, 4, 8, 12])[2]])
    assert issue_order(plan) == ["gather 8", "gather 4", "reduce 12", "gather 0", "reduce 8", "reduce 4", "reduce 0"]


def test_small_neighbours_travel_together_and_a_large_unit_alone():
    plan = Plan([Key(entry("gather", unit), 0) for unit in range(5)])
    assert issue_order(plan) == ["gather 0", "gather 1 gather 2 gather 3", "gather 4"]


def gathers_of(mebibytes, units=None):
    entries = [
        Entry("gather", 0, unit, 1, size * 2**20) for unit, size in zip(units or range(99), mebibytes, strict=False)
    ]
    return Plan([Key(one, entries[:at].count(one)) for at, one in enumerate(entries)])


@pytest.mark.parametrize(
    ("mebibytes", "units", "issued"),
    [
        ([10, 10, 10, 10], None, [2, 3, 4, 4]),
        ([10, 10, 10, 10, 30], None, [2, 5, 5, 5, 5]),  # The head starts three blocks ahead.
        ([10, 10, 10, 10, 12], None, [2, 3, 4, 5, 5]),
        ([10, 1, 10, 1, 10], None, [3, 3, 5, 5, 5]),  # A norm between two blocks hides no gather.
        ([30, 10, 10, 30], [0, 1, 2, 0], [2, 4, 4, 4]),  # Not before its last use is over.
    ],
)
def test_a_gather_starts_as_many_bytes_ahead_as_it_has(mebibytes, units, issued):
    assert gathers_of(mebibytes, units).batches_due == issued


def test_the_prefetch_stays_within_twice_the_largest_unit():
    rng = random.Random(0)
    for _ in range(100):
        sizes = [rng.choice([5, 6, 20, 21, 90]) for _ in range(rng.randint(1, 20))]
        for at, due in enumerate(gathers_of(sizes).batches_due):
            assert min(at + 2, len(sizes)) <= due and sum(sizes[at:due]) <= 2 * max(sizes) + 4


def test_plans_that_were_stored_as_json_leave_nothing_to_learn():
    stored = json.dumps(Job(2).run([training_step(range(5))] * 2).ranks[0].schedule.dump())
    job = Job(2)
    for rank in job.ranks:
        rank.schedule.load(json.loads(stored), fits=lambda entry: True)
    job.run([training_step(range(5))] * 2)
    assert job.ranks[0].schedule.misses == 0


def test_a_stored_plan_for_another_model_is_left_out():
    schedule = Schedule(0, 2)
    schedule.load(Job(2).run([training_step(range(5))] * 2).ranks[0].schedule.dump(), lambda entry: entry.unit < 4)
    assert not schedule.plans
