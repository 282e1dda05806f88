"""Where and how checkpoints are stored."""

from typing import TYPE_CHECKING

from torchere.lazy import on_first_use
from torchere.plugins.io.base import CheckpointIO
from torchere.plugins.io.torch_io import TorchCheckpointIO

if TYPE_CHECKING:
    from torchere.plugins.io.async_io import AsyncCheckpointIO
else:
    __getattr__, __dir__ = on_first_use(__name__, {"AsyncCheckpointIO": "async_io"})

__all__ = ["AsyncCheckpointIO", "CheckpointIO", "TorchCheckpointIO"]
