"""Sharing an optimizer's state among the ranks, and finding out which optimizers allow that."""

from torchere.strategies.optimizer_shards.strategy import OptimizerShardingStrategy

__all__ = ["OptimizerShardingStrategy"]
