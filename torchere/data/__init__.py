"""Loaders: sharing their batches among ranks, loading ahead, and returning to a saved position."""

from typing import TYPE_CHECKING

from torchere.batches.nesting import map_tensors, move_to_device
from torchere.data import stock_methods  # noqa: F401  It must see torch's classes before a program patches them.
from torchere.lazy import on_first_use

if TYPE_CHECKING:
    from torchere.data.combined import CombinedLoader
    from torchere.data.fetcher import DataFetcher
else:
    __getattr__, __dir__ = on_first_use(__name__, {"CombinedLoader": "combined", "DataFetcher": "fetcher"})

__all__ = ["CombinedLoader", "DataFetcher", "map_tensors", "move_to_device"]
