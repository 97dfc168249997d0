"""`elementwise`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharded import optional
from sharded.optim import eight_bit, trial
from sharded.optim.on_rows import OnRows
from sharded.torch_internals import FakeTensor

_BITSANDBYTES, _TORCHAO = "bitsandbytes.optim", "torchao.optim"
_CURE = "Use it on the shards as it is, which gathers what it needs. For Muon, there is sharded.optim.Muon."


@functools.cache
def elementwise(cls: type) -> Any:
    """A subclass of an optimizer that works element by element, or in blocks, which runs on each rank's own rows.

    The optimizer sees plain tensors, so its kernels may be compiled or custom. Nothing is gathered, and its state is
    sharded. One that needs whole tensors raises `ValueError`. To find that out, it is tried on small tensors.

    Example:
        optimizer = sharded.optim.elementwise(bitsandbytes.optim.AdamW8bit)(model.parameters(), lr=1e-3)
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(
            f"elementwise takes an optimizer's class, not {cls!r}. Write elementwise(AdamW8bit)(parameters)."
        )
    if issubclass(cls, OnRows):
        return cls
    if _is_known_to_need_wholes(cls):
        raise ValueError(f"{cls.__name__} needs whole tensors, and would give another result on rows. {_CURE}")
    if _has_state_that_cannot_be_cut(cls):
        raise ValueError(f"The state of {cls.__name__} cannot be cut into rows here. Use AdamW8bit of that package.")
    bases: tuple[type, ...]
    if optional.is_subclass(cls, f"{_BITSANDBYTES}.optimizer", "Optimizer8bit"):
        bases = _bases_for_eight_bits(cls, _BITSANDBYTES, eight_bit.Bitsandbytes)
    elif optional.is_subclass(cls, _TORCHAO, "Adam8bit", "AdamW8bit"):
        bases = _bases_for_eight_bits(cls, _TORCHAO, eight_bit.Torchao)
    else:
        bases = (_Tried,)
    # Under the same module's name, since trainers tell optimizers apart by it.
    return type(cls.__name__, (*bases, cls), {"__module__": cls.__module__, "__doc__": cls.__doc__, "_stock": cls})


def _is_known_to_need_wholes(cls: type) -> bool:
    if issubclass(cls, (torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS)):
        return True
    return optional.is_subclass(cls, _BITSANDBYTES, "LAMB", "LAMB8bit", "LAMB32bit", "LARS", "LARS8bit", "LARS32bit")


def _has_state_that_cannot_be_cut(cls: type) -> bool:
    if optional.is_subclass(cls, _BITSANDBYTES, "AdEMAMix", "AdEMAMix32bit"):
        return True
    return optional.is_subclass(cls, _TORCHAO, "Adam4bit", "AdamW4bit", "AdamFp8", "AdamWFp8")


def _bases_for_eight_bits(cls: type, package: str, base: type) -> tuple[type, ...]:
    """The package's own classes are known to work in blocks. A subclass may add anything, so it is tried."""
    is_packages_own = any(cls is exported for exported in vars(sys.modules[package]).values())
    return (base,) if is_packages_own else (_Tried, base)


class _Tried(OnRows):
    """Tries the optimizer once for each kind of parameter and of group that it meets."""

    _stock: Any
    # A deep copy of an optimizer has only its groups and its state, and so gets these defaults.
    _trial_arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
    _passed_trials: frozenset[Hashable] = frozenset()

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        self._trial_arguments = args, kwargs
        self._try_new_cases()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._try_new_cases()  # Since the last step, the model may have been wrapped, or a group added or edited.
        return super().step(closure)

    def _try_new_cases(self) -> None:
        for group in self.param_groups:
            switches = _switches_of(group)
            trained = [param for param in group["params"] if param.requires_grad and not _is_fake(param)]
            for case in dict.fromkeys(map(trial.Case.of, trained)):
                has_rows = case.dims > 0 and case.device.type != "meta"
                if has_rows and (case, switches) not in self._passed_trials:
                    torch.compiler.disable(self._try)(group, case)
                    self._passed_trials |= {(case, switches)}

    def _try(self, group: dict[str, Any], case: trial.Case) -> None:
        name, (args, kwargs) = type(self).__name__, self._trial_arguments
        options = {key: value for key, value in group.items() if key != "params"}
        if "param_names" in options:
            options["param_names"] = options["param_names"][:1]
        try:
            difference = trial.difference_on_rows(lambda groups: self._stock(groups, *args, **kwargs), options, case)
        except Exception as error:
            raise ValueError(
                f"{name} fails on a trial tensor of shape {list(case.shape)}, with {error!r:.300}. So it is not known "
                f"to give the same result on rows. {_CURE}"
            ) from error
        if difference is not None:
            raise ValueError(f"{name} needs whole tensors: {difference}. {_CURE}")


def _is_fake(param: Tensor) -> bool:
    return isinstance(getattr(param, "local", param), FakeTensor)


def _switches_of(group: dict[str, Any]) -> Hashable:
    """What could make the optimizer take another branch. Schedulers move numbers, so only zero or not counts."""
    switches: list[tuple[str, object]] = []
    for name, value in group.items():
        if value is None or isinstance(value, str):
            switches.append((name, value))
        elif isinstance(value, (int, float)):
            switches.append((name, bool(value)))
        else:
            switches.append((name, type(value)))
    return tuple(switches)
