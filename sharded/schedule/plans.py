"""A plan: the gathers and reduces of one kind of pass, in the order in which all ranks issue them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Small consecutive gathers, or reduces, share one transfer, up to this many whole bytes and this share of the bytes
# that their plan gathers, or reduces.
BATCH_BYTES = 4 * 2**20
BATCH_SHARE = 1 / 8
# An entry leaves its plan after this many passes in which no rank used it.
EXPIRY = 32
MAX_ENTRIES = 2**16

GATHERS = ("gather", "fetch")
REDUCES = ("reduce", "narrow reduce")
# These begin an exchange with a unit of experts, which goes ahead only if every rank needs the same one.
EXPERT_EXCHANGES = ("tokens", "token gradients")
GROUP_EXCHANGE = "group"  # This begins an exchange among some of the ranks, and belongs to no unit.
EXCHANGES = (*EXPERT_EXCHANGES, GROUP_EXCHANGE)
# The reduces in flight move on by a stage, as they do before another starts, and so let go of their whole gradients.
ADVANCE_REDUCES = "advance reduces"
# Moves nothing. It marks where a backward's exchange has issued its last collective, so that a reduce may follow.
END_OF_EXCHANGE = "end of exchange"


class Entry(NamedTuple):
    """One thing that all ranks do together.

    `op` is "gather" (in the compute type), "fetch" (in the shards' own type), "reduce" (of gradients in the type of
    their sum), "narrow reduce" (of gradients that are still in a narrower compute type), "buffers",
    `ADVANCE_REDUCES`, `END_OF_EXCHANGE`, or one of `EXCHANGES`. For those, `mask` and `size` are whatever must be the
    same on all ranks.
    """

    op: str
    model: int
    unit: int
    mask: int  # Which parameters of the unit, as bits.
    size: int  # Whole bytes.


class Key(NamedTuple):
    """The `nth` time that a rank needs `entry` in a pass. A plan holds each key once."""

    entry: Entry
    nth: int

    def plain(self) -> tuple[str | int, ...]:
        return (*self.entry, self.nth)

    @classmethod
    def parse(cls, plain: Sequence[str | int]) -> Key:
        return cls(Entry(*plain[:-1]), plain[-1])  # type: ignore[arg-type]


Batch = tuple[Key, ...]  # Keys of one model and one `op` that travel as one transfer.


class Plan:
    """Keys in the order in which they are needed, and the `batches` in which they are issued.

    A rank that has come to `keys[i]` has issued `batches[:batches_due[i]]`. That includes the next batches of gathers
    (the prefetch). It leaves out a batch of reduces whose last key is still ahead, or that waits for the end of an
    exchange. All of it follows from the keys, so the order of collectives is the same on all ranks however they move
    through the plan.
    """

    def __init__(self, keys: Sequence[Key] = (), idle: Sequence[int] = ()) -> None:
        self.keys, self.length = list(keys), len(keys)
        self.idle_passes = list(idle) or [0] * len(keys)  # Passes since some rank used each key.
        self.position = {key: index for index, key in enumerate(keys)}
        self.models = {key.entry.model for key in keys}
        self.batches: list[Batch] = []
        self.batches_due: list[int] = []
        self.initial_batches = 0  # How many batches are issued as the pass opens.
        self._order_batches()

    def _order_batches(self) -> None:
        gathers = _batched([key for key in self.keys if key.entry.op in GATHERS])
        reduces = {batch[-1]: batch for batch in _batched([key for key in self.keys if key.entry.op in REDUCES])}
        batch_of = {key: number for number, batch in enumerate(gathers) for key in batch}
        gathers_due, issued = _gathers_due(gathers), 0
        put_off: list[Batch] = []

        def prefetch_for(key: Key) -> None:
            nonlocal issued
            end = gathers_due[batch_of[key]]
            self.batches += gathers[issued:end]
            issued = max(issued, end)

        if gathers:
            self.batches.append(gathers[0])
            self.initial_batches = issued = 1
        for index, key in enumerate(self.keys):
            if key in batch_of:
                prefetch_for(key)
            elif key in reduces:
                # The next gather goes before this reduce: a process group runs collectives in order, and compute waits
                # only for the gather.
                following = self.keys[index + 1 : index + 2]
                if following and following[0] in batch_of:
                    prefetch_for(following[0])
                if self._is_followed_by_exchange(index):
                    # Compute waits for an exchange too, so that goes first as well. The reduce before this one still
                    # ends here, or the whole gradients of both would be held throughout the exchange.
                    put_off.append(reduces[key])
                    self.batches.append((Key(key.entry._replace(op=ADVANCE_REDUCES), key.nth),))
                else:
                    self.batches.append(reduces[key])
            elif key.entry.op == END_OF_EXCHANGE:
                self.batches += put_off
                put_off.clear()
            elif key.entry.op not in REDUCES:
                self.batches.append((key,))
            self.batches_due.append(len(self.batches))

    def _is_followed_by_exchange(self, index: int) -> bool:
        """Whether an exchange of gradients ends before the next unit is reduced."""
        for later in range(index + 1, self.length):
            if (op := self.keys[later].entry.op) in (END_OF_EXCHANGE, *REDUCES):
                return op == END_OF_EXCHANGE
        return False

    def updated(self, used: int, misses: Sequence[tuple[Key, Key | None]], backward: bool) -> Plan:
        """The next pass's plan, given the keys that any rank used (as bits) and each miss with its predecessor."""
        everything = used == (1 << len(self.keys)) - 1
        self.idle_passes = [
            0 if everything or used >> index & 1 else idle + 1 for index, idle in enumerate(self.idle_passes)
        ]
        if not misses and max(self.idle_passes, default=0) < EXPIRY:
            return self
        idle = dict(zip(self.keys, self.idle_passes, strict=True))
        keys = list(self.keys)
        for key, predecessor in misses:
            _insert_after(keys, key, predecessor, known=key in idle, backward=backward)
            idle[key] = 0
        # Experts are gathered only if some rank is absent. In the plan, that would be served in all later passes too.
        experts = _units([key for key in keys if key.entry.op in EXPERT_EXCHANGES])
        keys = [key for key in keys if key.entry.op in (*EXCHANGES, END_OF_EXCHANGE) or key.entry[1:3] not in experts]
        keys = [key for key in keys if idle[key] < EXPIRY][:MAX_ENTRIES]
        return Plan(keys, [idle[key] for key in keys])


def _insert_after(keys: list[Key], key: Key, predecessor: Key | None, known: bool, backward: bool) -> None:
    """Put `key` after `predecessor`, unless it is there already."""
    if predecessor is None:
        at = 0
    elif keys[-1] == predecessor:  # Always so in a first pass, where searching would take quadratic time.
        at = len(keys)
    else:
        at = keys.index(predecessor) + 1
    if known:
        if keys.index(key) >= at:
            return
        keys.remove(key)
        at -= 1
    # Keys that only other ranks need may follow the predecessor, and the rank that missed cannot say where among them
    # its key belongs. The order of the model's units decides.
    while at < len(keys) and _model_order(keys[at], backward) < _model_order(key, backward):
        if GROUP_EXCHANGE in (key.entry.op, keys[at].entry.op):
            break
        at += 1
    keys.insert(at, key)


def _model_order(key: Key, backward: bool) -> tuple[int, int, bool]:
    return key.nth, -key.entry.unit if backward else key.entry.unit, key.entry.op in REDUCES


def _units(batch: Sequence[Key]) -> set[tuple[int, int]]:
    return {(key.entry.model, key.entry.unit) for key in batch}


def _gathers_due(gathers: list[Batch]) -> list[int]:
    """For each batch of gathers, how many have been issued once a rank needs it.

    Computing with a unit and gathering it both take time in proportion to its bytes. So a batch starts while as many
    bytes as it has are still to be computed with: a block one block ahead, and a large head several. The batch in use
    and the prefetched ones never take more than twice the largest, and one batch of small units.
    """
    sizes = [sum(key.entry.size for key in batch) for batch in gathers]
    room = 2 * max(sizes, default=0) + batch_limit(sum(sizes))
    due = list(range(1, len(gathers) + 1))
    for number, size in enumerate(sizes):
        bytes_before, units = 0, _units(gathers[number])
        for earlier in reversed(range(number)):
            bytes_before += sizes[earlier]
            # A unit's next gather waits until this use is over, since a forward may edit its weights.
            if bytes_before + size > room or units & _units(gathers[earlier]):
                break
            due[earlier] = number + 1
            units |= _units(gathers[earlier])
            if bytes_before >= size:
                break
    return due


def batch_limit(total: int) -> float:
    """The most whole bytes that several units may take in one batch, where all units take `total`."""
    return min(BATCH_BYTES, total * BATCH_SHARE)


def _batched(keys: list[Key]) -> list[Batch]:
    limit = batch_limit(sum(key.entry.size for key in keys))
    batches: list[list[Key]] = []
    size, units = 0, set[int]()
    for key in keys:
        entry = key.entry
        size += entry.size
        if not batches or size > limit or entry.unit in units or entry[:2] != batches[-1][0].entry[:2]:
            batches.append([])
            size, units = entry.size, set()
        batches[-1].append(key)
        units.add(entry.unit)
    return [tuple(batch) for batch in batches]
