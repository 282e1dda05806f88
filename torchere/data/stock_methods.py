"""Noticing that a program has patched torch's dataset classes. It is imported with torchere, to see them unpatched."""

from typing import Any

from torch.utils.data import Subset, TensorDataset


def _loading_methods() -> tuple[Any, ...]:
    return TensorDataset.__getitem__, Subset.__getitem__, Subset.__getitems__


_ON_IMPORT = _loading_methods()


def are_unpatched() -> bool:
    return _loading_methods() == _ON_IMPORT
