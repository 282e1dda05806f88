"""Where a program for Lightning relies on other behaviour than torchere's own. Each wraps one function of the core."""

import ast
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchere.alias import fsdp
from torchere.alias.attributes import note_accelerator
from torchere.callbacks import Callback, ProgressBar
from torchere.callbacks.foreign import of_kind
from torchere.errors import ConfigurationError, warn
from torchere.hyperparameters import HyperparametersMixin
from torchere.loggers.dummy import DummyLogger
from torchere.optimization import optimizers
from torchere.strategies import DDPStrategy, FSDPStrategy, SingleDeviceStrategy, TrainingTypePlugin
from torchere.trainer import Trainer, arguments
from torchere.trainer.call import Call
from torchere.trainer.logging.metrics import Metrics

Original = Callable[..., Any]


def wrap_the_core() -> None:
    _wrap(Trainer, "__init__", _build_trainer)
    _wrap(Trainer, "_call", _warn_of_best_checkpoint)
    _wrap(Trainer, "_launching", contextmanager(_exit_on_interrupt))
    _wrap(Metrics, "_counters_for", _no_epoch_beside_evaluation_steps)
    _wrap(optimizers, "parse", _allow_no_optimizer)
    _wrap(Trainer, "fit", _settle_max_epochs)
    _wrap(HyperparametersMixin, "save_hyperparameters", _warn_of_saved_modules)
    _wrap(FSDPStrategy, "__init__", lambda original, strategy, **given: original(strategy, **fsdp.translated(given)))
    for strategy in (SingleDeviceStrategy, DDPStrategy, FSDPStrategy):
        _wrap(strategy, "__init__", _pass_on_other_plugins)


def _wrap(owner: Any, name: str, wrapper: Original) -> None:
    """``wrapper`` gets the original function before the arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _build_trainer(original: Original, trainer: Trainer, **given: Any) -> None:
    given = _defaults_from_environment(inspect.signature(original)) | given
    original(trainer, **given)
    note_accelerator(trainer)
    if given.get("max_epochs") is None and not trainer.fast_dev_run:
        vars(trainer).update(max_epochs=None, default_max_epochs=trainer.max_epochs or -1)
    if len(of_kind(trainer.callbacks, ProgressBar)) > 1:
        raise ConfigurationError("callbacks holds two progress bars, which would draw over each other. Keep one.")
    if installed := _installed_callbacks():
        trainer.callbacks = arguments.in_order([*trainer.callbacks, *installed])
    if trainer.fast_dev_run and given.get("logger") is not False:  # So that self.logger.experiment works.
        trainer.loggers = [DummyLogger()]


def _settle_max_epochs(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Unless it was given, it is None before ``fit``, and a number from then on: -1 where there is another limit."""
    if trainer.max_epochs is None:
        trainer.max_epochs = -1 if trainer.max_steps >= 0 else vars(trainer).get("default_max_epochs", -1)
    original(trainer, *args, **kwargs)


def _warn_of_saved_modules(original: Original, owner: HyperparametersMixin, *args: Any, **kwargs: Any) -> None:
    """Under the alias checkpoints hold hyperparameters that are objects."""
    original(owner, *args, **kwargs | {"frame": kwargs.get("frame") or sys._getframe(2)})
    if names := [name for name, value in owner.hparams.items() if isinstance(value, nn.Module)]:
        warn(
            f"Checkpoints will pickle these modules as hyperparameters, beside their weights: {', '.join(names)}. "
            f"To leave them out, call save_hyperparameters(ignore={names})."
        )


def _defaults_from_environment(signature: inspect.Signature) -> dict[str, Any]:
    """``PL_TRAINER_MAX_STEPS=5`` is a default for ``max_steps``."""
    found: dict[str, Any] = {}
    for name in signature.parameters:
        if text := os.environ.get(f"PL_TRAINER_{name.upper()}"):
            found[name] = text
            with suppress(ValueError, SyntaxError):
                found[name] = ast.literal_eval(text)
    return found


def _installed_callbacks() -> list[Callback]:
    made = [factory.load()() for factory in _callback_factories()]
    return [callback for each in made for callback in (each if isinstance(each, (list, tuple)) else [each])]


@functools.cache
def _callback_factories() -> list[Any]:
    groups = ("lightning.pytorch.callbacks_factory", "pytorch_lightning.callbacks_factory")
    return [point for group in groups for point in entry_points(group=group)]


def _warn_of_best_checkpoint(original: Original, trainer: Trainer, stage: Any, model: Any, *rest: Any) -> Call:
    """torchere only prints a notice."""
    is_unasked = model is None and rest[2] is None and trainer._assigned_path is None
    call: Call = original(trainer, stage, model, *rest)
    if is_unasked and call.ckpt_path is not None and trainer.is_global_zero:
        warn(f'{call.fn}() was given no model, so it loads the best checkpoint. Pass ckpt_path="best", or the model.')
    return call


class Interrupted(KeyboardInterrupt, SystemExit):
    """Ctrl-C. Lightning turns it into an exit with code 1, and programs catch either."""

    def __init__(self) -> None:
        super().__init__()
        self.code = 1


def _exit_on_interrupt(original: Original, trainer: Trainer, call: Call) -> Iterator[Any]:
    try:
        with original(trainer, call) as launch:
            yield launch
    except KeyboardInterrupt as interrupt:
        raise Interrupted from interrupt


def _no_epoch_beside_evaluation_steps(original: Original, metrics: Metrics, is_step: bool) -> Any:
    return {} if is_step and metrics.epoch and not metrics.epoch.training else original(metrics, is_step)


class _NoOptimizer(Optimizer):
    def __init__(self) -> None:
        super().__init__([{"params": []}], {})

    def step(self, closure: Any = None) -> Any:
        return closure and closure()


def _allow_no_optimizer(original: Original, returned: Any, automatic: bool) -> Any:
    """Models that only collect statistics, such as a memory bank, are trained by ``fit`` too."""
    if returned is None and automatic:
        warn("configure_optimizers returned None, so fit runs the steps and updates no weight.")
        returned = _NoOptimizer()
    return original(returned, automatic)


def _pass_on_other_plugins(
    original: Original,
    strategy: TrainingTypePlugin,
    *args: Any,
    accelerator: Any = None,
    precision_plugin: Any = None,
    **kwargs: Any,
) -> None:
    """Lightning's strategies may be given an accelerator and a precision. Here they only hand them to the Trainer."""
    original(strategy, *args, **kwargs)
    strategy.given_plugins += [plugin for plugin in (accelerator, precision_plugin) if plugin is not None]
