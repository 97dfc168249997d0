"""The two ways in which `sharded run` reaches a library that a script may import later, or never."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt


@contextlib.contextmanager
def after_import(name: str, patch: Callable[[ModuleType], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """Apply a patch as soon as that module has been imported, which may be now."""
    is_open = True
    with contextlib.ExitStack() as stack:
        wrapt.register_post_import_hook(lambda module: is_open and stack.enter_context(patch(module)), name)
        try:
            yield
        finally:
            is_open = False


@contextlib.contextmanager
def constructed_as(base: Any, choose: Callable[[type], type]) -> Iterator[None]:
    """A call of `base`, or of any subclass, makes an object of the subclass that `choose` gives for it."""
    base.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(choose(cls)))
    try:
        yield
    finally:
        # Not deleted: CPython would go on to hand the constructor's arguments to `object.__new__`, which refuses them.
        base.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(cls))
