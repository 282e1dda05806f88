"""Where logged values go."""

from torchere.loggers.base import Logger
from torchere.loggers.csv_logs import CSVLogger

__all__ = ["CSVLogger", "Logger"]
