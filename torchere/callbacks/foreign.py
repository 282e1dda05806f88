"""Callbacks that derive from the real Lightning's classes. They are called as they are, with no wrapper."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from torchere.callbacks.base import Callback
from torchere.callbacks.checkpoint import Checkpoint
from torchere.callbacks.early_stopping import EarlyStopping
from torchere.hooks import overrides

C = TypeVar("C", bound=Callback)

_PACKAGES = ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks")


def _base_of(callback: object, kind: type[Callback]) -> type | None:
    """``kind``, or Lightning's class of that name, if the callback is one. Lightning is never imported for this."""
    if isinstance(callback, Callback):
        return kind if isinstance(callback, kind) else None
    theirs = (getattr(sys.modules[package], kind.__name__) for package in _PACKAGES if package in sys.modules)
    return next((cls for cls in theirs if isinstance(callback, cls)), None)


def is_a(callback: object, kind: type[Callback]) -> bool:
    return _base_of(callback, kind) is not None


def of_kind(callbacks: Iterable[Any], kind: type[C]) -> list[C]:
    return [callback for callback in callbacks if is_a(callback, kind)]


def has_hook(callback: object, name: str) -> bool:
    """Whether the callback overrides it."""
    return overrides(callback, name, _base_of(callback, Callback) or Callback)


def monitors_metrics(callback: object) -> bool:
    if isinstance(callback, Callback):
        return callback.monitors_metrics
    return is_a(callback, Checkpoint) or is_a(callback, EarlyStopping)
