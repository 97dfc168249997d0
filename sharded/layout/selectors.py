"""Selectors: a list of classes, modules or name globs, or a predicate `(name, thing) -> bool`.

A string that matches no name in the model is taken for the name of a class.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

Item = type | nn.Module | Tensor | str
Selector = Item | Iterable[Item] | Callable[[str, Any], bool]
Named = list[tuple[str, Any]]


def select_modules(root: nn.Module, selector: Selector, argument: str) -> list[nn.Module]:
    """The modules that `selector` names. A glob takes the outermost match: "blocks.*" is just the blocks."""
    modules = list(root.named_modules(remove_duplicate=False))
    if _is_predicate(selector):
        found = _require(_satisfying(selector, modules), selector, modules, argument)
    else:
        found = []
        for item in _items(selector, argument):
            matches = _require(_matching(item, modules), item, modules, argument)
            is_glob = isinstance(item, str) and _with_name(item, modules)
            found += _outermost(matches) if is_glob else matches
    return list({id(module): module for _, module in found}.values())


def select_names(root: nn.Module, selector: Selector, argument: str = "only") -> set[str]:
    """The names of the parameters and buffers that `selector` names, or that are in a module that it names.

    "trainable" selects the parameters that require gradients. A tied tensor is selected under all of its names.
    """
    tensors: Named = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    modules = list(root.named_modules(remove_duplicate=False))
    if isinstance(selector, str) and selector == "trainable":
        return {name for name, tensor in tensors if isinstance(tensor, nn.Parameter) and tensor.requires_grad}
    if _is_predicate(selector):
        found = _require(_by_predicate(selector, tensors, modules), selector, tensors, argument)
    else:
        found = []
        for item in _items(selector, argument):
            found += _require(_matching(item, tensors + modules), item, tensors, argument)
    chosen = set()
    for _, thing in found:
        chosen |= {id(thing)} if isinstance(thing, Tensor) else {id(t) for t in (*thing.parameters(), *thing.buffers())}
    return {name for name, tensor in tensors if id(tensor) in chosen}


def _by_predicate(predicate: Any, tensors: Named, modules: Named) -> Named:
    # A predicate is written either for tensors or for modules. Tensors go first, since `"head" not in name` is also
    # true of the root module, and would select everything.
    try:
        found = _satisfying(predicate, tensors)
    except AttributeError:
        return _satisfying(predicate, modules)
    try:
        return found or _satisfying(predicate, modules)
    except AttributeError:
        return []


def _is_predicate(selector: object) -> bool:
    return callable(selector) and not isinstance(selector, (type, nn.Module))


def _satisfying(predicate: Any, named: Named) -> Named:
    return [(name, thing) for name, thing in named if predicate(name, thing)]


def _items(selector: Any, argument: str) -> list[Item]:
    single = isinstance(selector, (type, nn.Module, Tensor, str)) or not isinstance(selector, Iterable)
    items = [selector] if single and not isinstance(selector, nn.ModuleList) else list(selector)
    for item in items:
        if not isinstance(item, (type, nn.Module, Tensor, str)):
            raise TypeError(
                f"{argument}= cannot use {item!r}. Pass a list of classes, modules or name globs, "
                "or one function (name, thing) -> bool."
            )
    return items


def _matching(item: Item, named: Named) -> Named:
    if isinstance(item, str):
        return _with_name(item, named) or [(name, thing) for name, thing in named if item in _class_names(thing)]
    if isinstance(item, type):
        return [(name, thing) for name, thing in named if isinstance(thing, item)]
    return [(name, thing) for name, thing in named if thing is item]


def _with_name(glob: str, named: Named) -> Named:
    return [(name, thing) for name, thing in named if name == glob or fnmatchcase(name, glob)]


def _class_names(thing: Any) -> set[str]:
    """By which a file of options can name a module's class or a base of it, with or without the class's module."""
    kinds = type(thing).__mro__ if isinstance(thing, nn.Module) else ()
    return {name for kind in kinds for name in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")}


def _outermost(named: Named) -> Named:
    names = {name for name, _ in named}
    return [
        (name, thing)
        for name, thing in named
        if not any(name[:at] in names for at, letter in enumerate(name) if letter == ".")
    ]


def _require(found: Named, item: object, named: Named, argument: str) -> Named:
    if found:
        return found
    what = repr(item) if isinstance(item, str) else getattr(item, "__name__", f"the given {type(item).__name__}")
    names = ", ".join([repr(name) for name, _ in named if name][:6])
    known = {spelled for name, thing in named for spelled in (name, *_class_names(thing))}
    nearest = difflib.get_close_matches(item, known, n=1, cutoff=0.8) if isinstance(item, str) else []
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    raise ValueError(
        f"{argument}= matches nothing in the model: {what}. {hint}"
        f"Pass classes or their names, modules, or globs of the model's own names, which begin {names}."
    )
