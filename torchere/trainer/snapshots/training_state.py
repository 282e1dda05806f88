"""What users' code changes in training, beside the module: optimizers, callbacks, data module and strategy."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.nesting import local_part, map_tensors, tensors_in
from torchere.callbacks import Callback
from torchere.datamodule import DataModule
from torchere.optimization.optimizers import SchedulerConfig
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.snapshots.module_state import detached_copy, host_copy


class OptimizerSettings:
    """The settings of all parameter groups, such as their learning rates, and the schedulers' states."""

    def __init__(self, optimizers: Sequence[Optimizer], configs: Sequence[SchedulerConfig]) -> None:
        self._optimizers, self._configs = list(optimizers), list(configs)  # A hook may change the lists.

    def _groups(self) -> Iterator[dict[str, Any]]:
        return (group for optimizer in self._optimizers for group in optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in self._groups()],
            "schedulers": [config.scheduler.state_dict() for config in self._configs],
        }
        return _on_host(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, settings in zip(self._groups(), state["groups"], strict=False):
            for key, value in settings.items():
                group[key] = group[key].copy_(value) if isinstance(group.get(key), Tensor) else value
        for config, of_scheduler in zip(self._configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(of_scheduler)


class OptimizerTensors:
    """This rank's share of the optimizers' state, such as momentum. The copies are on the host."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def state_dict(self) -> list[tuple[Tensor, Tensor]]:
        tensors = tensors_in([[*optimizer.state.values()] for optimizer in self._optimizers])
        return [(tensor, host_copy(tensor)) for tensor in tensors]

    def load_state_dict(self, state: list[tuple[Tensor, Tensor]]) -> None:
        for tensor, value in state:
            local_part(tensor).copy_(value)


class CallbackStates:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks

    def state_dict(self) -> dict[str, Any]:
        return {each.state_key: detached_copy(state) for each in self._callbacks if (state := each.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for callback in self._callbacks:
            if callback.state_key in state:
                callback.load_state_dict(state[callback.state_key])


class DataModuleState:
    """Under the data module's class name, as in a checkpoint. Empty if there is no data module, or it has no state."""

    def __init__(self, datamodule: DataModule | None) -> None:
        self._datamodule, self._key = datamodule, type(datamodule).__qualname__

    def state_dict(self) -> dict[str, Any]:
        state = None if self._datamodule is None else self._datamodule.state_dict()
        return detached_copy({self._key: state}) if state else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._datamodule is not None and self._key in state:
            self._datamodule.load_state_dict(state[self._key])


class StrategyState:
    """This rank's. The copies are on the host."""

    def __init__(self, strategy: TrainingTypePlugin) -> None:
        self._strategy = strategy

    def state_dict(self) -> dict[str, Any]:
        return _on_host(self._strategy.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._strategy.load_state_dict(state)


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    copied: dict[str, Any] = map_tensors(state, lambda tensor: tensor.detach().to("cpu", copy=True))
    return copied
