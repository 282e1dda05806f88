"""What a profiler does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

T = TypeVar("T")


class Profiler:
    """Is told when each step, hook, backward pass and wait for data starts and stops. This one ignores it all.

    The summary is printed, or written into ``dirpath`` (by default the log folder) if there is a ``filename``.
    """

    dirpath: Location | None = checked(check.path, optional=True)
    filename: str | None = checked(check.text, optional=True)
    _stage = ""
    _rank: int | None = None
    _log_dir: str | None = None

    def __init__(self, dirpath: Location | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Called as a run starts. ``local_rank`` is None unless there are several ranks."""
        self._start_afresh(stage)
        self._rank, self._log_dir = local_rank, log_dir

    def _start_afresh(self, stage: str) -> None:
        """Forget the previous run. The Trainer calls this too, because a subclass's ``setup`` may not."""
        self._stage = stage

    def start(self, action_name: str) -> None: ...

    def stop(self, action_name: str) -> None: ...

    @contextmanager
    def profile(self, action_name: str) -> Iterator[None]:
        self.start(action_name)
        try:
            yield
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
        parts = (self._stage, self.filename, None if self._rank is None else str(self._rank))
        stem = os.path.join(self.dirpath or self._log_dir or "", "-".join(filter(None, parts)))
        system, folder = file_system(os.path.dirname(stem))
        system.makedirs(folder, exist_ok=True)
        return stem + extension
