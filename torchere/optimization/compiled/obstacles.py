"""What an update may consist of, for a graph to stand in for it. Each check returns what is in the way, or None."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.internals.optimizers import has_own_step, has_step_hooks
from torchere.optimization.compiled.optimizer import TRACEABLE
from torchere.plugins.precision import NativeMixedPrecisionPlugin, PrecisionPlugin
from torchere.strategies import TrainingTypePlugin

_OF_ACCELERATOR = ("run_step", "backward", "finish_gradients", "scale_gradients", "clip_gradients", "optimizer_step")
_OF_STRATEGY = (
    *("run_step", "zero_grad", "accumulate", "synchronize", "gradient_holder", "agree_on_overflow"),
    *("scale_gradients", "clip_grad_value", "clip_grad_norm", "optimizer_step"),
)
_OF_PRECISION = ("backward", "unscale", "main_params", "gradients", "optimizer_step", "update_scale")
_PLAIN_TENSORS = {Tensor, nn.Parameter}

NOT_PLAIN = "a parameter or its gradient is sharded, sparse or complex. Only dense real tensors are traced"


class NotOneGraph(Exception):
    """What tracing has found in the way. It is raised before anything has run."""


class StepChangesUpdate(NotOneGraph):
    """The step assigns to something that the update has read beforehand, such as the learning rate."""


class KeepsChanging(NotOneGraph):
    """Each call needs a new graph, so that compiling any part of the step would be in vain."""


def in_plugins(accelerator: Accelerator) -> str | None:
    """A graph does what the base classes' methods do, or those of native AMP. It cannot call an override."""
    strategy, precision = accelerator.training_type_plugin, accelerator.precision_plugin
    is_native = isinstance(precision, NativeMixedPrecisionPlugin)
    for plugin, base, names in (
        (accelerator, Accelerator, _OF_ACCELERATOR),
        (strategy, TrainingTypePlugin, _OF_STRATEGY),
        (precision, NativeMixedPrecisionPlugin if is_native else PrecisionPlugin, _OF_PRECISION),
    ):
        for name in names:
            if getattr(getattr(plugin, name), "__func__", None) is not getattr(base, name):
                return f"{type(plugin).__name__} has its own {name}. One graph needs a plugin that does not"
    scaler = getattr(precision, "scaler", None)
    if precision.scales_loss and not (is_native and _is_ordinary(scaler)):
        return f"{type(precision).__name__} scales the loss in its own way. Use an enabled torch.amp.GradScaler"
    return None


def _is_ordinary(scaler: object) -> bool:
    names = ("scale", "unscale_", "step")
    is_inherited = all(getattr(type(scaler), name, None) is getattr(GradScaler, name) for name in names)
    return isinstance(scaler, GradScaler) and is_inherited and scaler.is_enabled()


def in_optimizer(optimizer: Optimizer) -> str | None:
    """Asked before every step, because users' code may add a hook at any time."""
    kind = type(optimizer)
    if TRACEABLE.get(kind.__name__) is not kind:
        return f"the step of {kind.__name__} cannot be traced. That of torch's own {', '.join(TRACEABLE)} can"
    if has_step_hooks(optimizer):
        return f"{kind.__name__} has a hook around its step. Use on_train_batch_start or on_train_batch_end instead"
    if has_own_step(optimizer) or "zero_grad" in vars(optimizer):
        return f"a method of this {kind.__name__} has been replaced. Leave its step and zero_grad as they are"
    return None


def in_tensors(tensors: Iterable[Tensor | None], device: torch.device) -> str | None:
    """Of an optimizer's parameters, or its gradients."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TENSORS or tensor.layout is not torch.strided or tensor.is_complex():
            return NOT_PLAIN
        if tensor.device.type != device.type:
            return f"a parameter is on the {tensor.device.type}. Keep the whole model on {device}"
    return None
