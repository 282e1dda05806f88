"""Properties that programs read off Lightning's Trainer, and that torchere's loops have no use for."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torchere.internals.lightning import ACCELERATOR_CONNECTOR, CHECKPOINT_CONNECTOR, LOGGER_CONNECTOR
from torchere.trainer.properties import TrainerProperties
from torchere.trainer.state import TRAIN, VALIDATE

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


def _view(name: str) -> Any:
    def get(trainer: Trainer) -> Any:
        from torchere.trainer import lightning_views

        return getattr(lightning_views, name)(trainer)

    return property(get)


class LightningProperties(TrainerProperties):
    limit_val_batches: float

    fit_loop = _view("fit_loop")
    predict_loop = _view("predict_loop")

    @property
    def enable_validation(self) -> bool:
        sources = self._run.call.sources if self._run else None
        return bool(sources and sources.has(VALIDATE) and VALIDATE not in sources.unused and self.limit_val_batches)

    @property
    def val_check_batch(self) -> float | None:
        """The batches between two validation runs, once ``fit`` has opened its loaders."""
        if self._run is None or self._run.loop is None or not self._run.loaders[TRAIN]:
            return None
        interval = self._run.loop.validation.interval() or 0
        rounds = interval * self.rounds_per_update if self.batches_per_update else interval
        return rounds or self._run.loaders.train.length or math.inf

    @property
    def received_sigterm(self) -> bool:
        return self._run is not None and self._run.preemption.must_exit

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        """For a ``DistributedSampler`` of your own."""
        if self.strategy.cluster_environment is None:
            return None
        return {"num_replicas": self.strategy.data_parallel_size, "rank": self.strategy.data_parallel_rank}


setattr(LightningProperties, ACCELERATOR_CONNECTOR, _view("accelerator_connector"))
setattr(LightningProperties, CHECKPOINT_CONNECTOR, _view("checkpoint_connector"))
setattr(LightningProperties, LOGGER_CONNECTOR, _view("logger_connector"))
