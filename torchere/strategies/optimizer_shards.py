"""The base of training types whose ranks each keep the optimizer state of some of the parameters."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.nesting import move_to_device
from torchere.plugins.io import mapped
from torchere.strategies.base import SHARDED_BY
from torchere.strategies.distributed import DistributedStrategy

_PER_PARAMETER = ("params", "param_names")


class OptimizerShardingStrategy(DistributedStrategy):
    """Checkpoints hold the state of the plain optimizer, so that any strategy and world size can resume them."""

    runs_originals = False
    supports_closures = False
    can_hand_over = False

    @abstractmethod
    def sharded_optimizer(self, groups: list[dict[str, Any]], make_local: Callable[..., Optimizer]) -> Any:
        """An optimizer for all ``groups``, whose ``optim`` is ``make_local`` of this rank's share of them."""

    def shard_optimizer(self, optimizer: Optimizer) -> Optimizer:
        sharded: Any = self.sharded_optimizer(optimizer.param_groups, partial(_for_share, optimizer))
        sharded.defaults, sharded.state = optimizer.defaults, sharded.optim.state
        optimizer.state = sharded.state  # The other ranks' shares are dropped, and this one's serves a second fit.
        if self.world_size > 1:
            vars(optimizer)[SHARDED_BY] = self.strategy_name
        return sharded  # type: ignore[no-any-return]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        whole = Optimizer.state_dict(optimizer)
        shares = self.gather_on_rank_zero(move_to_device(whole["state"], torch.device("cpu"))) or ()
        return whole | {"state": dict(sorted(item for share in shares for item in share.items()))}

    @mapped.takes_mapped_tensors
    def load_optimizer_state(self, optimizer: Any, state: dict[str, Any]) -> None:
        mapped.copy_into_memory(state["param_groups"])  # A learning rate may be a tensor.
        saved_as: dict[Tensor, int] = {}
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
            saved_as.update(zip(group["params"], saved["params"], strict=True))
            group.update(_settings(saved))
        own, places = [[saved_as[p] for p in group["params"]] for group in optimizer.optim.param_groups], count()
        renumbered = {index: next(places) for indices in own for index in indices}
        groups = [
            _settings(saved) | {"params": [renumbered[index] for index in indices]}
            for saved, indices in zip(state["param_groups"], own, strict=True)
        ]
        share = {renumbered[index]: value for index, value in state["state"].items() if index in renumbered}
        mapped.load_into_optimizer(optimizer.optim, {"state": share, "param_groups": groups})
        optimizer.state.clear()  # In place, because the user's optimizer holds the same dict.
        optimizer.state.update(optimizer.optim.state)
        optimizer.optim.state = optimizer.state


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _PER_PARAMETER}


def _for_share(whole: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """A copy of the user's optimizer. Calling its class again would need arguments that only the user knows."""
    local = object.__new__(type(whole))
    vars(local).update({name: value for name, value in vars(whole).items() if name != "step"})  # A scheduler's.
    own = [parameter for group in groups for parameter in group["params"]]
    local.param_groups = list(groups)
    local.state = defaultdict(
        dict, {parameter: whole.state[parameter] for parameter in own if parameter in whole.state}
    )
    return local
