"""Callbacks, loggers and profilers that serve one model after another, as in cross-validation and sweeps.

Before a call that trains another model, the built-in ones start afresh. One of the user's own is named in a warning if
it still holds what the earlier model left. docs/reference.md has the rules.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torchere.callbacks import fingerprints
from torchere.callbacks.base import Callback
from torchere.callbacks.checkpoint_folders import chosen_folders
from torchere.callbacks.early_stopping import EarlyStopping
from torchere.callbacks.learning_rate import LearningRateMonitor
from torchere.callbacks.model_checkpoint import ModelCheckpoint
from torchere.callbacks.model_summary import ModelSummary
from torchere.callbacks.overrides import warn_of_uncalled_methods
from torchere.callbacks.progress import TQDMProgressBar
from torchere.callbacks.timer import Timer
from torchere.callbacks.weight_averaging import WeightAveraging
from torchere.errors import warn
from torchere.hooks import overrides
from torchere.loggers import Logger, TensorBoardLogger
from torchere.loggers.versioned import VersionedLogger
from torchere.module import Module
from torchere.plugins.io.base import Location

if TYPE_CHECKING:
    from torchere.trainer import Trainer

_WATCHED = "watched_callback_states"
"""Kept on the Trainer until training starts, so that it reaches spawned ranks."""
_WITH_STATE = (EarlyStopping, ModelCheckpoint, Timer)
_WITH_UNCALLED_METHODS = (
    *(EarlyStopping, LearningRateMonitor, ModelCheckpoint, ModelSummary, TQDMProgressBar, Timer, WeightAveraging),
    TensorBoardLogger,
)


class _Use:
    """One call of a Trainer. It keeps neither the Trainer nor the module alive."""

    def __init__(self, trainer: Trainer, module: Module, is_fit: bool, ckpt_path: Location | None) -> None:
        self.trainer, self.module = weakref.ref(trainer), weakref.ref(module)
        self.is_fit, self.ckpt_path = is_fit, None if ckpt_path is None else str(ckpt_path)
        self.kind = type(module)
        self.settings = _settings_of(module)
        self.storage = _storage_of(trainer)
        self.is_running = True
        self.weights: dict[str, str] | None = None
        """As the latest call on this module left them."""

    def continues(self, earlier: _Use) -> bool:
        """Whether this call goes on with the model of the earlier one."""
        module = self.module()
        if module is earlier.module() and (self.trainer() is earlier.trainer() or not (self.is_fit and earlier.is_fit)):
            return True
        if not self.is_fit:  # The module may have been loaded from one of the earlier one's checkpoints.
            shared = self.settings.keys() & earlier.settings.keys()
            return self.kind is earlier.kind and all(self.settings[name] == earlier.settings[name] for name in shared)
        if self.ckpt_path == "last":
            return self.storage is not None and self.storage == earlier.storage
        if self.ckpt_path is not None:  # The trials of a sweep may all start from one file.
            return self.ckpt_path == "best" or self.ckpt_path != earlier.ckpt_path
        # Folds may share one module, whose weights are reset in between.
        if module is None or module is not earlier.module() or earlier.weights is None:
            return False
        return fingerprints.of_weights(module) == earlier.weights


def _settings_of(module: Module) -> dict[str, Any]:
    return {name: value for name, value in module.hparams.items() if isinstance(value, (int, float, str))}


def _storage_of(trainer: Trainer) -> tuple[Any, ...] | None:
    """What decides where ``ckpt_path="last"`` looks. None if the Trainer saves nothing."""
    logger = trainer.logger
    place = (logger.save_dir, logger.name) if isinstance(logger, VersionedLogger) else id(logger)
    return (trainer.default_root_dir, place, *chosen_folders(trainer)) if trainer.checkpoint_callbacks else None


@dataclass
class _State:
    """Fingerprints of each entry of a user's callback's state."""

    fresh: dict[str, str]
    """As the first training began."""
    handed_over: dict[str, str] = field(default_factory=dict)
    """As the earlier model left it. Empty in the first training."""


@dataclass
class _History:
    use: _Use
    state: _State | None = None


_histories: dict[int, _History] = {}
"""By the ``id`` of a callback or logger. As an attribute, this would get into a state that is made from ``vars``."""


@contextmanager
def serving(trainer: Trainer, module: Module, fn: str, ckpt_path: Location | None) -> Iterator[None]:
    """Around each call of the Trainer, in the process that makes it, so before any rank is spawned."""
    use = _Use(trainer, module, fn == "fit", ckpt_path)
    # Objects of the real Lightning's classes go on as they would there.
    parts = [part for part in (*trainer.callbacks, *trainer.loggers) if isinstance(part, (Callback, Logger))]
    trainer.profiler._start_afresh(fn)
    vars(trainer)[_WATCHED] = []
    renewed = [type(part).__name__ for part in parts if _take_on(trainer, part, use)]
    if renewed:
        trainer.say(f"Starting afresh for another model: {', '.join(renewed)}.")
    try:
        yield
    finally:
        use.is_running = False
    use.settings = dict(use.settings.items() & _settings_of(module).items())  # Those that training has left alone.
    of_module = {h.use for part in parts if (h := _histories.get(id(part))) and h.use.module() is module}
    weights = fingerprints.of_weights(module) if any(each.is_fit for each in of_module) else None
    for each in of_module:
        each.weights = weights


def _take_on(trainer: Trainer, part: Callback | Logger, use: _Use) -> bool:
    """Returns whether the part has forgotten something that a user might expect it to know."""
    history = _histories.get(id(part))
    if history is None:
        history = _histories[id(part)] = _History(use)
        weakref.finalize(part, _histories.pop, id(part), None)
        for built_in in _WITH_UNCALLED_METHODS if trainer.is_global_zero else ():
            if isinstance(part, built_in):
                warn_of_uncalled_methods(part, built_in.__name__)
    earlier = history.use
    if earlier.is_running and earlier is not use:
        _warn_if_shared(trainer, part, use)
        return False
    is_new_model = earlier is not use and not use.continues(earlier)
    if isinstance(part, Logger):
        is_new_model &= use.is_fit or _can_move_on(part)
        history.use = use if use.is_fit or is_new_model else earlier
        return is_new_model and _renew_logger(trainer, part)
    if not use.is_fit:  # Evaluating changes no callback, and best_model_path is still wanted.
        return False
    history.use, is_new_model = use, is_new_model and earlier.is_fit
    if is_new_model:
        part._start_afresh()
    elif earlier.is_fit and use.trainer() is not earlier.trainer() and use.ckpt_path is None:
        _go_on_under_another_trainer(trainer, part)
    _watch_state(trainer, part, history, is_new_model)
    return is_new_model and isinstance(part, (EarlyStopping, ModelCheckpoint))


def _warn_if_shared(trainer: Trainer, part: Callback | Logger, use: _Use) -> None:
    """A hook runs a second Trainer, which must leave the first one's objects as they are."""
    if use.is_fit and isinstance(part, (*_WITH_STATE, WeightAveraging)) and trainer.is_global_zero:
        warn(f"Two running Trainers share one {type(part).__name__}, which will mix them up. Give each its own.")


def _go_on_under_another_trainer(trainer: Trainer, callback: Callback) -> None:
    """The same weights get another stage of training, whose scores may or may not compare with the earlier ones."""
    name = type(callback).__name__
    if isinstance(callback, Timer):
        callback._start_afresh()
    elif isinstance(callback, EarlyStopping) and callback._reason_to_stop():
        callback._start_afresh()
        trainer.say(f"{name} has ended this model's earlier training, so it starts afresh.")
    elif isinstance(callback, EarlyStopping) and callback._score is not None:
        trainer.say(f"{name} goes on from this model's earlier best, {callback.best_score:.4g}.")
    elif isinstance(callback, ModelCheckpoint) and callback.best_model_path:
        trainer.say(f"{name} goes on from this model's earlier checkpoint, {callback.best_model_path}.")


def _can_move_on(logger: Logger) -> bool:
    """Whether it chooses its own version, and so can take the next."""
    if not isinstance(logger, VersionedLogger):
        return False
    return not logger._has_given_version and not overrides(type(logger), "version", VersionedLogger)


def _renew_logger(trainer: Trainer, logger: Logger) -> bool:
    if isinstance(logger, VersionedLogger):
        logger._start_afresh()
    if _can_move_on(logger):
        return True
    if trainer.is_global_zero and logger.version is not None and logger._opened_as in (None, logger._place()):
        warn(
            f"This {type(logger).__name__} holds another model's logs under version {logger.version!r}, and this "
            "model's will be mixed with them. Make a new logger for each model."
        )
    return False


# A user's own callbacks


def _watch_state(trainer: Trainer, callback: Callback, history: _History, is_new_model: bool) -> None:
    is_first = history.state is None
    if not (is_first or is_new_model) or (state := _own_state(callback)) is None:
        return
    history.state = history.state or _State(state)
    history.state.handed_over = {} if is_first else state
    vars(trainer)[_WATCHED].append((callback, history.state))


def check_carried_state(trainer: Trainer) -> None:
    """Call once the first epoch's start hooks have run, which is a callback's last chance to reset itself."""
    for callback, state in vars(trainer).pop(_WATCHED, ()):
        now = None if trainer.ckpt_path else _own_state(callback)
        if now is not None and not state.handed_over:
            state.fresh = now
        elif now is not None and trainer.is_global_zero:
            carried = [key for key, value in now.items() if state.handed_over.get(key) == value != state.fresh.get(key)]
            if carried:
                warn(
                    f"{type(callback).__name__} still holds the state that another model's training left in it: "
                    f"{', '.join(carried)}. Make a new callback for each model, or reset it in on_fit_start."
                )


def _own_state(callback: Callback) -> dict[str, str] | None:
    """Less the entries of a built-in base class. None if there is no other state."""
    bases: list[Any] = [base for base in (Callback, *_WITH_STATE) if isinstance(callback, base)]
    if not all(overrides(callback, "state_dict", base) for base in bases):
        return None
    with suppress(Exception):  # Before training a state may not exist yet. If it is broken, saving will say so.
        built_in = {key for base in bases for key in base.state_dict(callback)}
        return {str(key): fingerprints.of_value(v) for key, v in callback.state_dict().items() if key not in built_in}
    return {}
