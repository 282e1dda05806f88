"""Training types: where the model lives, and how its copies work together."""

from typing import TYPE_CHECKING

from torchere.lazy import on_first_use
from torchere.registry import StrategyRegistry
from torchere.strategies.base import Step, TrainingTypePlugin, UpdateSettings
from torchere.strategies.single_device import SingleDeviceStrategy

if TYPE_CHECKING:
    from torchere.strategies.ddp import DDPStrategy
    from torchere.strategies.deepspeed import DeepSpeedStrategy
    from torchere.strategies.distributed import DistributedStrategy
    from torchere.strategies.dp import DataParallelStrategy
    from torchere.strategies.fsdp import FSDPStrategy, HSDPStrategy
    from torchere.strategies.model_parallel import ModelParallelStrategy
    from torchere.strategies.parallel import ParallelStrategy
    from torchere.strategies.sharded import DDPShardedStrategy
    from torchere.strategies.xla import XLAStrategy
    from torchere.strategies.zero1 import ZeroRedundancyStrategy
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "DDPStrategy": "ddp",
            "DistributedStrategy": "distributed",
            "DataParallelStrategy": "dp",
            "FSDPStrategy": "fsdp",
            "HSDPStrategy": "fsdp",
            "ModelParallelStrategy": "model_parallel",
            "DeepSpeedStrategy": "deepspeed",
            "ParallelStrategy": "parallel",
            "DDPShardedStrategy": "sharded",
            "XLAStrategy": "xla",
            "ZeroRedundancyStrategy": "zero1",
        },
    )

Strategy = TrainingTypePlugin

SingleDeviceStrategy.register_strategies(StrategyRegistry)
for _class_name, _names in {
    "DataParallelStrategy": ["dp"],
    "DDPStrategy": [
        name
        for base in ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
        for name in (base, f"{base}_find_unused_parameters_true", f"{base}_find_unused_parameters_false")
    ],
    "ZeroRedundancyStrategy": ["ddp_zero1"],
    "DDPShardedStrategy": ["ddp_sharded"],
    "FSDPStrategy": ["fsdp", "fsdp_cpu_offload"],
    "HSDPStrategy": ["hsdp"],
    "ModelParallelStrategy": ["model_parallel"],
    "DeepSpeedStrategy": [
        "deepspeed",
        *(f"deepspeed_stage_{stage}" for stage in (1, 2, 3)),
        *(f"deepspeed_stage_{stage}_offload" for stage in (1, 2, 3)),
    ],
    "XLAStrategy": ["xla"],
}.items():
    StrategyRegistry._defer("strategy", _names, __name__, _class_name)

__all__ = [
    "DDPShardedStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "DeepSpeedStrategy",
    "DistributedStrategy",
    "FSDPStrategy",
    "HSDPStrategy",
    "ModelParallelStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "Step",
    "Strategy",
    "StrategyRegistry",
    "TrainingTypePlugin",
    "UpdateSettings",
    "XLAStrategy",
    "ZeroRedundancyStrategy",
]
