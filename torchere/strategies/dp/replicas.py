"""Copies of a module, made for one step, whose gradients flow back to the original."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere.internals.modules import buffer_slots, child_slots, empty_replica, parameter_slots, set_parameter_slots
from torchere.metric_objects import SharedMetric, holds_metric_state


def replicate(module: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    """One replica for each device. Only the first one's changes to buffers reach the module."""
    if len(devices) == 1:
        return [module]
    if devices[0].type == "cuda":
        replicas = nn.parallel.replicate(module, devices, detach=not torch.is_grad_enabled())
    else:  # torch's replicate refuses other devices.
        replicas = [_shallow_copy(module, _mover(device, first=not index), {}) for index, device in enumerate(devices)]
    lock = threading.RLock()
    for replica, device in zip(replicas, devices, strict=True):
        _finish(replica, module, partial(SharedMetric, home=devices[0], device=device, lock=lock))
    return replicas


def _mover(device: torch.device, first: bool) -> Callable[[Tensor], Tensor]:
    """Parameters move differentiably. Buffers are copied for all but the first replica."""
    return lambda tensor: tensor.to(device, copy=not first and not isinstance(tensor, nn.Parameter))


def _shallow_copy(module: nn.Module, move: Callable[[Tensor], Tensor], copies: dict[int, Any]) -> nn.Module:
    """``copies`` keeps shared submodules and tied tensors shared."""

    def copy_of(part: Any) -> Any:
        if part is not None and id(part) not in copies:
            copies[id(part)] = move(part) if isinstance(part, Tensor) else _shallow_copy(part, move, copies)
        return copies.get(id(part))

    replica = empty_replica(module)
    for name, part in (child_slots(module) | parameter_slots(module) | buffer_slots(module)).items():
        setattr(replica, name, copy_of(part))  # Not through the dicts: an LSTM watches __setattr__.
    return replica


def _finish(replica: nn.Module, original: nn.Module, share: Callable[[Any], Any]) -> None:
    """Make ``parameters()`` work in the replica, and send its metric updates to the original metrics."""
    set_parameter_slots(replica, {name: getattr(replica, name) for name in parameter_slots(original)})
    for name, child in child_slots(original).items():
        if holds_metric_state(child):
            child_slots(replica)[name] = share(child)
        elif child is not None:
            _finish(getattr(replica, name), child, share)
