"""An optimizer's state between runs: on the host after one, and back on the device for the next."""

from typing import Any

import torch
from torch.optim import Optimizer

from torchere.batches.nesting import map_tensors
from torchere.errors import ConfigurationError
from torchere.strategies.base import SHARDED_BY, TrainingTypePlugin

_ON_HOST = "_state_kept_on_host"
"""An attribute of an optimizer: the entries of its state, such as counters, that it kept on the host during a run."""


def check_state_is_whole(optimizer: Optimizer, training_type: TrainingTypePlugin) -> None:
    """Or at least shared out as this run will share it. Otherwise the ranks would make different updates."""
    sharded_by = getattr(optimizer, SHARDED_BY, None)
    if sharded_by and (sharded_by != training_type.strategy_name or training_type.world_size == 1):
        raise ConfigurationError(
            f"An earlier fit with strategy={sharded_by!r} left each rank a share of this {type(optimizer).__name__}'s "
            "state. Go on with that strategy and those ranks, or build a new optimizer and resume from a checkpoint."
        )


def check_adopts_optimizers(plugin: Any, set_up: str) -> None:
    """A class that overrides the method ``set_up`` may keep or wrap optimizers there, and must know of new ones."""
    defined = (vars(cls) for cls in type(plugin).__mro__)
    if "adopt_optimizer" not in next(names for names in defined if set_up in names or "adopt_optimizer" in names):
        raise ConfigurationError(
            f"trainer.optimizers was changed during fit, but {type(plugin).__name__} meets optimizers only in "
            f"{set_up}(). Give that class an adopt_optimizer method, or start another fit. The built-in "
            'strategy="ddp" can follow, with any precision but Apex.'
        )


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """For an optimizer that was built, loaded or used before its parameters came to their device."""
    for group in optimizer.param_groups if optimizer.state else ():
        # Unless an earlier run has shown otherwise, the rule is that of torch's load_state_dict.
        counts_on_device = group.get("fused") or group.get("capturable")
        on_host = getattr(optimizer, _ON_HOST, () if counts_on_device else ("step",))
        for parameter in filter(optimizer.state.__contains__, group["params"]):
            if isinstance(state := optimizer.state[parameter], dict):
                state.update({name: _moved(state[name], parameter.device) for name in state.keys() - on_host})
            else:
                optimizer.state[parameter] = _moved(state, parameter.device)


def move_state_to_host(optimizer: Optimizer) -> None:
    states = [state for key, state in optimizer.state.items() if not getattr(key, "is_cpu", True)]
    if entries := [entry for state in states if isinstance(state, dict) for entry in state.items()]:
        vars(optimizer)[_ON_HOST] = {name for name, value in entries if getattr(value, "is_cpu", False)}
    for key, state in optimizer.state.items():
        optimizer.state[key] = _moved(state, torch.device("cpu"))


def _moved(value: Any, device: torch.device) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))
