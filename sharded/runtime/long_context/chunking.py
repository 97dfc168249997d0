"""`chunk_tokens=`: finding a model's head, and the layers that may treat each token by itself.

Layers are chosen by their structure alone, and generously. Whether one is given chunks is decided by a probe at its
first long call. One that fails, such as a block with attention in it, leaves the matter to the layers inside it.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from sharded import torch_internals, trees
from sharded.layout import has_forward
from sharded.runtime import adapters, casting
from sharded.runtime.experts import is_from_transformers
from sharded.runtime.long_context import chunked_forward, chunks
from sharded.runtime.long_context.chunked_forward import Role
from sharded.runtime.long_context.logits import DeferredLogits
from sharded.runtime.table import table_of

_MAX_UNITS = 3  # A layer's units are all whole while it runs, so it must not be a stack of blocks.


def require_something_to_chunk(root: nn.Module) -> None:
    if not roles_in(root):
        raise ValueError(
            "chunk_tokens= finds no head and no feed-forward layer in this model. Give it a method "
            "get_output_embeddings() that returns its head, or make each feed-forward layer a module that takes one "
            "tensor, such as an nn.Sequential."
        )


def install(root: nn.Module, remember: chunks.Remember) -> None:
    follow = _Follow(remember)
    follow(root)
    root.register_forward_pre_hook(follow)
    root.register_forward_hook(_compute_unused_logits)


def uninstall(module: nn.Module) -> None:
    """From this one module."""
    chunked_forward.uninstall(module)
    torch_internals.remove_call_hooks(module, __name__)


class _Follow:
    """A hook that chooses the layers again when the model has been given others, such as a larger head."""

    def __init__(self, remember: chunks.Remember) -> None:
        self._remember, self._layout = remember, None

    @torch_internals.never_compiled
    def __call__(self, root: nn.Module, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if (table := table_of(root)) is not None and table.model.id != self._layout:
            self._layout = table.model.id
            for module in root.modules():
                chunked_forward.uninstall(module)
            for module, role in roles_in(root).items():
                if len(chunks.units_in(module)) <= _MAX_UNITS:
                    chunked_forward.install(module, role, self._remember)


@torch_internals.never_compiled
def _compute_unused_logits(root: nn.Module, args: Any, output: Any) -> Any:
    """A call with no autograd and no loss is made for its logits, which may be kept until the weights have changed."""
    if torch.is_grad_enabled():
        return None
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_with_unused_logits)(output)
    return _with_unused_logits(output)


def _with_unused_logits(output: Any) -> Any:
    if all(logits.has_loss() for logits in trees.leaves(output, DeferredLogits)):
        return None
    return trees.map_leaves(output, DeferredLogits, lambda logits, _: logits if logits.has_loss() else logits.whole())


def roles_in(root: nn.Module) -> dict[nn.Module, Role]:
    heads = heads_of(root)
    roles = dict.fromkeys(heads, Role.HEAD)
    in_heads = {inner for head in heads for inner in head.modules()}
    for module in root.modules():
        if module is not root and _may_be_tokenwise(module) and in_heads.isdisjoint(module.modules()):
            roles[module] = Role.LAYER
    experts = [module for name, module in root.named_modules() if is_from_transformers(name, module)]
    return roles | dict.fromkeys(adapters.with_their_wrappers(root, experts), Role.EXPERTS)


def heads_of(root: nn.Module) -> list[nn.Module]:
    """What `get_output_embeddings` names, or else the last linear layer with an output for each embedded token."""
    named = []
    for module in root.modules():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError, AttributeError):  # As transformers' models with no head do.
                named.append(module.get_output_embeddings())  # type: ignore[operator]
    if named:
        return [one for one in named if isinstance(one, nn.Module) and has_forward(one)]
    embeddings = [module for module in root.modules() if isinstance(module, nn.Embedding)]
    sizes = {embedding.num_embeddings for embedding in embeddings}
    fitting: list[nn.Module] = [m for m in root.modules() if isinstance(m, nn.Linear) and m.out_features in sizes]
    return fitting[-1:]


def _may_be_tokenwise(module: nn.Module) -> bool:
    """A module of one input with several matrices, or a norm that is written out, and saves its input in float32."""
    if not has_forward(module) or isinstance(module, torch.jit.ScriptModule):
        return False
    dims = [param.dim() for param in module.parameters()]
    is_norm = set(dims) == {1} and next(module.children(), None) is None and not casting.is_layer_of_torch(module)
    if not is_norm and (dims.count(2) < 2 or max(dims) > 2):
        return False
    if any(isinstance(inner, (nn.Embedding, nn.EmbeddingBag)) for inner in module.modules()):
        return False
    arguments = inspect.signature(module.forward).parameters.values()
    return sum(argument.default is argument.empty for argument in arguments) == 1
