"""What a unit's parameters resolve to while it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sharded import torch_internals
from sharded.runtime import graph
from sharded.runtime.graph import Ticket

if TYPE_CHECKING:
    from sharded.runtime.model import Model
    from sharded.runtime.unit import Unit, Whole


class Binding:
    """A unit's whole weights, connected to the graph if autograd is on."""

    def __init__(self, model: Model, unit: Unit, whole: Whole, ticket: Ticket | None) -> None:
        self.model, self.unit, self.whole = model, unit, whole
        # Under `no_grad` no node is made, and each lookup goes through the parameter table, which would notice
        # `torch.enable_grad()`. The compiler cannot follow that, so where it is in use the node is made anyway.
        compiling = torch_internals.compile_in_use()
        self.differentiable = torch.is_grad_enabled() or (compiling and not torch.is_inference_mode_enabled())
        self._installable = self.differentiable or compiling or bool(unit.rnns)
        self.frames = 0  # Running calls that hold it. With none, it was made for a read from outside the unit.
        self._installed = False
        whole.prepare(model, unit)
        wholes = dict(enumerate(whole.tensors))
        with torch.set_grad_enabled(self.differentiable):
            node = graph.connect(model, unit, wholes, False, ticket) if self.differentiable else None
        self.key = id(unit if node is None else node)  # For `Ticket.kept`.
        self.plain = list(wholes.values())
        for param, tensor in zip(unit.params, self.plain, strict=True):
            if attributes := param.user_attributes():
                vars(tensor).update(attributes)
        # The same, as `DTensor`s where the parameters were.
        self.tensors = list(map(model.as_used, unit.members, self.plain)) if model.blueprint.parallel else self.plain

    def install(self) -> None:
        """Make the wholes plain attributes, which are found without the parameter table and can be compiled."""
        unit = self.unit
        if self._installed or not self._installable:
            return
        self._installed = True
        for reference, name, at in unit.places:
            if (module := reference()) is not None:
                vars(module)[name] = self.tensors[at]
        for rnn in unit.rnns:
            torch_internals.refresh_rnn_weights(rnn(), vars(rnn()))

    def uninstall(self) -> None:
        for reference, name, _ in self.unit.places if self._installed else ():
            if (module := reference()) is not None:
                vars(module).pop(name, None)
        for rnn in self.unit.rnns:
            torch_internals.refresh_rnn_weights(rnn(), torch_internals.parameter_table(rnn()))
