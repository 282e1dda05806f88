"""A PyTorch training framework that gives the same answer on any strategy."""

from typing import TYPE_CHECKING

from torchere.lazy import collector_paused, on_first_use

with collector_paused():
    from torchere import accelerators, callbacks, data, loggers, plugins, profilers, strategies
    from torchere.accelerators import Accelerator
    from torchere.callbacks import Callback
    from torchere.datamodule import DataModule
    from torchere.errors import CheckpointError, ConfigurationError, RankError
    from torchere.module import Module
    from torchere.plugins import PrecisionPlugin
    from torchere.rank_zero import rank_zero_only
    from torchere.registry import StrategyRegistry
    from torchere.seed import seed_everything
    from torchere.strategies import TrainingTypePlugin
    from torchere.trainer import Trainer
    from torchere.version import __version__

if TYPE_CHECKING:
    from torchere import utilities
    from torchere.alias import as_lightning
    from torchere.fabric import Fabric
else:
    __getattr__, __dir__ = on_first_use(__name__, {"as_lightning": "alias", "Fabric": "fabric"})

LightningModule = Module
LightningDataModule = DataModule

__all__ = [
    "Accelerator",
    "Callback",
    "CheckpointError",
    "ConfigurationError",
    "DataModule",
    "Fabric",
    "LightningDataModule",
    "LightningModule",
    "Module",
    "PrecisionPlugin",
    "RankError",
    "StrategyRegistry",
    "Trainer",
    "TrainingTypePlugin",
    "__version__",
    "accelerators",
    "as_lightning",
    "callbacks",
    "data",
    "loggers",
    "plugins",
    "profilers",
    "rank_zero_only",
    "seed_everything",
    "strategies",
    "utilities",
]
