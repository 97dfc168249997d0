"""Passes and units at work: gather, release and reduce, and the autograd nodes that drive them."""

from sharded.runtime import optimizers  # noqa: F401  (watches optimizer steps)
from sharded.runtime.attach import model_of, weightless_copy
from sharded.runtime.engine import Engine
from sharded.runtime.model import Model
from sharded.runtime.options import Options
from sharded.runtime.registry import default_engine, engine_for
from sharded.runtime.wrap import Request, engine_of, unwrap, wrap

__all__ = [
    "Engine",
    "Model",
    "Options",
    "Request",
    "default_engine",
    "engine_for",
    "engine_of",
    "model_of",
    "unwrap",
    "weightless_copy",
    "wrap",
]
