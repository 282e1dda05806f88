"""Optimizers that evaluate the loss inside their step, as LBFGS and sharpness-aware minimisation do."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.errors import ConfigurationError, add_note


def needs_closure(optimizer: Optimizer) -> bool:
    """LBFGS shows it in the signature of ``step``. Any other optimizer can set ``requires_closure = True``."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return bool(getattr(optimizer, "requires_closure", closure is not None and closure.default is closure.empty))


def explain_missing_closure(error: Exception, optimizer: Optimizer) -> None:
    """For an error from a step that was given no closure."""
    name = type(optimizer).__name__
    is_torchs = getattr(torch.optim, name, None) is type(optimizer)
    if not is_torchs and not isinstance(error, ConfigurationError):
        add_note(error, f"{name}.step was given no closure. If it needs one, set requires_closure = True on it.")


def check_closure(accelerator: Accelerator, optimizer: Any) -> None:
    """Raise unless the plugins allow further forward and backward passes within one step."""
    name, precision, strategy = type(optimizer).__name__, accelerator.precision_plugin, accelerator.training_type_plugin
    if precision.scales_loss:
        raise ConfigurationError(
            f"{name} evaluates a closure inside its step, which the loss scaling of precision={precision.precision!r} "
            'cannot follow. Use precision="bf16-mixed" or "32-true".'
        )
    if not strategy.supports_closures and not needs_closure(optimizer):
        raise ConfigurationError(
            f"strategy={strategy.strategy_name!r} cannot run a closure within {name}.step. Call the closure first, and "
            'then step without it, or use strategy="ddp".'
        )
    if not strategy.supports_closures:
        raise ConfigurationError(
            f"{name} works on all parameters at once, but strategy={strategy.strategy_name!r} shares them "
            'out. Use strategy="ddp".'
        )
