"""``CombinedLoader`` as a loop that was written for Lightning expects it."""

from collections.abc import Iterator
from typing import Any

from torchere.data import combined


class CombinedLoader(combined.CombinedLoader):
    """It is its own iterator, and yields ``(batch, batch_idx, dataloader_idx)``. Steps get the batch alone."""

    _pass: Iterator[tuple[Any, int, int]] | None = None

    def __iter__(self) -> "CombinedLoader":
        self._pass = self._numbered()
        return self

    def __next__(self) -> tuple[Any, int, int]:
        self._pass = self._pass or self._numbered()
        return next(self._pass)

    def reset(self) -> None:
        """End the pass that is under way, and all workers."""
        self._pass = None
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}
