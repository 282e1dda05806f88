"""Assignments to the Trainer's attributes during a run: each takes effect, or is refused at once.

The loops read most attributes whenever they need them. This file is for the others. docs/your_code.md lists all.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch

from torchere.errors import ConfigurationError
from torchere.optimization.update import check_clipping
from torchere.trainer import arguments
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_LIMITS = [f"limit_{stage.short}_batches" for stage in (TRAIN, VALIDATE, TEST, PREDICT)]

_FIXED_FOR_THE_RUN = {
    **dict.fromkeys(
        ("accelerator", "profiler", "compile_options", "fast_dev_run", "overfit_batches", "barebones"),
        "Pass it to a new Trainer.",
    ),
    "batches_per_update": "Pass it to a new Trainer.",
    **dict.fromkeys(("progress", "state", "metrics"), "It belongs to the loops."),
}
_FIXED_ONCE_BATCHES_FLOW = dict.fromkeys(
    ("use_distributed_sampler", "prefetch_batches", "dataloader_prefetch_factor", "sync_batchnorm"),
    "Pass it to the Trainer, or assign it in setup.",
)
_NOT_STORED = {
    **dict.fromkeys(
        ("max_time", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"),
        "It only chooses the callbacks. Change trainer.callbacks.",
    ),
    **dict.fromkeys(
        ("strategy", "precision", "devices", "num_nodes", "plugins", "compile", "amp_backend", "amp_level"),
        "Pass it to a new Trainer.",
    ),
    **dict.fromkeys(
        ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders", "datamodule"),
        "Change that object, or return another loader from its hook, with reload_dataloaders_every_n_epochs.",
    ),
    "lr_schedulers": "Assign trainer.lr_scheduler_configs.",
}


def checked(trainer: Trainer, name: str, value: Any) -> Any:
    """The value to store. Raises if the run under way would ignore it, or misread it."""
    refused = _FIXED_FOR_THE_RUN | _NOT_STORED | (_FIXED_ONCE_BATCHES_FLOW if trainer.state.stage else {})
    if name in refused and value != vars(trainer).get(name):
        raise ConfigurationError(f"trainer.{name} cannot be changed during {trainer.state.fn}. {refused[name]}")
    if name in _LIMITS:
        return arguments.batches(name, value)
    if name == "val_check_interval":
        return arguments.validation_interval(value)
    if name == "accumulate_grad_batches":
        value = arguments.count(name, value, 1, default=1)
        arguments.check_one_way_to_accumulate(trainer.batches_per_update, value)
    if name == "loss_weighting":
        return arguments.choice(name, value, ("samples", "equal"))
    if name == "gradient_clip_val":
        check_clipping(value, None)
    elif name == "gradient_clip_algorithm":
        check_clipping(None, value)
    return value


def apply(trainer: Trainer, name: str) -> None:
    """Pass a new value on to the part of the run that has a copy of it."""
    loop = trainer.run.loop
    if name == "callbacks":
        trainer.run.follow_callbacks()
    elif name in ("deterministic", "benchmark"):
        apply_to_torch(trainer)
    elif name == "detect_anomaly" and trainer.state.fn == "fit" and trainer.state.stage:
        torch.set_anomaly_enabled(bool(trainer.detect_anomaly))
    elif name == "loss_weighting" and loop:
        loop.optimization.follow_loss_weighting()
    elif name in ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches") and loop:
        loop.validation.is_outdated = True


def apply_to_torch(trainer: Trainer) -> None:
    """The settings that are torch's own, and hold for the whole process."""
    if trainer.deterministic is not None:
        torch.use_deterministic_algorithms(bool(trainer.deterministic), warn_only=trainer.deterministic == "warn")
    if trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if trainer.benchmark is not None or trainer.deterministic:
        torch.backends.cudnn.benchmark = bool(trainer.benchmark)
