"""Code that runs at moments of a run."""

from typing import TYPE_CHECKING

from torchere import unsupported
from torchere.callbacks.base import Callback
from torchere.callbacks.checkpoint import Checkpoint
from torchere.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason
from torchere.callbacks.model_checkpoint import ModelCheckpoint
from torchere.callbacks.model_summary import ModelSummary
from torchere.callbacks.prediction_writer import BasePredictionWriter
from torchere.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from torchere.callbacks.timer import Timer
from torchere.lazy import on_first_use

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
        otherwise=unsupported.explaining(unsupported.CALLBACKS, __name__),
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
