"""Fully sharded data parallelism."""

from torchere.strategies.fsdp.strategy import FSDPStrategy, HSDPStrategy

__all__ = ["FSDPStrategy", "HSDPStrategy"]
