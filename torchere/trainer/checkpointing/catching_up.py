"""Keeping the user informed, and hearing signals, while a resume loads the batches that were already trained on."""

import time
from collections.abc import Callable

from torchere.strategies import TrainingTypePlugin

_ROUNDS_BETWEEN_SIGNAL_CHECKS = 8
_SECONDS_BETWEEN_REPORTS = 10.0


class CatchUpProgress:
    """Call it for each round that is passed over, on all ranks."""

    def __init__(
        self,
        strategy: TrainingTypePlugin,
        say: Callable[[str], None],
        exit_if_signalled: Callable[[], None],
        rounds: int,
    ) -> None:
        self._strategy, self._say, self._exit_if_signalled, self._rounds = strategy, say, exit_if_signalled, rounds
        self._reported_at: float | None = None
        self._is_slow = False

    def __call__(self, index: int, was_loaded: bool) -> None:
        if was_loaded and self._reported_at is None:
            self._reported_at = time.monotonic()
            self._say(
                f"Loading this epoch's first {self._rounds} batches again, because a stream, or a worker whose "
                "state the checkpoint cannot restore, reaches its position in no other way. A loader with a "
                "state_dict, such as torchdata's StatefulDataLoader, would save that."
            )
        elif self._reported_at is not None and time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._reported_at = time.monotonic()
            self._say(f"Loaded {index + 1} of {self._rounds} batches again.")
        if index == 0:  # Passing over indices alone is too quick to be worth a collective every few rounds.
            self._is_slow = self._strategy.reduce_boolean_decision(was_loaded, all=False)
        if self._is_slow and (index + 1) % _ROUNDS_BETWEEN_SIGNAL_CHECKS == 0:
            self._exit_if_signalled()
