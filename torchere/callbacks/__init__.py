"""Code that runs at moments of a run."""

from typing import TYPE_CHECKING

from torchere import unsupported
from torchere.callbacks.base import Callback
from torchere.callbacks.early_stopping import EarlyStopping
from torchere.callbacks.model_checkpoint import ModelCheckpoint
from torchere.callbacks.model_summary import ModelSummary
from torchere.callbacks.prediction_writer import BasePredictionWriter
from torchere.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from torchere.callbacks.timer import Timer
from torchere.lazy import on_first_use

if TYPE_CHECKING:
    from torchere.callbacks.learning_rate import LearningRateMonitor
    from torchere.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "LearningRateMonitor": "learning_rate",
            "EMAWeightAveraging": "weight_averaging",
            "WeightAveraging": "weight_averaging",
        },
        otherwise=unsupported.explaining(unsupported.CALLBACKS, __name__),
    )

RichModelSummary = ModelSummary

__all__ = [
    "BasePredictionWriter",
    "Callback",
    "EMAWeightAveraging",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "Timer",
    "WeightAveraging",
]
