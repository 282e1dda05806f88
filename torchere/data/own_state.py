"""Loaders that can save their position, such as torchdata's StatefulDataLoader, and what their states leave out."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from torchere.data.loaders import is_indexed, iterates_as_torchdatas
from torchere.plain_values import NotPlainError, from_plain, to_plain
from torchere.seed import host_random_state, set_host_random_state


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class OwnState:
    """``source`` is the user's loader, or our variant of torchdata's if it has workers."""

    def __init__(self, source: Any) -> None:
        self._source = source
        has_workers = isinstance(source, DataLoader) and source.num_workers > 0
        data = source.dataset if isinstance(source, DataLoader) else source
        self._data: Any = data if is_stateful(data) and not has_workers else None
        """What has a state in this process, which may outlast an epoch."""
        self._unloaded: Any = None
        # With any other stream the loader does it all again, random draws included.
        self.tracks_workers = has_workers and (is_indexed(source) or is_stateful(data))
        self.tracks_workers &= iterates_as_torchdatas(source) and source.snapshot_every_n_steps == 1
        self._of_workers: dict[int, bytes] = {}
        """Each worker's random state after the latest batch that was read from it."""
        if self.tracks_workers:
            source.collate_fn = partial(_collate_with_random_state, source.collate_fn)
            source.worker_init_fn = partial(_start_and_restore, source.worker_init_fn, self._of_workers)

    @property
    def _is_told_its_epoch(self) -> bool:
        """Such data, a Hugging Face stream for one, starts every pass from a loaded state until it gets another."""
        return self._data is not None and hasattr(self._data, "set_epoch")

    # Within an epoch

    def begin(self, position: dict[str, Any]) -> None:
        """Make the loader's next pass start from the position in ``position``, if that has one."""
        unloaded, self._unloaded = self._unloaded, None
        self._of_workers.clear()
        self._of_workers.update({worker: pickle.dumps(s) for worker, s in position.get("workers", {}).items()})
        if unloaded is not None:
            self._data.load_state_dict(unloaded)
        if position.get("loader") is not None:
            self._unloaded = self._data.state_dict() if self._is_told_its_epoch else None
            self._source.load_state_dict(from_plain(position["loader"]))

    def unpack(self, item: Any) -> Any:
        """The batch in what the loader yielded."""
        if not self.tracks_workers:
            return item
        batch, worker, self._of_workers[worker] = item
        return batch

    def mark(self) -> tuple[Any, dict[int, bytes]]:
        """The position after the latest batch that was read."""
        return self._source.state_dict(), dict(self._of_workers)

    @staticmethod
    def position(mark: tuple[Any, dict[int, bytes]]) -> dict[str, Any]:
        state, of_workers = mark
        with suppress(NotPlainError):  # Then only weights_only=False opens the checkpoint.
            state = to_plain(state)
        return {"loader": state, "workers": {worker: pickle.loads(own) for worker, own in of_workers.items()}}

    # Between epochs

    def carried_over(self) -> Any:
        """What the next epoch depends on, such as the position in an endless stream."""
        with suppress(NotPlainError):
            return None if self._data is None or self._is_told_its_epoch else to_plain(self._data.state_dict())
        return None

    def carry_over(self, state: Any) -> None:
        if self._data is not None:
            self._data.load_state_dict(from_plain(state))


def _collate_with_random_state(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, int, bytes]:
    worker = get_worker_info()
    assert worker is not None
    return collate(samples), worker.id, pickle.dumps(host_random_state())  # As tensors it would take shared memory.


def _start_and_restore(start: Callable[[int], None], of_workers: dict[int, bytes], worker: int) -> None:
    start(worker)
    if worker in of_workers:
        set_host_random_state(pickle.loads(of_workers[worker]))
