"""Fully sharded data parallelism."""

from torchere.strategies.fsdp.strategy import FSDPStrategy

__all__ = ["FSDPStrategy"]
