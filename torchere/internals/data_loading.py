"""The private names of torch's DataLoader, and of the multiprocessing classes that start its workers."""

import multiprocessing
from multiprocessing import popen_fork
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader


def iterates_as_a_dataloader(loader: Any, base: type = DataLoader) -> bool:
    """Whether this is a ``base``, or a subclass that leaves the iteration as it is."""
    names = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
    return all(getattr(type(loader), name, None) is getattr(base, name) for name in names)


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

    def launch(self) -> popen_fork.Popen:
        """Create the operating system's process. ``start`` calls this, and keeps the handle that it returns."""
        context: Any = multiprocessing.get_context(self._start_method)
        handle: popen_fork.Popen = context.Process._Popen(self)
        return handle

    def _Popen(self, _: BaseProcess) -> popen_fork.Popen:
        return self.launch()
