"""The parts of a module that users' code changes: tensors, flags, plain attributes and metric objects."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_partitioned, local_part, map_tensors
from torchere.checkpoint_format import with_plain_keys
from torchere.internals.deepspeed import PASS_COUNTERS
from torchere.internals.modules import EXTRA_STATE_SUFFIX
from torchere.metric_objects import metric_states, set_metric_states

_NOT_THE_USERS = {*vars(nn.Module()), "_toggled_off", *PASS_COUNTERS}


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Its plain Python attributes, less torch's and ours."""
    return {name: value for name, value in vars(module).items() if name not in _NOT_THE_USERS}


def host_copy(tensor: Tensor) -> Tensor:
    """Of this rank's shard, if the tensor is sharded."""
    return local_part(tensor).to("cpu", copy=True)


def detached_copy(state: dict[str, Any]) -> dict[str, Any]:
    copied: dict[str, Any] = copy.deepcopy(map_tensors(state, Tensor.detach))
    return copied


def set_modes(module: nn.Module, modes: dict[nn.Module, bool]) -> None:
    """Through ``train``, which may be overridden. That sets all layers below too, so outer ones go first."""
    for _, part in module.named_modules(remove_duplicate=False):
        if modes.get(part, part.training) != part.training:
            part.train(modes[part])


class _OfModule:
    def __init__(self, module: nn.Module) -> None:
        self.module = module


class Weights(_OfModule):
    """This rank's share of the dense tensors in the module's ``state_dict``. The copies are on the host."""

    def live(self) -> dict[str, Tensor]:
        partitioned = {
            name: parameter for name, parameter in self.module.named_parameters() if is_partitioned(parameter)
        }
        state = with_plain_keys(
            {name: partitioned.get(name, value) for name, value in self.module.state_dict().items()}
        )
        tensors = {name: t for name, t in state.items() if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)}
        dense = {name: t for name, t in tensors.items() if t.layout is torch.strided and not t.is_meta}
        return {name: t for name, t in dense.items() if not name.endswith(EXTRA_STATE_SUFFIX)}

    def state_dict(self) -> dict[str, Tensor]:
        return {name: host_copy(tensor) for name, tensor in self.live().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.live().items():
            if name in state and state[name].shape == local_part(tensor).shape:
                local_part(tensor).copy_(state[name])


class Buffers(_OfModule):
    """The copies stay on their devices."""

    def state_dict(self) -> dict[Tensor, Tensor]:
        return {buffer: buffer.clone() for buffer in self.module.buffers()}

    def load_state_dict(self, state: dict[Tensor, Tensor]) -> None:
        for buffer, value in state.items():
            buffer.data.copy_(value)


class ExtraStates(_OfModule):
    """What the submodules' ``get_extra_state`` return."""

    def state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict()
        return detached_copy({name: value for name, value in state.items() if name.endswith(EXTRA_STATE_SUFFIX)})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            self.module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)


class Flags(_OfModule):
    """Which parameters are trainable, and which submodules are in training mode."""

    def state_dict(self) -> dict[str, bool]:
        trainable = {name: parameter.requires_grad for name, parameter in self.module.named_parameters()}
        modes = {f"{name}.training": part.training for name, part in self.module.named_modules()}
        return with_plain_keys(trainable | modes)

    def load_state_dict(self, state: dict[str, bool]) -> None:
        for name, parameter in with_plain_keys(dict(self.module.named_parameters())).items():
            if name in state:
                parameter.requires_grad = state[name]
        parts = with_plain_keys({f"{name}.training": part for name, part in self.module.named_modules()})
        set_modes(self.module, {part: state.get(name, part.training) for name, part in parts.items()})


class MetricObjects(_OfModule):
    """What the module's torchmetrics objects have accumulated."""

    def state_dict(self) -> dict[str, Any]:
        return metric_states(self.module)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_metric_states(self.module, state)


class Numbers(_OfModule):
    """The plain attributes that are numbers, such as a temperature that a hook lowers."""

    def state_dict(self) -> dict[str, float]:
        return {name: value for name, value in attributes_of(self.module).items() if type(value) in (bool, int, float)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self.module).update(state)


class ListLengths(_OfModule):
    """The lengths of the plain attributes that are lists. Loading them drops what has been appended since."""

    def state_dict(self) -> dict[str, int]:
        return {name: len(value) for name, value in attributes_of(self.module).items() if type(value) is list}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for name, length in state.items():
            del getattr(self.module, name)[length:]


class Attributes(_OfModule):
    """The plain attributes of these names, and the contents of the lists and dicts in them. No object is copied."""

    def __init__(self, module: nn.Module, names: Collection[str]) -> None:
        super().__init__(module)
        self._names = names

    def state_dict(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self.module).items() if name in self._names}
        contents = [(inner, _contents_of(inner)) for value in values.values() for inner in _containers_in(value)]
        return {"values": values, "contents": contents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.module).update(state["values"])
        for container, contents in state["contents"]:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _containers_in(value: Any) -> Iterator[list[Any] | dict[Any, Any]]:
    if isinstance(value, (list, dict)):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(item)


def _contents_of(container: list[Any] | dict[Any, Any]) -> list[Any] | dict[Any, Any]:
    return list(container) if isinstance(container, list) else dict(container)
