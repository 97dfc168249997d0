"""The operators of a shard.

1. Elementwise work on shards that are cut alike runs on the local rows, as does foreach and fused work (`lists`).
2. Norms, sums and the overflow check run locally, and are then combined across ranks (`reductions`).
3. Anything else gathers, computes on the whole, and writes this rank's rows back.

`agreement` makes sure that all ranks write the same, and `versions` notes what each operator has made.

A rule may decline by returning `NotImplemented`, which leaves the operator to rule 3.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from sharded import torch_internals, trees
from sharded.errors import ShardedError
from sharded.layout import Cut
from sharded.tensor import agreement, collectives, host_copies, own_sums, reductions, versions
from sharded.tensor.base import ActsAsWhole, ShardBase, UnreducedError, ViewBase
from sharded.tensor.lists import holds_tensors, on_lists, on_matching_lists
from sharded.tensor.operators import OVERWRITES, Operator, Rule, running, targets_of, written_by
from sharded.tensor.versions import Change
from sharded.tensor.view import view_of

# Elementwise, though torch does not tag them so.
_ELEMENTWISE = {"copy", "_to_copy", "fill", "zero", "masked_fill", "clone", "floor_divide", "isclose"}
# Views, though their schemas do not say so.
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These read only the shape of their first argument.
_LIKE_FACTORIES = {"empty_like", "zeros_like", "ones_like", "full_like"}
_SHAPE_ONLY = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "rand_like", "randn_like"}
_PLAIN_TYPES = {bool, int, float, type(None), torch.dtype, Tensor}


def apply_rules(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operator = _describe(func)
    with torch_internals.without_torch_function():
        try:
            result = operator.rule(operator, args, kwargs)
            return _on_wholes(operator, args, kwargs) if result is NotImplemented else result
        except UnreducedError:
            if (result := own_sums.measure(operator, args, kwargs)) is NotImplemented:
                raise
            return result
        except torch.OutOfMemoryError as error:
            _note_out_of_memory(error, args)
            raise


def try_fast_path(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a foreach or fused function without torch's dispatcher, or return `NotImplemented`.

    The dispatcher spends more time on each shard than a small kernel takes. Skipping it skips autograd too, so this
    applies only while autograd is off.
    """
    operator = _fast_path_operators().get(func)
    if operator is None or torch.is_grad_enabled() or not args or not holds_tensors(args[0]):
        return NotImplemented
    if any(isinstance(value, ActsAsWhole) for value in args) or not _PLAIN_TYPES.issuperset(map(type, kwargs.values())):
        return NotImplemented
    try:
        result = operator.rule(operator, args, kwargs)
    except UnreducedError:
        return NotImplemented  # `apply_rules` deals with it.
    except torch.OutOfMemoryError as error:
        _note_out_of_memory(error, args)
        raise
    if result is None:
        return args[0] if operator.name.startswith("_foreach_") else None
    return result if result is NotImplemented else tuple(result)


def _note_out_of_memory(error: BaseException, args: Any) -> None:
    """No hook sees an error in an optimizer's step, but its operators come through here."""
    for shard in trees.leaves(args, ShardBase)[:1]:
        shard.spec.placement.coordinator.note_if_out_of_memory(error)


@functools.cache
def _describe(func: Any) -> Operator:
    name = torch_internals.schema_of(func).name.partition("::")[2]
    if func.namespace == "c10d":  # Their schemas do not say that they write to their first argument.
        return Operator(func, name, collectives.without_sending, ((0, "tensors"),) if name.endswith("_") else ())
    return Operator(func, name, _choose_rule(func, name), written_by(func))


@functools.cache
def _fast_path_operators() -> dict[Any, Operator]:
    """The operators that `try_fast_path` can run, keyed by their function in `torch`.

    Any overload but `out` can describe the function, since they all have their arguments in the same positions.
    """
    found = {}
    for name in dir(torch):
        if name.startswith(("_foreach_", "_fused_")) and hasattr(torch.ops.aten, name):
            packet = getattr(torch.ops.aten, name)
            operator = _describe(getattr(packet, next(form for form in packet.overloads() if "out" not in form)))
            if operator.rule is on_lists or name == "_foreach_norm":
                func = getattr(torch, name)
                rule = on_matching_lists if operator.rule is on_lists else operator.rule
                found[func] = dataclasses.replace(operator, func=func, rule=rule)
    return found


def _choose_rule(func: Any, name: str) -> Rule:
    if name in reductions.RULES:
        return reductions.RULES[name]
    if name in ("detach", "alias"):
        return _alias
    if name in ("view_as_real", "view_as_complex"):
        return _complex_view
    if name == "record_stream":
        return _record_stream
    if name == "index_put_":
        return _put_where
    if name in _LIKE_FACTORIES:
        return _like_factory
    if name in _SHAPE_ONLY:
        return _shape_only
    if name.startswith("_fused_") and name.endswith("_"):
        return on_lists
    if name.startswith("_foreach_"):
        return on_lists if _is_elementwise(name.removeprefix("_foreach_")) else _decline
    if torch.Tag.inplace_view in func.tags and name != "detach_":
        return _refuse
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return _decompose  # Autograd decomposes these first, so they get here only in inference mode.
    if func.is_view or name in _VIEWS:
        return lambda operator, args, kwargs: view_of(func, args, kwargs)
    if torch.Tag.data_dependent_output in func.tags:
        return _decline  # `equal` is tagged pointwise, but gives one answer for all rows.
    return _elementwise if torch.Tag.pointwise in func.tags or name.rstrip("_") in _ELEMENTWISE else _decline


def _is_elementwise(name: str) -> bool:
    """Whether the foreach form of `name` is elementwise.

    `max` is not: one of its overloads compares two tensors, and is tagged pointwise, but `_foreach_max` reduces each.
    """
    packet = getattr(torch.ops.aten, name.rstrip("_"), None)
    tags = {tag for form in (packet.overloads() if packet else ()) for tag in getattr(packet, form).tags}
    return (torch.Tag.pointwise in tags and torch.Tag.reduction not in tags) or name.rstrip("_") in _ELEMENTWISE


def _decline(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    return NotImplemented


def _decompose(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch_internals.honoring_conj_and_neg_bits():
        return operator.func.decompose(*args, **kwargs)


def _refuse(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    raise ShardedError(
        f"{operator.name} would change the shape or storage of a shard in place. "
        "Do that before wrapping the model, or on sharded.full(tensor)."
    )


def _alias(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0].alias() if isinstance(args[0], ShardBase) else view_of(operator.func, args, kwargs)


def _record_stream(operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
    """The memory to protect is that of the rows."""
    _source(args[0]).local.record_stream(*args[1:], **kwargs)


def _complex_view(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Optimizers view complex numbers as pairs of reals. That leaves the rows alone, so the result is a shard.

    Scalars, channels-last shards and tensor-parallel parts get a general view instead.
    """
    shard = args[0]
    shape = (*shard.shape, 2) if operator.name == "view_as_real" else tuple(shard.shape[:-1])
    if (
        not isinstance(shard, ShardBase)
        or not shape
        or not shard.shape
        or shard.spec.cut.channels_last
        or shard.spec.part
        or shard.spec.cut.depth > len(shape)
    ):
        return view_of(operator.func, args, kwargs)
    return shard.alias(operator.func(shard.local), dataclasses.replace(shard.spec.cut, shape=shape))


def _like_factory(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    if not isinstance(args[0], ShardBase):
        return _shape_only(operator, args, kwargs)
    like = args[0]
    shard = _result(operator.func(like.local, *args[1:], **_for_rows(kwargs, like)), like, kwargs)
    if not like.spec.placement.coordinator.world.alone:
        change = versions.derivation_of(operator.name, operator.func, args, kwargs, like, reads_first=False)
        versions.note_result(shard, change)
    return shard


def _shape_only(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0]
    template = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
    return operator.func(template, *args[1:], **kwargs)


def _for_rows(kwargs: dict[str, Any], like: ShardBase) -> dict[str, Any]:
    """The rows of a deep cut are contiguous in any memory format."""
    if "memory_format" in kwargs and like.spec.cut.depth > 1:
        return kwargs | {"memory_format": torch.contiguous_format}
    return kwargs


def _result(local: Tensor, like: ShardBase, kwargs: dict[str, Any]) -> ShardBase:
    spec, form = like.spec, kwargs.get("memory_format")
    if form not in (None, torch.preserve_format):
        template = torch.empty(spec.shape, device="meta", memory_format=form)
        spec = spec.recut(dataclasses.replace(spec.cut, channels_last=Cut.of(template, 1).channels_last))
    return like.make(local, spec)  # type: ignore[no-any-return]


# Rule 1: on the local rows


def _elementwise(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    targets = targets_of(operator.written, args, kwargs)
    shards = [value for value in (*targets, *args, *kwargs.values()) if isinstance(value, ShardBase)]
    if not shards or not all(isinstance(target, ShardBase) for target in targets):
        return NotImplemented
    like = shards[0] if targets else max(shards, key=lambda shard: len(shard.spec.shape))
    if not targets and operator.name != "where" and _mixes_with_a_parameter(shards, (*args, *kwargs.values())):
        return NotImplemented
    values = [*args, *kwargs.values()]
    if (stream := like.offload_stream) is not None:
        stream.wait_for_downloads([value for value in values if not isinstance(value, ActsAsWhole)])
    operands = [_local_operand(value, like, bool(targets)) for value in values]
    if any(value is NotImplemented for value in operands):
        return NotImplemented
    change = Change()
    if not like.spec.placement.coordinator.world.alone:
        if targets and any(_needs_agreement(operator, like, value) for value in values):
            values = [_agreed_operand(operator, like, value) for value in values]
            if any(value is NotImplemented for value in values):
                return NotImplemented
            operands = [_local_operand(value, like, True) for value in values]
        change = _change(operator, values[: len(args)], _as_keywords(kwargs, values), like, len(targets))
    if stream is not None:
        operands = [value.cpu() if isinstance(value, Tensor) else value for value in operands]
    with running(operator, shards, targets, change):
        result = operator.func(*operands[: len(args)], **_for_rows(_as_keywords(kwargs, operands), like))
    if targets:
        return targets[0] if len(targets) == 1 else tuple(targets)
    if not isinstance(result, Tensor):
        return tuple(_result(one, like, kwargs) for one in result)
    shard = _result(result, like, kwargs)
    versions.note_result(shard, change)
    if operator.name == "_to_copy" and result.dtype is like.local.dtype and shard.spec is like.spec:
        host_copies.share(like, shard)
    return shard


def _as_keywords(kwargs: dict[str, Any], values: list[Any]) -> dict[str, Any]:
    """The last of `values`, under the keys of `kwargs`."""
    return dict(zip(kwargs, values[len(values) - len(kwargs) :], strict=True))


def _change(operator: Operator, args: list[Any], kwargs: dict[str, Any], like: ShardBase, targets: int) -> Change:
    if targets > 1 or (targets and not versions.follows_derivations(like)):
        return versions.edit_of(operator.name, (*args, *kwargs.values()))
    if targets and like is not args[0]:  # The target is `out`, of which a recipe needs nothing.
        func = functools.partial(_into_new_tensor, operator.func, operator.written[0][1], like.local.dtype)
        options = {key: value for key, value in kwargs.items() if value is not like}
        return versions.derivation_of(operator.name, func, args, options, like)
    return versions.derivation_of(operator.name, operator.func, args, kwargs, like, operator.name not in OVERWRITES)


def _into_new_tensor(func: Any, keyword: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    device = trees.leaves(args, Tensor)[0].device
    return func(*args, **kwargs, **{keyword: torch.empty(0, dtype=dtype, device=device)})


def _needs_agreement(operator: Operator, target: ShardBase, value: Any) -> bool:
    """For a plain tensor in an edit, and for the number that a weight is filled with."""
    is_weight = target.alias_state.owner is not None
    if not isinstance(value, Tensor):
        return is_weight and operator.name == "fill_"
    fills = is_weight and operator.name in ("fill_", "copy_")
    return not isinstance(value, ShardBase) and (fills or value.dim() > 0)


def _agreed_operand(operator: Operator, target: ShardBase, value: Any) -> Any:
    """An operand as all ranks are to use it. A copy that this rank edits alone is left to rule 3."""
    if not _needs_agreement(operator, target, value):
        return value
    is_number = not isinstance(value, Tensor)
    tensor, is_agreed = agreement.agreed(
        target, torch.full((), value, dtype=target.dtype, device="cpu") if is_number else value
    )
    if not is_agreed and versions.follows_derivations(target):
        return NotImplemented
    return tensor.item() if is_number else tensor


def _put_where(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """`shard[mask] = number`, as Rprop writes, is elementwise."""
    target, (mask, *others), value, *accumulate = args
    is_mask = isinstance(mask, ShardBase) and mask.dtype is torch.bool and mask.shape == target.shape and not others
    if not is_mask or isinstance(value, ActsAsWhole) or value.dim() or any(accumulate) or any(kwargs.values()):
        return NotImplemented
    return _elementwise(_describe(torch.ops.aten.masked_fill_.Tensor), (target, mask, value), {})


def _mixes_with_a_parameter(shards: list[ShardBase], operands: tuple[Any, ...]) -> bool:
    """Whether a parameter is combined with a plain tensor, in which case the result must be whole.

    Even a scalar tensor may differ between ranks, as a loss does, and then their rows would not make up one tensor. A
    rank can gather a parameter alone, so gathering is safe.
    """
    plain = any(isinstance(value, Tensor) and not isinstance(value, ShardBase) for value in operands)
    return plain and any(shard.alias_state.owner for shard in shards)


def _local_operand(value: Any, like: ShardBase, in_place: bool) -> Any:
    """The part of an operand that goes with `like`'s rows."""
    if isinstance(value, ShardBase):
        if value.spec.layout_key is not like.spec.layout_key and value.spec.shape:
            return NotImplemented
        return value.local.to(like.local.device) if value.offload_stream is not None else value.local
    if isinstance(value, ViewBase):
        return NotImplemented
    if not isinstance(value, Tensor) or not value.dim():
        return value
    # The ranks agree on a plain tensor that is written into a shard, so each takes its own rows. Any other may differ
    # between ranks, as an activation does, and then the result cannot be a shard.
    return like.spec.take(value.expand(like.spec.shape)) if in_place else NotImplemented


# Rule 3: on gathered wholes


def _on_wholes(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    targets = targets_of(operator.written, args, kwargs)
    wholes: dict[int, Tensor] = {}  # By shard, so that two views of one see each other's edits.
    replacements: dict[int, Tensor] = {}
    for operand in trees.leaves((args, kwargs), ActsAsWhole):
        source = _source(operand)
        if not targets and isinstance(operand, ViewBase) and (on_host := host_copies.find(source)) is not None:
            replacements[id(operand)] = operand.view_fn(on_host).to(source.local.device, copy=True)
            continue
        if id(source.local) not in wholes:
            replaced = operator.name in OVERWRITES and operand is source and operand is args[0]
            wholes[id(source.local)] = _empty_whole(source) if replaced else _gather(operator, source)
            if source.offload_stream is not None and _has_device_operand(args, kwargs):
                wholes[id(source.local)] = wholes[id(source.local)].to(source.spec.placement.device)
        whole = wholes[id(source.local)]
        replacements[id(operand)] = operand.view_fn(whole) if isinstance(operand, ViewBase) else whole
    whole_args, whole_kwargs = trees.map_leaves((args, kwargs), ActsAsWhole, lambda t, _: replacements[id(t)])
    with torch_internals.honoring_conj_and_neg_bits():
        result = operator.func(*whole_args, **whole_kwargs)
    if operator.func.namespace == "c10d":
        collectives.wait_for(result)

    edited = trees.leaves(targets, ActsAsWhole)
    sources = list({id(source.local): source for source in map(_source, edited)}.values())
    is_drawn = torch.Tag.nondeterministic_seeded in operator.func.tags
    values = [agreement.agreed(source, wholes[id(source.local)], is_drawn, is_scratch=True) for source in sources]
    changes = [versions.given_whole(source, *value) for source, value in zip(sources, values, strict=True)]
    with running(operator, [], sources, changes):
        for source, (value, _) in zip(sources, values, strict=True):
            source.local.copy_(source.spec.take(value))
    originals = {id(replacements[id(target)]): target for target in edited}
    return trees.map_leaves(result, Tensor, lambda t, _: originals.get(id(t), t)) if edited else result


def _has_device_operand(args: Any, kwargs: dict[str, Any]) -> bool:
    """If so, the wholes of offloaded shards go to the device too, where the plain model's tensors would be."""
    return any(not tensor.is_cpu and not tensor.is_meta for tensor in trees.leaves((args, kwargs), Tensor))


def _source(operand: Any) -> ShardBase:
    return operand.source if isinstance(operand, ViewBase) else operand


def _empty_whole(shard: ShardBase) -> Tensor:
    spec = shard.spec
    return torch.empty_strided(spec.shape, spec.strides, dtype=shard.local.dtype, device=shard.local.device)


def _gather(operator: Operator, shard: ShardBase) -> Tensor:
    shard.require_reduced(operator.name)
    if shard.spec.shape:
        shard.spec.placement.operator_gathers[operator.name] += 1
    with torch.no_grad():
        return shard.full_tensor()
