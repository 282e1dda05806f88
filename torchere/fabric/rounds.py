"""Which batch a loss belongs to, and so how much it counts.

A loop never tells Fabric that. Its loaders do: each opens a round when it yields a batch, and a backward pass belongs
to the rounds that were opened since the last one.
"""

from dataclasses import dataclass

import torch

from torchere.errors import ConfigurationError, warn
from torchere.strategies import TrainingTypePlugin


@dataclass(eq=False)
class Round:
    """One batch on each rank."""

    samples: int
    """In this rank's batch. A dummy batch has 0."""
    may_differ: bool
    """Whether the ranks' batches can differ in size. All ranks have the same answer."""
    is_dummy: bool = False
    was_asked: bool = False
    """Whether the loop has asked if its batch is a dummy."""
    has_backward: bool = False
    share: float | None = None


class Rounds:
    def __init__(self, strategy: TrainingTypePlugin) -> None:
        self._strategy = strategy
        self.open: list[Round] = []
        self._unused: list[Round] = []
        self._of_last_backward: list[Round] = []
        self.joint_calls = 0
        """How often the loop has done something that needs all ranks."""
        self._may_lose_weights: bool | None = None
        """True if a loader has been read, and none has yet been in step with a backward pass."""

    def begin(self, current: Round) -> None:
        self.open.append(current)
        if torch.is_grad_enabled():
            self._unused.append(current)
            self._may_lose_weights = self._may_lose_weights is not False

    def end(self, ended: Round) -> None:
        for rounds in (self.open, self._unused, self._of_last_backward):
            if ended in rounds:
                rounds.remove(ended)

    @property
    def has_dummy_batch(self) -> bool:
        for current in self.open:
            current.was_asked = True
        return any(current.is_dummy for current in self.open)

    def share_of_loss(self, weight: float | None) -> float:
        """This rank's weight, divided by the mean of all ranks'. They ask each other only if those can differ."""
        if self._unused:
            self._of_last_backward, self._unused = self._unused, []
        rounds = self._of_last_backward
        for current in rounds:
            current.has_backward = True
        if weight is not None:
            if not 0 <= weight < float("inf"):
                raise ConfigurationError(f"backward(weight={weight}): give how many terms the loss is the mean of.")
            return self._share(0 if any(current.is_dummy for current in rounds) else weight)
        if not rounds and self._may_lose_weights and self._strategy.is_global_zero:
            warn(
                "backward was called outside the loop over a loader of setup_dataloaders, so all ranks' losses count "
                "the same, whatever their batches' sizes. Iterate the loader itself, or pass weight=len(batch)."
            )
        self._may_lose_weights = False if rounds or self._may_lose_weights else None
        for current in reversed(rounds):
            if current.may_differ:
                current.share = self._share(current.samples) if current.share is None else current.share
                return current.share
        return 1.0

    def _share(self, weight: float) -> float:
        (total,) = self._strategy.sum_data_parallel([weight])
        return weight * self._strategy.data_parallel_size / total if total else 0.0
