"""One rank of a job of any size, on torch's fake process group. This is a simulation: nothing is sent.

The fake group moves no data, so a stand-in answers for the missing ranks, as if each had this rank's values. What
rank 0 broadcasts is recorded, and played back when another rank is run afterwards.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import Tensor
from torch.futures import Future

from torchere.distributed import tree

_TRANSFERS = ("all", "broadcast", "gather", "reduce", "scatter", "send", "recv")


class FakeJob:
    """Run rank 0 first, and then at most one other, through the same program."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.bytes = 0
        """Of the tensors that this rank's collectives have sent or filled, but for the gradients."""
        self._seconds_in_collectives = 0.0
        self._broadcasts: deque[Tensor] = deque()

    def clock(self) -> float:
        """Seconds that stand still during a collective."""
        return perf_counter() - self._seconds_in_collectives

    @contextmanager
    def as_rank(self, rank: int) -> Iterator[None]:
        self._rank, new_group = rank, dist.new_group
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=str(rank)))
            stack.enter_context(patch.object(dist, "new_group", lambda *_, **__: new_group(backend="fake")))
            for name, original in list(vars(dist.ProcessGroup).items()):
                if name.replace("_", "").startswith(_TRANSFERS):
                    stack.enter_context(
                        patch.object(dist.ProcessGroup, name, partialmethod(_call, self, name, original))
                    )
            stack.enter_context(patch.object(tree, "all_reduce", self._answer_tree))
            dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=self.world_size)
            stack.callback(dist.destroy_process_group)
            yield

    def average_gradients(self, group: Any, bucket: dist.GradBucket) -> Future[Tensor]:
        """For ``ddp_comm_hook``. DDP's own all-reduce would pass the stand-in by."""
        gradients, averaged = bucket.buffer(), Future[Tensor]()
        dist.all_reduce(gradients.div_(self.world_size), group=group)
        self.bytes -= gradients.nbytes
        averaged.set_result(gradients)
        return averaged

    def _answer_tree(self, message: Tensor, group: Any, combine: Any = torch.add) -> None:
        """torchere's all-reduce for small messages counts as one collective, as torch's does."""
        began = perf_counter()
        message.mul_(self.world_size if combine is torch.add else 1)
        self.bytes += message.nbytes
        self._seconds_in_collectives += perf_counter() - began

    def answer(self, name: str, collective: Any, *arguments: Any) -> Any:
        """Call the fake group's collective, and leave in its tensors what a real one would have."""
        began, work = perf_counter(), collective(*arguments)
        if name == "allreduce":
            (tensor,), options = arguments
            tensor.mul_(self.world_size if options.reduceOp == dist.ReduceOp.SUM else 1)
            moved = [tensor]
        elif name == "broadcast" and arguments[1].rootRank == 0:
            (tensor,) = moved = arguments[0]
            self._broadcasts.append(tensor.clone()) if self._rank == 0 else tensor.copy_(self._broadcasts.popleft())
        elif name in ("allgather", "gather"):
            outputs, (own,) = arguments[:2]
            moved = [output.copy_(own) for output in outputs[0]] if outputs else [own]
        else:
            raise NotImplementedError(f"The stand-in for the other ranks cannot answer this {name}.")
        self.bytes += sum(tensor.nbytes for tensor in moved)
        self._seconds_in_collectives += perf_counter() - began
        return work


def _call(group: Any, job: FakeJob, name: str, original: Any, *arguments: Any) -> Any:
    return job.answer(name, original.__get__(group), *arguments)
