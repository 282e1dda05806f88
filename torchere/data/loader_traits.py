"""What is known about a loader, which decides how its batches may be copied to a device.

A loader may run any code: fill one buffer again for each batch, draw random numbers, or call the model that is being
trained. So each shortcut lists the loaders that it is safe for, and all others go without it.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import data

from torchere.data.loaders import STOCK_SAMPLERS, is_indexed, samplers_of
from torchere.internals.data_loading import iterates_as_a_dataloader


@dataclass(frozen=True)
class LoaderTraits:
    """The defaults describe a loader of which nothing is known."""

    can_read_ahead: bool = False
    """Asking for a batch one step early changes nothing."""
    makes_new_tensors: bool = False
    """Nothing else holds the tensors of a batch, so nothing can overwrite them."""
    pinned_tensors_are_ready: bool = False
    """No queued kernel is still to write them, as one is after ``tensor.to("cpu", non_blocking=True)``."""


def traits_of(loader: Any) -> LoaderTraits:
    if not iterates_as_a_dataloader(loader):
        return LoaderTraits(pinned_tensors_are_ready=_is_in_memory(loader))
    stacks_samples = loader.collate_fn is data.default_collate
    if loader.num_workers or stacks_samples:
        return LoaderTraits(_runs_only_in_workers(loader), makes_new_tensors=True, pinned_tensors_are_ready=True)
    runs_no_user_code = loader.collate_fn is data.default_convert and _is_in_memory(loader.dataset)
    return LoaderTraits(pinned_tensors_are_ready=loader.pin_memory or runs_no_user_code)


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is data.Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (list, tuple, Tensor, data.TensorDataset)


def _runs_only_in_workers(loader: data.DataLoader[Any]) -> bool:
    """Workers load ahead in any case. A sampler stays in this process, so it must share nothing with the step.

    Without workers not even a ``TensorDataset`` can be read early: the step may write new labels into it.
    """
    samplers = samplers_of(loader) if is_indexed(loader) else []
    are_stock = all(type(sampler) in STOCK_SAMPLERS for sampler in samplers)
    return loader.num_workers > 0 and are_stock and not any(getattr(s, "generator", None) for s in samplers)
