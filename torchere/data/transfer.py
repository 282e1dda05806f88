"""The calls that take a batch from its loader to the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BatchFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class Transfer:
    """They are kept apart because the user's code must run in its turn, and only a plain copy may run beside a step."""

    before: tuple[BatchFunction, ...] = ()
    """The user's code, on the batch as the loader gave it."""
    move: BatchFunction | None = None
    """The user's own way to the device. None is a plain copy of every tensor."""
    after: BatchFunction | None = None
    """Runs on the moved batch."""

    def prepare(self, batch: Any) -> Any:
        for function in self.before:
            batch = function(batch)
        return batch
