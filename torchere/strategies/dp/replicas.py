"""Copies of a module, made for one step, whose gradients flow back to the original."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere.errors import ConfigurationError
from torchere.internals.modules import (
    buffer_slots,
    child_slots,
    empty_replica,
    parameter_slots,
    set_parameter_slots,
    unsaved_buffers,
)
from torchere.metric_objects import SharedMetric, holds_metric_state
from torchere.strategies.dp.copies import copies_on


class Replicas:
    """One for each device. The first has the module's own tensors, and only its changes last.

    ``assigned`` notes, from step to step, the plain attributes that steps have set. Their tensors follow each replica.
    """

    def __init__(self, module: nn.Module, devices: Sequence[torch.device], assigned: set[tuple[int, str]]) -> None:
        self._module, self._assigned = module, assigned
        self._first: list[tuple[nn.Module, nn.Module, dict[str, Any], dict[str, Any]]] = []
        self._frozen_copies: list[tuple[Tensor, Tensor]] = []
        self.modules = [module]
        if len(devices) == 1:
            return
        of_devices = [{}, *copies_on(devices[1:], [*module.parameters(), *module.buffers()])]
        frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
        self._frozen_copies = [(parameter, copies[id(parameter)]) for copies in of_devices[1:] for parameter in frozen]
        share = partial(SharedMetric, home=devices[0], lock=threading.RLock())
        self.modules = [
            _replica_of(module, copies, partial(share, device=device))
            for copies, device in zip(of_devices, devices, strict=True)
        ]
        for copies, device in zip(of_devices[1:], devices[1:], strict=True):
            for part_id, name in assigned:
                if isinstance(other := copies.get(part_id), nn.Module) and name in vars(other):
                    vars(other)[name] = _moved(vars(other)[name], devices[0], device)
        for part in module.modules():
            if isinstance(replica := of_devices[0].get(id(part)), nn.Module) and not holds_metric_state(part):
                self._first.append((part, replica, dict(vars(replica)), _parts_of(replica)))

    def keep_changes(self) -> None:
        """After the step: give the module the buffers and attributes that it assigned on the first replica."""
        for part, replica, attributes, parts in self._first:
            now = _parts_of(replica)
            if names := [name for name in parts | now if now.get(name) is not parts.get(name)]:
                raise self._new_part(part, names[0])
            for name, value in vars(replica).items():
                if value is not attributes.get(name, self):
                    vars(part)[name] = value
                    self._assigned.add((id(part), name))
            own = buffer_slots(part)
            for name, buffer in buffer_slots(replica).items():
                if name not in own:
                    vars(part).pop(name, None)  # A placeholder.
                    part.register_buffer(name, buffer, name not in unsaved_buffers(replica))
                elif buffer is not own[name]:
                    own[name] = buffer
        for parameter, copy in self._frozen_copies:
            if parameter.requires_grad and copy.requires_grad:  # The step has unfrozen it, on every replica.
                copy.register_post_accumulate_grad_hook(partial(_pass_gradient_to, parameter))

    def _new_part(self, part: nn.Module, name: str) -> ConfigurationError:
        path = next(path for path, each in self._module.named_modules() if each is part)
        return ConfigurationError(
            f'The step added or replaced {f"{path}.{name}".lstrip(".")}, but under strategy="dp" it runs on replicas, '
            "which are then dropped. Do that in a hook, such as on_train_batch_start."
        )


def _replica_of(module: nn.Module, copies: dict[int, Any], share: Callable[[Any], nn.Module]) -> nn.Module:
    """``copies``, by the original's id, keeps shared submodules and tied tensors shared. Metrics are not copied."""

    def copy_of(part: Any) -> Any:
        if isinstance(part, nn.Module) and id(part) not in copies:
            copies[id(part)] = share(part) if holds_metric_state(part) else _replica_of(part, copies, share)
        return copies.get(id(part), part)

    copies[id(module)] = replica = empty_replica(module)
    for name, part in (*child_slots(module).items(), *buffer_slots(module).items()):
        setattr(replica, name, copy_of(part))
    parameters = {name: copy_of(parameter) for name, parameter in parameter_slots(module).items()}
    for name, parameter in parameters.items():
        setattr(replica, name, parameter)  # Not through the dict: an LSTM watches __setattr__.
    if not isinstance(replica, torch.jit.ScriptModule):
        set_parameter_slots(replica, parameters)  # So that parameters() works.
    return replica


def _moved(value: Any, home: torch.device, device: torch.device) -> Any:
    """A list or a dict stays shared, since steps may collect their outputs in it."""
    if type(value) is tuple:
        return tuple(_moved(item, home, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) and value.device == home else value


def _parts_of(module: nn.Module) -> dict[str, Any]:
    return dict((*child_slots(module).items(), *parameter_slots(module).items()))


def _pass_gradient_to(parameter: Tensor, copy: Any) -> None:
    gradient, copy.grad = copy.grad.to(parameter.device), None
    torch.autograd.backward(parameter, gradient)
