"""What each rank has of its own in a checkpoint: sending it to the rank that writes, and taking it back."""

from dataclasses import dataclass
from typing import Any

from torchere.distributed import mesh
from torchere.errors import CheckpointError
from torchere.plugins.io import mapped
from torchere.strategies.base import TrainingTypePlugin, is_written_by_rank_zero

Record = dict[str, Any]


def of_all_ranks(strategy: TrainingTypePlugin, mine: Any) -> list[Any]:
    """A list in rank order. A rank that writes no checkpoint has None in the place of all but its own."""
    if not is_written_by_rank_zero(strategy):
        return strategy.gather_objects(mine, "saving a checkpoint")
    return strategy.gather_on_rank_zero(mine) or _alone(mine, strategy.global_rank, strategy.world_size)


def of_data_parallel_ranks(strategy: TrainingTypePlugin, mine: Any) -> list[Any]:
    """The same for each ``data_parallel_rank``. Of ranks that share one, the first's is taken."""
    gathered = of_all_ranks(strategy, (strategy.data_parallel_rank, mine))
    if None in gathered:
        return _alone(mine, strategy.data_parallel_rank, strategy.data_parallel_size)
    return mesh.one_for_each_batch(gathered)


def _alone(mine: Any, place: int, count: int) -> list[Any]:
    return [None] * place + [mine] + [None] * (count - place - 1)


def take(records: list[Any], index: int) -> Record:
    """One of a loaded checkpoint's records. The tensors of the others stay in the file."""
    record: Record | None = records[index]
    if record is None:
        raise CheckpointError(
            f"The checkpoint lacks the state of rank {index}, since another rank than 0 wrote it, as from "
            "on_save_checkpoint. Resume from a file that trainer.save_checkpoint or a ModelCheckpoint wrote."
        )
    mapped.copy_into_memory(record)
    return record


@dataclass
class SavedRanks:
    """This rank's part of a checkpoint's ``loops["ranks"]``."""

    count: int
    """How many data-parallel ranks saved it."""
    mine: Record
    """The record to go on from. A rank that the saved run did not have takes rank 0's."""
    taken_over: list[Record]
    """Those whose totals and outputs this rank carries on: rank r of W has those of r, r + W, ..."""

    @classmethod
    def select(cls, records: list[Any], strategy: TrainingTypePlugin) -> "SavedRanks":
        indices = range(strategy.data_parallel_rank, len(records), strategy.data_parallel_size)
        taken_over = [take(records, index) for index in indices]
        return cls(len(records), taken_over[0] if taken_over else take(records, 0), taken_over)

    def rejoined(self, strategy: TrainingTypePlugin) -> list[Any]:
        """The checkpoint's list again, for one that is saved before the ranks have returned to their records."""
        records: list[Any] = [None] * self.count
        for rank, taken_over in enumerate(of_data_parallel_ranks(strategy, self.taken_over)):
            if taken_over:
                records[rank :: strategy.data_parallel_size] = taken_over
        return records
