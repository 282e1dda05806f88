"""Where logged values are written."""

from torchere import unsupported
from torchere.loggers.base import Logger
from torchere.loggers.csv_logs import CSVLogger
from torchere.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger"]

__getattr__ = unsupported.explaining(unsupported.LOGGERS, __name__)
