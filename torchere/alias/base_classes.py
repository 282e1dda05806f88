"""Classes that libraries subclass, where Lightning's differ from torchere's of the same name."""

from abc import ABCMeta
from typing import Any

from torchere import callbacks, plugins
from torchere.module import Module
from torchere.plugins.io.base import Location
from torchere.trainer import Trainer
from torchere.unsupported import refuse


class PossibleUserWarning(UserWarning):
    """Programs name this category in their filters."""


class _CountsAllBars(ABCMeta):
    """In Lightning every bar derives from ``ProgressBar``, and libraries look for a Trainer's bar by that.

    It is an ``ABCMeta`` so that a user's bar can derive from ``ABC`` too.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), callbacks.ProgressBar if cls is ProgressBar else cls)


class ProgressBar(callbacks.ProgressBar, metaclass=_CountsAllBars):
    """Draws nothing, since a subclass brings its own bar."""

    trainer: Trainer

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self.trainer = trainer
        super().setup(trainer, pl_module, stage)

    def _begin(self, *_: Any) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trainer"}

    @property
    def total_train_batches(self) -> float:
        return self.trainer.num_training_batches

    @property
    def total_val_batches(self) -> float:
        return sum(self.trainer.num_val_batches)

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)


class TorchCheckpointIO(plugins.TorchCheckpointIO):
    """Lightning's ``load_checkpoint`` has ``map_location`` in second place."""

    def load_checkpoint(  # type: ignore[override]
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        # Lightning's default is a function that leaves everything on the CPU, and subclasses pass such a one on.
        if not (map_location is None or callable(map_location) or str(map_location) == "cpu"):
            refuse("map_location in load_checkpoint", "Leave it out, and move the tensors afterwards.")
        return super().load_checkpoint(path, weights_only)
