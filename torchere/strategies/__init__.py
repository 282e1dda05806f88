"""Training types: where the model lives, and how its copies work together."""

from torchere.registry import StrategyRegistry
from torchere.strategies.base import Step, TrainingTypePlugin
from torchere.strategies.ddp import DDPStrategy
from torchere.strategies.distributed import DistributedStrategy
from torchere.strategies.dp import DataParallelStrategy
from torchere.strategies.parallel import ParallelStrategy
from torchere.strategies.single_device import SingleDeviceStrategy

Strategy = TrainingTypePlugin

for _cls in (SingleDeviceStrategy, DataParallelStrategy, DDPStrategy):
    _cls.register_strategies(StrategyRegistry)

__all__ = [
    "DDPStrategy",
    "DataParallelStrategy",
    "DistributedStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "Step",
    "Strategy",
    "StrategyRegistry",
    "TrainingTypePlugin",
]
