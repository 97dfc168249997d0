"""`context_parallel=`: checking a model, and putting the forwards on it that split its tokens."""

from __future__ import annotations

from typing import Any

from torch import nn

from sharded import optional
from sharded.comm import only
from sharded.runtime.long_context.calls import SplitForward, forward_of
from sharded.runtime.long_context.custom import CustomForward
from sharded.runtime.long_context.decoders import DecoderForward, HeadForward
from sharded.runtime.long_context.group import members_of
from sharded.runtime.model import Model
from sharded.tensor.interchange import is_dtensor


def check(module: nn.Module, size: int, ranks: int) -> None:
    """Refuse what can be seen before the model runs. The rest is tried at its first call."""
    if size == 1:
        return
    if ranks % size:
        fitting = ", ".join(str(one) for one in range(1, ranks + 1) if ranks % one == 0)
        raise ValueError(
            f"context_parallel={size} does not divide the number of ranks, which is {ranks}. Pass one of {fitting}, or "
            f"start the job on a multiple of {size} ranks."
        )
    for part, kind in _forwards(module).items():
        if problem := _misfit(part, kind):
            raise ValueError(
                f"context_parallel= cannot split the tokens of this {type(part).__name__}: {problem}. Leave it out."
            )


def _misfit(part: Any, kind: type[SplitForward]) -> str | None:
    if any(map(is_dtensor, part.parameters())):
        return "it is tensor-parallel"
    if kind is not CustomForward and part.config.is_encoder_decoder:
        return "it has an encoder, and only decoders are split"
    if kind is DecoderForward and (part.main_input_name != "input_ids" or part.get_output_embeddings() is not None):
        return "it has no decoder that takes tokens and returns hidden states"
    if kind is DecoderForward and getattr(part.config, "attn_temperature_tuning", False):
        return "with attn_temperature_tuning, it scales a query by its index among the rank's own tokens"
    for name, inner in part.named_modules() if kind is not HeadForward else ():
        if hasattr(inner, "track_running_stats"):
            return f"{name} normalizes over the tokens"
    return None


def _forwards(module: nn.Module) -> dict[nn.Module, type[SplitForward]]:
    """The outermost models of transformers in `module` with their decoders, or else `module` as one of the user's."""
    found: dict[nn.Module, type[SplitForward]] = {}
    inside: set[nn.Module] = set()
    for inner in module.modules():
        if inner not in inside and _is_from_transformers(inner):
            inside.update(inner.modules())
            decoder = inner.get_decoder()  # type: ignore[operator]
            found[inner] = HeadForward
            found[decoder if _is_from_transformers(decoder) else inner] = DecoderForward
    return found or {module: CustomForward}


def _is_from_transformers(module: nn.Module) -> bool:
    return optional.is_subclass(type(module), "transformers.modeling_utils", "PreTrainedModel")


def install(module: nn.Module, model: Model) -> None:
    """All ranks call this together."""
    if (size := model.options.context_parallel) == 1:
        return
    # NCCL takes the memory for a group's connections at their first use, which should not be at a step's peak.
    transport = model.placement.transport(members_of(model.coordinator.rank, size))
    model.coordinator.run(only(transport.connect_all_to_all()))
    for part, kind in _forwards(module).items():
        if forward_of(part) is None:
            vars(part)["forward"] = kind(part, vars(part).get("forward"))


def uninstall(module: nn.Module) -> None:
    """One that another library has wrapped stays, and passes every call on."""
    if (own := forward_of(module)) is None:
        return
    outer, before = vars(module)["forward"], own.replaced
    if outer is not own:
        if getattr(outer, "replaced", None) is own:  # That of `recompute` lies over it, and stays.
            vars(outer)["replaced"] = before
    elif before is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = before
