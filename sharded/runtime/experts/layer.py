"""One call of a layer of experts, and its backward.

Note [Exchange or gather]
    Unlike a gather, an exchange cannot be served by a rank that has no use for it: that rank would have to compute, and
    keep a graph. So it goes ahead only if every rank needs it, and in a backward only for the same forward. Otherwise
    each rank that needs the layer gathers its weights, and computes its own tokens. A backward then runs them again.

    To autograd a call is one node, which saves its arguments and a handle whichever way it goes. So a recomputation
    sees the same tensors saved on every rank and in both runs, and cannot stop between two collectives.

Note [Experts under no_sync]
    A backward under `no_sync` is a rank's own: the rank may run it alone, or drop its gradients afterwards. An exchange
    would mix the gradients of all ranks' tokens. So if the layer has anything to train, that backward gathers, and
    its whole gradients wait like those of any other unit. A recomputation in that backward gathers as well. So does
    the forward if the experts draw random numbers, since the draws of other ranks could not be repeated.

Note [Adapters on experts]
    An adapter's factors are small, and every rank has them whole. A rank adds the factors of the experts that it
    computes to those, and so has their gradient from the tokens of all ranks, and zeros for the other experts. Averaged
    over the ranks like any other gradient, that is the plain model's.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import graph

from sharded import rng, torch_internals
from sharded.errors import DesyncError, ShardedError
from sharded.runtime import adapters, node
from sharded.runtime.activations import BYTES
from sharded.runtime.experts.convention import Compute
from sharded.runtime.experts.routing import Route
from sharded.runtime.model import Model
from sharded.runtime.unit import Unit
from sharded.schedule import END_OF_EXCHANGE, Entry

# The handle is an empty tensor that autograd saves. Its storage carries the `Trace`, which so survives `detach`.
_TRACE = "sharded_trace"
# In a list with an entry for each input of a rank's experts: the tokens, the weights of the choices, then each stack.
_TOKENS, _WEIGHT, _FIRST_STACK = 0, 1, 2
_ALL = slice(None)


class Adapter(NamedTuple):
    """An adapter that is active in a call. The call's `factors` hold the left and the right factor of each in turn."""

    at: int  # The position of the parameter that it adapts.
    name: str
    scaling: float


@dataclass
class Layer:
    """What a call needs of its module."""

    model: Model
    unit: Unit
    module: nn.Module
    compute: Compute
    # Takes a call's arguments, and returns whether the experts draw random numbers. See `probe.py`.
    probe: Callable[[Sequence[Tensor]], bool]
    adapters: list[Adapter]

    def adapted(self, stacks: Sequence[Tensor], factors: Sequence[Tensor], experts: slice = _ALL) -> list[Tensor]:
        """The stacks with their adapters added. The stacks hold only these `experts`, but the factors hold all."""
        stacks = list(stacks)
        with torch.no_grad():
            for (at, name, scaling), left, right in zip(self.adapters, factors[::2], factors[1::2], strict=True):
                stacks[at] = adapters.added(stacks[at], [adapters.Factors(name, left, right, scaling).of(experts)])
        return stacks

    def differentiated(self, positions: Sequence[int], factors: Sequence[Tensor]) -> list[bool]:
        """For each stack, whether its gradient is needed: for the parameters at `positions`, or for an adapter."""
        adapted = {self.adapters[number // 2].at for number, factor in enumerate(factors) if factor.requires_grad}
        return [at in positions or at in adapted for at in range(len(self.unit.params))]

    def gradients_of(
        self, factors: Sequence[Tensor], grads: Sequence[Tensor | None], experts: slice = _ALL
    ) -> list[Tensor | None]:
        """The gradients of the factors, given those of the adapted stacks, which hold only these `experts`."""
        results: list[Tensor | None] = []
        for (at, _, scaling), left, right in zip(self.adapters, factors[::2], factors[1::2], strict=True):
            left_grad, right_grad = torch.zeros_like(left), torch.zeros_like(right)
            if (grad := grads[at]) is not None:
                left_grad[experts] = scaling * (grad @ right[experts].mT)
                right_grad[experts] = scaling * (left[experts].mT @ grad)
            results += left_grad, right_grad
        return results

    def modes(self) -> list[bool]:
        return [one.training for one in self.module.modules()]

    @contextlib.contextmanager
    def in_modes(self, modes: list[bool]) -> Iterator[None]:
        before = self.modes()
        try:
            for one, mode in zip(self.module.modules(), modes, strict=True):
                one.training = mode
            yield
        finally:
            for one, mode in zip(self.module.modules(), before, strict=True):
                one.training = mode


@dataclass
class Trace:
    """What a forward leaves for its backward. Without a `route`, the forward has gathered."""

    versions: list[int]
    random_state: Any = None  # From before a forward that has gathered, so that the backward can repeat its draws.
    route: Route | None = None
    exchange: int = -1  # Its number among the job's exchanges, by which the ranks tell that they mean one forward.
    is_random: bool = False
    output: Any = None  # Where the backward enters the graph of this rank's experts. None if they had no tokens.
    stacks: list[Tensor] = field(default_factory=list)  # Filled only while that graph's backward runs.
    grads: list[Tensor | None] = field(default_factory=list)  # Where that backward leaves its inputs' gradients.
    saved: dict[int, int] = field(default_factory=dict)  # The bytes of each storage that the graph holds.

    def take_gradients(self, stacks: int) -> list[Tensor | None]:
        """One for each input of the experts. All are None if no backward has run."""
        if not self.grads:
            return [None] * (_FIRST_STACK + stacks)
        grads = list(self.grads)
        self.grads.clear()
        return grads


def call(layer: Layer, factors: list[Tensor], tokens: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    model, forward = layer.model, layer.model.forward
    with forward.backward.lock:
        gathered = node.Gathered(model, layer.unit, [], False, forward.record, lambda *_: None)
        stand_ins = dict.fromkeys(range(len(layer.unit.params)), tokens.new_empty(0, requires_grad=False))
        # No gradient flows through this gather node. It only tells the backward that these parameters take part.
        gather = node.connect(gathered, stand_ins) if torch.is_grad_enabled() else None
        is_differentiable = torch.is_grad_enabled() and any(one.requires_grad for one in (tokens, weight, *factors))
        if gather is None and not is_differentiable:
            return _forward(layer, None, tokens, index, weight, factors)[0]
        return _Node.apply(layer, gathered, gather, tokens, index, weight, *factors, *stand_ins.values())  # type: ignore[no-any-return, no-untyped-call]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, gathered: node.Gathered, gather: Any, *tensors: Tensor) -> Tensor:
        tokens, index, weight, *factors = tensors[: -len(layer.unit.params)]
        ctx.layer, ctx.gathered, ctx.gather, device = layer, gathered, gather, tokens.device.type
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.modes = layer.modes()
        needed = [tokens.requires_grad, weight.requires_grad, *layer.differentiated(gathered.positions, factors)]
        output, trace = _forward(layer, needed, tokens, index, weight, factors)
        handle = torch.empty(0, device="cpu")
        setattr(handle.untyped_storage(), _TRACE, trace)
        setattr(handle.untyped_storage(), BYTES, sum(trace.saved.values()))
        ctx.save_for_backward(tokens, index, weight, *factors, handle)
        ctx.has_exchanged, ctx.is_random = trace.route is not None, trace.is_random
        # The user's saved-tensor hooks may return a copy of the handle, without the trace, so it is kept here too. Not
        # so otherwise: a recomputation must free this trace, and returns the handle of its own run.
        ctx.trace = trace if _hooks_of_the_user() is not None else None
        return output

    @staticmethod
    @torch_internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, gathered = ctx.layer, ctx.gathered
        model, unit, backward = layer.model, layer.unit, layer.model.forward.backward
        if unit.model != model.id:
            raise ShardedError(node.OUTDATED_GRAPH)
        if torch.is_grad_enabled():
            raise ShardedError(f"create_graph=True cannot pass through {unit.name}. Leave experts= out for that.")
        with backward.lock:
            backward.join(gathered.record)
            *arguments, handle = ctx.saved_tensors
            trace: Trace = getattr(handle.untyped_storage(), _TRACE, ctx.trace)
            if trace.versions != [param.alias_state.tracked_edits for param in unit.params]:
                raise RuntimeError(f"{unit.name} has been modified by an inplace operation. Step after the backward.")
            if (ctx.is_random or trace.is_random) and ctx.has_exchanged != (trace.route is not None):
                raise _cannot_repeat_draws(unit)  # A recomputation has gone the other way than its forward.
            positions, factors = _wanted_positions(layer, gathered, ctx.gather), arguments[3:]
            _, _, _, tokens_need_grad, _, weight_needs_grad, *_ = ctx.needs_input_grad
            needed = tokens_need_grad, weight_needs_grad
            if _may_exchange_gradients(layer, trace, positions, factors):
                grads = _exchange_gradients(layer, trace, grad, needed, arguments, positions)
            else:
                with ctx.autocast, layer.in_modes(ctx.modes):
                    output = _run_again(layer, trace, needed, arguments, positions)
                grads = _differentiate(layer, trace, output, grad, positions, factors)
        tokens_grad, weight_grad, *factor_grads = grads
        return None, None, None, tokens_grad, None, weight_grad, *factor_grads, *[None] * len(unit.params)


# Forward


def _forward(
    layer: Layer, needed: list[bool] | None, tokens: Tensor, index: Tensor, weight: Tensor, factors: list[Tensor]
) -> tuple[Tensor, Trace]:
    """`needed` says for each input of the experts whether it needs a gradient. It is None if autograd is off."""
    model, unit, coordinator = layer.model, layer.unit, layer.model.coordinator
    trace = Trace([param.alias_state.tracked_edits for param in unit.params])
    if coordinator.schedule.open is not None or model.wholes.find(unit) is None:
        model.forward.open(model)
    arguments, device = (tokens, index, weight), tokens.device.type
    # The ranks exchange only if their calls are of the same form.
    autocast_type = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    form = tokens.shape[1], tokens.dtype, weight.dtype, autocast_type, needed, layer.modes(), layer.adapters
    entry = Entry("tokens", model.id, unit.number, zlib.crc32(repr(form).encode()), 0)
    # See Note [Experts under no_sync].
    is_trained = needed is not None and any(needed[_FIRST_STACK:])
    is_local = is_trained and not model.forward.backward.reduces(model)
    must_gather = is_local and (_draws(layer, arguments) or model.forward.backward.in_progress())
    if must_gather or coordinator.schedule.open is None or not coordinator.all_need(entry):
        if needed is not None:
            trace.random_state = rng.capture(tokens.device)
        with torch.no_grad():
            stacks = layer.adapted(model.forward.whole(model, unit).tensors, factors)
            return layer.compute(stacks, tokens, index, weight), trace
    route = trace.route = Route(model, unit, index)
    trace.exchange = coordinator.exchanges
    with _or_else_end_the_job(layer):
        trace.is_random = _draws(layer, arguments)
        stacks = layer.adapted(route.stacks(), factors, route.experts)
        inputs = [route.send_tokens(tokens), route.send_choices(weight), *stacks]
        if not len(route.index):
            # No token has come here. Not all modules take an empty batch, so a dummy token shows the output's type.
            with torch.no_grad():
                one_token, one_weight = (one.new_ones(1, one.shape[1]) for one in inputs[:_FIRST_STACK])
                output = layer.compute(stacks, one_token, route.index.new_zeros(1, 1), one_weight)[:0]
        elif needed is None:
            with torch.no_grad():
                output = layer.compute(stacks, inputs[_TOKENS], route.index, inputs[_WEIGHT])
        else:
            with _saving_without_stacks(trace, stacks):
                output = _with_graph(layer, trace.grads, needed, inputs, route.index)
            trace.output = graph.get_gradient_edge(output) if output.requires_grad else None
        del inputs, stacks
        with torch.autocast(device, enabled=False):
            return route.bring_back(output.detach()).sum(1), trace


def _draws(layer: Layer, arguments: Sequence[Tensor]) -> bool:
    """Whether this call draws random numbers. The module is probed if it has not been yet."""
    return layer.probe(arguments) and any(layer.modes())


class _Start(torch.autograd.Function):
    """Begins the graph of a rank's experts. If its inputs were leaves, the graph would keep them all alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, grads: list[Any], needed: list[bool], tensors: list[Tensor]) -> Any:
        ctx.grads, outputs = grads, [tensor.detach() for tensor in tensors]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(one for one, is_needed in zip(outputs, needed, strict=True) if not is_needed))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.grads[:] = grads
        return (None,) * 4


def _with_graph(layer: Layer, grads: list[Any], needed: list[bool], inputs: list[Tensor], index: Tensor) -> Tensor:
    """Run the experts with autograd on. A backward from the result leaves the gradients of `inputs` in `grads`."""
    with torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        tokens, weight, *stacks = _Start.apply(anchor, grads, needed, inputs)  # type: ignore[no-untyped-call]
        return layer.compute(stacks, tokens, index, weight)


def _saving_without_stacks(trace: Trace, stacks: list[Tensor]) -> graph.saved_tensors_hooks:
    """Hooks that keep no view of a stack, but only its geometry.

    A stack may be a cast, or hold parts from other ranks. The backward makes it again, and puts it in `trace.stacks`.
    """
    places = {id(stack.untyped_storage()): (at, stack.dtype, stack.storage_offset()) for at, stack in enumerate(stacks)}
    # The hooks must not refer to the trace, which holds the graph that holds them.
    users, stacks_in_backward, sizes = _hooks_of_the_user(), trace.stacks, trace.saved

    def pack(tensor: Tensor) -> Any:
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            at, dtype, start = places.get(id(storage), (None, None, 0))
            if dtype is tensor.dtype:
                return at, (tensor.shape, tensor.stride(), tensor.storage_offset() - start)
            sizes[id(storage)] = storage.nbytes()
        # A node's output would keep that node alive, and so itself, since this graph's backward retains it.
        detached = tensor.detach()
        return None, detached if users is None else users[0](detached)

    def unpack(saved: Any) -> Any:
        at, value = saved
        if at is None:
            return value if users is None else users[1](value)
        stack, (shape, strides, offset) = stacks_in_backward[at], value
        return stack.as_strided(shape, strides, stack.storage_offset() + offset)

    return graph.saved_tensors_hooks(torch_internals.never_compiled(pack), torch_internals.never_compiled(unpack))


def _hooks_of_the_user() -> tuple[Any, Any] | None:
    """The user's saved-tensor hooks, such as those that offload activations. They may lie beneath the library's."""
    hooks: tuple[Any, Any] | None = torch_internals.saved_tensor_hooks(False)
    if hooks is not None:
        hooks = getattr(hooks[0], "outer", hooks)
    if hooks is None or torch_internals.belongs_to_recomputation(hooks[0]):
        return None
    return hooks


@contextlib.contextmanager
def _or_else_end_the_job(layer: Layer) -> Iterator[None]:
    """End the job on any error. In an exchange, the other ranks would wait on the device for this one for ever."""
    try:
        yield
    except BaseException as error:
        coordinator = layer.model.coordinator
        coordinator.note_if_out_of_memory(error)
        if not coordinator.world.alone:
            coordinator.abort(f"rank {coordinator.rank} raised {error!r:.900} in {layer.unit.name}. Restart the job.")
        raise


# Backward


def _wanted_positions(layer: Layer, gathered: node.Gathered, gather: Any) -> list[int]:
    """Of the unit's parameters whose gradient the running backward is to compute."""
    if gather is None:
        return []
    params = [layer.unit.params[at] for at in gathered.positions]
    with torch_internals.without_torch_function():
        wanted = layer.model.forward.backward.wanted(params, gather)
    return [at for at, is_wanted in zip(gathered.positions, wanted, strict=True) if is_wanted]


def _may_exchange_gradients(layer: Layer, trace: Trace, positions: list[int], factors: Sequence[Tensor]) -> bool:
    """Whether the forward has exchanged tokens, and all ranks are now going back through that same call."""
    model, unit, backward = layer.model, layer.unit, layer.model.forward.backward
    if trace.route is None:
        return False
    if any(layer.differentiated(positions, factors)) and not backward.reduces(model):
        return False  # See Note [Experts under no_sync].
    backward.open(model, reducing=bool(positions))
    entry = Entry("token gradients", model.id, unit.number, sum(1 << at for at in positions), backward.reduces(model))
    return model.coordinator.schedule.open is not None and model.coordinator.all_need(entry, trace.exchange)


def _exchange_gradients(
    layer: Layer, trace: Trace, grad: Tensor, needed: Sequence[bool], arguments: Sequence[Tensor], positions: list[int]
) -> list[Tensor | None]:
    """Returns the gradients of the tokens, the weights of the choices, and the factors."""
    route, unit = trace.route, layer.unit
    tokens, _, weight, *factors = arguments
    assert route is not None
    with _or_else_end_the_job(layer):
        trace.stacks[:] = layer.adapted(route.stacks(), factors, route.experts)
        output_grad = route.send_tokens(grad)
        if trace.output is not None:
            # The user's backward may retain its graph. This one is freed with the handle.
            torch.autograd.backward(trace.output, output_grad, retain_graph=True)
        trace.stacks.clear()
        del output_grad
        # From here on, each gradient is dropped as soon as it has been passed on.
        grads = dict(enumerate(trace.take_gradients(len(unit.params))))
        factor_grads = layer.gradients_of(factors, list(grads.values())[_FIRST_STACK:], route.experts)
        tokens_grad = weight_grad = None
        if needed[_TOKENS]:
            tokens_grad = _bring_back_gradient(route, grads.pop(_TOKENS), tokens, tokens.shape[1]).sum(1)
        if needed[_WEIGHT]:
            weight_grad = _bring_back_gradient(route, grads.pop(_WEIGHT), weight, 1)[..., 0]
        got = [at for at in positions if grads[_FIRST_STACK + at] is not None]
        rows = {at: route.own_rows(at, grads.pop(_FIRST_STACK + at)) for at in positions}
        layer.model.coordinator.need(Entry(END_OF_EXCHANGE, layer.model.id, unit.number, 0, 0))
        if positions:
            if layer.model.nonfinite.is_on:
                layer.model.nonfinite.check({unit.params[at].spec.name: rows[at] for at in rows}, are_experts=True)
            layer.model.coordinator.add_reduce(layer.model.gradients.take_rows(unit, rows, got))
    return [tokens_grad, weight_grad, *factor_grads]


def _bring_back_gradient(route: Route, grad: Tensor | None, like: Tensor, width: int) -> Tensor:
    """A rank whose experts have made no gradient takes part with zeros."""
    return route.bring_back(like.new_zeros(len(route.index), width) if grad is None else grad)


def _cannot_repeat_draws(unit: Unit) -> DesyncError:
    return DesyncError(
        f"The ranks ran {unit.name} together, but do not all go back through that call now. It draws random numbers, "
        "so it cannot be run again. Run the same forwards and backwards on every rank, and if a backward is under "
        "no_sync(), put its forward there too."
    )


def _run_again(
    layer: Layer, trace: Trace, needed: Sequence[bool], arguments: Sequence[Tensor], positions: list[int]
) -> Tensor:
    """Gather all the experts, and compute this rank's own tokens with autograd on."""
    model, unit, (tokens, index, weight, *factors) = layer.model, layer.unit, arguments
    if trace.is_random:
        raise _cannot_repeat_draws(unit)
    stacks, now = layer.adapted(model.forward.whole(model, unit).tensors, factors), rng.capture(tokens.device)
    rng.restore(trace.random_state or {}, tokens.device)
    try:
        flags = [*needed, *layer.differentiated(positions, factors)]
        with graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            return _with_graph(layer, trace.grads, flags, [tokens, weight, *stacks], index)
    finally:
        rng.restore(now, tokens.device)


def _differentiate(
    layer: Layer, trace: Trace, output: Tensor, grad: Tensor, positions: list[int], factors: Sequence[Tensor]
) -> list[Tensor | None]:
    """Go back through what `_run_again` has computed. Returns the same gradients as `_exchange_gradients`."""
    if output.requires_grad:
        torch.autograd.backward(output, grad)
    tokens_grad, weight_grad, *stack_grads = trace.take_gradients(len(layer.unit.params))
    factor_grads = layer.gradients_of(factors, stack_grads)
    layer.model.forward.backward.hand_in(layer.model, layer.unit, {at: stack_grads[at] for at in positions})
    return [tokens_grad, weight_grad, *factor_grads]
