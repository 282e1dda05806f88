"""A user's loader as one rank sees it.

It yields rounds, which all ranks go through together: in each, every rank gets one batch. A round is uneven if some
ranks get none, as at the end of an epoch, or of an update whose ``batches_per_update`` the ranks do not divide. Ranks
here are always data-parallel ones.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchere.data import loaders
from torchere.data.combinations import COMBINATIONS, loaders_in
from torchere.data.epoch_watch import EpochWatch
from torchere.data.fetcher import Fetcher, Profiler
from torchere.data.limits import apply_limit, empty_error
from torchere.data.loader_iterator import LoaderIterator, Seek
from torchere.data.loader_parts import LoaderParts
from torchere.data.loader_traits import traits_of
from torchere.data.persistent_workers import StaleCopyWarning
from torchere.data.ranks import Ranks
from torchere.data.round_layout import RoundLayout
from torchere.data.sampler_sharding import RecordingSampler
from torchere.data.transfer import Transfer
from torchere.data.variants import Unshuffled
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
    limit: Callable[[], float]
    """Asked before each pass: a number of rounds, or a fraction of them.

    In sharded evaluation, and with ``batches_per_update``, it counts the loader's batches.
    """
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
    is_first: bool = True
    """False for a loader that replaces one of its stage. What is slow, or said once, is left out for it."""
    epoch_watch: EpochWatch | None = None
    batches_per_update: int | None = None
    """That of the fit which the loader belongs to. If set, the batches that count do not depend on the ranks."""
    least_piece: Callable[[], int] | None = None
    """If set, a last round with too few batches is cut up among the ranks, in pieces of at least so many samples."""

    def layout(self, rank_count: int) -> RoundLayout:
        return RoundLayout(rank_count, self.batches_per_update if self.training else None)


class DistributedLoader:
    """The base class serves a single rank, for which each round is one batch."""

    is_sharded = False
    length: int | None
    """The number of rounds in this epoch, where that is known beforehand. A stream may end sooner."""
    full_length: int | None
    """The same, without the batches that a resume with another layout leaves out."""
    _taken: int | None
    """What the limit leaves of the loader's length, in the limit's own unit."""

    def __init__(self, loader: Any, settings: LoaderSettings, ranks: Ranks) -> None:
        self.loader = loader
        self.parts = LoaderParts(loader, settings.trainer, settings.owners)
        self.settings = settings
        self.ranks = ranks
        self.layout = settings.layout(ranks.data_parallel_size)
        self.indices: Any = None
        """The dataset indices of the latest batch, if a sampler gave them."""
        self._of_latest: Any = None
        self._start = self.consumed = self._left_out = self._grown_to = 0
        rank = ranks.data_parallel_rank * self._seeds_workers_by_rank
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
        is_persistent = isinstance(loader, DataLoader) and loader.persistent_workers and ranks.is_global_zero
        self._stale_copy = StaleCopyWarning(loader, settings.name, self.parts.outside) if is_persistent else None
        self._plan()
        if settings.epoch_watch:
            settings.epoch_watch.watch(self.parts)

    @property
    def _seeds_workers_by_rank(self) -> bool:
        return self.is_sharded or workers_are_seeded()

    def _recording_sampler(self) -> RecordingSampler | None:
        loader = self.loader
        can_be_recorded = loaders.is_indexed(loader) and loaders.allows_variants(loader) and loader.in_order
        # A loader that can save its position must keep its own sampler, whose state is part of that.
        is_recorded = can_be_recorded and not hasattr(loader, "state_dict")
        return RecordingSampler(loaders.index_sampler(loader)) if is_recorded else None

    # Planning a pass

    def refresh(self) -> None:
        """Between passes, update ``length``. An empty loader is no error yet: a hook may still fill it."""
        with suppress(ConfigurationError):
            self._plan()

    def _plan(self) -> None:
        """Read the loader's present settings and length. All ranks call this together."""
        if isinstance(self.loader, (*COMBINATIONS, Unshuffled)):
            self.loader.follow()
        self._iterator.follow_loader()
        self.fetcher.traits = traits_of(self.loader)
        self._iterator.is_read_ahead = self.fetcher.copies_ahead or bool(self.settings.prefetch_batches)
        keeps_all = self.is_sharded and self.settings.batches_per_update is not None
        self._drops_uneven = loaders.drops_last(self.loader) and not keeps_all
        self._is_indexed = loaders.is_indexed(self.loader)
        self._has_stock_samplers = self._is_indexed and all(map(loaders.has_stock_samplers, loaders_in(self.loader)))
        self._set_length(self._measure())

    def _measure(self) -> int | None:
        """How many batches the loader has now. All ranks get the same number."""
        if self._is_indexed and not self._has_stock_samplers:
            return self.parts.sampling_states.length_without_drawing(self.loader)
        return loaders.length_of(self.loader)

    def _set_length(self, available: int | None) -> None:
        self.full_length, self._reads_all = self._rounds_in(available)
        self._available = available
        self._shorten_by_left_out()

    def _rounds_in(self, available: int | None) -> tuple[int | None, bool]:
        """The rounds of a pass over so many batches, and whether the limit leaves them all in."""
        rounds = self._limited(available)
        if self.settings.batches_per_update and self._iterator.sampler is not None:
            # As on several ranks, workers that read ahead must not move the sampler beyond the limit.
            self._iterator.sampler.limit = None if rounds == available else rounds
        return rounds, rounds == available

    def _limited(self, available: int | None) -> int | None:
        if available == 0:
            raise empty_error(self.loader, self.settings.name)
        self._taken = apply_limit(available, self.settings.limit(), self.settings.name)
        return self._taken

    def _follow_growth(self) -> None:
        """Before the last planned round. A smaller batch size, or the sampler itself, may have lengthened the pass."""
        available = self._measure()
        if available and self._available and available > self._available:
            self._set_length(available)
            self._grown_to = available

    def set_epoch(self, epoch: int) -> None:
        for sampler in loaders.samplers_of(self.loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        if self.settings.training:  # For the hooks that come next.
            self.refresh()

    def batch_index(self, round_index: int) -> int:
        """Where this rank's batch of that round stands in the user's loader."""
        return round_index

    @property
    def updates_per_epoch(self) -> int | None:
        """With ``batches_per_update``, those of a whole epoch."""
        return self.full_length and math.ceil(self.full_length / self.layout.rounds_per_update)

    def updates_after(self, rounds: int) -> int:
        """With ``batches_per_update``, how many of this epoch's are done, also those that a resume has left out."""
        left_out = RoundLayout(self.layout.batches_per_update or 1).rounds_for(self._left_out)
        return left_out + math.ceil(rounds / self.layout.rounds_per_update)

    # A pass

    def rounds(self, at_most: int | None = None) -> Generator[Round, None, None]:
        """One epoch, or its beginning. Close the generator if you leave it early."""
        index, self._start = self._start, 0
        iterator, rank_count, watch = self._iterator, self.ranks.data_parallel_size, self.settings.epoch_watch
        self._begin_pass()
        # A stream with a length may be endless, and would lose a batch if it were asked for one more.
        is_subclass = isinstance(self.loader, DataLoader) and not loaders.allows_variants(self.loader)
        reads_to_the_end = self._reads_all and at_most is None and (self._is_indexed or is_subclass)
        stop = least(self.length, at_most)
        iterator.limit = None if reads_to_the_end else least(self._read_limit(), at_most)
        with closing(iter(self.fetcher)) as batches:
            while stop is None or index < stop:
                batch, size = next(batches, NO_BATCH), None
                if batch is not NO_BATCH:
                    size, self.indices, self._of_latest = iterator.batch_infos.popleft()
                if reads_to_the_end and index + 1 == stop:
                    self._follow_growth()
                    stop = self.length
                served: int = batch is not NO_BATCH
                if rank_count > 1:
                    batch, served = self._agree_on_round(index, batch)
                if not served or (served < rank_count and self._drops_uneven):
                    if batch is not NO_BATCH and not self.is_sharded and next(batches, NO_BATCH) is not NO_BATCH:
                        self._warn_of_dropping()
                    break
                if watch and index == 0:
                    watch.note_first_batch(batch, self._is_indexed)
                index = self.consumed = index + 1
                yield batch, size, served < rank_count
                del batch
            else:
                next(batches, None)  # Let the loader end, as a plain loop does: a sampler may draw as it does.
        iterator.wraps_around |= at_most is not None
        if watch:
            watch.end_pass()

    def _begin_pass(self) -> None:
        self._plan()
        if self.is_seeking:
            self._keep_growth()
        if self._stale_copy:
            self._stale_copy.begin_pass(self.workers_are_running)
        if self.settings.epoch_watch:
            self.settings.epoch_watch.begin_pass()

    def _keep_growth(self) -> None:
        """A resumed pass is as long as the saved one had become."""
        if self._grown_to > (self._available or math.inf):
            self._set_length(self._grown_to)

    def _warn_of_dropping(self) -> None:
        warn(
            f"The {self.settings.name} has drop_last=True, so it ends when the first rank runs out of batches, and "
            "other ranks leave several batches unread. Share the data out evenly, or pass drop_last=False."
        )

    def _read_limit(self) -> int | None:
        return self.length

    def _agree_on_round(self, index: int, batch: Any) -> tuple[Any, int]:
        """This rank's batch, or ``NO_BATCH`` if it lies beyond the loader's length, and how many ranks have one."""
        raise NotImplementedError

    def _on_round_skipped(self, index: int) -> None:
        pass

    # Saving and restoring the position

    def position(self, rounds: int) -> dict[str, Any]:
        """This rank's position after so many rounds of the epoch."""
        position = self._layout() | {"rounds": rounds, "offset": getattr(self._iterator.sampler, "offset", 0)}
        position |= {"grown_to": self._grown_to} if self._grown_to else {}
        is_exact = rounds == self.consumed > 0  # Else the loader has moved on, and only a replay finds the position.
        if is_exact and self._iterator.seek:  # Still on the way to it.
            return position | self._iterator.seek.position
        position |= self._iterator.worker_states(rounds) if rounds and not self._iterator.seek else {}
        return position | (self._iterator.position(self._of_latest) if is_exact else {})

    def _layout(self) -> dict[str, Any]:
        layout = {"world_size": self.ranks.data_parallel_size, "batch_size": getattr(self.loader, "batch_size", None)}
        per_update = self.layout.batches_per_update
        return layout | ({"batches_per_update": per_update} if per_update else {})

    def seek(
        self, position: dict[str, Any], on_arrival: Callable[[bool], None], on_progress: Callable[[int, bool], None]
    ) -> int:
        """Make the next epoch start at ``position``. Returns the index of its first round.

        ``on_progress`` is told of each round that is passed over on the way, and whether its batch had to be loaded.
        With another world size, batch size or update size, the rest of the data makes a shorter epoch of its own.
        """
        self.refresh()
        rounds: int = position["rounds"]
        offset, details, present = position["offset"], position, self._layout()
        saved = present | {"batches_per_update": None} | position
        if saved["batches_per_update"] != self.layout.batches_per_update or any(
            saved[k] != present[k] for k in present
        ):
            (rounds, offset), details = self._in_present_layout(saved), {}
        self.leave_out(offset)
        self._grown_to = details.get("grown_to", 0)
        self._keep_growth()
        self._start = self.consumed = rounds
        if rounds or offset:  # Else the start of the epoch is the position.
            self._iterator.seek = Seek(
                details, rounds, self._on_round_skipped, on_progress, self._all_agree, on_arrival
            )
        return rounds

    def _in_present_layout(self, saved: dict[str, Any]) -> tuple[int, int]:
        """For a position that was saved in another layout: the rounds to pass over, and the batches to leave out."""
        layout, saved_layout = self.layout, RoundLayout(saved["world_size"], saved["batches_per_update"])
        batches = saved["offset"] + saved_layout.batches_in(saved["rounds"])
        if saved["batch_size"] and (batch_size := self._layout()["batch_size"]):
            batches = batches * saved["batch_size"] // batch_size
        if layout.batches_per_update and self._taken is not None:
            batches = min(batches, self._taken)  # The epoch's last round may not have been full.
        if self._can_leave_out:
            return 0, batches
        if not layout.batches_per_update:
            return batches // layout.rank_count, 0
        is_same_update_size = saved_layout.batches_per_update == layout.batches_per_update
        if not is_same_update_size and batches % layout.batches_per_update and batches != self._taken:
            raise ConfigurationError(
                f"The checkpoint was saved after {batches} batches of an epoch, where no update of batches_per_update="
                f"{layout.batches_per_update} ends, and the {self.settings.name} cannot start there. Resume with the "
                "settings that it was saved with, and change them from a checkpoint at the end of an epoch."
            )
        return layout.rounds_for(batches), 0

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
        self.consumed, self._left_out, self._grown_to = 0, batches, 0
        if self._iterator.sampler is not None:
            self._iterator.sampler.offset = batches
        self._shorten_by_left_out()

    def _shorten_by_left_out(self) -> None:
        self.length, batches = self.full_length, self._left_out
        if self.layout.batches_per_update and self._taken is not None:
            self.length = self.layout.rounds_for(max(0, self._taken - batches))
        elif self.full_length is not None and batches:
            rank_count = self.ranks.data_parallel_size
            total = min(self.full_length * rank_count, self._available or math.inf)
            round_off = math.floor if self._drops_uneven else math.ceil
            self.length = max(0, round_off((total - batches) / rank_count))

    @property
    def may_have_nothing_left(self) -> bool:
        """Whether an epoch without a round is no error, because a resume may have left out all of its batches."""
        return self.length == 0 or self._left_out > 0

    @property
    def restores_its_workers(self) -> bool:
        return self._iterator.own_state is None or self._iterator.own_state.tracks_workers

    @property
    def follows_any_layout(self) -> bool:
        """Whether a position that another number of ranks saved can be found to the sample."""
        return self._can_leave_out or self.layout.batches_per_update is not None

    @property
    def _can_leave_out(self) -> bool:
        return self._iterator.sampler is not None and (self.is_sharded or self.ranks.data_parallel_size == 1)

    @property
    def workers_are_running(self) -> bool:
        return self._iterator.workers_are_running

    def start_workers(self) -> None:
        """A loader draws a seed when its persistent workers start, and not in later epochs."""
        next(iter(self._iterator.source), None)

    def become(self, other: "DistributedLoader") -> None:
        """Take the place of a newly opened loader, for a loop that already holds this one."""
        self.__class__, self.__dict__ = type(other), vars(other)

    def close(self) -> None:
        self._of_latest = None  # It may be a batch on the device.
        self._iterator.close()


def can_be_sharded(loader: Any, settings: LoaderSettings) -> bool:
    return settings.may_shard and loaders.is_indexed(loader) and not loaders.has_distributed_sampler(loader)


def estimate_rounds(loader: Any, settings: LoaderSettings, rank_count: int) -> int | None:
    """The length that a training loader will have, if all ranks' loaders are like this one. It needs no collective."""
    batches = loaders.length_of(loader)
    if settings.batches_per_update and batches != 0:
        taken = apply_limit(batches, settings.limit(), settings.name)
        return taken and settings.layout(rank_count).rounds_for(taken)
    if batches and can_be_sharded(loader, settings):
        batches = batches // rank_count if loaders.drops_last(loader) else math.ceil(batches / rank_count)
    return apply_limit(batches, settings.limit(), settings.name) if batches != 0 else 0


def least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
