"""An optimizer that steps each rank's rows as plain tensors.

Between steps its parameters and its state are shards, so schedulers, checkpoints and readers see nothing unusual. For
the length of a step, plain tensors on the same memory take their places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sharded.errors import LoadError, SaveError
from sharded.layout import Cut
from sharded.tensor import Shard, Spec, writing
from sharded.tensor.base import require_all_reduced
from sharded.tensor.optimizers import explaining_out_of_memory
from sharded.tensor.versions import edit_of, note_state

_BY_RANK, _UNEVEN = "sharded.by_rank", "sharded.uneven"  # Keys around state of a rank's own, whose meaning is unknown.


class PlainForm:
    """A parameter's rows as an optimizer gets them: as they are, or flat and padded to a `multiple`. Never empty."""

    def __init__(self, param: Shard, multiple: int = 1) -> None:
        self.param, self.count = param, param.local.numel()
        self.is_padded = not self.count or self.count % multiple > 0
        self.shape = (max(-(-self.count // multiple), 1) * multiple,) if self.is_padded else tuple(param.local.shape)

    def plain(self, shard: Any, fill: Any = 0) -> Tensor:
        if not self.is_padded:
            return shard.local  # type: ignore[no-any-return]
        flat: Tensor = shard.local.new_empty(self.shape).fill_(fill)
        flat[: self.count] = shard.local.reshape(-1)
        return flat

    def shard(self, plain: Tensor) -> Shard:
        return self.param.with_local(plain[: self.count].view(self.param.local.shape) if self.is_padded else plain)


def stacked(param: Shard, own: Tensor) -> Shard:
    """All ranks' `own`, one after the other, as a shard."""
    cut = Cut((param.placement.size * len(own), *own.shape[1:]), param.placement.size)
    return Shard(own, Spec(param.placement, cut, param.spec.info._replace(part=None)))


class OnRows(Optimizer):
    runs_on_rows = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        shards = [one for one in self._parameters() if isinstance(one, Shard) and one.grad is not None]
        require_all_reduced([shard.grad for shard in shards], "optimizer.step()")  # type: ignore[misc]
        options = [value for group in self.param_groups for key, value in group.items() if key != "params"]
        with explaining_out_of_memory(self), writing(shards, edit_of("step", options)):
            for chosen in self._rounds(shards):
                self._step_on_rows(chosen)
        return loss

    def _parameters(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"]]

    def _rounds(self, shards: list[Shard]) -> Iterator[list[list[Any]]]:
        """The parameters of each group, for each call of the optimizer's own step."""
        yield [group["params"] for group in self.param_groups]

    def _plain_form(self, param: Shard) -> PlainForm:
        return PlainForm(param)

    def _step_on_rows(self, chosen: list[list[Any]]) -> None:
        state, groups = self.state, [group["params"] for group in self.param_groups]
        working = defaultdict(dict, {key: value for key, value in state.items() if not isinstance(key, Shard)})
        stand_ins: dict[int, tuple[nn.Parameter, PlainForm]] = {}
        for param in (one for params in chosen for one in params if isinstance(one, Shard) and one.grad is not None):
            form = self._plain_form(param)
            plain = nn.Parameter(form.plain(param), param.is_floating_point() or param.is_complex())
            plain.grad, vars(plain)["sharded_parameter"] = form.plain(param.grad), param
            stand_ins[id(param)] = plain, form
            if state.get(param):
                working[plain] = self._plain_state(form, state[param])
        step: Any = super().step.__func__  # type: ignore[attr-defined]
        try:
            self.state = working
            for group, params in zip(self.param_groups, chosen, strict=True):
                group["params"] = [stand_ins[id(one)][0] if id(one) in stand_ins else one for one in params]
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)  # The hooks run around our step.
        finally:
            self.state = state
            for group, params in zip(self.param_groups, groups, strict=True):
                group["params"] = params
        for plain, form in stand_ins.values():
            if plain.untyped_storage() is not form.param.local.untyped_storage():
                form.param.local.copy_(form.shard(plain.detach()).local)
            state[form.param] = self._sharded_state(form, working.pop(plain, {}))
        state.update({key: value for key, value in working.items() if not isinstance(key, Shard)})

    # One parameter's state: for a step, after it, and as it is loaded

    def _plain_state(self, form: PlainForm, state: dict[str, Any]) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, dict) and _BY_RANK in value:
                return value[_BY_RANK].local
            if isinstance(value, dict) and _UNEVEN in value:
                return value[_UNEVEN]
            return form.plain(value) if isinstance(value, Shard) else value

        return {key: plain(value) for key, value in state.items()}

    def _sharded_state(self, form: PlainForm, state: dict[str, Any]) -> dict[str, Any]:
        def sharded(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.dim() or not form.param.dim():
                return value
            if value.shape == form.shape and not hasattr(value, "__tensor_flatten__"):
                return form.shard(value)
            if form.param.spec.cut.even and form.param.spec.part is None and not hasattr(value, "__tensor_flatten__"):
                return {_BY_RANK: stacked(form.param, value), "ranks": form.param.placement.size}
            return {_UNEVEN: value}

        return {key: sharded(value) for key, value in state.items()}

    def _loaded_state(self, param: Shard, state: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
        device, placement = param.local.device, param.placement

        def loaded(value: Any) -> Any:
            if isinstance(value, dict) and _BY_RANK in value:
                if value["ranks"] != placement.size:
                    raise LoadError(
                        f"{type(self).__name__} keeps state for {param.spec.name} that only fits {value['ranks']} "
                        "ranks. Resume on as many, or load the model without its optimizer."
                    )
                whole = value[_BY_RANK]
                own = whole.local if isinstance(whole, Shard) else whole.chunk(placement.size)[placement.rank]
                return value | {_BY_RANK: stacked(param, own.to(device, copy=True))}
            if isinstance(value, Tensor) and value.dim() and value.shape == param.shape:
                return param.as_shard(value)
            is_moved = isinstance(value, Tensor) and (value.dim() or group.get("fused") or group.get("capturable"))
            return value.to(device) if is_moved else value

        return {key: loaded(value) for key, value in state.items()}

    def state_dict(self) -> Any:
        for param, state in self.state.items():
            if not isinstance(param, Shard):
                continue
            name = param.spec.name
            for key, value in state.items():
                if isinstance(value, dict) and _UNEVEN in value:
                    raise SaveError(
                        f"{type(self).__name__} keeps {key!r} for {name} in a form that differs from rank to rank, "
                        "and cannot be saved. Save the model alone, or use ranks that divide its rows evenly."
                    )
        return super().state_dict()

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Torch would cast the state to its parameter's type, codes included."""
        places = {
            position: (param, group)
            for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False)
            for position, param in zip(saved["params"], group["params"], strict=False)
            if isinstance(param, Shard)
        }
        own: dict[Any, Any] = {
            places[key][0]: self._loaded_state(places[key][0], dict(value), places[key][1])
            for key, value in state_dict["state"].items()
            if key in places
        }
        rest = {key: value for key, value in state_dict["state"].items() if key not in places}
        super().load_state_dict({**state_dict, "state": rest}, *args, **kwargs)
        self.state.update(own)
        note_state(self)
