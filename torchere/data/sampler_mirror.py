"""Walking a user's sampler on the other ranks too, though only rank 0's indices are used.

That keeps the sampler's own state, such as a count of its passes, alike on all ranks. Ranks that draw the same indices
need not be sent any. And it shows a sampler that already gives each rank its share: from rank 0's random state, any
other sampler draws rank 0's indices.
"""

import copy
import math
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from torchere.data.combinations import IndexedCombination, loaders_in
from torchere.data.loaders import length_of, samplers_of
from torchere.data.random_states import RandomStates, States
from torchere.data.ranks import Ranks
from torchere.errors import warn

_MOST_COMPARED = 8192  # Indices of each rank.
_NO_CHANCE = 8  # Random draws that should share so many indices share none once in 3,000 times.


def may_depend_on_rank(loader: DataLoader[Any]) -> bool:
    """torch's plainest samplers have no state, and cannot depend on the rank."""
    samplers = (sampler for each in loaders_in(loader) for sampler in samplers_of(each))
    return any(type(sampler) not in (BatchSampler, RandomSampler, SequentialSampler) for sampler in samplers)


class SamplerMirror:
    """All ranks call each method together. Indices are compared until there is a verdict, which is given once."""

    def __init__(self, loader: DataLoader[Any], random: RandomStates, name: str, ranks: Ranks) -> None:
        self._random, self._name, self._ranks = random, name, ranks
        self._is_combined = isinstance(loader, IndexedCombination)
        compared = loaders_in(loader) if may_depend_on_rank(loader) else []
        self._comparisons = dict(enumerate(_Comparison(each, ranks.data_parallel_size) for each in compared))
        self._moments: list[States] = []
        """Rank 0's random state each time that the pass was begun, and when its first batch was drawn."""
        self._begin: Callable[[], Iterator[Any]] | None = None
        self._own: Iterator[Any] = iter(())

    def before_beginning(self, begin: Callable[[], Iterator[Any]]) -> None:
        """Call just before rank 0 calls ``begin``, which a loader with workers does twice for one pass."""
        self._begin = begin
        self._moments.append(self._random.now())

    def before_drawing(self) -> None:
        if self._begin:
            self._moments.append(self._random.now())

    def draw(self, count: int) -> list[Any]:
        """As many batches as rank 0 has just asked for. That rank has its own already, and gets none."""
        begin, self._begin = self._begin, None
        moments, self._moments = self._ranks.broadcast(self._moments) if begin else [], []
        if self._ranks.data_parallel_rank == 0:
            return []
        if not begin:
            return self._next(count)
        for states in moments[:-1]:
            with self._random.borrowed(states):
                self._own = begin()
        with self._random.borrowed(moments[-1]):
            return self._next(count)

    def _next(self, count: int) -> list[Any]:
        return [copy.copy(indices) for indices in islice(self._own, count)]

    def compare(self, of_first_rank: list[Any], mine: list[Any], has_ended: bool) -> None:
        if self._comparisons:
            self._compare(self._keys(of_first_rank), self._keys(mine), has_ended)

    def sit_out_pass(self) -> None:
        """The ranks have drawn this pass in another way, and all alike."""
        self._begin, self._moments, self._comparisons = None, [], {}

    def _keys(self, batches: list[Any]) -> dict[int, list[list[Any]]]:
        """For each loader that is still compared, the indices of each batch."""
        keys: dict[int, list[list[Any]]] = {part: [] for part in self._comparisons}
        for indices in batches:
            for part, of_part in keys.items():
                of_part.append(_as_keys(indices[part] if self._is_combined else indices))
        return keys

    def _compare(self, first: dict[int, Any], mine: dict[int, Any], has_ended: bool) -> None:
        for part, comparison in list(self._comparisons.items()):
            is_own_share = comparison.verdict(first[part], mine[part], has_ended, self._ranks)
            if is_own_share is not None:
                del self._comparisons[part]
            if is_own_share:
                self._comparisons.clear()
                if self._ranks.is_global_zero:
                    warn(
                        f"The {self._name}'s sampler already gives each rank a share of its own. Rank 0's share is "
                        "shared out again, and the other ranks' shares are never read. Pass "
                        "Trainer(use_distributed_sampler=False), or make the sampler a subclass of DistributedSampler."
                    )
                return


class _Comparison:
    """Of this rank's indices with rank 0's.

    A sampler that is seeded in a way that cannot be seen also draws others on each rank. So it is taken for one that
    shares out only if its pass is also as long as a share, or the ranks' indices do not overlap.
    """

    def __init__(self, loader: DataLoader[Any], rank_count: int) -> None:
        self._loader, self._rank_count = loader, rank_count
        self._first: list[Any] = []
        self._mine: list[Any] = []
        self._in_a_pass = math.inf

    def verdict(self, first: list[list[Any]], mine: list[list[Any]], has_ended: bool, ranks: Ranks) -> bool | None:
        """Takes the next batches of each. None means that more are needed."""
        samples = length_of(self._loader.dataset) or math.inf
        share = samples / self._rank_count
        if not self._first:
            if not first or not any(ranks.gather_data_parallel(first != mine, "comparing samplers")):
                return False
            size = sum(map(len, first)) / len(first)
            self._in_a_pass = size * (ranks.broadcast(length_of(self._loader)) or math.inf)
            if abs(self._in_a_pass - share) <= max(size, 1) and self._in_a_pass < samples:
                return True
        self._first += [key for batch in first for key in batch]
        self._mine += [key for batch in mine for key in batch]
        count = int(min(share, _MOST_COMPARED))  # An endless sampler overlaps once it has been through its share.
        if len(self._first) < count and not has_ended:
            return None
        theirs, own = set(self._first[:count]), set(self._mine[:count])
        # The last share may be padded with indices of the first.
        is_apart = len(theirs & own) <= min(1, len(own) // 16)
        if samples <= self._in_a_pass < math.inf:  # As long as the whole dataset, so the ranks may differ by chance.
            is_apart &= min(count, len(self._first)) ** 2 / samples >= _NO_CHANCE
        return all(ranks.gather_data_parallel(is_apart, "comparing samplers")[1:])


def _as_keys(indices: Any) -> list[Any]:
    """A batch's indices as values that can be compared and hashed."""
    indices = [] if indices is None else _as_plain(indices)  # A combined loader may have ended.
    each = map(_as_plain, indices if isinstance(indices, (list, range)) else [indices])
    return [index if type(index) in (int, str) else pickle.dumps(index) for index in each]


def _as_plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_as_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
