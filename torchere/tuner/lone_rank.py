"""A rank that tries a batch size by itself, so that the others cannot wait for it if it runs out of memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from torchere.batches.nesting import map_tensors
from torchere.distributed import collectives, metric_sync
from torchere.strategies import SingleDeviceStrategy, TrainingTypePlugin

T = TypeVar("T")

_COLLECTIVE = (
    "The batch size finder lets each rank try a size alone, but a step or a hook called a collective of "
    "torch.distributed, as SyncBatchNorm does. Use self.all_gather instead, or find the size with devices=1."
)


class LoneRank(SingleDeviceStrategy):
    """It keeps its rank in the ``job``, and answers each collective as if all ranks had the same batch and values."""

    def __init__(self, job: TrainingTypePlugin) -> None:
        super().__init__(job.root_device)
        self._job = job
        self.cluster_environment, self.compute_dtype = job.cluster_environment, job.compute_dtype

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Take the module over from the job, and make any real collective an error."""
        metric_sync.remove(self._job.module)
        self.connect(self._job.module)
        with collectives.refused(_COLLECTIVE):
            yield

    @property
    def global_rank(self) -> int:
        return self._job.global_rank

    @property
    def local_rank(self) -> int:
        return self._job.local_rank

    @property
    def node_rank(self) -> int:
        return self._job.node_rank

    @property
    def world_size(self) -> int:
        return self._job.world_size

    @property
    def data_parallel_size(self) -> int:
        return 1

    @property
    def data_parallel_rank(self) -> int:
        return 0

    def agree(self, numbers: Sequence[float]) -> Sequence[float]:
        return [number * self.world_size for number in numbers]

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """As large as the real result, since it takes memory too."""
        return map_tensors(tensor, lambda part: torch.stack([part if sync_grads else part.detach()] * self.world_size))

    def gather_objects(self, obj: T, purpose: str = "gather_objects") -> list[T]:
        return [obj] * self.world_size

    def gather_on_rank_zero(self, obj: T) -> list[T] | None:
        return self.gather_objects(obj) if self.is_global_zero else None
