"""What checkpoint storage does."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from os import PathLike
from typing import Any

Location = str | PathLike[str]
"""A local path, or a URL that fsspec knows."""


class CheckpointIO(ABC):
    """Stores checkpoints. Rank 0 alone saves and removes; every rank loads."""

    @abstractmethod
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Write the checkpoint. If this fails, what was at ``path`` must still be there."""

    @abstractmethod
    def load_checkpoint(self, path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        """Read a checkpoint onto the CPU. Only ``weights_only=False`` allows code in it to run."""

    @abstractmethod
    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint, if it is there."""

    def teardown(self) -> None:
        """Finish whatever is still being written. The plugin may be used again afterwards."""

    def _report_failure_to(self, listener: Callable[[], None]) -> bool:
        """Have ``listener`` called if the latest write turns out to have failed. False if writes never end late."""
        return False


def load_through(plugin: CheckpointIO, path: Location, weights_only: bool | None) -> dict[str, Any]:
    """A plugin that was written for Lightning has ``map_location`` where torchere's have ``weights_only``."""
    parameters = inspect.signature(plugin.load_checkpoint).parameters
    if "weights_only" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return plugin.load_checkpoint(path, weights_only=weights_only)
    return plugin.load_checkpoint(path) if "map_location" in parameters else plugin.load_checkpoint(path, weights_only)
