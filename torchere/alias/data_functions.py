"""The functions of Lightning's ``utilities.data``."""

import os
from typing import Any

from torch.utils.data import IterableDataset

from torchere import argument_checks as check
from torchere.batches.nesting import tensors_in
from torchere.data.loaders import length_of
from torchere.errors import ConfigurationError, warn
from torchere.strategies import TrainingTypePlugin


def sized_len(dataloader: object) -> int | None:
    return length_of(dataloader)


def has_len(dataloader: object) -> bool:
    return length_of(dataloader) is not None


def has_iterable_dataset(dataloader: object) -> bool:
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def suggested_max_num_workers(local_world_size: int) -> int:
    """Each rank's part of the node's cores, less one for the rank itself."""
    ranks = check.whole_number(None, "local_world_size", local_world_size, least=1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks - 1)


def has_len_all_ranks(
    dataloader: object, strategy: TrainingTypePlugin, allow_zero_length_dataloader_with_multiple_devices: bool = False
) -> bool:
    """All ranks call this together. A rank whose loader is empty is no error here, so the last argument is unused."""
    return strategy.reduce_boolean_decision(has_len(dataloader), all=True)


def extract_batch_size(batch: Any) -> int:
    """The length of the batch's first tensor."""
    sizes = [len(tensor) if tensor.ndim else 1 for tensor in tensors_in(batch)]
    if not sizes:
        raise ConfigurationError("This batch has no tensor to tell its size. Pass it: self.log(..., batch_size=...).")
    if len(set(sizes)) > 1:
        warn(
            f"The tensors of this batch differ in length, so its size is taken to be the first one's, {sizes[0]}. "
            "If that is wrong, pass it: self.log(..., batch_size=...)."
        )
    return sizes[0]
