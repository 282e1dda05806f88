"""Where and how checkpoints are stored."""

from torchere.plugins.io.async_io import AsyncCheckpointIO
from torchere.plugins.io.base import CheckpointIO
from torchere.plugins.io.torch_io import TorchCheckpointIO

__all__ = ["AsyncCheckpointIO", "CheckpointIO", "TorchCheckpointIO"]
