"""Loaders: sharing their batches among ranks, loading ahead, and returning to a saved position."""

from torchere.batches.nesting import map_tensors, move_to_device
from torchere.data.combined import CombinedLoader
from torchere.data.fetcher import DataFetcher

__all__ = ["CombinedLoader", "DataFetcher", "map_tensors", "move_to_device"]
