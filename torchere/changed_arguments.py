"""Noticing that hyperparameters no longer say what an object was built with, so that a checkpoint would build another.

The hyperparameters are the user's own objects and not copies, so whatever changes those changes what is saved.
"""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from torchere.configs import is_config, to_builtin
from torchere.errors import warn
from torchere.plain_values import is_same

_latest: WeakValueDictionary[type, Any] = WeakValueDictionary()
"""The instance of each class that last saved its hyperparameters."""


def remember(owner: Any, hparams: Mapping[str, Any]) -> None:
    """Called as ``owner`` is built. A sweep may have changed the config of the previous instance to build this one."""
    previous = _latest.get(type(owner))
    if previous is not None and previous is not owner:
        for name, then in vars(previous).get("_hparams_as_built", {}).items():
            if name in hparams and previous.hparams.get(name) is hparams[name]:
                changed = _changed(name, then, _settings(hparams[name]))
                vars(previous).setdefault("_hparams_changed_for_another", []).extend(changed)
    _latest[type(owner)] = owner
    as_built = {name: _settings(value) for name, value in hparams.items()}
    vars(owner)["_hparams_as_built"] = {name: value for name, value in as_built.items() if type(value) is dict}


def _settings(value: Any) -> Any:
    """A copy of the numbers and strings in a nested config. None stands for everything else."""
    if is_config(value):
        value = to_builtin(value)
    elif isinstance(value, Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items()}
    items = value if isinstance(value, (list, tuple)) else [value]
    return copy.copy(value) if set(map(type, items)) <= {bool, int, float, str} else None


def _changed(path: str, then: Any, now: Any) -> list[str]:
    """Settings that were added or filled in since do not count."""
    if type(then) is dict and type(now) is dict:
        return [found for key in then if key in now for found in _changed(f"{path}.{key}", then[key], now[key])]
    return [] if then is None or is_same(then, now) else [f"{path} was {then!r} and is {now!r}"]


def warn_if_changed_for_another(owner: Any) -> None:
    if changed := vars(owner).pop("_hparams_changed_for_another", None):
        name = type(owner).__name__
        warn(
            f"This {name} shares its config with a later one, for which it was changed: {'; '.join(changed[:3])}. Its "
            f"hparams, logs and checkpoints have the new values. Give each {name} a copy.deepcopy() of the config."
        )


def warn_if_changed_by_constructor(cls: type, passed: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    """Takes what a checkpoint gave the constructor and what that kept, both as plain data.

    A constructor that changes an argument now did so before the checkpoint was saved, too.
    """
    if changed := [name for name in passed if name in kept and not is_same(passed[name], kept[name])]:
        warn(
            f"{cls.__name__}() changes its argument {', '.join(changed)}, and the checkpoint holds the changed value. "
            "So it has now been changed twice, which may make another model. Pass the original to "
            "load_from_checkpoint by keyword. In __init__, call save_hyperparameters() first, and change only copies."
        )
