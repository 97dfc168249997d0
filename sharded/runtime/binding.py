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
        self.differentiable = torch.is_grad_enabled()
        self.frames = 0  # Running calls that hold it. With none, it was made for a read from outside the unit.
        self._installed = False
        wholes = dict(enumerate(whole.tensors))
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
        # Without autograd each lookup goes through the table, which would notice `torch.enable_grad()`.
        if self._installed or not (self.differentiable or unit.rnns or torch_internals.compile_in_use()):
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
