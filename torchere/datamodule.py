"""The data of a project, in one object."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import torch

from torchere.checkpoint_format import check_format
from torchere.hooks import DataHooks
from torchere.hyperparameters import HyperparametersMixin, construct
from torchere.plugins.io import TorchCheckpointIO, mapped
from torchere.plugins.io.base import Location

if TYPE_CHECKING:
    from torchere.trainer import Trainer

D = TypeVar("D", bound="DataModule")


class DataModule(DataHooks, HyperparametersMixin):
    """Prepares data and makes loaders. Override the hooks that you need."""

    trainer: Trainer | None = None

    def state_dict(self) -> dict[str, Any]:
        """State to keep in checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def on_exception(self, exception: BaseException) -> None: ...

    @classmethod
    def load_from_checkpoint(
        cls: type[D], checkpoint_path: Location, weights_only: bool | None = None, **kwargs: Any
    ) -> D:
        """Build it from a checkpoint's hyperparameters and state. ``kwargs`` replace or add to the former."""
        if kwargs.get("map_location", "") in (None, "cpu", torch.device("cpu")):  # Lightning's argument.
            del kwargs["map_location"]
        checkpoint = mapped.load_lazily(lambda: TorchCheckpointIO().load_checkpoint(checkpoint_path, weights_only))
        check_format(checkpoint, checkpoint_path)
        datamodule = construct(cls, checkpoint, kwargs, prefix="datamodule_")
        if cls.__qualname__ in checkpoint:
            datamodule.load_state_dict(checkpoint[cls.__qualname__])
        return datamodule

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trainer"}
