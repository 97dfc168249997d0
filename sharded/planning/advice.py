"""What should I use? The options that fit with the least recomputation and traffic, and how large a batch may be.

Each answer has been simulated. A large model takes most of a minute for that, so the search makes few guesses, and
skips options that cannot free as much as is missing.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from sharded.integrations.stand_ins.flags import as_words
from sharded.module.wrapper import option_names
from sharded.planning.simulation import Forecast

CHOSEN = {
    "stage": 3,
    "memory_budget": None,
    "activation_budget": None,
    "recompute": False,
    "offload": False,
    "context_parallel": 1,
    "chunk_tokens": None,
    "offload_activations": False,
    "shard_size": None,
    "node_cache": None,
}
"""The options that the search sets, with their defaults."""

MAX_BATCH, MAX_LENGTH = 2**20, 2**30
STATE = "weights", "gradients", "optimizer"
_NEVER_TAKEN_AWAY = {"context_parallel", "chunk_tokens"}  # One decides the global batch, and the other costs little.
_CHUNK_TOKENS = 4096, 2048, 1024, 512, 256, 128
Options = dict[str, Any]


class Search:
    def __init__(
        self,
        simulate: Callable[[int, int, Options], Forecast],
        length: int,
        given: Options,
        capacity: int,
        host_room: int,
    ) -> None:
        """`simulate` takes a batch size, a length and all of `CHOSEN`. `host_room` is a rank's share of its host."""
        self._length, self._capacity, self._host_room = length, capacity, host_room
        self._simulate = functools.cache(lambda batch, length, items: simulate(batch, length, dict(items)))
        self.given = {name: value for name, value in given.items() if value != CHOSEN[name]}
        self._kept = {name: one for name, one in self.given.items() if name in _NEVER_TAKEN_AWAY}

    def forecast(self, batch: int, options: Options, length: int | None = None) -> Forecast:
        return self._simulate(batch, length or self._length, tuple((CHOSEN | options).items()))

    def room(self, batch: int, options: Options, length: int | None = None) -> int:
        """Bytes to spare on the device. Negative if it does not fit there, or on the host."""
        forecast = self.forecast(batch, options, length)
        on_device, on_host = self._capacity - forecast.all_to_all - forecast.peak, self._host_room - forecast.host_peak
        return min(on_device, on_host) if on_host < 0 else on_device

    def best(self, batch: int) -> Options | None:
        given = self.forecast(batch, self.given)
        chunked = self._with_chunks(batch)
        if self.room(batch, self.given) >= 0 and self.room(batch, self._kept) >= 0:  # The first is known already.
            return self._best_with(batch, self._kept)
        # Where logits are much of the peak, chunks free more than recomputing the units does, and cost less.
        bases = [chunked] if 4 * given.most("logits") > given.peak else [self._kept, chunked]
        for base in itertools.chain(bases, self._further_bases(batch, chunked)):
            if self.room(batch, base | {"recompute": True}) >= 0:
                return self._best_with(batch, base)
        return None

    def _with_chunks(self, batch: int) -> Options:
        """The kept options, and chunks whose logits take at most an eighth of the device, if there is use for any."""
        given = self.forecast(batch, self.given)
        if "chunk_tokens" in self._kept or not given.levers.can_chunk:
            return self._kept
        tokens = batch * math.ceil(self._length / self._kept.get("context_parallel", 1))
        most = self._capacity / 8 * tokens / max(given.most("logits"), 1)
        size = next((size for size in _CHUNK_TOKENS if size <= most), _CHUNK_TOKENS[-1])
        return self._kept | {"chunk_tokens": size} if size < tokens else self._kept

    def _further_bases(self, batch: int, base: Options) -> Iterator[Options]:
        """Offloading first, which leaves the global batch as it is. Then ever larger splits, and then both."""
        yield from self._with_offloading(batch, base)
        forecast, split = self.forecast(batch, base | {"recompute": True}), base.get("context_parallel", 1)
        larger = [size for size in forecast.levers.splits if size > split]
        for size in larger:
            if forecast.most("activations") * split / size <= self._capacity:
                yield base | {"context_parallel": size}
        if larger:
            yield from self._with_offloading(batch, base | {"context_parallel": larger[-1]})

    def _with_offloading(self, batch: int, base: Options) -> Iterator[Options]:
        recomputed = base | {"recompute": True}
        forecast, missing = self.forecast(batch, recomputed), -self.room(batch, recomputed)
        state = sum(map(forecast.most, STATE))
        saved = forecast.saved if forecast.levers.can_offload_activations else 0
        if saved >= missing:
            yield base | {"offload_activations": True}
        if state >= missing:
            yield base | {"offload": True}
        if saved and saved + state >= missing:
            yield base | {"offload": True, "offload_activations": True}

    def _best_with(self, batch: int, base: Options) -> Options:
        """`base` must fit, at least with every unit recomputed."""
        if (room := self.room(batch, base)) >= 0:
            guesses = [{"stage": 2}, {"memory_budget": rounded(room)}]
            usable = guesses[: 1 + (rounded(room) >= self.forecast(batch, base).largest_unit)]
            return next((base | one for one in usable if self.room(batch, base | one) >= 0), base)
        everything = base | {"recompute": True}
        budget = self.forecast(batch, base).saved
        for _ in range(3):  # A recomputation needs room of its own, so the first guess may be too high.
            if (budget := rounded(budget + room)) <= self.forecast(batch, everything).saved:
                break
            if (room := self.room(batch, base | {"activation_budget": budget})) >= 0:
                return base | {"activation_budget": budget}
            budget = min(budget, self.forecast(batch, base | {"activation_budget": budget}).saved)
        return everything

    def leanest(self, batch: int) -> Options:
        """All that can shrink a rank's memory on the device."""
        levers = self.forecast(batch, self.given).levers
        options = self._with_chunks(batch) | {"recompute": True, "offload": True}
        if levers.can_offload_activations:
            options["offload_activations"] = True
        if (split := max(levers.splits, default=1)) > options.get("context_parallel", 1):
            options["context_parallel"] = split
        return options

    def largest_batch(self, batch: int, best: Options | None) -> tuple[int, Options]:
        """With every unit recomputed. Zero if none fits."""
        base = best if best is not None or batch == 1 else self.best(1)
        if base is None:
            return 0, {}
        options = {"recompute": True} | base_of(base)
        return _largest(lambda size: self.room(size, options), [batch], MAX_BATCH), options

    def longest_sample(self, batch: int, options: Options) -> int:
        """To within a hundredth. Zero if none fits."""

        def room(length: int) -> int:
            try:
                return self.room(batch, options, length)
            except ValueError:  # The model does not take so many tokens.
                return -1

        forecast = self.forecast(batch, options)
        growing = max(forecast.at_peak("activations") + forecast.at_peak("logits"), 1)
        guess = self._length * (1 + room(self._length) / growing)
        return _largest(room, [self._length, int(guess)], MAX_LENGTH, digits=3)

    def shortfall(self) -> dict[str, int]:
        """For one sample under `leanest`: the bytes that are missing, and those that other choices could shrink."""
        forecast = self.forecast(1, self.leanest(1))
        on_device = forecast.peak + forecast.all_to_all - self._capacity
        on_host = on_device <= 0
        sizes = {kind: forecast.at_peak(kind, on_host) for kind in (*STATE, "gathered", "activations", "logits")}
        return sizes | {"missing": forecast.host_peak - self._host_room if on_host else on_device, "on_host": on_host}


def base_of(options: Options) -> Options:
    """Without those that only trade memory for recomputation or gathers."""
    traded = "stage", "memory_budget", "activation_budget", "recompute"
    return {name: value for name, value in options.items() if name not in traded}


def _largest(room_at: Callable[[int], int], first: list[int], limit: int, digits: int = 10) -> int:
    """The largest size of so many significant `digits` that leaves room, trying the `first` ones first."""

    def step(size: int) -> int:
        return int(10 ** max(len(str(size)) - digits, 0))

    rooms = {first[0]: room_at(first[0])}
    while True:
        fits = max((size for size, room in rooms.items() if room >= 0), default=0)
        fails = min((size for size, room in rooms.items() if room < 0), default=limit + 1)
        if fails <= (least := fits - fits % step(fits) + step(fits)):
            return fits
        guess = min(first[len(rooms)] if len(rooms) < len(first) else _guess(rooms, fits, fails, limit), fails - 1)
        guess = max(guess - guess % step(abs(guess)), least)
        rooms[guess] = room_at(guess)


def _guess(rooms: dict[int, int], fits: int, fails: int, limit: int) -> int:
    """Where the line through the last two tries runs out of room. The peak is made of a few straight pieces."""
    if len(rooms) < 2:
        return 2 * fits or 1
    (first, its_room), (second, room) = list(rooms.items())[-2:]
    if len(rooms) > 8 or (slope := (its_room - room) / (second - first)) <= 0:
        return 4 * fits if fails > limit else (fits + fails) // 2
    return int(second + room / slope)


def rounded(size: int, up: bool = False) -> int:
    """To what reads well."""
    step = 2**20 if size >= 2**24 else 2**10
    return size + -size % step if up else size - size % step


def as_line(options: Options) -> str:
    """The call to paste."""
    given = [f"{name}={json.dumps(one) if isinstance(one, str) else one}" for name, one in _to_show(options).items()]
    return f"sharded.ShardedModule({', '.join(['model', *given])})"


def as_command(options: Options) -> str:
    """The same for a script that is not to be edited."""
    return " ".join(filter(None, ["torchrun ... -m sharded run", as_words(_to_show(options)), "SCRIPT"]))


def _to_show(options: Options) -> Options:
    """Options at their defaults are left out, and sizes are written as people do."""
    shown = {name: value for name, value in options.items() if value not in (None, option_names()[name].default)}
    for name, value in shown.items():
        if name.endswith(("_budget", "_cache")) and value % 2**10 == 0:
            shown[name] = f"{value // 2**20}MiB" if value % 2**20 == 0 else f"{value // 2**10}KiB"
        elif isinstance(value, tuple):
            shown[name] = list(value)
    return {name: value for name, value in shown.items() if value is not False or option_names()[name].default}
