"""Which of a loader's batches belong to which round."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RoundLayout:
    """A round takes one batch for each rank, but none that belongs to the next update.

    With 5 ``batches_per_update`` on 3 ranks, the rounds are batches 0-2, 3-4, 5-7, 8-9 and so on.
    """

    rank_count: int
    batches_per_update: int | None = None

    @property
    def _period(self) -> int:
        """The number of batches after which the pattern repeats."""
        return self.batches_per_update or self.rank_count

    @property
    def rounds_per_update(self) -> int:
        return -(-self._period // self.rank_count)

    def batches_in(self, rounds: int) -> int:
        """How many batches so many rounds take, which is also the index of the next round's first."""
        updates, more = divmod(rounds, self.rounds_per_update)
        return updates * self._period + more * self.rank_count

    def rounds_for(self, batches: int) -> int:
        """How many rounds it takes to get through so many batches."""
        updates, more = divmod(batches, self._period)
        return updates * self.rounds_per_update - (-more // self.rank_count)

    def width(self, round_index: int) -> int:
        """How many ranks get a batch in that round, unless the data ends."""
        return self.batches_in(round_index + 1) - self.batches_in(round_index)
