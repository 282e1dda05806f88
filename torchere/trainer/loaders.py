"""The loaders that a run has open, by stage."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchere.data.distributed_loader import DistributedLoader
from torchere.data.distribution import distribute
from torchere.data.epoch_watch import EpochWatch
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
        self._opened: set[Stage] = set()
        self._listed: dict[Stage, list[Any]] = {}
        """The user's objects from which each stage's loaders were opened."""
        self._epoch_watch = EpochWatch()
        self.validation_request: dict[str, Any] | None = None
        """Where loaders are reloaded: the epoch, stage and random state in which ``val_dataloader`` was last asked."""
        self.awaits_validation = False
        """Whether ``val_dataloader`` is left unasked until the first epoch with validation."""

    @property
    def train(self) -> DistributedLoader:
        return self[TRAIN][0]

    def open(self, *stages: Stage) -> None:
        """All ranks call this together."""
        trainer = self._trainer
        for stage in stages:
            self.close(stage)
            watch = self._epoch_watch if stage == TRAIN and trainer.is_global_zero else None
            self[stage] = [
                distribute(
                    loader, replace(settings, is_first=stage not in self._opened, epoch_watch=watch), trainer.strategy
                )
                for loader, settings in self.sources.open(stage, trainer)
            ]
            self._listed[stage] = self.sources.listed(stage, trainer)
            self._opened |= {stage} if self[stage] else set()
            self._warn_if_replaced(stage)

    def refresh(self, stage: Stage) -> None:
        """Between passes, follow what hooks have changed: the limit, the list of loaders, and each loader's length.

        All ranks call this together. Only the training loader is sure to stay the same object.
        """
        listed = None if stage == TRAIN else self.sources.listed(stage, self._trainer)
        if listed is not None and list(map(id, listed)) != list(map(id, self._listed.get(stage, ()))):
            self.open(stage)
            return
        for loader in self[stage]:
            loader.refresh()
        self._warn_if_replaced(stage)

    def _warn_if_replaced(self, stage: Stage) -> None:
        trainer = self._trainer
        is_asked_again = trainer.reload_dataloaders_every_n_epochs and trainer.state.fn == "fit"
        if self[stage] and trainer.is_global_zero and not is_asked_again:
            self.sources.warn_if_replaced(stage, [each.loader for each in self[stage]])

    def reload(self, stage: Stage) -> None:
        """Ask the user's hook for the stage's loaders again. The training loader stays the object that the loop has."""
        held = self[TRAIN][:1]
        self.sources.forget(stage)
        self.open(stage)
        if stage == TRAIN and held and self[TRAIN]:
            held[0].become(self.train)
            self[TRAIN] = held

    def request_validation(self) -> None:
        """Ask for the validation loaders of ``fit``, and note what a resumed run needs to get the same."""
        trainer = self._trainer
        self.awaits_validation = False
        if trainer.reload_dataloaders_every_n_epochs:
            self.validation_request = {
                "epoch": trainer.current_epoch,
                "stage": trainer.state.stage,
                "random": trainer.accelerator.random_state(),
                "serves_validation": self._is_validation_epoch,
            }
        self.reload(VALIDATE)

    def reload_validation_if_due(self) -> None:
        """Before a validation run."""
        if self._validation_is_outdated:
            self._trainer.state.stage = VALIDATE.name
            self.request_validation()

    def request_missing_validation(self) -> None:
        """As an epoch begins. While there are no validation loaders, no validation run would ask for them."""
        if self._is_validation_epoch and self._validation_is_outdated:
            self.request_validation()

    @property
    def _is_validation_epoch(self) -> bool:
        return (self._trainer.current_epoch + 1) % (self._trainer.check_val_every_n_epoch or 1) == 0

    @property
    def _validation_is_outdated(self) -> bool:
        """The epochs count from the last request in an epoch that had validation."""
        trainer, latest = self._trainer, self.validation_request
        if trainer.state.fn != "fit" or not (every := trainer.reload_dataloaders_every_n_epochs):
            return False
        return not (latest and latest["serves_validation"]) or trainer.current_epoch - latest["epoch"] >= every

    def close(self, *stages: Stage) -> None:
        """Without ``stages``, the run is over."""
        for stage in stages or self:
            for loader in self[stage]:
                loader.close()
        if not stages and not self._trainer.interrupted:
            self._epoch_watch.warn_if_untold()
