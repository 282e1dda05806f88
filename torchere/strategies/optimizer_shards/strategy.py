"""The base of training types whose ranks each keep the optimizer state of some of the parameters."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from torchere.batches.nesting import move_to_device
from torchere.errors import ConfigurationError
from torchere.plugins.io import mapped
from torchere.strategies.base import SHARDED_BY
from torchere.strategies.distributed import DistributedStrategy
from torchere.strategies.optimizer_shards import trial
from torchere.strategies.optimizer_shards.share import Share, merged, parameters_of
from torchere.strategies.optimizer_shards.stand_in import StandIn, stand_in_for


class OptimizerShardingStrategy(DistributedStrategy):
    """Checkpoints hold the state of the plain optimizer, so that any strategy and world size can resume them."""

    runs_originals = False
    supports_closures = False
    can_hand_over = False
    _shares_gradients: ClassVar[bool] = False

    @abstractmethod
    def sharded_optimizer(self, groups: list[dict[str, Any]], make_local: Callable[..., Optimizer]) -> Any:
        """An optimizer for all ``groups``, whose ``optim`` is ``make_local`` of this rank's share of them."""

    def shard_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if isinstance(optimizer, StandIn):
            return optimizer
        was_sharded, had_state = SHARDED_BY in vars(optimizer), set(optimizer.state)
        if self.world_size > 1:
            trial.check_whole_parameters(optimizer, self.strategy_name, self._shares_gradients)
            vars(optimizer)[SHARDED_BY] = self.strategy_name
        make_local: Any = partial(Share, optimizer)
        sharded = self.sharded_optimizer(optimizer.param_groups, make_local)
        if was_sharded:
            self._check_no_state_is_lost(optimizer, had_state)
        return stand_in_for(optimizer, sharded)

    def _check_no_state_is_lost(self, optimizer: Optimizer, had_state: set[Any]) -> None:
        """Which rank owns a parameter may depend on which are frozen, and so change between two fits."""
        parameters = parameters_of(optimizer)
        own = [{index for index, p in enumerate(parameters) if p in held} for held in (had_state, optimizer.state)]
        before, now = zip(*self.gather_objects(own, "sharing out an optimizer again"), strict=True)
        if set().union(*before) != set().union(*now):
            raise ConfigurationError(
                f"An earlier fit shared out this {type(optimizer).__name__}'s state in another way, as when other "
                "layers were frozen. Build a new optimizer, and resume from a checkpoint to keep that state."
            )

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        own: dict[str, Any] = optimizer.optim.whole.state_dict()
        shares = self.gather_on_rank_zero(move_to_device(own, torch.device("cpu")))
        return merged(shares) if shares else own

    @mapped.takes_mapped_tensors
    def load_optimizer_state(self, optimizer: Any, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)
