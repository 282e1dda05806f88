"""How a loader is read on several ranks: its indices or its batches are shared out, or each rank reads its own."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler

from torchere.data import loaders
from torchere.data.combinations import IteratedCombination, loaders_in, warn_if_partly_shared_out
from torchere.data.cross_checks import check_same_lengths, warn_if_same_batch
from torchere.data.dataset_probe import warn_if_datasets_differ
from torchere.data.distributed_loader import NO_BATCH, DistributedLoader, LoaderSettings, can_be_sharded, least
from torchere.data.epoch_order import can_draw_at_once
from torchere.data.ranks import Ranks, gather_unless_alike
from torchere.data.sampler_mirror import SamplerMirror, may_depend_on_rank
from torchere.data.sampler_sharding import RecordingSampler, ShardedBatchSampler
from torchere.data.shared_batches import SharedBatches
from torchere.data.variants import prefetch_factor_of
from torchere.errors import ConfigurationError, warn

_SAMPLERS = ("sampler", "batch_sampler")
_ROUNDS_IN_HAND = 3  # Beside those read ahead: the one that is asked for, the one being copied, and one to draw in.


def distribute(loader: Any, settings: LoaderSettings, ranks: Ranks) -> DistributedLoader:
    """The right kind of ``DistributedLoader`` for the user's loader. All ranks call this together."""
    if not hasattr(loader, "__iter__") or hasattr(loader, "__array__"):
        raise ConfigurationError(
            f"The {settings.name} is a {type(loader).__name__}. Pass a DataLoader, or another iterable of batches."
        )
    if ranks.data_parallel_size == 1:
        return DistributedLoader(loader, settings, ranks)
    if not can_be_sharded(loader, settings):
        if settings.training and settings.batches_per_update:
            raise _cannot_fix_updates_error(loader, settings)
        return PerRankLoader(loader, settings, ranks)
    return (ShardedByIndex if loaders.allows_variants(loader) else ShardedByBatch)(loader, settings, ranks)


def _cannot_fix_updates_error(loader: Any, settings: LoaderSettings) -> ConfigurationError:
    if not loaders.is_indexed(loader):
        cause, fix = "is a stream, or no DataLoader", "Pass a DataLoader over an indexed dataset"
    elif loaders.has_distributed_sampler(loader):
        cause, fix = "has a DistributedSampler", "Drop the sampler, and pass shuffle=True if it shuffled"
    else:
        cause, fix = "is not shared out, by use_distributed_sampler=False", "Give all ranks one loader, and drop that"
    return ConfigurationError(
        f"batches_per_update={settings.batches_per_update} needs one order of batches for any number of ranks, but "
        f"each rank reads a {settings.name} of its own, because that {cause}. {fix}; or use accumulate_grad_batches."
    )


class _OnSeveralRanks(DistributedLoader):
    def _plan(self) -> None:
        batcher = getattr(self.loader, "batch_sampler", None)
        # torch's BatchSampler reads its size anew for each batch, unless it drops the last.
        self._batcher = batcher if type(batcher) is BatchSampler and not batcher.drop_last else None
        self._planned_batch_size = getattr(self._batcher, "batch_size", None)
        super()._plan()

    def _of_ranks(self, measures: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        return gather_unless_alike(measures, self.ranks, "measuring a loader")

    def _ended_early_error(self) -> ConfigurationError:
        return ConfigurationError(
            f"The {self.settings.name} ended early on rank {self.ranks.data_parallel_rank}, while other ranks go on. "
            "A StopIteration from the dataset, its transforms or the collate function does that."
        )


class ShardedLoader(_OnSeveralRanks):
    """The batches of one loader, shared out among the ranks. Nothing is padded, so the last round may be uneven."""

    is_sharded = True
    _sharer: ShardedBatchSampler | SharedBatches
    _has_measured = _cuts_up_last_round = False

    def _measure(self) -> int | None:
        loader = self.loader
        read_ahead = loader.num_workers * prefetch_factor_of(loader, self.settings.prefetch_factor)
        mine = (loaders.length_of(loader.dataset), super()._measure(), read_ahead)
        samples, batches, reads_ahead = zip(*self._of_ranks(mine), strict=True)
        # Once the ranks draw apart, a sampler that makes its batches at random may count them differently on each.
        may_differ = self._has_measured and not self._has_stock_samplers
        check_same_lengths(samples, batches[:1] * len(batches) if may_differ else batches, self.settings.name)
        self._has_measured, self._workers_read_ahead = True, max(reads_ahead)
        return batches[0]  # type: ignore[no-any-return]

    def _rounds_in(self, available: int | None) -> tuple[int | None, bool]:
        rank_count, batches = self.ranks.data_parallel_size, available
        if batches is not None and self._drops_uneven:
            batches -= batches % rank_count
        if self.settings.training and not self.layout.batches_per_update:
            whole = batches and math.ceil(batches / rank_count)
            rounds = self._limited(whole)
            limit = None if rounds is None or rounds == whole else rounds * rank_count
        else:
            taken = self._limited(batches)
            if taken and self._drops_uneven:
                taken = max(rank_count, taken - taken % rank_count)
            rounds, limit = taken and self.layout.rounds_for(taken), None if taken == batches else taken
        self._sharer.limit = limit
        return rounds, limit is None

    def batch_index(self, round_index: int) -> int:
        return self.layout.batches_in(round_index) + self.ranks.data_parallel_rank

    def _agree_on_round(self, index: int, batch: Any) -> tuple[Any, int]:
        served = self._sharer.ranks_served(index)
        if self._available is not None:  # An endless sampler may have a length.
            left = self._available - self._left_out - self.layout.batches_in(index)
            served = served if self._cuts_up_last_round and left > 0 else min(served, left)
        if self.ranks.data_parallel_rank >= served:
            return NO_BATCH, served
        if batch is NO_BATCH:
            raise self._ended_early_error()
        return batch, served

    def _on_round_skipped(self, index: int) -> None:
        self._sharer.ranks_served(index)


class ShardedByIndex(ShardedLoader):
    """Each rank loads only its own batches, through a variant of the loader."""

    _sharer: ShardedBatchSampler
    _has_warned = False

    def __init__(self, loader: Any, settings: LoaderSettings, ranks: Ranks) -> None:
        self._samplers: list[Any] = []
        self._most_read_ahead = 0
        super().__init__(loader, settings, ranks)
        if settings.is_first:
            warn_if_datasets_differ(loader, self.parts, settings.name, ranks)

    def _recording_sampler(self) -> RecordingSampler:
        self._sharer = ShardedBatchSampler(loaders.index_sampler(self.loader), self.ranks, layout=self.layout)
        return self._sharer

    def _plan(self) -> None:
        super()._plan()
        sharer, loader = self._sharer, self.loader
        # It never falls, because persistent workers keep their number.
        ahead = max(self._most_read_ahead, self._workers_read_ahead + (self.settings.prefetch_batches or 0))
        self._most_read_ahead = ahead
        self._cuts_up_last_round = bool(self.settings.least_piece and self._batcher and self._has_stock_samplers)
        sharer.least_piece = (
            self.settings.least_piece() if self.settings.least_piece and self._cuts_up_last_round else 0
        )
        sharer.draws_at_once = can_draw_at_once(sharer.source)
        if self._has_stock_samplers:
            sharer.stride = max(64 if sharer.draws_at_once else 16, 512 // self.ranks.data_parallel_size) + ahead
            sharer.lead = 2 * sharer.stride
        else:  # A user's sampler may follow the training, so it is asked no sooner than it must be.
            sharer.stride, sharer.lead = 1, ahead and ahead + _ROUNDS_IN_HAND
        samplers = loaders.samplers_of(loader)
        if list(map(id, samplers)) != list(map(id, self._samplers)):
            self._samplers, sharer.mirror = samplers, None
            if may_depend_on_rank(loader) or not sharer.draws_at_once:
                sharer.mirror = SamplerMirror(loader, self.parts.sampling_states, self.settings.name, self.ranks)

    def _agree_on_round(self, index: int, batch: Any) -> tuple[Any, int]:
        if self._batcher is not None and self._batcher.batch_size != self._planned_batch_size:
            self._warn_of_late_batch_size()
        return super()._agree_on_round(index, batch)

    def position(self, rounds: int) -> dict[str, Any]:
        return super().position(rounds) | {"stride": self._sharer.stride}

    def seek(
        self, position: dict[str, Any], on_arrival: Callable[[bool], None], on_progress: Callable[[int, bool], None]
    ) -> int:
        """Without the key ``stride``, a sampler's saved state is many rounds ahead. Skipping finds the right one."""
        if "stride" not in position and "objects" in position:
            others = {path: state for path, state in position["objects"].items() if not path.startswith(_SAMPLERS)}
            position = position | {"objects": others}
        return super().seek(position, on_arrival, on_progress)

    def _warn_of_late_batch_size(self) -> None:
        if self._has_stock_samplers and not self._has_warned and self.ranks.is_global_zero:
            self._has_warned = True
            warn(
                f"The {self.settings.name}'s batch size was changed within an epoch. On several ranks, up to "
                f"{self._sharer.lead} batches are shared out in advance, and those keep the old size. Change it "
                "between epochs, or use a subclass of BatchSampler, which is asked for each batch in its turn."
            )


class ShardedByBatch(ShardedLoader):
    """For a loader that allows no variant. Each rank loads all batches, and keeps its own."""

    def __init__(self, loader: Any, settings: LoaderSettings, ranks: Ranks) -> None:
        super().__init__(loader, replace(settings, prefetch_batches=settings.prefetch_batches and None), ranks)
        self._iterator.shared = self._shared
        if settings.is_first:
            settings.trainer.say(
                f"The {settings.name}, a {type(loader).__name__}, iterates in a way of its own, so every rank loads "
                "all of its batches and keeps its share. With a DistributedSampler, each would load only its own."
            )

    @property
    def _seeds_workers_by_rank(self) -> bool:
        return False

    def _recording_sampler(self) -> None:
        name, compares = self.settings.name, self.settings.is_first
        self._sharer = self._shared = SharedBatches(self.loader, self.parts, name, self.ranks, self.layout, compares)


class PerRankLoader(_OnSeveralRanks):
    """Each rank reads a loader of its own, and they may run out of batches at different times."""

    _compared = False

    def __init__(self, loader: Any, settings: LoaderSettings, ranks: Ranks) -> None:
        super().__init__(loader, settings, ranks)
        lengths = self._lengths
        if settings.is_first and settings.may_shard and ranks.is_global_zero:
            warn_if_partly_shared_out(loader, settings.name)
        if self._drops_uneven and lengths and max(lengths) - min(lengths) > 1 and ranks.is_global_zero:
            self._warn_of_dropping()

    def _plan(self) -> None:
        self._own_length: int | None = None
        self._trusts_lengths = True
        super()._plan()

    def _measure(self) -> int | None:
        own = super()._measure()
        # A pass that is under way does not shrink with it: the length of a sampler may count what is left.
        self._own_length = max(own or 0, self._own_length) if self._own_length else own
        is_sure = self._has_stock_samplers and loaders.allows_variants(self.loader)
        is_sure = is_sure and own == loaders.length_of(loaders.index_sampler(self.loader))
        mine = (self._own_length, is_sure, self._is_indexed, self._drops_uneven)
        lengths, sure, indexed, drops = zip(*self._of_ranks(mine), strict=True)
        self._is_indexed, self._drops_uneven = all(indexed), any(drops)
        self._lengths = lengths if self._is_indexed and None not in lengths else None
        self._sorted_lengths = sorted(self._lengths or ())
        # The length of a stream, or of a user's sampler, is only a claim. Such ranks ask each other every round.
        self._trusts_lengths = all(sure) and self._trusts_lengths
        return None if None in lengths else (min if self._drops_uneven else max)(lengths)

    def _follow_growth(self) -> None:
        """Lengths that have changed within the pass no longer say which ranks have a batch."""
        planned = self._lengths
        super()._follow_growth()
        self._trusts_lengths &= self._lengths == planned

    def _read_limit(self) -> int | None:
        return least(self.length, self._own_length)

    def _agree_on_round(self, index: int, batch: Any) -> tuple[Any, int]:
        if self._own_length is not None and index >= self._own_length:
            batch = NO_BATCH
        is_as_planned = self._batcher is None or self._batcher.batch_size == self._planned_batch_size
        if self._lengths and self._trusts_lengths and is_as_planned:
            served = len(self._lengths) - bisect_right(self._sorted_lengths, index)
            if batch is NO_BATCH and index < self._lengths[self.ranks.data_parallel_rank]:
                raise self._ended_early_error()
        else:
            served = round(self.ranks.sum_data_parallel([batch is not NO_BATCH])[0])
        if served == self.ranks.data_parallel_size and not self._compared:
            self._compared = True
            self._compare_first_batches(batch)
        return batch, served

    def _compare_first_batches(self, batch: Any) -> None:
        """Of a combination, each stream is compared by itself: one may be shared out, and another not."""
        loader, name = self.loader, self.settings.name
        if not isinstance(loader, IteratedCombination):
            warn_if_same_batch(batch, name, self.ranks)
            return
        for index, (part, own) in enumerate(zip(loaders_in(loader), loader.parts_of_batch(batch), strict=True)):
            if not can_be_sharded(part, self.settings):  # Else it has had its warning.
                warn_if_same_batch(own, f"{name}'s loader {index}", self.ranks)
