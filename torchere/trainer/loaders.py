"""The loaders that a run has open, by stage."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchere.data.distributed_loader import DistributedLoader, distribute
from torchere.trainer.sources import Sources
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Loaders(dict[Stage, list[DistributedLoader]]):
    """A stage that has none, or has not been opened, has an empty list."""

    def __init__(self, trainer: Trainer, sources: Sources) -> None:
        super().__init__({stage: [] for stage in (TRAIN, VALIDATE, TEST, PREDICT)})
        self._trainer = trainer
        self.sources = sources
        self.after_transfer = sources.hook("on_after_batch_transfer")

    @property
    def train(self) -> DistributedLoader:
        return self[TRAIN][0]

    def open(self, *stages: Stage) -> None:
        """All ranks call this together."""
        for stage in stages:
            self.close(stage)
            given = self.sources.open(stage, self._trainer)
            self[stage] = [distribute(loader, settings, self._trainer.strategy) for loader, settings in given]

    def reload(self) -> None:
        """Ask the user's hooks for the loaders of ``fit`` again."""
        self.sources.forget()
        self.open(TRAIN, VALIDATE)

    def close(self, *stages: Stage) -> None:
        for stage in stages or self:
            for loader in self[stage]:
                loader.close()
