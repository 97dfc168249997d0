"""Hugging Face transformers: trainers, and loading a pretrained model straight into shards."""

from sharded.integrations.transformers.pretrained import from_pretrained
from sharded.integrations.transformers.trainer import ShardedSeq2SeqTrainer, ShardedTrainer

__all__ = ["ShardedSeq2SeqTrainer", "ShardedTrainer", "from_pretrained"]
