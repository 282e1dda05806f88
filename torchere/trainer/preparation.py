"""The steps of a run that come before the accelerator sets the module up, and the logging of its settings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchere.accelerators import Accelerator
from torchere.callbacks import Callback
from torchere.errors import warn
from torchere.hooks import DataHooks, overrides
from torchere.hyperparameters import HyperparametersMixin, storable
from torchere.large_values import LARGE, size_of
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.run import Run

_MB = 2**20


def prepare(run: Run) -> None:
    trainer, fn = run.trainer, run.call.fn
    trainer.accelerator.setup_device(trainer.strategy.root_device)
    for logger in trainer.loggers:
        logger.open(trainer.strategy)
    trainer.profiler.setup(fn, trainer.global_rank if trainer.world_size > 1 else None, trainer.log_dir)
    for owner in (run.datamodule, run.module):
        if owner is not None and overrides(owner, "prepare_data", DataHooks):
            is_mine = trainer.local_rank == 0 if owner.prepare_data_per_node else trainer.is_global_zero
            trainer.strategy.wait_for(owner.prepare_data if is_mine else lambda: None)
    align_random_state(trainer.accelerator)
    if run.datamodule is not None:
        run.datamodule.setup(fn)
    run.hooks.setup(fn)
    run.module.configure_model()
    if trainer.sync_batchnorm:
        nn.SyncBatchNorm.convert_sync_batchnorm(run.module)
    run.module.trainer = trainer  # Also for the submodules that were just built.


def modules_of(callbacks: Iterable[Callback]) -> list[nn.Module]:
    """Those that the callbacks hold, torchmetrics objects for one."""
    held: list[Any] = []
    for value in (value for callback in callbacks for value in vars(callback).values()):
        held += value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return [item for item in held if isinstance(item, nn.Module)]


def align_random_state(accelerator: Accelerator) -> None:
    """Ranks that were seeded alike must draw alike in ``setup`` and after the run, whatever each has drawn."""
    strategy = accelerator.training_type_plugin
    if (
        strategy.world_size > 1
        and len(set(strategy.gather_objects(torch.initial_seed(), "aligning the random state"))) == 1
    ):
        accelerator.set_random_state(strategy.broadcast(accelerator.random_state()))


def log_hyperparameters(run: Run) -> None:
    trainer = run.trainer
    if not trainer.is_global_zero:
        return
    owners = [owner for owner in (run.datamodule, run.module) if owner is not None and owner.hparams]
    logged = {name: value for owner in owners if owner._log_hyperparams for name, value in owner.hparams.items()}
    for logger in trainer.loggers:
        if logged and trainer.enable_autolog_hparams:
            logger.log_hyperparams(logged)
        logger.log_graph(run.module)
    if run.call.stage == TRAIN:
        _warn_of_left_out(owners)
        _warn_of_large(owners)


def _warn_of_left_out(owners: Sequence[HyperparametersMixin]) -> None:
    for owner in owners:
        if left_out := storable(owner.hparams)[1]:
            warn(
                f"Checkpoints will leave out these hyperparameters of {type(owner).__name__}, which are not plain "
                f"data: {', '.join(left_out)}. Pass them to load_from_checkpoint. To silence this, call "
                f"save_hyperparameters(ignore={left_out})."
            )


def _warn_of_large(owners: Sequence[HyperparametersMixin]) -> None:
    """``save_hyperparameters()`` keeps every argument, and so may put the training data into each checkpoint."""
    total, fixes = 0, []
    for owner in owners:
        sizes = {name: size_of(value) for name, value in storable(owner.hparams)[0].items()}
        total += sum(sizes.values())
        if large := [name for name, size in sizes.items() if size >= LARGE]:
            fixes.append(f"save_hyperparameters(ignore={large}) in {type(owner).__name__}")
    if fixes and total >= _MB:
        warn(
            f"Every checkpoint will hold {total / _MB:.1f} MB of hyperparameters, which may be your data. To leave "
            f"the large ones out, call {' and '.join(fixes)}, and pass them to load_from_checkpoint by keyword."
        )
