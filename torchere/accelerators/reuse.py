"""Plugins that are given to a second Trainer, as in k-fold runs and sweeps.

The new Trainer gets the user's object, less what the earlier one assigned to it. The earlier one goes on with a copy.
"""

import copy
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from torchere.errors import ConfigurationError

T = TypeVar("T")

_UNSET = ...
_users: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The accelerator that each plugin is part of, by the plugin's id. Here it is not pickled with the plugin."""


def unshared(accelerator: T) -> T:
    """An accelerator holds its Trainer's two plugins, so a second Trainer gets a copy of it."""
    if not getattr(accelerator, "_is_composed", False):
        return accelerator
    own = copy.copy(accelerator)
    vars(own).update(_is_running=False, _optimizers=())
    return own


def as_given(strategy: T) -> T:
    """Undo the devices, storage and environment that an earlier Trainer chose. None stays None."""
    if strategy is not None:
        take_from_earlier_trainer(strategy, "training_type_plugin")
        attributes = vars(strategy)
        for name, (before, assigned) in attributes.pop("_assigned_by_trainer", {}).items():
            if name in attributes and attributes[name] is assigned:
                attributes[name] = before
                if before is _UNSET:
                    del attributes[name]
        attributes.pop("_as_given", None)
        attributes["_as_given"] = dict(attributes)
    return strategy


def take_from_earlier_trainer(plugin: Any, role: str) -> None:
    """``role`` is the accelerator's attribute that holds the plugin."""
    earlier = _users.get(id(plugin))
    if earlier is None or getattr(earlier, role) is not plugin:
        return
    if earlier._is_running:
        name = type(plugin).__name__
        raise ConfigurationError(
            f"This {name} belongs to a Trainer that is running. Give the new one a {name} of its own."
        )
    kept = copy.copy(plugin)
    if environment := getattr(plugin, "cluster_environment", None):
        kept.cluster_environment = copy.copy(environment)  # The new Trainer tells it of its own devices.
    setattr(earlier, role, kept)
    _users[id(kept)] = earlier


def note_use(accelerator: Any) -> None:
    """Once it has composed its plugins."""
    strategy = accelerator.training_type_plugin
    _users[id(strategy)] = _users[id(accelerator.precision_plugin)] = accelerator
    if (before := vars(strategy).pop("_as_given", None)) is not None:
        changed = {name: value for name, value in vars(strategy).items() if value is not before.get(name, _UNSET)}
        strategy._assigned_by_trainer = {name: (before.get(name, _UNSET), value) for name, value in changed.items()}
