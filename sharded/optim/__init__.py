"""Optimizers. Stock ones need no wrapper: this holds a quicker Muon, and a warning about those that shard badly."""

from sharded.optim.advice import OptimizerWarning
from sharded.optim.muon import Muon

__all__ = ["Muon", "OptimizerWarning"]
