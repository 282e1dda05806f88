"""What a profiler does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from torch import nn

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.errors import ConfigurationError
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

T = TypeVar("T")


class Profiler:
    """Is told when each step, hook, backward pass and wait for data starts and stops. This one ignores it all.

    The summary is printed, or written into ``dirpath`` (by default the log folder) if there is a ``filename``.
    """

    dirpath: Location | None = checked(check.path, optional=True)
    filename: str | None = checked(check.text, optional=True)
    local_rank = 0
    """The rank that ``setup`` was given."""
    _stage = ""
    _rank: int | None = None
    _default_dirpath: str | None = None
    """The ``dirpath`` that the user did not choose. The next run replaces it."""

    def __init__(self, dirpath: Location | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Called as a run starts. ``local_rank`` is None unless there are several ranks."""
        self._start_afresh(stage)
        self._rank, self.local_rank = local_rank, local_rank or 0
        if vars(self).get("dirpath") in (None, self._default_dirpath):
            vars(self).update(dirpath=log_dir, _default_dirpath=log_dir)  # A logger's choice is not the user's to mend.

    def watch(self, module: nn.Module) -> None:
        """Called after ``setup``, with the module that is run."""

    def _start_afresh(self, stage: str) -> None:
        """Forget the previous run. The Trainer calls this too, because a subclass's ``setup`` may not."""
        self._stage = stage

    def start(self, action_name: str) -> None: ...

    def stop(self, action_name: str) -> None: ...

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def timed(self, action_name: str, function: Callable[..., T]) -> Callable[..., T]:
        """``function``, profiled. Without a real profiler it is the function itself, and costs nothing."""

        def profiled(*args: Any, **kwargs: Any) -> T:
            with self.profile(action_name):
                return function(*args, **kwargs)

        return function if type(self) is Profiler else profiled

    def teardown(self, stage: str | None = None) -> None:
        """Called as a run ends, even if it failed, and before ``summary``."""

    def summary(self) -> str:
        return ""

    def describe(self, prints: bool = True) -> None:
        if (summary := self.summary()) and self.filename:
            system, path = file_system(self.path(".txt"))
            system.write_text(path, summary + "\n", encoding="utf-8")
        elif summary and prints:
            print(summary, flush=True)

    def path(self, extension: str) -> str:
        """A file of this run and rank, in a folder that exists."""
        return self._path_of("", extension)

    def _path_of(self, action_name: str, extension: str) -> str:
        parts = (self._stage, self.filename, None if self._rank is None else str(self._rank), action_name)
        stem = os.path.join(self.dirpath or "", "-".join(filter(None, parts)) or "profile")
        system, folder = file_system(os.path.dirname(stem))
        system.makedirs(folder, exist_ok=True)
        return stem + extension


class PassThroughProfiler(Profiler):
    """Stands for no profiler. Unlike ``Profiler``, it is not a base class of the real ones."""

    def timed(self, action_name: str, function: Callable[..., T]) -> Callable[..., T]:
        return function if type(self) is PassThroughProfiler else super().timed(action_name, function)


def reject_stop(action_name: str) -> NoReturn:
    raise ConfigurationError(f"stop({action_name!r}): that action is not running. Use with profiler.profile(name).")
