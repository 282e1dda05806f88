"""A command line for a training program, on jsonargparse. ``main`` is the ``torchere`` command."""

from typing import TYPE_CHECKING

from torchere.command import main
from torchere.lazy import on_first_use

if TYPE_CHECKING:
    from torchere.cli.hyperparameters import instantiate_module
    from torchere.cli.lightning_cli import ArgsType, LightningCLI
    from torchere.cli.optimizers import (
        LRSchedulerCallable,
        LRSchedulerType,
        LRSchedulerTypeTuple,
        LRSchedulerTypeUnion,
        OptimizerCallable,
        ReduceLROnPlateau,
        instantiate_class,
    )
    from torchere.cli.parser import LightningArgumentParser
    from torchere.cli.save_config import SaveConfigCallback
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "ArgsType": "lightning_cli",
            "LRSchedulerCallable": "optimizers",
            "LRSchedulerType": "optimizers",
            "LRSchedulerTypeTuple": "optimizers",
            "LRSchedulerTypeUnion": "optimizers",
            "LightningArgumentParser": "parser",
            "LightningCLI": "lightning_cli",
            "OptimizerCallable": "optimizers",
            "ReduceLROnPlateau": "optimizers",
            "SaveConfigCallback": "save_config",
            "instantiate_class": "optimizers",
            "instantiate_module": "hyperparameters",
        },
    )

__all__ = [
    "ArgsType",
    "LRSchedulerCallable",
    "LRSchedulerType",
    "LRSchedulerTypeTuple",
    "LRSchedulerTypeUnion",
    "LightningArgumentParser",
    "LightningCLI",
    "OptimizerCallable",
    "ReduceLROnPlateau",
    "SaveConfigCallback",
    "instantiate_class",
    "instantiate_module",
    "main",
]
