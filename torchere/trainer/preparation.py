"""The steps of a run that come before the accelerator sets the module up."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchere.accelerators import Accelerator
from torchere.callbacks import Callback
from torchere.distributed import mesh
from torchere.distributed.reductions import all_alike
from torchere.hooks import DataHooks, overrides
from torchere.loggers import Logger
from torchere.strategies import TrainingTypePlugin

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


def prepare(trainer: Trainer, fn: str, setup_hooks: Callable[[str], None]) -> None:
    strategy, module, datamodule = trainer.strategy, trainer.lightning_module, trainer.datamodule
    trainer.accelerator.setup_device(strategy.root_device)
    if strategy.world_size > 1:
        _check_layout(strategy)
    for logger in trainer.loggers:
        if isinstance(logger, Logger):  # Those of the real Lightning start when they are first used.
            if fn == "fit" and trainer.run.call.ckpt_path is not None:
                logger.expect_state()
            logger.open(strategy)
    trainer.profiler.setup(fn, trainer.global_rank if trainer.world_size > 1 else None, trainer.log_dir)
    trainer.profiler.watch(module)
    for owner in (datamodule, module):
        if owner is not None and overrides(owner, "prepare_data", DataHooks):
            is_mine = trainer.local_rank == 0 if owner.prepare_data_per_node else trainer.is_global_zero
            strategy.wait_for(owner.prepare_data if is_mine else lambda: None)
    align_random_state(trainer.accelerator)
    if datamodule is not None:
        datamodule.setup(fn)
    setup_hooks(fn)
    if not strategy.is_configured(module):
        with trainer.precision_plugin.module_init_context():
            module.configure_model()
    if trainer.sync_batchnorm:
        nn.SyncBatchNorm.convert_sync_batchnorm(module, strategy.data_parallel_group)
    module.trainer = trainer  # Also for the submodules that were just built.


def _check_layout(strategy: TrainingTypePlugin) -> None:
    """The usual one, in which each rank has a batch of its own, needs no list of all ranks."""
    is_usual = (strategy.data_parallel_rank, strategy.data_parallel_size) == (strategy.global_rank, strategy.world_size)
    (unusual_ranks,) = strategy.reduce_numbers([not is_usual], "sum", "setting up")
    if unusual_ranks:
        layout = strategy.gather_objects(strategy.data_parallel_rank, "setting up")
        mesh.check_layout(type(strategy).__name__, strategy.data_parallel_size, layout)


def modules_of(callbacks: Iterable[Callback]) -> list[nn.Module]:
    """Those that the callbacks hold, torchmetrics objects for one."""
    held: list[Any] = []
    for value in (value for callback in callbacks for value in vars(callback).values()):
        held += value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return [item for item in held if isinstance(item, nn.Module)]


def align_random_state(accelerator: Accelerator) -> None:
    """Ranks that were seeded alike must draw alike in ``setup`` and after the run, whatever each has drawn.

    So must ranks that share a batch, however they were seeded.
    """
    strategy = accelerator.training_type_plugin
    if strategy.world_size == 1:
        return
    if all_alike(strategy, torch.initial_seed(), "aligning the random state"):
        accelerator.set_random_state(strategy.broadcast(accelerator.random_state()))
    elif strategy.data_parallel_size < strategy.world_size:
        states = strategy.gather_data_parallel(accelerator.random_state(), "sharing a random state")
        accelerator.set_random_state(states[strategy.data_parallel_rank])
