"""Distributed data parallelism: a process, and the whole model, on each device."""

from torchere.strategies.ddp.strategy import DDPStrategy

__all__ = ["DDPStrategy"]
