"""What the Trainer is doing, and how far training has come."""

from dataclasses import dataclass, field
from enum import IntEnum


@dataclass(frozen=True)
class Stage:
    """The names that Lightning's vocabulary has for one kind of pass over data."""

    name: str
    hook: str
    """As in ``on_validation_start``."""
    short: str
    """As in ``val_dataloader`` and ``limit_val_batches``."""
    step: str


TRAIN = Stage("train", "train", "train", "training_step")
VALIDATE = Stage("validate", "validation", "val", "validation_step")
TEST = Stage("test", "test", "test", "test_step")
PREDICT = Stage("predict", "predict", "predict", "predict_step")


@dataclass
class TrainerState:
    fn: str | None = None
    """``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``: the latest call."""
    stage: str | None = None
    """``"train"``, ``"sanity_check"``, ``"validate"``, ``"test"`` or ``"predict"``; None between runs."""
    status: str = "initializing"
    """Then ``"running"``, and ``"finished"`` or ``"interrupted"``."""

    @property
    def finished(self) -> bool:
        return self.status == "finished"


class Phase(IntEnum):
    """What comes next in the current epoch. Checkpoints hold these numbers."""

    START = 0
    BATCHES = 1
    VALIDATION = 2
    DECISIONS = 3
    """The module's ``on_train_epoch_end`` has been reached; plateau schedulers and monitors are still to act."""
    NEXT_EPOCH = 4


@dataclass
class Progress:
    """The counters of training, alike on all ranks."""

    epoch: int = 0
    phase: int = Phase.START
    rounds: int = 0
    """Finished in this epoch. A round is one batch on each rank."""
    total_rounds: int = 0
    updates: int = 0
    """Finished accumulation windows. Loggers count in these."""
    global_step: int = 0
    """Optimizer steps, skipped ones included. With one automatic optimizer it equals ``updates``."""
    validated_at: int = -1
    """``total_rounds`` at the latest validation run."""
    stepped_in_epoch: bool = False
    unit_weight: float = 0.0
    """The reference weight: that of a typical batch, which ranks measure their own against."""
    logged_rounds: dict[str, int] = field(default_factory=dict)
    """Rounds of evaluation so far, by stage and loader."""
    awaits_end_hooks: bool = False
    """Whether the run starts within an epoch that must get its last hooks, even if no step is left to take."""

    @property
    def epoch_is_complete(self) -> bool:
        return self.phase >= Phase.VALIDATION

    @property
    def epoch_is_over(self) -> bool:
        """Its hooks and plateau schedulers have acted too."""
        return self.phase == Phase.NEXT_EPOCH

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.phase, self.rounds = epoch, Phase.START, 0
        self.stepped_in_epoch = self.awaits_end_hooks = False

    def has_reached(self, epochs: int | None, steps: int | None) -> bool:
        return self.epoch >= (epochs or 0) and self.global_step >= (steps or 0)

    def count_logged_rounds(self, name: str, loader_index: int, rounds: int) -> int:
        """Evaluation counts each loader's steps for the loggers. Returns the first of the next ``rounds``."""
        key = f"{name}/{loader_index}" if loader_index else name
        first = self.logged_rounds.get(key, 0)
        self.logged_rounds[key] = first + rounds
        return first
