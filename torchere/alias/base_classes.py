"""Classes that libraries subclass, where Lightning's differ from torchere's of the same name."""

from typing import Any

from torchere import plugins
from torchere.plugins.io.base import Location
from torchere.unsupported import refuse


class PossibleUserWarning(UserWarning):
    """Programs name this category in their filters."""


class TorchCheckpointIO(plugins.TorchCheckpointIO):
    """Lightning's ``load_checkpoint`` has ``map_location`` in second place."""

    def load_checkpoint(  # type: ignore[override]
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        # Lightning's default is a function that leaves everything on the CPU, and subclasses pass such a one on.
        if not (map_location is None or callable(map_location) or str(map_location) == "cpu"):
            refuse("map_location in load_checkpoint", "Leave it out, and move the tensors afterwards.")
        return super().load_checkpoint(path, weights_only)
