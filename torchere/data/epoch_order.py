"""Drawing a pass's whole order on every rank, so that a rank cuts out its own batches and never sees the others'.

It is for torch's own samplers, which draw a whole pass at once. Every rank draws from rank 0's random state, and the
result is used only if all have drawn the same.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import cache
from operator import countOf
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from torchere.data.ranks import Ranks, are_alike

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_FIXED = (SequentialSampler, list, tuple, range)


def can_draw_at_once(batcher: Any) -> bool:
    """A ``RandomSampler`` with replacement, or with a ``num_samples`` of its own, may be as good as endless."""
    if type(batcher) is not BatchSampler or type(sampler := batcher.sampler) not in (*_RANDOM, *_FIXED):
        return False
    if type(sampler) is RandomSampler:
        is_permutation = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return is_permutation and _shuffles_as_known(RandomSampler.__iter__)
    if type(sampler) is WeightedRandomSampler:
        return isinstance(sampler.weights, torch.Tensor) and sampler.weights.is_cpu
    return not isinstance(getattr(sampler, "indices", None), torch.Tensor)  # Each index would be a tensor of its own.


class Batches(Sequence[list[Any]]):
    """Consecutive batches of an order. Only one that is asked for is made."""

    def __init__(self, order: Any, starts: range, size: int) -> None:
        self._order, self._starts, self._size = order, starts, size

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        start = self._starts[index]
        indices = self._order[start : start + self._size]
        return indices.tolist() if isinstance(indices, numpy.ndarray) else list(indices)


class EpochOrder:
    """Gives the batches of ``islice(batcher, offset, limit)``. All ranks call each method together."""

    def __init__(self, batcher: BatchSampler, offset: int, limit: int | None, ranks: Ranks) -> None:
        self._batcher, self._ranks = batcher, ranks
        self._size, self._drops_last = batcher.batch_size, batcher.drop_last
        self._next = offset * self._size
        self._allowed = None if limit is None else max(0, limit - offset)
        self._order: Any = ()
        self._has_ended = False

    def draw(self) -> bool:
        """Whether all ranks have drawn the same order. If not, the random state is as it was before."""
        sampler: Any = self._batcher.sampler
        generator = getattr(sampler, "generator", None) or torch.default_generator
        before = generator.get_state()
        if type(sampler) in _RANDOM:
            generator.set_state(torch.from_numpy(self._ranks.broadcast(before.numpy())))
        self._order = _order_of(sampler)
        checksum = _checksum(self._order)
        is_alike = are_alike((checksum, self._size, self._drops_last), self._ranks) and checksum is not None
        if self._ranks.data_parallel_rank or not is_alike:  # Only rank 0's random state moves on, as one process's.
            generator.set_state(before)
        return is_alike

    def take(self, count: int) -> Batches:
        """The next batches, which are fewer than ``count`` only at the end."""
        if not self._drops_last:  # Then torch's BatchSampler reads its size anew for each batch.
            self._size = self._ranks.broadcast(self._batcher.batch_size)
        if self._allowed is not None:
            count = min(count, self._allowed)
            self._allowed -= count
        start, length = self._next, len(self._order)
        self._next += count * self._size
        if self._next > length and not self._has_ended:
            self._has_ended = True
            if self._ranks.data_parallel_rank == 0:
                _draw_after_pass(self._batcher.sampler)
        end = length - self._size + 1 if self._drops_last else length
        return Batches(self._order, range(start, min(self._next, end), self._size), self._size)


def _order_of(sampler: Any) -> Any:
    """``list(sampler)``. For the usual two it is kept smaller: a Python int takes five times an array's memory."""
    if type(sampler) is SequentialSampler:
        return range(len(sampler))
    if type(sampler) is not RandomSampler:
        return sampler if type(sampler) is range else list(sampler)
    generator = sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    return torch.randperm(len(sampler), generator=generator).numpy()


def _draw_after_pass(sampler: Any) -> None:
    """A ``RandomSampler`` shuffles once more as it ends. With its own generator, the next epoch depends on that."""
    if type(sampler) is RandomSampler and sampler.generator is not None:
        torch.randperm(len(sampler), generator=sampler.generator)


@cache
def _shuffles_as_known(method: Callable[..., Any]) -> bool:
    """Whether the two functions above do what this ``RandomSampler.__iter__`` does, whichever torch it is from."""
    outcomes = []
    with torch.random.fork_rng(devices=[]):
        for is_ours in (True, False):
            own = torch.Generator().manual_seed(0)
            torch.default_generator.manual_seed(0)
            samplers = [RandomSampler(range(20), generator=generator) for generator in (None, own)]
            orders = [list(_order_of(sampler) if is_ours else method(sampler)) for sampler in samplers]
            if is_ours:
                _draw_after_pass(samplers[1])
            outcomes.append((orders, own.get_state().tolist(), torch.get_rng_state().tolist()))
    return outcomes[0] == outcomes[1]


def _checksum(order: Any) -> Any:
    """None for indices that are no plain integers."""
    if type(order) is range:
        return order
    if type(order) is list:
        if sum(countOf(map(type, order), kind) for kind in (int, numpy.int64, numpy.int32)) < len(order):
            return None
        order = numpy.array(order)
    return None if order.dtype.hasobject else (len(order), zlib.crc32(order.data))
