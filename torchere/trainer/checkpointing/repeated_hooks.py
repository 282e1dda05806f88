"""The epoch hooks that run both before and after a resume, and must act once.

``on_train_epoch_start`` runs again in a resumed epoch, and what it does the second time is undone at once.
``on_train_epoch_end`` runs when an epoch is cut short. What it does then stays, unless training resumes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchere.batches.nesting import map_tensors
from torchere.callbacks import (
    Callback,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
    Timer,
    WeightAveraging,
)
from torchere.checkpoint_format import load_weights, with_plain_keys
from torchere.hooks import overrides
from torchere.module import Module
from torchere.plugins.io.shares import gathered
from torchere.trainer.hook_table import Listener
from torchere.trainer.snapshots import Snapshot, Stateful
from torchere.trainer.snapshots.module_state import Attributes, ExtraStates, Numbers, Weights, host_copy
from torchere.trainer.snapshots.training_state import (
    CallbackStates,
    DataModuleState,
    OptimizerSettings,
    OptimizerTensors,
    StrategyState,
)

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_BUILT_IN = (EarlyStopping, LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer, WeightAveraging)
"""Their own epoch hooks need no undoing."""


def is_users_code(owner: Callback | Module, hook: str) -> bool:
    return all(overrides(owner, hook, cls) for cls in _BUILT_IN if isinstance(owner, cls))


def _users(listeners: Iterable[Listener], hook: str) -> list[Callback | Module]:
    return [owner for owner, _ in listeners if is_users_code(owner, hook)]


def _callbacks(owners: Iterable[Callback | Module]) -> CallbackStates:
    return CallbackStates([owner for owner in owners if not isinstance(owner, Module)])


def repeat_epoch_start(trainer: Trainer, listeners: list[Listener], restored_attributes: Collection[str]) -> None:
    """Call the listeners for what no checkpoint holds, and then restore all that the checkpoint did hold."""
    module, optimizers, users = trainer.lightning_module, trainer.optimizers, _users(listeners, "on_train_epoch_start")
    parts: tuple[Stateful, ...] = (
        Attributes(module, restored_attributes),
        Weights(module),
        ExtraStates(module),
        _callbacks(users),
        DataModuleState(trainer.datamodule),
        StrategyState(trainer.strategy),
        OptimizerSettings(optimizers, trainer.lr_scheduler_configs),
        OptimizerTensors(optimizers),
    )
    with Snapshot(*(parts if users else ())):
        for listener in listeners:
            listener.call()


class BeforeEarlyEnd:
    """The state before ``on_train_epoch_end`` is called for an epoch that was cut short."""

    def __init__(self, trainer: Trainer, listeners: Iterable[Listener]) -> None:
        module, users = trainer.lightning_module, _users(listeners, "on_train_epoch_end")
        self._strategy = trainer.strategy
        self._weights, self._extra, self._numbers = Weights(module), ExtraStates(module), Numbers(module)
        self._callbacks, self._datamodule = _callbacks(users), DataModuleState(trainer.datamodule)
        if_users: tuple[Stateful, ...] = (self._weights, self._extra, self._datamodule) if users else ()
        self._before = Snapshot(self._numbers, self._callbacks, *if_users).states

    def changes(self) -> dict[str, Any]:
        """What ``undo`` needs: the earlier states, and each weight and number that has changed. All ranks call this."""
        before, now = self._before, self._numbers.state_dict()
        undo = {
            "weights": self._changed_weights() | with_plain_keys(before.get(self._extra, {})),
            "callbacks": before[self._callbacks],
            "datamodule": before.get(self._datamodule, {}),
            "attributes": {name: value for name, value in before[self._numbers].items() if now.get(name) != value},
        }
        return {"undo": map_tensors(undo, Tensor.cpu)} if any(undo.values()) else {}

    def _changed_weights(self) -> dict[str, Tensor]:
        """Whole, and as they were."""
        before, live = self._before.get(self._weights, {}), self._weights.live()
        mine = {name for name in before.keys() & live if not before[name].equal(host_copy(live[name]))}
        changed = {}
        for name in sorted(set().union(*self._strategy.gather_objects(mine, "ending an epoch early"))):
            changed[name] = gathered(live[name], local=before[name]).cpu()
        return changed


def undo(trainer: Trainer, changes: dict[str, Any]) -> None:
    if changes["weights"]:
        load = partial(trainer.strategy.load_module_state, strict=False)
        load_weights(trainer.lightning_module, changes["weights"], load, trainer.ckpt_path)
    CallbackStates(trainer.callbacks).load_state_dict(changes["callbacks"])
    DataModuleState(trainer.datamodule).load_state_dict(changes.get("datamodule", {}))
    Numbers(trainer.lightning_module).load_state_dict(changes["attributes"])
