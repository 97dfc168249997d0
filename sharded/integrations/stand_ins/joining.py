"""The stand-in for `Join`, in which ranks with other numbers of batches each take a step for every batch.

A rank that has run out of batches still holds rows of every weight, so it must go on taking the others' steps. The
others therefore announce each call that touches those rows, and it makes the same call.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.algorithms.join import Join as Stock
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sharded.errors import DesyncError, ShardedError
from sharded.functions.lookup import state_of
from sharded.integrations.stand_ins.session import Session, current
from sharded.module.wrapper import wrapper_of
from sharded.runtime.patches.mechanism import replaced

Call = tuple[Any, ...]  # The name of a call, and then its arguments as plain values.
_PLAIN = (bool, int, float, str, type(None))


class Join(Stock):
    def __init__(
        self, joinables: Sequence[Any], enable: bool = True, throw_on_early_termination: bool = False, **kwargs: Any
    ) -> None:
        self._models: list[Any] = [one for one in joinables if isinstance(one, DistributedDataParallel)]
        others = [one for one in joinables if not isinstance(one, (DistributedDataParallel, Optimizer))]
        if others or not self._models:
            raise ShardedError(
                "Under `sharded run`, Join takes DistributedDataParallel and its optimizers, but it was given "
                f"{others or joinables}. Give all ranks the same number of batches, or leave that object out."
            )
        self._enable, self._throws = enable, throw_on_early_termination
        self._divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        self._params = [param for model in self._models for param in model.parameters()]
        self._positions = {id(param): at for at, param in enumerate(self._params)}
        self._state = state_of(self._models[0].module, "Join")
        self._patches = contextlib.ExitStack()
        self._is_busy = False  # With a call that has been announced, which may make others.
        self._running: list[int] = []  # The ranks that ran the last forward.
        self._reduces_seen = 0

    def __enter__(self) -> None:
        if self._enable and self._state.coordinator.size > 1:
            self._running, self._reduces_seen = [], self._state.counts.reduces.total()
            self._patches.enter_context(replaced(Optimizer, "zero_grad", self._announcing_zero_grad))
            self._patches.enter_context(replaced(nn.Module, "zero_grad", self._announcing_zero_grad))
            for name in "unscale_", "step", "update":
                self._patches.enter_context(replaced(GradScaler, name, self._announcing_scaler))
            self._patches.callback(setattr, current(), "join", None)
            current().join = self

    def __exit__(self, kind: Any, error: Any, frames: Any) -> None:
        with self._patches:
            if kind is None and current().join is self:
                for model in self._models:
                    model.reducer.stop_waiting()
                self._announce(None)
                for model in self._models if self._running else ():
                    _take_buffers(model, max(self._running))

    # On a rank that still has batches

    def before_forward(self, model: nn.Module) -> None:
        if model in self._models:
            self._announce(("forward", self._models.index(model)))

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not has_closure and (described := self._described(optimizer)) is not None:
            self._announce(("step", *described))

    def before_clipping(self, name: str, params: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if positions := self._positions_of(params):
            self._announce(
                (name, positions, tuple(map(_plain, args)), {key: _plain(one) for key, one in kwargs.items()})
            )

    def _announcing_zero_grad(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def zero_grad(owner: Any, set_to_none: bool = True) -> None:
            key = (
                self._key_of(owner) if isinstance(owner, Optimizer) else (None, self._positions_of(owner.parameters()))
            )
            if key[1]:
                self._announce(("zero_grad", key, set_to_none))
            stock(owner, set_to_none)

        return zero_grad

    def _announcing_scaler(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """The other rank repeats the whole call with its own scaler, which so keeps the same scale."""
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def method(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            given, made = signature.bind(scaler, *args, **kwargs).arguments, [one() for one in current().scalers]
            has_closure = any(map(callable, (*args, *kwargs.values())))
            if self._is_busy or has_closure or not scaler.is_enabled() or scaler not in made:
                return stock(scaler, *args, **kwargs)
            if "optimizer" not in given:
                argument = _plain(given.get("new_scale"))
            elif (argument := self._described(given["optimizer"])) is None:
                return stock(scaler, *args, **kwargs)
            self._announce(("GradScaler", (made.index(scaler), stock.__name__), argument))
            with self._busy():
                return stock(scaler, *args, **kwargs)

        return method

    def _described(self, optimizer: Optimizer) -> Call | None:
        """Its key and its settings. None if it holds nothing of the joined models."""
        key = self._key_of(optimizer)
        return (key, [_settings_of(group) for group in optimizer.param_groups]) if key[1] else None

    def _positions_of(self, params: Any) -> tuple[int, ...]:
        return tuple(self._positions[id(param)] for param in params if id(param) in self._positions)

    def _key_of(self, optimizer: Optimizer) -> tuple[str, tuple[int, ...]]:
        """By which another rank finds its own."""
        params = (param for group in optimizer.param_groups for param in group["params"])
        return type(optimizer).__name__, self._positions_of(params)

    # On all ranks

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _announce(self, own: Call | None) -> None:
        """Returns once it is this rank's turn for its call. With None, it repeats the others' until all have ended."""
        while not self._is_busy:
            with wrapper_of(self._models[0].reducer.module).join():
                pass
            calls = self._state.coordinator.exchange(own)
            wanted = [call for call in calls if call is not None]
            if not wanted:
                return
            # Forwards go first, since a rank may have more micro-batches in a step than another.
            call = next((one for one in wanted if one[0] == "forward"), wanted[0])
            if call[0] == "forward":
                self._begin_forward(call, calls)
            elif any(other != call for other in wanted):
                raise DesyncError(
                    f"Inside join(), the ranks that still have batches make different calls, or with other settings: "
                    f"{', '.join(sorted({one[0] for one in wanted}))}. Give them the same steps and learning rate."
                )
            else:
                self._average_over_running_ranks()
                if own is None:
                    self._repeat(call)
            if own is not None and (own[0] == "forward") == (call[0] == "forward") and own[:2] == call[:2]:
                return

    def _begin_forward(self, call: Call, calls: list[Call | None]) -> None:
        if self._throws and None in calls:
            raise RuntimeError(f"Rank {calls.index(None)} exhausted all inputs, so join() raises on all ranks.")
        self._running = [rank for rank, one in enumerate(calls) if one == call]
        if state_of((model := self._models[call[1]]).module, "Join").options.sync_buffers:
            _take_buffers(model, max(self._running))

    def _average_over_running_ranks(self) -> None:
        """A reduce divides by all ranks. This mends that, at the first call after a backward."""
        seen, self._reduces_seen = self._reduces_seen, self._state.counts.reduces.total()
        size = self._state.coordinator.size
        if not self._divides_by_all and seen != self._reduces_seen and 0 < len(self._running) < size:
            for param in self._params:
                if param.grad is not None:
                    param.grad.mul_(size / len(self._running))

    # On a rank that has run out of them

    def _repeat(self, call: Call) -> None:
        with self._busy():
            if call[0] == "step":
                self._optimizer_set_to(*call[1:]).step()
            elif call[0] == "GradScaler":
                self._repeat_scaler(call[1][0], call[1][1], call[2])
            elif call[0] == "zero_grad" and call[1][0] is not None:
                self._optimizer_with(call[1]).zero_grad(call[2])
            elif call[0] == "zero_grad":
                holder: Any = SimpleNamespace(parameters=lambda: [self._params[at] for at in call[1][1]])
                nn.Module.zero_grad(holder, call[2])
            else:
                getattr(nn.utils, call[0])([self._params[at] for at in call[1]], *call[2], **call[3])

    def _repeat_scaler(self, number: int, method: str, argument: Any) -> None:
        scalers = current().scalers
        if number >= len(scalers) or (scaler := scalers[number]()) is None:
            raise DesyncError(
                "Inside join(), other ranks use a GradScaler that this one lacks. Make it before the join."
            )
        scaler.scale(torch.zeros((), device=self._state.placement.device))  # A scaler begins with its first loss.
        getattr(scaler, method)(argument if method == "update" else self._optimizer_set_to(*argument))

    def _optimizer_set_to(self, key: tuple[str, tuple[int, ...]], settings: list[dict[str, Any]]) -> Optimizer:
        optimizer = self._optimizer_with(key)
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            _take_settings(group, values)
        return optimizer

    def _optimizer_with(self, key: tuple[str, tuple[int, ...]]) -> Optimizer:
        for reference in reversed(current().optimizers):
            if (optimizer := reference()) is not None and self._key_of(optimizer) == key:
                return optimizer
        raise DesyncError(f"Inside join(), other ranks step a {key[0]} that this one lacks. Make it before the join.")


def announcing_clipping(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For all of a run, since a script may import the function before it comes to a join."""

    @functools.wraps(stock)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if Session.active is not None and (join := Session.active.join) is not None:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            join.before_clipping(stock.__name__, parameters, args, kwargs)
        return stock(parameters, *args, **kwargs)

    return clip


def _take_buffers(model: Any, source: int) -> None:
    """As under DDP, those of the highest rank that still runs. Rank zero's may be out of date."""
    for dtype in sorted({buffer.dtype for buffer in model.module.buffers()}, key=str):
        buffers = [buffer for buffer in model.module.buffers() if buffer.dtype == dtype]
        flat = torch.cat([buffer.detach().flatten() for buffer in buffers])
        dist.broadcast(flat, group=model.process_group, group_src=source)
        for buffer, values in zip(buffers, flat.split([one.numel() for one in buffers]), strict=True):
            buffer.data.copy_(values.view(buffer.shape))


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    if hasattr(value, "item"):  # A number of torch's or of NumPy's.
        return value.item()
    return value if type(value) in _PLAIN else None


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in group.items() if name not in ("params", "param_names")}


def _take_settings(group: dict[str, Any], settings: dict[str, Any]) -> None:
    """Such as the learning rate, which a scheduler on the other ranks has gone on to change."""
    for name, value in settings.items():
        if isinstance(own := group.get(name), Tensor):
            own.fill_(value)
        elif _plain(own) != value:
            group[name] = value
