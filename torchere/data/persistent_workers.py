"""Noticing changes that a loader's persistent workers do not see."""

from typing import Any

from torch.utils.data import DataLoader

from torchere.data.marks import Marks, marks_of
from torchere.errors import warn


class StaleCopyWarning:
    """Each worker has a copy of the dataset from when it started. Writes to shared memory do reach it."""

    def __init__(self, loader: DataLoader[Any], name: str, outside: tuple[Any, ...]) -> None:
        self._loader, self._name, self._outside = loader, name, outside
        self._at_start: Marks | None = None
        self._has_warned = False

    def begin_pass(self, workers_are_running: bool) -> None:
        if self._has_warned:
            return
        roots = {name: getattr(self._loader, name) for name in ("dataset", "collate_fn", "num_workers")}
        now = marks_of(roots, (self._loader, *self._outside))
        if self._at_start is None or not workers_are_running:
            self._at_start = now
        # A dataset may hold a part of the model, whose mode each validation run switches.
        changed = (path for path in now if now[path] != self._at_start.get(path) and not path.endswith(".training"))
        if path := next(changed, None):
            self._has_warned = True
            warn(
                f"{path} of the {self._name} has changed, but the loader has persistent_workers=True, so its workers "
                "go on as they started. Pass persistent_workers=False, or keep the setting in shared memory."
            )
