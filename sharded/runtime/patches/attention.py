"""Letting `context_parallel=` wrap the function that transformers' attention interface gives a layer.

A function that is registered there under a new name would not do. The name is in the model's config, which other models
share and which a recomputation reads long after the call. And eager attention is only ever passed as the default.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sharded.runtime.patches.mechanism import replaced


def redirection(around: Callable[[Any], Any] = lambda function: function) -> AbstractContextManager[None]:
    def wrap(stock: Any) -> Any:
        def get_interface(*args: Any, **kwargs: Any) -> Any:
            return around(stock(*args, **kwargs))

        return get_interface

    return replaced(importlib.import_module("transformers").AttentionInterface, "get_interface", wrap)
