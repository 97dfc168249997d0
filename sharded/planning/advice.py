"""What should I use? The options that fit a device with the least recomputation and traffic, and the largest batch.

Each answer has been simulated. A large model takes most of a minute for that, so the search makes few guesses.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

from sharded.integrations.stand_ins.flags import as_words
from sharded.module.wrapper import option_names
from sharded.planning.simulation import Forecast

CHOSEN = {"stage": 3, "memory_budget": None, "activation_budget": None, "recompute": False, "offload": False}
CHOSEN |= {"shard_size": None, "node_cache": None}
"""The options that the search sets, with their defaults."""

MAX_BATCH = 2**20
Options = dict[str, Any]


class Search:
    def __init__(self, simulate: Callable[[int, Options], Forecast], capacity: int, host_room: int) -> None:
        """`simulate` takes a batch size, and all of `CHOSEN`. `host_room` is a rank's share of its host's memory."""
        self._capacity, self._host_room = capacity, host_room
        self._simulate = functools.cache(lambda batch, items: simulate(batch, dict(items)))

    def forecast(self, batch: int, options: Options) -> Forecast:
        return self._simulate(batch, tuple((CHOSEN | options).items()))

    def room(self, batch: int, options: Options) -> int:
        """Bytes to spare on the device. Negative if it does not fit there, or on the host."""
        forecast = self.forecast(batch, options)
        if forecast.host_peak > self._host_room:
            return -1
        return self._capacity - forecast.all_to_all - forecast.peak

    def best(self, batch: int) -> Options | None:
        for base in dict[str, Any](), {"offload": True}:
            if (found := self._best_with(batch, base)) is not None:
                return found
        return None

    def _best_with(self, batch: int, base: Options) -> Options | None:
        if (room := self.room(batch, base)) >= 0:
            guesses = [{"stage": 2}, {"memory_budget": rounded(room)}]
            usable = guesses[: 1 + (rounded(room) >= self.forecast(batch, base).largest_unit)]
            return next((base | one for one in usable if self.room(batch, base | one) >= 0), base)
        everything = base | {"recompute": True}
        if self.room(batch, everything) < 0:
            return None
        budget = self.forecast(batch, base).saved
        for _ in range(3):  # A recomputation needs room of its own, so the first guess may be too high.
            if (budget := rounded(budget + room)) <= self.forecast(batch, everything).saved:
                break
            if (room := self.room(batch, base | {"activation_budget": budget})) >= 0:
                return base | {"activation_budget": budget}
            budget = min(budget, self.forecast(batch, base | {"activation_budget": budget}).saved)
        return everything

    def largest_batch(self, batch: int, best: Options | None) -> tuple[int, Options]:
        """With every unit recomputed. Zero if none fits."""
        options = {"recompute": True} | ({"offload": True} if best and best.get("offload") else {})
        if best is None and self.room(1, options) < 0:
            options["offload"] = True
        rooms = {batch: self.room(batch, options)}
        while True:
            fits = max((size for size, room in rooms.items() if room >= 0), default=0)
            fails = min((size for size, room in rooms.items() if room < 0), default=MAX_BATCH + 1)
            if fails <= fits + 1:
                return fits, options
            guess = min(max(_guess(rooms, fits, fails), fits + 1), fails - 1)
            rooms[guess] = self.room(guess, options)


def _guess(rooms: dict[int, int], fits: int, fails: int) -> int:
    """Where the line through the last two tries runs out of room. The peak is made of a few straight pieces."""
    if len(rooms) < 2:
        return 2 * fits or 1
    (first, its_room), (second, room) = list(rooms.items())[-2:]
    if len(rooms) > 8 or (slope := (its_room - room) / (second - first)) <= 0:
        return 4 * fits if fails > MAX_BATCH else (fits + fails) // 2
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
