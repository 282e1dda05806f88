"""Lightning's names for states and choices. torchere holds plain strings, and each member equals one of those."""

from enum import Enum


class _Named(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class TrainerFn(_Named):
    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class RunningStage(_Named):
    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class TrainerStatus(_Named):
    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"


class GradClipAlgorithmType(_Named):
    VALUE = "value"
    NORM = "norm"


class WriteInterval(_Named):
    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        return "batch" in self.value

    @property
    def on_epoch(self) -> bool:
        return "epoch" in self.value
