"""An optimizer's state between runs: on the host after one, and back on the device for the next."""

from typing import Any

import torch
from torch.optim import Optimizer

from torchere.data.nesting import map_tensors
from torchere.errors import ConfigurationError
from torchere.strategies.base import SHARDED_BY, TrainingTypePlugin


def check_state_is_whole(optimizer: Optimizer, training_type: TrainingTypePlugin) -> None:
    """Or at least shared out as this run will share it. Otherwise the ranks would make different updates."""
    sharded_by = getattr(optimizer, SHARDED_BY, None)
    if sharded_by and (sharded_by != training_type.strategy_name or training_type.world_size == 1):
        raise ConfigurationError(
            f"An earlier fit with strategy={sharded_by!r} left each rank a share of this {type(optimizer).__name__}'s "
            "state. Go on with that strategy and those ranks, or build a new optimizer and resume from a checkpoint."
        )


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """For an optimizer that was built, loaded or used before its parameters came to their device."""
    for group in optimizer.param_groups:
        # As in torch's load_state_dict. Any other optimizer reads its step counter on the host, in every step.
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"] if optimizer.state else ():
            state = optimizer.state.get(parameter, {})
            for name in state.keys() - (() if counts_on_device else {"step"}):
                state[name] = _moved(state[name], parameter.device)


def move_state_to_host(optimizer: Optimizer) -> None:
    for key, state in optimizer.state.items():
        optimizer.state[key] = _moved(state, torch.device("cpu"))


def _moved(value: Any, device: torch.device) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))
