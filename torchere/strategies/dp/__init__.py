"""Data parallelism in one process."""

from torchere.strategies.dp.strategy import DataParallelStrategy

__all__ = ["DataParallelStrategy"]
