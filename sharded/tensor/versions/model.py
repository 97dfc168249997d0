"""The versions of one model's weights and gradients.

Note [Which writes begin with a meeting]
    Without a meeting, a rank that is still reading could be served a mix of old and new weights. One for each operator
    would be slow. So a write meets if the weights have been read since the last meeting, or if it begins a new *sweep*
    over them: it comes back to a weight that an earlier write has left, or replaces what the last write has made. Any
    rank may thus read between two sweeps, as between swapping a moving average in and out.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.coordinator.alone import Copy, Fetched, HeldRows, Holder, Name, Stamp, Unavailable
from sharded.errors import ShardedError
from sharded.schedule import Report
from sharded.tensor.placement import Placement
from sharded.tensor.spec import Spec
from sharded.tensor.versions.numbers import DeviceNumbers

WEIGHT, GRADIENT = "weight", "gradient"


class AliasState:
    """What all aliases of one shard share. The defaults are class attributes, as one is made for every gradient."""

    owner: weakref.ref[Owner] | None = None  # The wrapped model, if the shard is a parameter.
    gradient_of: weakref.ref[Owner] | None = None  # The same, if it is a parameter's gradient.
    index = 0  # The parameter's position in that model.
    unreduced: Tensor | None = None  # For a gradient: this rank's whole sum under `no_sync`.
    has_blank = False  # `new_empty` has made a shard that can take a copy of this one's attributes.
    is_staged = False  # This is such a copy. See `staging.py`.

    # The shard's version.
    edits = 0  # Counts all edits in place.
    tracked_edits = 0  # Counts those that autograd would object to between a forward and its backward.
    assignments = 0  # For a parameter: counts the tensors that the user has made its `.grad`.
    digest = 0  # Of what has gone into the value. It must be the same on all ranks.
    copy: Copy | None = None
    last_edit: torch.Event | None = None  # On a device: it follows the last edit.
    is_being_written = False

    def __deepcopy__(self, memo: dict[int, Any]) -> AliasState:
        if not self.has_blank:  # The attributes would go to a plain tensor, whose own values would then be saved.
            raise ShardedError(
                f"torch {torch.__version__} cannot stage shards for async_save by default. Pass "
                "async_stager=BlockingAsyncStager(), or use sharded.save(..., background=True)."
            )
        copied = AliasState()
        copied.is_staged = True
        return copied


class AnyShard(Protocol):
    """What versions need of a shard."""

    local: Tensor
    spec: Spec
    alias_state: AliasState
    tracked: bool


class AnyParameter(AnyShard, Protocol):
    @property
    def gradient(self) -> AnyShard | None: ...


class Owner(Protocol):
    """The wrapped model that a parameter belongs to."""

    versions: Versions

    @property
    def params(self) -> Sequence[AnyParameter]: ...

    def is_running(self) -> bool:
        """Whether the calling thread is in one of its forwards or backwards."""

    def resolves(self) -> bool:
        """Whether `module.weight` is the whole now: in a forward or a recomputation, but not in a backward's hook."""

    def has_shards_on_host(self) -> bool:
        """Whether it was wrapped with `offload=True`."""

    def gather_detached(self, index: int) -> Tensor:
        """A new whole in the shard's own type, outside autograd."""

    def gather_for_operator(self, index: int, exact: bool = False) -> Tensor:
        """A whole that autograd follows. `exact` is the shard's own type, and not the compute type."""

    def saved_tensor_hooks(self) -> contextlib.AbstractContextManager[None]:
        """A context around an operator on such a whole."""

    def differentiate(self, inputs: Sequence[Tensor], run: Callable[[], Any]) -> list[Tensor | None]:
        """`run` is `torch.autograd.grad`. Returns the averaged gradients."""

    def before_step(self) -> None:
        """An optimizer is about to change any of the weights."""

    def before_write(self, indices: Sequence[int]) -> None:
        """These weights are about to change."""

    def after_write(self, is_end_of_step: bool = False) -> None:
        """They have changed."""

    def after_conversion(self, index: int) -> None:
        """A weight has been given other memory, perhaps of another type or shape."""

    def note_alias(self, index: int) -> None:
        """The user has a plain tensor on a weight's rows."""

    def note_whole(self, index: int, whole: Tensor) -> None:
        """The user has a plain tensor that, on the plain model, would be the weight."""


class Versions(Holder):
    def __init__(self, model: Owner, name: int, placement: Placement, timeout: float, static: bool) -> None:
        """`name` is the model's on all ranks. Its parameters must be in place."""
        super().__init__(placement.coordinator.giver, name)
        self._model, self._params, self._placement = weakref.ref(model), model.params, placement
        self._id, self.coordinator, self._timeout, self._static = name, placement.coordinator, timeout, static
        self.generation = 0  # Changes whenever all wholes go stale.
        self.is_lone = False  # Whether the model is a copy that only some ranks have made.
        self.shows_own_sums = False  # Whether unreduced gradients may be measured. See `own_sums.py`.
        self._is_known_to_all = True
        self._epoch = -1  # Counts the times that the ranks have disagreed, and begun their counts anew.
        # By index, until the next step: whether a weight took rank zero's values in the place of other ones.
        self.overruled: dict[int, Tensor] = {}
        # Gradients that this rank has set to None. Another may still be logging them, until the ranks next meet.
        self._dropped: dict[int, AnyShard] = {}
        self._arriving: dict[int, AnyShard] = {}  # One backward's own gradients, while some rank's hooks look at them.
        self._has_gradients = 0  # The parameters whose `.grad` holds an average that has not been zeroed, as bits.
        self.device_numbers = DeviceNumbers(name, self.coordinator.everyone)
        self._reset_counts()

    def _reset_counts(self) -> None:
        self._epoch += 1
        self.writes = self.steps = 0
        self._backwards = 0  # Goes up as one begins, and again once its gradients are in `.grad`.
        self._weight_digest = self._gradient_digest = 0  # Of the user's edits.
        self._was_read = True  # By a gather, since the last meeting before a write.
        self._read_alone_at = -1  # The count of writes when some rank last read alone.
        self._sweep: set[int] = set()  # The weights that have been written in this sweep,
        self._last_written: Sequence[int] = ()  # and by its last write.

    def start_over(self) -> None:
        """All ranks have learnt of a disagreement."""
        if not self.is_lone:
            self._reset_counts()
            self.device_numbers.forget()
            for param in self._params:
                param.alias_state.edits = param.alias_state.digest = param.alias_state.assignments = 0

    def before_retiring(self) -> None:
        """The weights are about to lose their names. For copies that only some ranks have, that is like a write."""
        if not self.is_lone:
            self.meet_for_write("retire")

    def retire(self) -> None:
        """The parameters go to another layout, or are made plain."""
        self._params = ()

    def follow(self, earlier: Versions) -> None:
        """Take over from the versions of the model's last layout."""
        self.shows_own_sums = earlier.shows_own_sums
        had = {id(param) for index, param in enumerate(earlier._params) if earlier._has_gradients >> index & 1}
        self._has_gradients = sum(1 << index for index, param in enumerate(self._params) if id(param) in had)

    # Copies of a model

    def begin(self, is_copy: bool) -> None:
        """The weights of a deep copy stay copies until it is known that all ranks have made it."""
        if is_copy and self._params and all(param.alias_state.copy is not None for param in self._params):
            self._is_known_to_all = False
        else:
            self._share()
        self.coordinator.giver.mark_streams()

    def find_out_who_has_it(self) -> None:
        """Before the first use of a deep copy."""
        if not self._is_known_to_all and not self.is_lone and self.coordinator.door.is_open():
            self.coordinator.timeout = self._timeout
            self._decide(self.coordinator.is_held_by_all(self._id))

    def _decide(self, is_on_all_ranks: bool) -> None:
        if is_on_all_ranks:
            self._share()
        else:
            self.is_lone = True

    def _share(self) -> None:
        self._is_known_to_all = True
        for param in self._params:
            if (copy := param.alias_state.copy) is not None:
                copy.withdraw()
                param.alias_state.copy = None

    # Meetings

    def statements(self, verb: str) -> list[tuple[object, ...]]:
        """What all ranks must agree on, at a meeting to which this one brings a request with that verb."""
        found: list[tuple[object, ...]] = [
            ("model", self._id, self.writes, self.steps, self._weight_digest),
            ("gradients", self._id, self._gradient_digest),
        ]
        if verb in ("backward", "step"):  # Elsewhere, a rank may have zeroed gradients that are no longer needed.
            found.append(("has gradients", self._id, self._has_gradients))
        if verb in ("write", "step"):
            found += self.device_numbers.statements()
        return found

    def hear(self, merged: Report, before_write: bool) -> None:
        if not self._is_known_to_all:
            is_on_all_ranks = merged.get(("holds", self._id)) == self.coordinator.everyone
            if is_on_all_ranks or before_write:
                self._decide(is_on_all_ranks)
        if before_write:
            self.device_numbers.compare(merged)

    def meet_for_write(self, *what: Hashable) -> None:
        self.coordinator.timeout = self._timeout
        self.coordinator.together("write", (self._id, *what), static=self._static)
        self._was_read, self._read_alone_at = False, -1

    def compare_before_write(self, digest: int) -> None:
        """Raise unless all ranks are about to write the same values."""
        self.find_out_who_has_it()
        if not self.is_lone:
            self.meet_for_write(digest)

    def meet_for_step(self, models: Sequence[Owner]) -> None:
        """For an optimizer of this model, and perhaps of others on the same process group."""
        self.coordinator.timeout = self._timeout
        self.coordinator.together("step", tuple(model.versions.name for model in models), static=self._static)

    # Weights

    def note_gather(self) -> None:
        self._was_read = True

    def note_lone_read(self, writes: int) -> None:
        self._read_alone_at = writes

    def before_reading_alone(self) -> None:
        """Have all ranks begin their next write with a meeting. Only the trainer knows where that is."""
        if not self._was_read and self._read_alone_at != self.writes and self.coordinator.door.is_open():
            self.coordinator.reader.announce(self._id, self.writes)

    def outdate_wholes(self) -> None:
        self.generation += 1

    def begin_write(self, indices: Sequence[int], digest: int, replaces: bool) -> None:
        """See Note [Which writes begin with a meeting]."""
        self.find_out_who_has_it()
        if self.is_lone:
            return
        is_stepping = self.coordinator.door.is_stepping
        is_new_sweep = not is_stepping and (replaces or indices != self._last_written) and self._sweep & {*indices}
        if self._was_read or self._read_alone_at == self.writes or is_new_sweep:
            self.meet_for_write(digest)
            self._sweep = set()
        self._sweep.update(indices)
        self._last_written = indices
        self.writes += len(indices)
        self._weight_digest += digest

    def note_edit_in_forward(self, fingerprint: int) -> None:
        """For one that no closing meeting will compare."""
        self._weight_digest += fingerprint

    def begin_step(self) -> None:
        """The ranks have met for an optimizer's step, which stands for the meeting before a write."""
        self.steps += 1
        self._was_read, self._read_alone_at, self.overruled = False, -1, {}

    def end_step(self) -> None:
        self._sweep, self._last_written = set(range(len(self._params))), ()

    # Gradients

    def begin_backward(self) -> None:
        self.coordinator.door.is_stepping = False  # A step that has raised did not say that it was over.
        self._backwards += 1
        self._placement.joint_results.clear()

    def holds_average(self, index: int) -> bool:
        """Whether this parameter's `.grad` has got one since it was last zeroed."""
        return bool(self._has_gradients >> index & 1)

    def note_accumulation(self, state: AliasState) -> None:
        """A backward adds to this gradient. Ranks that have zeroed it other numbers of times agree on it again."""
        state.edits = 0

    def end_backward(self, delivered: int) -> None:
        """The parameters in `delivered`, as bits, have got an average in `.grad`."""
        self._has_gradients |= delivered
        self._backwards += 1
        self._placement.joint_results.clear()
        self.coordinator.giver.mark_streams()

    @contextlib.contextmanager
    def gradients_arriving(self, gradients: dict[int, Any], are_watched: bool) -> Iterator[None]:
        """While hooks see one backward's own gradients. If some rank has hooks, they `are_watched` on all."""
        self._arriving = gradients
        self._backwards += are_watched
        self._placement.joint_results.clear()
        self.coordinator.giver.mark_streams()
        try:
            yield
        finally:
            self._backwards += are_watched
            self._arriving = {}

    def note_gradient_edits(self, indices: Iterable[int], digest: int, zeroes: bool) -> None:
        """Zeroing has no digest, since a rank whose gradient is None skips it."""
        self._placement.joint_results.clear()
        if zeroes:
            self._has_gradients &= ~sum({1 << index for index in indices})
        else:
            self._gradient_digest += digest

    def note_gradient_from_hook(self, gradient: AnyShard) -> None:
        self._gradient_digest += gradient.alias_state.digest

    def assign_gradient(self, param: AnyParameter, gradient: AnyShard | None) -> None:
        """The user is about to set `.grad`."""
        state, bit = param.alias_state, 1 << param.alias_state.index
        if self._placement.joint_results:
            self._placement.joint_results.clear()
        if gradient is None:
            self._has_gradients &= ~bit
            if self._placement.size > 1 and param.gradient is not None:
                self._dropped[state.index] = param.gradient
            return
        self._has_gradients |= bit
        state.assignments += 1
        its = gradient.alias_state
        if its.gradient_of is None:
            self._gradient_digest += its.digest
        if its.owner is None:
            its.gradient_of, its.index, its.copy = state.owner, state.index, None

    def dropped_gradients(self) -> list[Any]:
        """Those that the user has set to None, and that still hold memory until the ranks next meet."""
        return list(self._dropped.values())

    def move_on(self) -> None:
        self._dropped = {}

    # Names, for a rank that reads alone

    def describe(self, kind: str, shard: AnyShard) -> Fetched | None:
        """None for an alias that no longer has the weight's or the gradient's rows."""
        index, local = shard.alias_state.index, shard.local
        if (current := self._shard(kind, index)) is None or current.local is not local:
            return None
        label = shard.spec.name if kind == WEIGHT else f"the gradient of {shard.spec.name}"
        name = Name(self._id, (kind, index), self._stamp(kind, index, current), label)
        return Fetched(name, shard.spec, local.dtype, local.device, local_edits_of(local))

    def keys(self) -> Iterable[Hashable]:
        indices = () if self.is_lone else range(len(self._params))
        return [(kind, index) for index in indices for kind in (WEIGHT, GRADIENT)]

    def rows_of(self, key: tuple[str, int]) -> HeldRows | None:
        shard = self._shard(*key)
        return None if shard is None else held_rows(shard, self._stamp(*key, shard))

    def gather(self, wanted: Fetched) -> Tensor | None:
        (kind, index), model = wanted.name.key, self._model()
        if kind != WEIGHT or model is None or not self._params:
            return None
        now = self.describe(WEIGHT, self._params[index])
        if now is None or (now.name, now.local_edits) != (wanted.name, wanted.local_edits):
            raise Unavailable(wanted.name.label, self.coordinator.rank, may_come=False)
        if self.coordinator.door.is_open() and not model.is_running():
            return model.gather_detached(index)
        self.before_reading_alone()
        return None

    def _shard(self, kind: str, index: int) -> AnyShard | None:
        if index >= len(self._params):
            return None
        if kind == WEIGHT:
            return self._params[index]
        for gradient in self._arriving.get(index), self._params[index].gradient, self._dropped.get(index):
            if gradient is not None and gradient.alias_state.unreduced is None:
                return gradient
        return None

    def _stamp(self, kind: str, index: int, shard: AnyShard) -> Stamp:
        if kind == WEIGHT:
            return self._epoch, shard.alias_state.edits, shard.alias_state.digest
        return self._epoch, self._backwards, self._params[index].alias_state.assignments, shard.alias_state.edits


def held_rows(shard: AnyShard, stamp: Stamp) -> HeldRows:
    state = shard.alias_state
    return HeldRows(stamp, shard.spec.cut.flatten(shard.local), state.last_edit, state.is_being_written)


def local_edits_of(rows: Tensor) -> int:
    return 0 if rows.is_inference() else torch_internals.version_of(rows)
