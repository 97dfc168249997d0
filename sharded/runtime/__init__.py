"""One model at work. docs/architecture.md follows a parameter through these files, which import only upwards:

options, tree        what was asked for, and the user's modules
unit                 parameters that travel together
weights              what `self.weight` is in a forward
deferred             a tensor that is computed only when it is used
casting, inputs      the type and the device of a call's inputs
aliases              plain tensors that are kept in a weight's place
adapters, four_bit   what PEFT does to stacked experts and to 4-bit layers
table                what takes the place of a module's dict of parameters
edits                a forward that writes to its weights
activations          what a forward saves, under a budget
wholes               the owner of gathered weights
gradients            the owner of gradients that are not yet in `.grad`
progress             steps and tokens, for `sharded.report`
nonfinite            checks of a rank's own gradients, for `sharded.detect_nonfinite`
state                all of the above, for one model
host_memory          the pinned memory in which activations wait
memory               what a rank's memory holds, by kind
out_of_memory        that split and the cures, for torch's error
describing           the units and groups, for the log
compiled             what compiled blocks save
node, saved          the hooks in the autograd graph
binding              from gathered tensors to a module's attributes
buffers              rank zero's buffers before a forward
backward, forward    the passes, shared by the models of a process group
patches/             all that is changed in torch and in other libraries
model                what the coordinator and the parameters call
experts/             tokens that travel to their experts
changes              parameters that come after wrapping
attach               what is put on the user's modules
"""

from sharded.runtime.attach import model_of
from sharded.runtime.model import Model
from sharded.runtime.options import Options
from sharded.runtime.state import Blueprint

__all__ = ["Blueprint", "Model", "Options", "model_of"]
