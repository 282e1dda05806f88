"""Code that runs at moments of a run."""

from torchere.callbacks.base import Callback
from torchere.callbacks.early_stopping import EarlyStopping
from torchere.callbacks.model_checkpoint import ModelCheckpoint
from torchere.callbacks.model_summary import ModelSummary
from torchere.callbacks.prediction_writer import BasePredictionWriter
from torchere.callbacks.progress import ProgressBar

__all__ = [
    "BasePredictionWriter",
    "Callback",
    "EarlyStopping",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
]
