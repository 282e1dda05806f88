"""Training types: where the model lives, and how its copies work together."""

from torchere.registry import StrategyRegistry
from torchere.strategies.base import Step, TrainingTypePlugin
from torchere.strategies.ddp import DDPStrategy
from torchere.strategies.distributed import DistributedStrategy
from torchere.strategies.dp import DataParallelStrategy
from torchere.strategies.fsdp import FSDPStrategy
from torchere.strategies.parallel import ParallelStrategy
from torchere.strategies.sharded import DDPShardedStrategy
from torchere.strategies.single_device import SingleDeviceStrategy
from torchere.strategies.xla import XLAStrategy
from torchere.strategies.zero1 import ZeroRedundancyStrategy

Strategy = TrainingTypePlugin

for _cls in (
    SingleDeviceStrategy,
    DataParallelStrategy,
    DDPStrategy,
    ZeroRedundancyStrategy,
    DDPShardedStrategy,
    FSDPStrategy,
    XLAStrategy,
):
    _cls.register_strategies(StrategyRegistry)

__all__ = [
    "DDPShardedStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "DistributedStrategy",
    "FSDPStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "Step",
    "Strategy",
    "StrategyRegistry",
    "TrainingTypePlugin",
    "XLAStrategy",
    "ZeroRedundancyStrategy",
]
