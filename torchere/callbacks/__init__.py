"""Code that runs at moments of a run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchere.callbacks.base import Callback
from torchere.callbacks.checkpoint import Checkpoint
from torchere.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason
from torchere.callbacks.model_checkpoint import ModelCheckpoint
from torchere.callbacks.model_summary import ModelSummary
from torchere.callbacks.prediction_writer import BasePredictionWriter
from torchere.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from torchere.callbacks.timer import Timer
from torchere.lazy import on_first_use


def _from_tuner(name: str) -> Any:
    """Lightning has these two among its callbacks. They run a Trainer, so here they are on a higher floor."""
    if name not in ("BatchSizeFinder", "LearningRateFinder"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("torchere.tuner"), name)


if TYPE_CHECKING:
    from torchere.callbacks.accumulation_scheduler import GradientAccumulationScheduler
    from torchere.callbacks.device_stats import DeviceStatsMonitor
    from torchere.callbacks.finetuning import BackboneFinetuning, BaseFinetuning
    from torchere.callbacks.lambda_callback import LambdaCallback
    from torchere.callbacks.learning_rate import LearningRateMonitor
    from torchere.callbacks.on_exception import OnExceptionCheckpoint
    from torchere.callbacks.pruning import ModelPruning
    from torchere.callbacks.spike import SpikeDetection
    from torchere.callbacks.stochastic_weight_averaging import StochasticWeightAveraging
    from torchere.callbacks.throughput import ThroughputMonitor
    from torchere.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "BackboneFinetuning": "finetuning",
            "BaseFinetuning": "finetuning",
            "DeviceStatsMonitor": "device_stats",
            "GradientAccumulationScheduler": "accumulation_scheduler",
            "LambdaCallback": "lambda_callback",
            "ModelPruning": "pruning",
            "SpikeDetection": "spike",
            "StochasticWeightAveraging": "stochastic_weight_averaging",
            "ThroughputMonitor": "throughput",
            "OnExceptionCheckpoint": "on_exception",
            "LearningRateMonitor": "learning_rate",
            "EMAWeightAveraging": "weight_averaging",
            "WeightAveraging": "weight_averaging",
        },
        otherwise=_from_tuner,
    )

RichModelSummary = ModelSummary

__all__ = [
    "BackboneFinetuning",
    "BaseFinetuning",
    "BasePredictionWriter",
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EMAWeightAveraging",
    "EarlyStopping",
    "EarlyStoppingReason",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelPruning",
    "ModelSummary",
    "OnExceptionCheckpoint",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "SpikeDetection",
    "StochasticWeightAveraging",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "Timer",
    "WeightAveraging",
]
