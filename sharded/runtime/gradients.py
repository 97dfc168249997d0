"""The owner of a model's gradients, from a rank's own whole ones to averaged shards in `.grad`.

Note [Where a gradient waits]
    under `no_sync`     whole, as a sum on `.grad`, so that `zero_grad` drops it either way
    waiting             whole, until the plan starts its batch
    in flight           averaged in the node, then among all holders, then among the replicas, then offloaded
    reduced             as rows, until the closing meeting has said whether any rank had a gradient at all
    deferred            under `no_sync(replicas_only=True)`: as a node's sum in the node cache if it has room, or else
                        in `.grad`, until it is summed over the replicas

    The parameter's next reduce includes a sum under `no_sync`, and a deferred one. Until then, using `.grad` raises.
    A backward that fails loses the sums that it has *taken*, so such a gradient goes on raising until it is zeroed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sharded import torch_internals
from sharded.comm import StagedReduce, Stages, Wait, record_on
from sharded.coordinator import collectives
from sharded.errors import ShardedError
from sharded.runtime.node_cache import NodeCache
from sharded.runtime.unit import BoundBatch, Unit
from sharded.schedule import Key, Report
from sharded.tensor import LOCAL, Placement, Shard, ShardedParameter, Versions
from sharded.tensor.base import DEFERRED, TAKEN
from sharded.tensor.parameter import new_gradient, set_gradients

Average = tuple[ShardedParameter, Tensor]  # A parameter, and this rank's rows of its averaged gradient.
_NO_HOOKS: tuple[object, object] = {}, {}  # Neither before nor after accumulation.


@dataclass
class _Reduced:
    """The gradients of the open backward."""

    capturing: bool  # For `torch.autograd.grad`, which leaves `.grad` alone.
    watched: int  # The parameters that have hooks on some rank, as bits. Those may read this backward's gradient alone.
    got: int = 0  # The parameters that this rank had a gradient for, as bits.
    handed_in: int = 0  # Those with an earlier sum for which it has asked for a reduce, as bits.
    taken: set[int] = field(default_factory=set)  # Those whose earlier sums have gone into its reduces.
    rows: dict[int, Tensor] = field(default_factory=dict)
    # Parameters whose `.grad` autograd itself adds zeros to, perhaps on another thread. Their rows wait for the close.
    direct: set[int] = field(default_factory=set)


class Syncing:
    """What `no_sync` has turned off."""

    def __init__(self) -> None:
        self.among_holders = self.among_replicas = True

    @contextlib.contextmanager
    def turned_off(self, replicas_only: bool) -> Iterator[None]:
        before = self.among_holders, self.among_replicas
        if replicas_only:
            self.among_replicas = False
        else:
            self.among_holders = False
        try:
            yield
        finally:
            self.among_holders, self.among_replicas = before


class Gradients:
    def __init__(
        self,
        model: int,
        places: dict[int, tuple[Unit, int]],
        ignored: dict[str, Tensor],
        placement: Placement,
        versions: Versions,
        syncing: Syncing,
        node_cache: NodeCache | None,
    ) -> None:
        self._model, self._places, self._ignored, self._placement = model, places, ignored, placement
        self._versions, self._syncing, self._node_cache = versions, syncing, node_cache
        self._params = [unit.params[at] for _, (unit, at) in sorted(places.items())]
        self._coordinator, self._replicated = placement.coordinator, len(placement.grid.replicas) > 1
        self._captured: dict[int, Shard] = {}  # By the parameter's id: the results of the last `torch.autograd.grad`.
        self._summed: set[int] = set()  # Parameters that `no_sync` has added to.
        self._deferred: set[int] = set()
        self._lost: set[int] = set()  # Those whose sums a backward took before it failed. They may have been zeroed.
        self._unaveraged = 0  # The ignored parameters with a gradient of this rank's own, as bits.
        self._waiting: dict[Key, dict[int, Tensor | None]] = {}
        self._reduced: _Reduced | None = None
        self._completes = True  # Whether the reduces of the open backward go all the way, and defer nothing.

    @property
    def syncing(self) -> bool:
        """False inside `no_sync()`."""
        return self._syncing.among_holders

    @property
    def _node_sums(self) -> dict[int, Tensor]:
        return {} if self._node_cache is None else self._node_cache.sums

    def follow(self, earlier: Gradients) -> None:
        """Take over the sums that are waiting in the model's last layout."""
        indices = {id(param): index for index, param in enumerate(self._params)}
        moved = {old: indices[id(param)] for old, param in enumerate(earlier._params) if id(param) in indices}
        self._summed = {moved[index] for index in earlier._summed if index in moved}
        self._deferred = {moved[index] for index in earlier._deferred if index in moved}
        self._lost = {moved[index] for index in earlier._lost if index in moved}
        self._node_sums.update({moved[index]: one for index, one in earlier._node_sums.items() if index in moved})
        if earlier._unaveraged:
            self._unaveraged = (1 << len(self._ignored)) - 1

    def held(self) -> list[Tensor | None]:
        """The open backward's gradients that are not in `.grad` yet, other than those in flight."""
        wholes = [whole for grads in list(self._waiting.values()) for whole in grads.values()]
        return [*wholes, *(() if self._reduced is None else self._reduced.rows.values())]

    def hooked(self) -> int:
        """The parameters that have hooks on this rank, as bits."""
        return sum(1 << index for index, param in enumerate(self._params) if param.gradient_hooks != _NO_HOOKS)

    def situation(self) -> tuple[int, ...]:
        """What decides the reduces of a backward, apart from its graph."""
        return self.syncing, self._syncing.among_replicas, bool(self._summed), bool(self._deferred), self._unaveraged

    def defers(self) -> bool:
        return (self._replicated or self._node_cache is not None) and not self._syncing.among_replicas

    def require_reduced(self, params: list[Tensor]) -> None:
        """Before an optimizer steps `params`."""
        if not (self._summed or self._deferred or self._lost or self._unaveraged):
            return
        held = set(map(id, params))
        self._lost = {index for index in self._lost if _is_unreduced(self._params[index])}
        for index in self._summed | self._deferred | self._lost:
            param = self._params[index]
            if id(param) in held and param.gradient is not None:
                param.gradient.require_reduced("optimizer.step()")
        for index, (name, whole) in enumerate(self._ignored.items()):
            if self._unaveraged >> index & 1 and id(whole) in held and whole.grad is not None:
                raise ShardedError(
                    f"The gradient of {name} is still unreduced, so optimizer.step() cannot use it: its last backward "
                    "ran under no_sync(). Run the last backward of each step outside no_sync()."
                )

    # Taking whole gradients, by position in their unit

    def accumulate(self, unit: Unit, grads: dict[int, Tensor | None]) -> None:
        for at, whole in grads.items():
            if whole is not None:
                if unit.members[at] in self._deferred:
                    self._forget_if_zeroed(unit.members[at])
                state = ensure_gradient(unit.params[at]).alias_state
                if state.unreduced is None or state.unreduced is DEFERRED:
                    state.unreduced = whole.to(unit.sum_types[at], copy=True)
                elif state.unreduced is not TAKEN:
                    state.unreduced.add_(whole)
                self._summed.add(unit.members[at])

    def hand_in(self, unit: Unit, grads: dict[int, Tensor | None]) -> None:
        """A backward must be open. The dict is emptied as soon as its reduce starts."""
        reduced = self._reduced
        assert reduced is not None
        self._add_earlier_sums(reduced, unit, grads)
        entry = unit.reduce_entry(grads)
        self._waiting[self._coordinator.schedule.key_for(entry)] = grads
        self._coordinator.need(entry)

    def _add_earlier_sums(self, reduced: _Reduced, unit: Unit, grads: dict[int, Tensor | None]) -> None:
        """Also note which parameters this rank has a gradient for."""
        for at, whole in grads.items():
            index = unit.members[at]
            has_earlier = index in self._summed or (index in self._deferred and self._completes)
            if has_earlier and not reduced.capturing and (grad := unit.params[at].gradient) is not None:
                if index in self._deferred and unit.params[at].gradient_hooks[0]:
                    raise ShardedError(
                        f"{grad.spec.name} got a hook after a backward under no_sync(replicas_only=True), whose "
                        "gradient the hook would see too. Register it before the first backward of a step."
                    )
                reduced.got |= 1 << index  # Even if it was zeroed, the others must learn that it is not None.
                reduced.handed_in |= 1 << index
                if (total := grad.alias_state.unreduced) is not None and not total.is_meta:
                    grad.alias_state.unreduced = TAKEN
                    reduced.taken.add(index)
                    grads[at] = total if whole is None else total.add_(whole)
            elif whole is not None:
                reduced.got |= 1 << index
        if self._summed and not reduced.capturing:
            self._summed -= {unit.members[at] for at in grads}

    def note_direct(self, index: int) -> None:
        if self._reduced is not None:
            self._reduced.direct.add(index)

    def note_ignored(self, index: int) -> None:
        """Autograd adds an ignored parameter's gradient to `.grad` itself. The end of a backward averages that."""
        self._unaveraged |= 1 << index

    # A backward, as the coordinator runs it

    def begin(self, merged: Report, capturing: bool) -> None:
        hooked_on_any_rank = 0
        for statement in merged:
            if statement[:2] == ("hooks", self._model):
                hooked_on_any_rank |= statement[2]
        self._reduced = _Reduced(capturing, hooked_on_any_rank)
        self._versions.begin_backward()
        if self._deferred or self._node_cache is not None:
            self._forget_zeroed()
        # Hooks must see each backward's average.
        self._completes = capturing or bool(hooked_on_any_rank) or ("defer", self._model) not in merged

    def _forget_zeroed(self) -> None:
        for index in list(self._deferred):
            self._forget_if_zeroed(index)
        if (cache := self._node_cache) is not None:
            cache.free_room_of_frozen()
            # Sums that never became a gradient: of a backward that failed, or zeros for a parameter that no rank used.
            cache.sums = {index: one for index, one in cache.sums.items() if index in self._deferred}

    def _forget_if_zeroed(self, index: int) -> None:
        """A gradient that the user has zeroed is no longer deferred."""
        if not _is_unreduced(self._params[index]):
            self._deferred.remove(index)
            self._node_sums.pop(index, None)

    def start(self, batch: BoundBatch) -> Stages[None]:
        """All ranks go through the same stages, also those that have nothing to add or whose backward has failed."""
        wholes: list[Tensor | None] = []
        for key, positions in batch.positions.items():
            grads = self._waiting.pop(key, {})
            wholes += map(grads.get, positions)
            grads.clear()
        if self._node_cache is not None and isinstance(batch.buckets, StagedReduce):
            totals = yield from self._average_with_node_sums(self._node_cache, batch, wholes)
            if totals is None:
                return
        else:
            totals = yield from batch.buckets.average(wholes)
        if self._completes and self._deferred:
            self._include_deferred(batch.indices, batch.buckets.rows(totals))
        if self._completes and self._replicated:
            yield self._average_among_replicas(totals)
        totals = batch.buckets.as_stored(totals)
        if (stream := self._placement.stream_for(list(map(LOCAL, batch.params)))) is not None:
            totals = yield from stream.download(totals)
        if self._reduced is not None:
            self._collect(self._reduced, batch.indices, batch.buckets.rows(totals))

    def _average_with_node_sums(
        self, cache: NodeCache, batch: BoundBatch, wholes: list[Tensor | None]
    ) -> Stages[list[Tensor] | None]:
        """The totals, with the sums that have waited for this reduce. None if these sums now wait in their turn."""
        buckets: StagedReduce = batch.buckets
        if not self._completes and cache.admits_sums(batch):
            sums = yield from buckets.within_node(wholes)
            cache.add_sums(batch.indices, buckets.node_sums(sums))
            return None
        is_capturing = self._reduced is None or self._reduced.capturing
        if not self._completes or is_capturing or cache.sums.keys().isdisjoint(batch.indices):
            return (yield from buckets.average(wholes))
        sums = yield from buckets.within_node(wholes)
        self._take_deferred(batch.indices)
        cache.move_sums_into(batch.indices, buckets.node_sums(sums))
        return (yield from buckets.across_nodes(sums))

    def take_rows(self, unit: Unit, rows: dict[int, Tensor], got: list[int]) -> Stages[None]:
        """The later stages of a reduce, for experts. The exchange of tokens has averaged their rows among the holders.

        `got` has the positions of the parameters for which this rank had a gradient.
        """
        reduced, indices, totals = self._reduced, [unit.members[at] for at in rows], list(rows.values())
        shards = [self._params[index].local for index in indices]
        rows.clear()
        if (home := self._coordinator.home.stream) is not None:
            record_on(home, totals)  # The experts may have run on another stream.
        if self._completes and self._replicated:
            # Experts that an earlier backward gathered may have node's sums. Those wait for a reduce of their own.
            included = {index: own for index, own in zip(indices, totals, strict=True) if index not in self._node_sums}
            self._include_deferred(list(included), list(included.values()))
            included.clear()
            yield self._average_among_replicas(totals)
        totals = [total.to(shard.dtype) for total, shard in zip(totals, shards, strict=True)]
        if (stream := self._placement.stream_for(shards)) is not None:
            totals = yield from stream.download(totals)
        if reduced is not None and reduced is self._reduced:  # Otherwise the backward has failed meanwhile.
            reduced.got |= sum(1 << unit.members[at] for at in got)
            self._collect(reduced, indices, totals)

    def _average_among_replicas(self, totals: list[Tensor]) -> list[Wait]:
        replicas = self._placement.transport(self._placement.grid.replicas)
        return [wait for total in totals for wait in replicas.all_reduce(total.div_(replicas.size))]

    def _include_deferred(self, indices: list[int], rows: list[Tensor]) -> None:
        """Move deferred gradients from `.grad` into `rows`, which are about to be averaged among the replicas.

        `.grad` may also hold a part that has been averaged already. All replicas have that, so it stays the same.
        """
        self._take_deferred(indices)
        for index, own in zip(indices, rows, strict=True):
            if index in self._deferred and self._reduced is not None and not self._reduced.capturing:
                self._deferred.remove(index)
                if (grad := self._params[index].gradient) is not None:
                    self._reduced.got |= 1 << index
                    if self._replicated:
                        own.add_(grad.local.to(own.device))
                        grad.local.zero_()

    def _take_deferred(self, indices: list[int]) -> None:
        if (reduced := self._reduced) is not None and not reduced.capturing:
            for index in self._deferred.intersection(indices):
                if (grad := self._params[index].gradient) is not None and grad.alias_state.unreduced is DEFERRED:
                    grad.alias_state.unreduced = TAKEN
                    reduced.taken.add(index)

    def _collect(self, reduced: _Reduced, indices: list[int], rows: list[Tensor]) -> None:
        """Add `rows` to `.grad` at once where that is allowed, so that accumulation holds no gradient twice."""
        sums, waiting = [], {}  # A sum is a target, and what is added to it.
        for index, own in zip(indices, rows, strict=True):
            param = self._params[index]
            if own.is_cpu != param.local.is_cpu:
                own = own.to(param.local.device)
            is_hooked = reduced.watched >> index & 1 or param.gradient_hooks != _NO_HOOKS
            if index in reduced.rows:
                sums.append((reduced.rows[index], own))
            elif param.gradient is None or reduced.capturing or is_hooked or index in reduced.direct:
                waiting[index] = own
            else:
                sums.append((param.gradient.local, own))
                self._versions.note_accumulation(param.gradient.alias_state)
        if sums:
            torch_internals.foreach_add(*zip(*sums, strict=True))
            # These are views of a bucket, which would keep the rows that have just been added alive too.
            waiting = {index: own.clone() for index, own in waiting.items()}
        reduced.rows |= waiting

    def finish(self) -> Report:
        """Hand in what earlier backwards left unreduced, and return what the other ranks must know."""
        if (reduced := self._reduced) is None:
            return {}
        report: Report = {}
        if self.syncing and not reduced.capturing:
            self._hand_in_earlier_sums(reduced)
            present = sum(1 << at for at, whole in enumerate(self._ignored.values()) if whole.grad is not None)
            report["ignored", self._model] = self._unaveraged & present
            self._unaveraged = 0
        report["got", self._model] = reduced.got
        return {statement: bits for statement, bits in report.items() if bits}

    def _hand_in_earlier_sums(self, reduced: _Reduced) -> None:
        """For the parameters that this backward has not reduced, last unit first."""
        due = set(self._summed)
        if self._completes and self._deferred:
            due |= {index for index in self._deferred if not reduced.handed_in >> index & 1}
        units = {self._places[index][0] for index in due}
        for unit in sorted(units, key=lambda unit: unit.number, reverse=True):
            positions = [at for at, param in enumerate(unit.params) if param.requires_grad or unit.members[at] in due]
            self.hand_in(unit, dict.fromkeys(positions))

    def end(self, merged: Report) -> Callable[[], None] | None:
        """Returns what puts the averages in `.grad`, and runs the user's hooks."""
        reduced, self._reduced = self._reduced, None
        if reduced is None:
            return None
        for index in reduced.taken:
            if (grad := self._params[index].gradient) is not None and grad.alias_state.unreduced is TAKEN:
                grad.alias_state.unreduced = DEFERRED if index in self._deferred else None
        if bits := merged.get(("ignored", self._model)):
            wholes = [whole for index, whole in enumerate(self._ignored.values()) if bits >> index & 1]
            for whole in wholes:
                if whole.grad is None:
                    whole.grad = torch.zeros_like(whole)
            # `.grad` may also hold averages of earlier backwards. All ranks have those, so they stay the same.
            collectives.average(self._coordinator, self._placement.device, [whole.grad for whole in wholes])  # type: ignore[misc]
        got = merged.get(("got", self._model), 0)
        return functools.partial(self._deliver, reduced, got, not self._completes)

    def take_captured(self) -> dict[int, Shard]:
        captured, self._captured = self._captured, {}
        return captured

    def drop(self) -> None:
        if self._reduced is not None:
            self._lost |= self._reduced.taken
        self._reduced, self._waiting = None, {}

    def _deliver(self, reduced: _Reduced, got: int, is_deferred: bool) -> None:
        rows = [(self._params[index], own) for index, own in sorted(reduced.rows.items()) if got >> index & 1]
        reduced.rows.clear()
        if reduced.watched or self.hooked():
            rows = self._through_hooks(rows, bool(reduced.watched))
        if reduced.capturing:
            self._captured = {id(param): Shard(own, param.spec) for param, own in rows}
            return
        for param, own in rows:
            if param.gradient is not None:
                param.gradient.local.add_(own)
                self._versions.note_accumulation(param.gradient.alias_state)
        set_gradients([(param, own) for param, own in rows if param.gradient is None])
        self._versions.end_backward(got)
        for param, _ in reversed(rows):
            if param.gradient_hooks[1]:
                for hook in list(param.gradient_hooks[1].values()):
                    hook(param)
        if is_deferred:
            self._defer(got)

    def _defer(self, got: int) -> None:
        in_node = self._node_sums
        for index, param in enumerate(self._params):
            if got >> index & 1 and (index in in_node or (self._replicated and param.gradient is not None)):
                self._deferred.add(index)
                if (state := ensure_gradient(param).alias_state).unreduced is None:
                    state.unreduced = DEFERRED

    def _through_hooks(self, rows: list[Average], watched: bool) -> list[Average]:
        """Run the hooks, last parameter first as in autograd.

        A hook on one rank may read a gradient alone, so all ranks offer their rows until the hooks have run everywhere.
        """
        arriving = {param.alias_state.index: new_gradient(param, own) for param, own in rows}
        with self._versions.gradients_arriving(arriving, watched):
            results = [(param, self._after_hooks(param, arriving[param.alias_state.index])) for param, _ in rows[::-1]]
            if watched:
                self._coordinator.together("hooks", self._model, static=self._params[0].spec.static)
        return results[::-1]

    def _after_hooks(self, param: ShardedParameter, grad: Shard) -> Tensor:
        hooks = list(param.gradient_hooks[0].values())
        for hook in hooks:
            if (changed := hook(grad)) is not None and changed is not grad:
                grad = param.as_gradient(changed)
                self._versions.note_gradient_from_hook(grad)
        return grad.local.clone() if hooks else grad.local  # A hook may keep it.


def _is_unreduced(param: ShardedParameter) -> bool:
    return param.gradient is not None and param.gradient.alias_state.unreduced is not None


def zeros_like(param: ShardedParameter) -> Shard:
    return Shard(torch.zeros_like(param.local), param.spec)


def ensure_gradient(param: ShardedParameter) -> Shard:
    if param.gradient is None:
        set_gradients([(param, torch.zeros_like(param.local))])
    return param.grad  # type: ignore[no-any-return]
