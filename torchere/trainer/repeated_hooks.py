"""The epoch hooks that run both before and after a resume, and must act once.

``on_train_epoch_start`` runs again in a resumed epoch, and what it does the second time is undone at once.
``on_train_epoch_end`` runs when an epoch is cut short. What it does then stays, unless training resumes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_sharded, local_part, map_tensors, tensors_in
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
from torchere.trainer.user_state import attributes_of, keeping_attributes, schedule_of, set_schedule

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_DO_NOTHING_TWICE = (Callback, EarlyStopping, LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer, WeightAveraging)
"""Their own epoch hooks need no undoing."""
_EXTRA_STATE = "_extra_state"  # How the key of what get_extra_state returned ends.


class BeforeHook:
    """Copies of this rank's weights and extra states, and of the states of the user's callbacks that have the hook."""

    def __init__(self, trainer: Trainer, hook: str) -> None:
        self._trainer = trainer
        callbacks = [callback for callback in trainer.callbacks if _has_users_hook(callback, hook)]
        has_hook = callbacks or overrides(trainer.lightning_module, hook, Module)
        self._weights = {name: _on_host(tensor) for name, tensor in self._live_weights().items()} if has_hook else {}
        state = trainer.lightning_module.state_dict() if has_hook else {}
        self._extra = _copied({name: value for name, value in state.items() if name.endswith(_EXTRA_STATE)})
        self._numbers = self._live_numbers()
        self._states = {callback.state_key: _copied(own) for callback in callbacks if (own := callback.state_dict())}

    def _live_numbers(self) -> dict[str, Any]:
        attributes = attributes_of(self._trainer.lightning_module)
        return {name: value for name, value in attributes.items() if type(value) in (bool, int, float)}

    def _live_weights(self) -> dict[str, Tensor]:
        state = with_plain_keys(self._trainer.lightning_module.state_dict())
        tensors = {name: t for name, t in state.items() if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)}
        dense = {name: t for name, t in tensors.items() if t.layout is torch.strided and not t.is_meta}
        return {name: t for name, t in dense.items() if not name.endswith(_EXTRA_STATE)}

    def restore(self) -> None:
        for name, tensor in self._live_weights().items():
            if name in self._weights and self._weights[name].shape == local_part(tensor).shape:
                local_part(tensor).copy_(self._weights[name])
        for name, state in self._extra.items():
            self._trainer.lightning_module.get_submodule(name.rpartition(".")[0]).set_extra_state(state)
        _load_callback_states(self._trainer, self._states)

    def record(self) -> dict[str, Any]:
        """What ``undo`` needs: the states, and each weight and number that has changed. All ranks call this."""
        strategy, live = self._trainer.strategy, self._live_weights()
        mine = {name for name in self._weights.keys() & live if not self._weights[name].equal(_on_host(live[name]))}
        weights = {}
        for name in sorted(set().union(*strategy.gather_objects(mine, "ending an epoch early"))):
            weights[name] = self._weights[name]
            if is_sharded(live[name]):
                sharded: Any = live[name].to(strategy.root_device, copy=True)
                local_part(sharded).copy_(weights[name])
                weights[name] = sharded.full_tensor().cpu()
        now = self._live_numbers()
        numbers = {name: value for name, value in self._numbers.items() if now.get(name) != value}
        undo = {"weights": weights | with_plain_keys(self._extra), "callbacks": self._states, "attributes": numbers}
        return {"undo": map_tensors(undo, Tensor.cpu)} if any(undo.values()) else {}


def _has_users_hook(callback: Callback, hook: str) -> bool:
    return all(overrides(callback, hook, cls) for cls in _DO_NOTHING_TWICE if isinstance(callback, cls))


def undo(trainer: Trainer, record: dict[str, Any]) -> None:
    if record["weights"]:
        load = partial(trainer.strategy.load_module_state, strict=False)
        load_weights(trainer.lightning_module, record["weights"], load, trainer.ckpt_path)
    _load_callback_states(trainer, record["callbacks"])
    vars(trainer.lightning_module).update(record["attributes"])


@contextmanager
def repeating_epoch_start(trainer: Trainer) -> Iterator[None]:
    before, schedule = BeforeHook(trainer, "on_train_epoch_start"), schedule_of(trainer)
    moments = [(tensor, _on_host(tensor)) for tensor in tensors_in([[*o.state.values()] for o in trainer.optimizers])]
    with keeping_attributes(trainer.lightning_module, trainer.run.restored_attributes):
        yield
    before.restore()
    set_schedule(trainer, schedule)
    for tensor, value in moments:
        local_part(tensor).copy_(value)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    copied: dict[str, Any] = copy.deepcopy(map_tensors(state, Tensor.detach))
    return copied


def _on_host(tensor: Tensor) -> Tensor:
    return local_part(tensor).to("cpu", copy=True)


def _load_callback_states(trainer: Trainer, states: dict[str, Any]) -> None:
    for callback in trainer.callbacks:
        if callback.state_key in states:
            callback.load_state_dict(states[callback.state_key])
