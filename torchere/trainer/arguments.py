"""Checking the Trainer's arguments and the module, before any work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torchere import argument_checks, profilers
from torchere.callbacks import Callback, Checkpoint, ModelSummary, ProgressBar
from torchere.callbacks.default_checkpoint import DefaultCheckpoint
from torchere.callbacks.foreign import has_hook, is_a, of_kind
from torchere.callbacks.overrides import warn_of_uncalled_methods
from torchere.callbacks.timer import checked_duration
from torchere.configs import to_builtin
from torchere.errors import ConfigurationError, WrongDefinition, WrongType, warn
from torchere.hooks import overrides
from torchere.internals.compiler import compiler_of, uncompiled
from torchere.loggers import CSVLogger, Logger, TensorBoardLogger
from torchere.module import Module
from torchere.profilers import Profiler
from torchere.strategies import TrainingTypePlugin, UpdateSettings
from torchere.trainer.loops.compiling import Compiler
from torchere.trainer.state import PREDICT, TRAIN, VALIDATE
from torchere.unsupported import refuse_hooks

if TYPE_CHECKING:
    from torchere.trainer.call import Call
    from torchere.trainer.trainer import Trainer


_OF_ANY_LOGGER = ("log_metrics", "log_hyperparams", "log_graph", "after_save_checkpoint", "save", "finalize")
"""What the real Lightning's loggers have too. An object with these methods will do, whatever its class."""


def count(name: str, value: Any, least: int, default: int | None = None) -> Any:
    """A whole number, or ``default`` for None. ``1e5`` will do."""
    return default if value is None else argument_checks.whole_number(None, name, value, least)


def batches(name: str, value: Any, may_be_zero: bool = True) -> float:
    """An int counts batches, and a float up to 1.0 is a fraction of them."""
    if value is None:
        return 1.0
    if isinstance(value, float) and 0 <= value <= 1 and (value or may_be_zero):
        return float(value)
    if isinstance(value, bool) or not hasattr(value, "__float__") or float(value) % 1 != 0 or value < (not may_be_zero):
        raise ConfigurationError(f"{name}={value!r}: give a number of batches, or a fraction up to 1.0.")
    return int(value)


def validation_interval(value: Any) -> float | timedelta:
    """Batches, a fraction of an epoch, or a time."""
    if not isinstance(value, (timedelta, Mapping, str)):
        return batches("val_check_interval", value, may_be_zero=False)
    return checked_duration(None, "val_check_interval", value) or timedelta(0)


def choice(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    return argument_checks.choice(None, name, value, allowed)


def check_one_way_to_accumulate(batches_per_update: int | None, accumulate_grad_batches: int) -> None:
    if batches_per_update is not None and accumulate_grad_batches != 1:
        raise ConfigurationError(
            f"batches_per_update={batches_per_update} and accumulate_grad_batches={accumulate_grad_batches} both set "
            "the size of an update: the first for all ranks together, the second for each. Drop one of the two."
        )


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
        if isinstance(logger, type) or not all(hasattr(logger, name) for name in _OF_ANY_LOGGER):
            raise ConfigurationError(f"logger={logger!r}: pass an instance of torchere.loggers.Logger, or False.")
    return chosen


def profiler(given: Any) -> Profiler:
    if isinstance(given, Profiler):
        return given
    if not given:
        return profilers.PassThroughProfiler()
    classes = {"simple": "SimpleProfiler", "advanced": "AdvancedProfiler", "pytorch": "PyTorchProfiler"}
    name = choice("profiler", given.lower() if isinstance(given, str) else given, (None, *classes))
    chosen: Profiler = getattr(profilers, classes[name])()
    return chosen


def callbacks(given: Any, checkpointing: bool, progress_bar: bool, model_summary: bool) -> list[Callback]:
    """The user's, with the built-in ones that they do not replace."""
    chosen = [] if given is None else _as_list(given)
    built_in = (
        (ProgressBar, "enable_progress_bar", progress_bar),
        (ModelSummary, "enable_model_summary", model_summary),
        (Checkpoint, "enable_checkpointing", checkpointing),
    )
    for cls, switch, enabled in built_in:
        own = of_kind(chosen, cls)
        if own and not enabled and cls is not ModelSummary:
            name = type(own[0]).__name__
            raise ConfigurationError(f"{switch}=False, but callbacks holds a {name}. Drop one of the two.")
        chosen += [DefaultCheckpoint() if cls is Checkpoint else cls()] if enabled and not own else []
    return in_order(chosen)


def in_order(chosen: list[Any]) -> list[Callback]:
    """Checkpoints come last, so that they hold what the other callbacks have just done."""
    for callback in chosen:
        if not is_a(callback, Callback):
            raise ConfigurationError(f"callbacks holds {callback!r}. Pass instances of torchere.Callback.")
    keys = Counter(callback.state_key for callback in chosen if has_hook(callback, "state_dict"))
    for key in (key for key, times in keys.items() if times > 1):
        raise WrongDefinition(
            f"Two callbacks would save their state under {key}. Drop one, or give each its own state_key."
        )
    return sorted(chosen, key=lambda callback: is_a(callback, Checkpoint))


def check_module(model: Any) -> tuple[Module, Compiler | None]:
    """The module, and how it was compiled if ``model`` is what ``torch.compile`` returned for it."""
    module = uncompiled(model)
    if not isinstance(module, Module):
        raise WrongType(
            f"The Trainer was given a {type(module).__name__} as its model. Subclass torchere.Module. If it is built "
            "on Lightning, start the program with `torchere run`."
        )
    return module, compiler_of(model)


def check_call(trainer: Trainer, call: Call) -> None:
    module, stage, sources = call.module, call.stage, call.sources
    name = type(module).__name__
    trainer.strategy.check_module(module)
    needed = [stage.step, "configure_optimizers"] if stage == TRAIN else [stage.step]
    for method in needed:
        uses_forward = stage == PREDICT and module.predict_step is not None and overrides(module, "forward", Module)
        if not overrides(module, method, Module) and not uses_forward:
            signature = "self" if method == "configure_optimizers" else "self, batch, batch_idx"
            raise ConfigurationError(f"{call.fn} needs {method}, which {name} lacks. Define {method}({signature}).")
    if not sources.has(stage):
        raise WrongType(
            f"{call.fn} has no data. Pass it a loader or a datamodule, or define {stage.short}_dataloader on {name}."
        )
    for owner in (module, *trainer.callbacks):
        refuse_hooks(owner)
    warn_of_uncalled_methods(trainer, "Trainer")
    warn_of_uncalled_methods(module, "LightningModule")
    warn_of_uncalled_methods(trainer.strategy, "Strategy", TrainingTypePlugin)
    warn_of_uncalled_methods(trainer.precision_plugin, "Precision")
    warn_of_uncalled_methods(trainer.accelerator, "Accelerator")
    if call.compiler:
        check_compile(trainer.strategy)
    if stage == TRAIN:
        _check_fit(trainer, call)


def _check_fit(trainer: Trainer, call: Call) -> None:
    if call.sources.has(VALIDATE) and not overrides(call.module, VALIDATE.step, Module):
        call.sources.unused.add(VALIDATE)
        if trainer.limit_val_batches and trainer.is_global_zero:
            warn("There is a validation loader but no validation_step, so validation is skipped.")
    if trainer.batches_per_update is not None:
        _check_batches_per_update(trainer)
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


def _check_batches_per_update(trainer: Trainer) -> None:
    """Either setting may have been assigned since the Trainer was built."""
    from torchere.callbacks import GradientAccumulationScheduler

    trainer.batches_per_update = count("batches_per_update", trainer.batches_per_update, 1)
    check_one_way_to_accumulate(trainer.batches_per_update, trainer.accumulate_grad_batches)
    for scheduler in of_kind(trainer.callbacks, GradientAccumulationScheduler):
        raise ConfigurationError(
            f"{type(scheduler).__name__} sets accumulate_grad_batches, which batches_per_update="
            f"{trainer.batches_per_update} excludes. Drop one of the two."
        )


def check_with_strategy(trainer: Trainer, batch_size: Any = None) -> None:
    rounds = trainer.rounds_per_update if trainer.batches_per_update else trainer.accumulate_grad_batches
    clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
    size = batch_size if isinstance(batch_size, int) else None
    trainer.strategy.check_settings(UpdateSettings(trainer.precision_plugin.precision, rounds, *clipping, size))


def check_compile(strategy: TrainingTypePlugin) -> None:
    if not strategy.supports_compile:
        raise ConfigurationError(
            f"strategy={strategy.strategy_name!r} cannot run steps under torch.compile. Leave that out, "
            'or use strategy="ddp".'
        )
