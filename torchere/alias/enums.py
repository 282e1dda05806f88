"""Lightning's names for states and choices. torchere holds plain strings, and each member equals one of those."""

from enum import Enum


class LightningEnum(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class TrainerFn(LightningEnum):
    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class RunningStage(LightningEnum):
    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"

    @property
    def evaluating(self) -> bool:
        return self.value in ("validate", "test", "sanity_check")

    @property
    def dataloader_prefix(self) -> str:
        return "val" if self.value in ("validate", "sanity_check") else str(self.value)


class TrainerStatus(LightningEnum):
    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"


class GradClipAlgorithmType(LightningEnum):
    VALUE = "value"
    NORM = "norm"

    @classmethod
    def supported_types(cls) -> list[str]:
        return [member.value for member in cls]

    @classmethod
    def supported_type(cls, val: str) -> bool:
        return val in cls.supported_types()


class WriteInterval(LightningEnum):
    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        return "batch" in self.value

    @property
    def on_epoch(self) -> bool:
        return "epoch" in self.value
