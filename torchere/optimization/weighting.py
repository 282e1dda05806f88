"""Making an update's gradient the weighted mean over its batches and ranks.

The total weight is known only after the last batch. Until then each loss is multiplied by
``weight / (reference * batches)``, where the reference is the weight of a typical batch. That is near ``1 / batches``
however large the weights are, so it cannot overflow float16. Afterwards the gradients are multiplied by a correction,
which is 1 if all batches were full.
"""

from torchere.strategies import TrainingTypePlugin

_ROUNDING = 1e-6  # Weights may come back from the ranks in float32.


class LossWeights:
    """The weights of one update's losses. With ``equal``, every batch counts the same, even a skipped one."""

    def __init__(self, strategy: TrainingTypePlugin, equal: bool) -> None:
        self._strategy = strategy
        self._ranks = strategy.data_parallel_size
        self._batches: float = 1
        self.equal = equal
        self.kept_reference = 0.0
        """The reference that ranks keep from earlier updates, so that they need not agree on one each time."""
        self.reference = 0.0
        self._seeks_reference = False
        """Whether this update finds its reference as it goes: the largest weight so far."""
        self.own = 0.0
        """The sum of this rank's weights."""
        self.total = 0.0
        """The sum over all data-parallel ranks, once the last batch is in."""

    def begin(self, batches: float = 1) -> None:
        """``batches`` is how many a rank accumulates in a full update, on average. This one may end sooner."""
        self._batches, self.own = batches, 0.0
        self.reference = 1.0 if self.equal else self.kept_reference if self._ranks > 1 else 0.0
        self._seeks_reference = not self.reference

    def add(self, weight: float) -> tuple[float, float]:
        """Count a batch, on all ranks together. Returns the factors for its loss and for the gradients so far.

        The second is below 1 when the batch raises the reference that those gradients were made with.
        """
        weight, previous = float(weight > 0) if self.equal else weight, self.reference
        if self._seeks_reference:
            mean = weight if self._ranks == 1 else self._mean_over_ranks(weight)
            self.reference = mean if mean > previous else previous
        self.own += weight
        share = weight / (self.reference * self._batches) if weight else 0.0
        return share, previous / self.reference if previous else 1.0

    def _mean_over_ranks(self, weight: float) -> float:
        """Over those that get a batch, where an update has fewer batches than there are ranks."""
        return self._strategy.sum_data_parallel([weight])[0] / (self._ranks * min(self._batches, 1))

    def settle(self, total: float) -> float:
        """Take the weight of the whole update. Returns the factor that turns the gradients into the weighted mean."""
        self.total = total
        if self.equal or not total:
            return 1.0
        if self._ranks > 1:
            mean = total / (self._ranks * self._batches)
            self.kept_reference = mean if mean > self.reference * (1 + _ROUNDING) else self.reference
        correction = self.reference * self._batches * self._ranks / total
        return 1.0 if -_ROUNDING < correction - 1 < _ROUNDING else correction

    def take_whole(self, weight: float) -> None:
        """In place of the three methods above, if one batch is the whole update. Its loss needs no factor."""
        self._batches, self.total = 1, weight

    def mean_of(self, weighted_sum: float) -> float:
        """From this rank's sum of ``weight * loss``, the loss of the whole update. All ranks call this together."""
        (of_all,) = self._strategy.sum_data_parallel([weighted_sum])
        return of_all / (self._batches * self._ranks if self.equal else self.total)
