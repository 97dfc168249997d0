"""From the settings of FSDP and DeepSpeed to options. Neither library is imported, and nor is any trainer."""

from sharded.integrations.stand_ins.settings.translation import Translation

__all__ = ["Translation"]
