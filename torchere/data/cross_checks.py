"""Comparing the ranks' data, to catch the mistakes that would otherwise train silently wrong."""

import zlib
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from torchere.batches.nesting import leaves
from torchere.data.ranks import Ranks, gather_unless_alike
from torchere.errors import ConfigurationError, warn
from torchere.internals.tensors import stored_values

_SAMPLE = 256  # Indices looked at in each subset.


def check_same_lengths(samples: Sequence[int | None], batches: Sequence[int | None], name: str) -> None:
    """The indices that rank 0 hands out must exist on every rank."""
    if len(set(samples)) > 1 or len(set(batches)) > 1:
        raise ConfigurationError(
            f"The {name} differs between ranks: they have {list(samples)} samples in {list(batches)} batches. "
            "Give all ranks the same loader, or pass Trainer(use_distributed_sampler=False) if each has "
            "a share of its own."
        )


def warn_if_subsets_differ(dataset: Any, name: str, ranks: Ranks) -> bool:
    """Returns whether they do."""
    splits = gather_unless_alike(_checksum(_subset_indices(dataset)), ranks, "comparing datasets")
    if len(set(splits)) > 1 and ranks.is_global_zero:
        warn(
            f"The {name} holds a different subset of its dataset on each rank, so one rank may train on "
            "another's held-out samples. Call seed_everything() before random_split; or, if each rank "
            "has a share of its own, pass Trainer(use_distributed_sampler=False)."
        )
    return len(set(splits)) > 1


def _subset_indices(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [[int(index) for index in dataset.indices[:_SAMPLE]], _subset_indices(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [_subset_indices(part) for part in dataset.datasets]
    return []


def warn_if_same_batch(batch: Any, name: str, ranks: Ranks) -> None:
    """A loader that is not sharded must give each rank different data."""
    contents = contents_of(batch)
    checksums = ranks.gather_data_parallel(_checksum(contents), "comparing first batches")
    if contents and len(set(checksums)) == 1 and ranks.is_global_zero:
        warn(
            f"The {name} gave all {ranks.data_parallel_size} ranks the same first batch, so they repeat each other's "
            "work. It is read as it is: make it yield each rank's share, by trainer.global_rank and "
            "trainer.world_size."
        )


def checksum_of(batch: Any) -> int:
    return _checksum(contents_of(batch))


def contents_of(batch: Any) -> list[Any]:
    kinds = (Tensor, numpy.ndarray, str, Number)
    return [_summary(leaf) for _, leaf in leaves(batch) if isinstance(leaf, kinds)]


def _summary(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if leaf.is_meta or leaf.is_nested or leaf.is_quantized or not (leaf.is_sparse or leaf.layout is torch.strided):
            return None
        values = stored_values(leaf)
        leaf = torch.empty(values.numel(), dtype=leaf.dtype, device="cpu").copy_(values.detach().flatten())
        leaf = leaf.view(torch.uint8).numpy()
    if isinstance(leaf, numpy.ndarray):
        return None if leaf.dtype.hasobject else zlib.crc32(leaf.tobytes())
    return leaf


def _checksum(values: Any) -> int:
    return zlib.crc32(ascii(values).encode())
