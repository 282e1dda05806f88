"""Where logged values are written."""

from typing import TYPE_CHECKING

from torchere import unsupported
from torchere.lazy import on_first_use
from torchere.loggers.base import Logger
from torchere.loggers.csv_logs import CSVLogger
from torchere.loggers.tensorboard import TensorBoardLogger

if TYPE_CHECKING:
    from torchere.loggers.mlflow import MLFlowLogger
    from torchere.loggers.wandb import WandbLogger
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {"MLFlowLogger": "mlflow", "WandbLogger": "wandb"},
        unsupported.explaining(unsupported.LOGGERS, __name__),
    )

__all__ = ["CSVLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]
