"""Batches: loading ahead, moving, splitting and dealing them."""

from torchere.data.combined import CombinedLoader
from torchere.data.fetcher import DataFetcher
from torchere.data.nesting import map_tensors, move_to_device

__all__ = ["CombinedLoader", "DataFetcher", "map_tensors", "move_to_device"]
