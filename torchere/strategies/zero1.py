"""DDP with torch's ZeroRedundancyOptimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchere.registry import Registry
from torchere.strategies.ddp import DDPStrategy
from torchere.strategies.optimizer_shards import OptimizerShardingStrategy
from torchere.strategies.parameter_checks import refuse_lazy


class ZeroRedundancyStrategy(OptimizerShardingStrategy, DDPStrategy):
    """ddp, where each rank keeps only its share of the optimizer's state."""

    strategy_name = "ddp_zero1"

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register(cls.strategy_name, cls)

    def sharded_optimizer(self, groups: list[dict[str, Any]], make_local: Callable[..., Optimizer]) -> Any:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(groups, make_local)  # type: ignore[arg-type]

    def wrap(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        refuse_lazy(self.module, self.strategy_name)
        return super().wrap([self.shard_optimizer(optimizer) for optimizer in optimizers])

    def adopt_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return super().adopt_optimizer(self.shard_optimizer(optimizer))
