"""Keeping the ranks' copies of a module alike, while users' code changes it."""

from torchere.strategies.shared_state.buffers import SharedBuffers
from torchere.strategies.shared_state.parameters import SharedParameters

__all__ = ["SharedBuffers", "SharedParameters"]
