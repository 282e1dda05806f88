"""The private names of torch's DataLoader, and of the multiprocessing classes that start its workers."""

import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter


def iterates_as_a_dataloader(loader: Any, base: type = DataLoader) -> bool:
    """Whether this is a ``base``, or a subclass that leaves the iteration as it is."""
    names = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
    return all(getattr(type(loader), name, None) is getattr(base, name) for name in names)


def stacks_tuples_of_tensors() -> bool:
    """Whether ``default_collate`` treats tensors and tuples as it ships. Users may register functions of their own."""
    table = default_collate_fn_map
    return table.get(Tensor) is collate_tensor_fn and not issubclass(tuple, tuple(table))


def with_fetch(iterator: Any, fetch: Callable[[Callable[[Any], Any], Any], Any]) -> Iterator[Any]:
    """The batches of a DataLoader's new iterator, each made by ``fetch(load, indices)``. ``load`` is torch's own way.

    An iterator with workers, or of another class, is returned as it is.
    """
    batches: Any = iterator
    if type(iterator) is _SingleProcessDataLoaderIter:
        from_indices = partial(fetch, batches._dataset_fetcher.fetch)
        if batches._pin_memory:
            batches._dataset_fetcher = SimpleNamespace(fetch=from_indices)
        else:  # All that __next__ would add is a label for the profiler, which takes as long as a small batch.
            batches = map(from_indices, batches._sampler_iter)
    return batches  # type: ignore[no-any-return]


def persistent_iterator(loader: Any) -> Any:
    """The iterator in which a DataLoader keeps its persistent workers, or None if they are not running."""
    return getattr(loader, "_iterator", None)


def forget_persistent_iterator(loader: DataLoader[Any]) -> None:
    """Make the next pass start new workers."""
    loader._iterator = None


def forget_iterator_for_state_dict(loader: Any) -> None:
    """torchdata's loader makes an iterator if ``state_dict`` is called before a pass, and expects it in that pass."""
    loader._initial_iter_for_state_dict = False


def attributes_without_iterator(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: value for name, value in vars(loader).items() if name != "_iterator"}


def shut_down_workers(iterator: Any) -> None:
    """End the workers of a DataLoader's iterator. Any other iterator is left alone."""
    if shut_down := getattr(iterator, "_shutdown_workers", None):
        shut_down()


class LaunchedProcess(BaseProcess):
    """A process of any start method, whose subclasses may change how it is launched."""

    def __init__(self, method: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_method = method

    @property
    def start_method(self) -> str:
        return self._start_method

    def launch(self) -> Any:
        """Create the operating system's process. ``start`` calls this, and keeps the handle that it returns."""
        context: Any = multiprocessing.get_context(self._start_method)
        return context.Process._Popen(self)

    def _Popen(self, _: BaseProcess) -> Any:
        return self.launch()
