"""A user's loader as one rank sees it.

It yields rounds, which all ranks go through together: in each, every rank gets one batch. A round is uneven if some
ranks get none, as at the end of an epoch. Ranks here are always data-parallel ones.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from torchere.data import loaders
from torchere.data.cross_checks import check_same_dataset, warn_if_same_batch
from torchere.data.fetcher import Fetcher, Profiler
from torchere.data.limits import apply_limit, empty_error
from torchere.data.loader_iterator import LoaderIterator, Seek
from torchere.data.loader_parts import LoaderParts
from torchere.data.loader_traits import traits_of
from torchere.data.sampler_sharding import Ranks, RecordingSampler, ShardedBatchSampler
from torchere.data.transfer import Transfer
from torchere.errors import ConfigurationError, warn
from torchere.seed import workers_are_seeded

NO_BATCH: Any = object()
"""What a rank gets in a round where only others have a batch."""

Round = tuple[Any, int | None, bool]
"""The batch or ``NO_BATCH``; its number of samples, if known; whether any rank goes without."""


@dataclass(frozen=True)
class LoaderSettings:
    name: str
    """What errors call the loader."""
    limit: float
    """A number of rounds, or a fraction of them. In sharded evaluation it counts the loader's batches."""
    training: bool
    may_shard: bool
    """Whether the loader's batches may be shared out among the ranks, and not read whole by each."""
    device: torch.device
    transfer: Transfer
    prefetch_batches: int | None = None
    prefetch_factor: int | None = None
    profiler: Profiler | None = None
    trainer: Any = None
    owners: tuple[Any, ...] = ()
    """With ``trainer``, what ``LoaderParts`` must not take for parts of the loader."""


class DistributedLoader:
    """The base class serves a single rank, for which each round is one batch."""

    is_sharded = False
    length: int | None
    """The number of rounds in this epoch, where that is known beforehand. A stream may end sooner."""

    def __init__(self, loader: Any, settings: LoaderSettings, ranks: Ranks) -> None:
        self.loader = loader
        self.parts = LoaderParts(loader, settings.trainer, settings.owners)
        self.settings = settings
        self.ranks = ranks
        self.indices: Any = None
        """The dataset indices of the latest batch, if a sampler gave them."""
        self._available = loaders.length_of(loader)
        self._drops_uneven = loaders.drops_last(loader)
        self._of_latest: Any = None
        self._start = self.consumed = 0
        self.length = self.full_length = self._plan()
        own_workers = self.is_sharded or workers_are_seeded()
        rank = ranks.data_parallel_rank * own_workers
        self._iterator = LoaderIterator(loader, self.parts, self._recording_sampler(), rank, settings.prefetch_factor)
        if settings.training:
            self._iterator.track_workers(settings.prefetch_batches or 0)
        self.fetcher = Fetcher(
            self._iterator,
            settings.device,
            settings.prefetch_batches,
            settings.transfer,
            traits_of(loader),
            settings.profiler,
        )
        self._iterator.is_read_ahead = self.fetcher.copies_ahead or bool(settings.prefetch_batches)

    def _plan(self) -> int | None:
        return self._limited(self._available)

    def _limited(self, available: int | None) -> int | None:
        if available == 0:
            raise empty_error(self.loader, self.settings.name)
        return apply_limit(available, self.settings.limit, self.settings.name)

    def _recording_sampler(self) -> RecordingSampler | None:
        can_be_recorded = loaders.is_indexed(self.loader) and self.loader.in_order
        # A loader that can save its position must keep its own sampler, whose state is part of that.
        return (
            RecordingSampler(loaders.index_sampler(self.loader))
            if can_be_recorded and not hasattr(self.loader, "state_dict")
            else None
        )

    def set_epoch(self, epoch: int) -> None:
        for sampler in loaders.samplers_of(self.loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def batch_index(self, round_index: int) -> int:
        """Where this rank's batch of that round stands in the user's loader."""
        return round_index

    def rounds(self, at_most: int | None = None) -> Generator[Round, None, None]:
        """One epoch, or its beginning. Close the generator if you leave it early."""
        start, self._start = self._start, 0
        iterator, rank_count = self._iterator, self.ranks.data_parallel_size
        stop, iterator.limit = _least(self.length, at_most), _least(self._read_limit(), at_most)
        with closing(iter(self.fetcher)) as batches:
            for index in count(start) if stop is None else range(start, stop):
                batch, size = next(batches, NO_BATCH), None
                if batch is not NO_BATCH:
                    size, self.indices, self._of_latest = iterator.batch_infos.popleft()
                served = self._ranks_served(index, batch) if rank_count > 1 else batch is not NO_BATCH
                if not served or (served < rank_count and self._drops_uneven):
                    if batch is not NO_BATCH and not self.is_sharded and next(batches, NO_BATCH) is not NO_BATCH:
                        self._warn_of_dropping()
                    break
                self.consumed = index + 1
                yield batch, size, served < rank_count
                del batch
            else:
                next(batches, None)  # Let the loader end, as a plain loop does: a sampler may draw as it does.

    def _warn_of_dropping(self) -> None:
        warn(
            f"The {self.settings.name} has drop_last=True, so it ends when the first rank runs out of batches, and "
            "other ranks leave several batches unread. Share the data out evenly, or pass drop_last=False."
        )

    def _read_limit(self) -> int | None:
        reads_all = self.full_length == self._available and loaders.is_indexed(self.loader)
        return None if reads_all else self.length

    def _ranks_served(self, index: int, batch: Any) -> int:
        """How many ranks have a batch in this round."""
        return batch is not NO_BATCH

    def _on_round_skipped(self, index: int) -> None:
        pass

    # Saving and restoring the position

    def position(self, rounds: int) -> dict[str, Any]:
        """This rank's position after so many rounds of the epoch."""
        position = self._layout() | {"rounds": rounds, "offset": getattr(self._iterator.sampler, "offset", 0)}
        is_exact = rounds == self.consumed > 0  # Else the loader has moved on, and only a replay finds the position.
        if is_exact and self._iterator.seek:  # Still on the way to it.
            return position | self._iterator.seek.position
        position |= self._iterator.worker_states(rounds) if rounds and not self._iterator.seek else {}
        return position | (self._iterator.position(self._of_latest) if is_exact else {})

    def _layout(self) -> dict[str, Any]:
        return {"world_size": self.ranks.data_parallel_size, "batch_size": getattr(self.loader, "batch_size", None)}

    def seek(
        self, position: dict[str, Any], on_arrival: Callable[[bool], None], on_progress: Callable[[int, bool], None]
    ) -> int:
        """Make the next epoch start at ``position``. Returns the index of its first round.

        ``on_progress`` is told of each round that is passed over on the way, and whether its batch had to be loaded.
        With another world size or batch size, the rest of the data makes a shorter epoch of its own.
        """
        rounds: int = position["rounds"]
        offset, details = position["offset"], position
        if any(position.get(key, value) != value for key, value in self._layout().items()):
            batches, details = offset + rounds * position["world_size"], {}
            if position["batch_size"] and (batch_size := self._layout()["batch_size"]):
                batches = batches * position["batch_size"] // batch_size
            rounds, offset = (0, batches) if self.follows_any_layout else (batches // self.ranks.data_parallel_size, 0)
        self.leave_out(offset)
        self._start = self.consumed = rounds
        if rounds or offset:  # Else the start of the epoch is the position.
            self._iterator.seek = Seek(
                details, rounds, self._on_round_skipped, on_progress, self._all_agree, on_arrival
            )
        return rounds

    def _all_agree(self, is_true_here: bool) -> bool:
        if self.ranks.data_parallel_size == 1:
            return is_true_here
        return all(self.ranks.gather_data_parallel(is_true_here, "resuming a loader"))

    @property
    def is_seeking(self) -> bool:
        """Whether the next epoch must first pass over batches, after which it calls ``on_arrival``."""
        return self._iterator.seek is not None

    def carried_over(self) -> Any:
        """Between two epochs, the state that the next one starts from, if the loader has one."""
        return self._iterator.own_state and self._iterator.own_state.carried_over()

    def carry_over(self, state: Any) -> None:
        self._iterator.carry_over(state)

    def leave_out(self, batches: int) -> None:
        """Start epochs so many batches into the sampler."""
        self.consumed = 0
        if self._iterator.sampler is not None:
            self._iterator.sampler.offset = batches
        if self.full_length is not None:
            rank_count = self.ranks.data_parallel_size
            total = min(self.full_length * rank_count, self._available or math.inf) if batches else None
            round_off = math.floor if self._drops_uneven else math.ceil
            self.length = self.full_length if total is None else max(0, round_off((total - batches) / rank_count))

    @property
    def restores_its_workers(self) -> bool:
        return self._iterator.own_state is None or self._iterator.own_state.tracks_workers

    @property
    def follows_any_layout(self) -> bool:
        """Whether a position that another number of ranks saved can be found to the sample."""
        return self._iterator.sampler is not None and (self.is_sharded or self.ranks.data_parallel_size == 1)

    @property
    def workers_are_running(self) -> bool:
        return self._iterator.workers_are_running

    def start_workers(self) -> None:
        """A loader draws a seed when its persistent workers start, and not in later epochs."""
        next(iter(self._iterator.source), None)

    def close(self) -> None:
        self._of_latest = None  # It may be a batch on the device.
        self._iterator.close()


class ShardedLoader(DistributedLoader):
    """The batches of one loader, shared out among the ranks. Nothing is padded, so the last round may be uneven."""

    is_sharded = True

    def _plan(self) -> int | None:
        check_same_dataset(self.loader, self.settings.name, self.ranks)
        rank_count, batches = self.ranks.data_parallel_size, self._available
        if batches is not None and self._drops_uneven:
            batches -= batches % rank_count
        if self.settings.training:
            available = batches and math.ceil(batches / rank_count)
            rounds = self._limited(available)
            # A sampler may go on where the last epoch left it, so nothing is drawn beyond the limit.
            self._batch_limit = None if rounds is None or rounds == available else rounds * rank_count
            return rounds
        self._batch_limit = self._limited(batches)
        self._drops_uneven &= self._batch_limit == batches  # A limit says exactly how many batches to take.
        return self._batch_limit and math.ceil(self._batch_limit / rank_count)

    def _recording_sampler(self) -> RecordingSampler:
        per_worker = self.settings.prefetch_factor or self.loader.prefetch_factor or 0
        read_ahead = self.loader.num_workers * per_worker + (self.settings.prefetch_batches or 0)
        stride = max(16, 512 // self.ranks.data_parallel_size) + max(
            self.ranks.gather_data_parallel(read_ahead, "opening a loader")
        )
        self._sampler = ShardedBatchSampler(loaders.index_sampler(self.loader), self.ranks, stride, self._batch_limit)
        return self._sampler

    def batch_index(self, round_index: int) -> int:
        return round_index * self.ranks.data_parallel_size + self.ranks.data_parallel_rank

    def _ranks_served(self, index: int, batch: Any) -> int:
        if not self._sampler.started:
            raise ConfigurationError(
                f"The {self.settings.name}, a {type(self.loader).__name__}, does not walk its sampler when it is "
                "iterated, so its batches cannot be shared out. Give it a DistributedSampler."
            )
        return self._sampler.ranks_served(index)

    def _on_round_skipped(self, index: int) -> None:
        self._sampler.ranks_served(index)


class PerRankLoader(DistributedLoader):
    """Each rank reads a loader of its own, and they may run out of batches at different times."""

    _compared = False

    def _plan(self) -> int | None:
        mine = (self._available, loaders.is_indexed(self.loader))
        lengths, indexed = zip(*self.ranks.gather_data_parallel(mine, "opening a loader"), strict=True)
        # The length of a stream is only a claim, so streams ask each other every round.
        self._lengths = lengths if all(indexed) and None not in lengths else None
        if self._drops_uneven and self._lengths and max(lengths) - min(lengths) > 1 and self.ranks.is_global_zero:
            self._warn_of_dropping()
        return self._limited(None if None in lengths else (min if self._drops_uneven else max)(lengths))

    def _read_limit(self) -> int | None:
        return _least(self.length, self._available)

    def _ranks_served(self, index: int, batch: Any) -> int:
        if self._lengths:
            served = sum(length > index for length in self._lengths)
        else:
            served = round(self.ranks.sum_data_parallel([batch is not NO_BATCH])[0])
        if served == self.ranks.data_parallel_size and not self._compared:
            self._compared = True
            warn_if_same_batch(batch, self.settings.name, self.ranks)
        return served


def distribute(loader: Any, settings: LoaderSettings, ranks: Ranks) -> DistributedLoader:
    """The right kind of ``DistributedLoader`` for the user's loader. All ranks call this together."""
    if not hasattr(loader, "__iter__") or hasattr(loader, "__array__"):
        raise ConfigurationError(
            f"The {settings.name} is a {type(loader).__name__}. Pass a DataLoader, or another iterable of batches."
        )
    if ranks.data_parallel_size == 1:
        return DistributedLoader(loader, settings, ranks)
    return (ShardedLoader if _can_be_sharded(loader, settings) else PerRankLoader)(loader, settings, ranks)


def estimate_rounds(loader: Any, settings: LoaderSettings, rank_count: int) -> int | None:
    """The length that a training loader will have, if all ranks' loaders are like this one. It needs no collective."""
    batches = loaders.length_of(loader)
    if batches and _can_be_sharded(loader, settings):
        batches = batches // rank_count if loaders.drops_last(loader) else math.ceil(batches / rank_count)
    return apply_limit(batches, settings.limit, settings.name) if batches != 0 else 0


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _can_be_sharded(loader: Any, settings: LoaderSettings) -> bool:
    return settings.may_shard and loaders.is_indexed(loader) and not loaders.has_distributed_sampler(loader)
