"""Checking the Trainer's arguments and the module, before any work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torchere import argument_checks, profilers
from torchere.callbacks import Callback, ModelCheckpoint, ModelSummary, ProgressBar
from torchere.callbacks.model_checkpoint import DefaultCheckpoint
from torchere.callbacks.overrides import warn_of_uncalled_methods
from torchere.configs import to_builtin
from torchere.errors import ConfigurationError, warn
from torchere.hooks import overrides
from torchere.internals.compiler import compiler_of, uncompiled
from torchere.loggers import CSVLogger, Logger, TensorBoardLogger
from torchere.module import Module
from torchere.profilers import Profiler
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.loops.compiling import Compiler
from torchere.trainer.state import PREDICT, TRAIN, VALIDATE
from torchere.unsupported import refuse, refuse_hooks

if TYPE_CHECKING:
    from torchere.trainer.call import Call
    from torchere.trainer.trainer import Trainer


def count(name: str, value: Any, least: int, default: int | None = None) -> Any:
    """A whole number, or ``default`` for None. ``1e5`` will do."""
    return default if value is None else argument_checks.whole_number(None, name, value, least)


def batches(name: str, value: Any, may_be_zero: bool = True) -> float:
    """An int counts batches, and a float up to 1.0 is a fraction of them."""
    if value is None:
        return 1.0
    if isinstance(value, (timedelta, Mapping)) or ":" in str(value):
        refuse(f"a time as {name}", "Give a number of batches, or a fraction of an epoch.")
    if isinstance(value, float) and 0 <= value <= 1 and (value or may_be_zero):
        return float(value)
    if isinstance(value, bool) or not hasattr(value, "__float__") or float(value) % 1 != 0 or value < (not may_be_zero):
        raise ConfigurationError(f"{name}={value!r}: give a number of batches, or a fraction up to 1.0.")
    return int(value)


def choice(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    return argument_checks.choice(None, name, value, allowed)


def check_barebones(given: dict[str, Any]) -> None:
    costly = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "log_every_n_steps")
    for name in filter(given.get, (*costly, "num_sanity_val_steps", "fast_dev_run", "detect_anomaly", "profiler")):
        raise ConfigurationError(f"barebones=True turns off all that costs time, {name} too. Drop one of the two.")


def _as_list(given: Any) -> list[Any]:
    given = to_builtin(given)
    return list(given) if isinstance(given, (list, tuple)) else [given]


def loggers(given: Any, root: str) -> list[Logger]:
    if given in (None, True):
        return [TensorBoardLogger(root) if TensorBoardLogger.is_available() else CSVLogger(root)]
    chosen = [] if given is False else _as_list(given)
    for logger in chosen:
        if not isinstance(logger, Logger):
            raise ConfigurationError(f"logger={logger!r}: pass an instance of torchere.loggers.Logger, or False.")
    return chosen


def profiler(given: Any) -> Profiler:
    if isinstance(given, Profiler):
        return given
    if given == "advanced":
        refuse('profiler="advanced"', 'Use "simple" or "pytorch", or run the script with python -m cProfile.')
    if not given:
        return Profiler()
    classes: dict[str | None, type[Profiler]] = {
        "simple": profilers.SimpleProfiler,
        "pytorch": profilers.PyTorchProfiler,
    }
    return classes[choice("profiler", given, (None, *classes))]()


def callbacks(given: Any, checkpointing: bool, progress_bar: bool, model_summary: bool) -> list[Callback]:
    """The user's, with the built-in ones that they do not replace."""
    chosen = [] if given is None else _as_list(given)
    built_in = (
        (ProgressBar, "enable_progress_bar", progress_bar),
        (ModelSummary, "enable_model_summary", model_summary),
        (ModelCheckpoint, "enable_checkpointing", checkpointing),
    )
    for cls, switch, enabled in built_in:
        is_given = any(isinstance(callback, cls) for callback in chosen)
        if is_given and not enabled and cls is not ModelSummary:
            raise ConfigurationError(f"{switch}=False, but callbacks holds a {cls.__name__}. Drop one of the two.")
        chosen += [DefaultCheckpoint() if cls is ModelCheckpoint else cls()] if enabled and not is_given else []
    return in_order(chosen)


def in_order(chosen: list[Any]) -> list[Callback]:
    """Checkpoints come last, so that they hold what the other callbacks have just done."""
    for callback in chosen:
        if not isinstance(callback, Callback):
            raise ConfigurationError(f"callbacks holds {callback!r}. Pass instances of torchere.Callback.")
    keys = Counter(callback.state_key for callback in chosen if overrides(callback, "state_dict", Callback))
    for key in (key for key, times in keys.items() if times > 1):
        raise ConfigurationError(
            f"Two callbacks would save their state under {key}. Drop one, or give each its own state_key."
        )
    return sorted(chosen, key=lambda callback: isinstance(callback, ModelCheckpoint))


def check_module(model: Any) -> tuple[Module, Compiler | None]:
    """The module, and how it was compiled if ``model`` is what ``torch.compile`` returned for it."""
    module = uncompiled(model)
    if not isinstance(module, Module):
        raise ConfigurationError(
            f"The Trainer was given a {type(module).__name__} as its model. Subclass torchere.Module."
        )
    return module, compiler_of(model)


def check_call(trainer: Trainer, call: Call) -> None:
    module, stage, sources = call.module, call.stage, call.sources
    name = type(module).__name__
    trainer.strategy.check_module(module)
    needed = [stage.step, "configure_optimizers"] if stage == TRAIN else [stage.step]
    for method in needed:
        if not overrides(module, method, Module) and not (stage == PREDICT and overrides(module, "forward", Module)):
            signature = "self" if method == "configure_optimizers" else "self, batch, batch_idx"
            raise ConfigurationError(f"{call.fn} needs {method}, which {name} lacks. Define {method}({signature}).")
    if not sources.has(stage):
        raise ConfigurationError(
            f"{call.fn} has no data. Pass it a loader or a datamodule, or define {stage.short}_dataloader on {name}."
        )
    for owner in (module, *trainer.callbacks):
        refuse_hooks(owner)
    subclassed = {"Trainer": trainer, "LightningModule": module, "Strategy": trainer.strategy}
    for base, instance in (subclassed | {"Precision": trainer.precision_plugin}).items():
        warn_of_uncalled_methods(instance, base)
    if call.compiler:
        check_compile(trainer.strategy)
    if stage == TRAIN:
        _check_fit(trainer, call)


def _check_fit(trainer: Trainer, call: Call) -> None:
    if call.sources.has(VALIDATE) and not overrides(call.module, VALIDATE.step, Module):
        call.sources.unused.add(VALIDATE)
        if trainer.limit_val_batches and trainer.is_global_zero:
            warn("There is a validation loader but no validation_step, so validation is skipped.")
    if call.module.automatic_optimization:
        return
    if not trainer.strategy.supports_manual_optimization:
        raise ConfigurationError(
            f"strategy={trainer.strategy.strategy_name!r} cannot run a module with automatic_optimization = False. "
            'Use strategy="ddp".'
        )
    if trainer.gradient_clip_val or trainer.accumulate_grad_batches != 1:
        raise ConfigurationError(
            "With automatic_optimization = False, the Trainer can neither clip nor accumulate gradients. Leave out "
            "gradient_clip_val and accumulate_grad_batches; call self.clip_gradients(), and step when you choose."
        )


def check_compile(strategy: TrainingTypePlugin) -> None:
    if not strategy.supports_compile:
        raise ConfigurationError(
            f"strategy={strategy.strategy_name!r} cannot run steps under torch.compile. Leave that out, "
            'or use strategy="ddp".'
        )
