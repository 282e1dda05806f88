"""Checking the Trainer's arguments and the module, before any work."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from torchere.callbacks import Callback, ModelCheckpoint, ModelSummary, ProgressBar
from torchere.errors import ConfigurationError, warn
from torchere.hooks import overrides
from torchere.loggers import CSVLogger, Logger
from torchere.module import Module
from torchere.trainer.state import PREDICT, TRAIN, VALIDATE

if TYPE_CHECKING:
    from torchere.trainer.run import Call
    from torchere.trainer.trainer import Trainer


def count(name: str, value: Any, least: int, default: int | None = None) -> Any:
    """A whole number, or ``default`` for None. ``1e5`` will do."""
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__float__") or float(value) % 1 != 0 or value < least:
        raise ConfigurationError(f"{name}={value!r}: give a whole number, {least} or more.")
    return int(value)


def batches(name: str, value: Any, may_be_zero: bool = True) -> float:
    """An int counts batches, and a float up to 1.0 is a fraction of them."""
    if value is None:
        return 1.0
    if isinstance(value, float) and 0 <= value <= 1 and (value or may_be_zero):
        return float(value)
    if isinstance(value, bool) or not hasattr(value, "__float__") or float(value) % 1 != 0 or value < (not may_be_zero):
        raise ConfigurationError(f"{name}={value!r}: give a number of batches, or a fraction up to 1.0.")
    return int(value)


def choice(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if value not in allowed:
        raise ConfigurationError(f"{name}={value!r}: choose from {', '.join(map(repr, allowed))}.")
    return value


def check_clipping(limit: Any, algorithm: str | None) -> None:
    if limit is not None and (isinstance(limit, str) or not limit >= 0):
        raise ConfigurationError(f"gradient_clip_val={limit!r}: give a positive number, or None for no clipping.")
    choice("gradient_clip_algorithm", algorithm, ("norm", "value", None))


def loggers(given: Any, root: str) -> list[Logger]:
    if given in (None, True):
        return [CSVLogger(root)]
    chosen = [] if given is False else list(given) if isinstance(given, (list, tuple)) else [given]
    for logger in chosen:
        if not isinstance(logger, Logger):
            raise ConfigurationError(f"logger={logger!r}: pass an instance of torchere.loggers.Logger, or False.")
    return chosen


def callbacks(given: Any, checkpointing: bool, progress_bar: bool, model_summary: bool) -> list[Callback]:
    """The user's, with the built-in ones that they do not replace."""
    chosen = [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]
    built_in = (
        (ProgressBar, "enable_progress_bar", progress_bar),
        (ModelSummary, "enable_model_summary", model_summary),
        (ModelCheckpoint, "enable_checkpointing", checkpointing),
    )
    for cls, switch, enabled in built_in:
        is_given = any(isinstance(callback, cls) for callback in chosen)
        if is_given and not enabled and cls is not ModelSummary:
            raise ConfigurationError(f"{switch}=False, but callbacks holds a {cls.__name__}. Drop one of the two.")
        chosen += [cls()] if enabled and not is_given else []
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


def check_module(module: Any) -> Module:
    if not isinstance(module, Module):
        fix = "Subclass torchere.Module."
        if hasattr(module, "_orig_mod"):
            fix = "Pass the module itself, and compile its parts: self.net = torch.compile(self.net)."
        raise ConfigurationError(f"The Trainer was given a {type(module).__name__} as its model. {fix}")
    return module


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
    for prefix in ("training", "validation", "test"):
        if hasattr(module, f"{prefix}_epoch_end"):
            raise ConfigurationError(
                f"{name}.{prefix}_epoch_end would never be called. Keep the outputs in a list, and use them in "
                f"on_{prefix.removesuffix('ing')}_epoch_end."
            )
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


def check_closure(trainer: Trainer, optimizer: Any) -> None:
    name = type(optimizer).__name__
    if trainer.precision_plugin.scales_loss:
        raise ConfigurationError(
            f"{name} evaluates a closure inside its step, which the loss scaling of precision={trainer.precision!r} "
            'cannot follow. Use precision="bf16-mixed" or "32-true".'
        )
    if not trainer.strategy.supports_closures:
        raise ConfigurationError(
            f"{name} works on all parameters at once, but strategy={trainer.strategy.strategy_name!r} shares them "
            'out. Use strategy="ddp".'
        )
