"""A user's loader in a hand-written loop: shared out among the ranks, never padded, and able to resume."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import BatchSampler

from torchere.accelerators import Accelerator
from torchere.batches.nesting import move_to_device
from torchere.data.distributed_loader import NO_BATCH, DistributedLoader, LoaderSettings
from torchere.data.distribution import distribute
from torchere.errors import CheckpointError, warn
from torchere.fabric.rounds import Round, Rounds
from torchere.trainer.checkpointing import rank_records, resume_warnings
from torchere.trainer.loops.uneven import UnevenBatches
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.state import TRAIN

_FORMAT = 1


@dataclass
class _Pass:
    """One iteration over the loader, with what its order was drawn from."""

    source: DistributedLoader
    epoch: int
    random_at_start: dict[str, Any]
    objects_at_start: dict[str, Any]
    first_round: int = 0
    rounds: int = 0


class FabricLoader:
    """All ranks iterate it together. Other attributes are those of the user's ``loader``."""

    def __init__(self, loader: Any, settings: LoaderSettings, accelerator: Accelerator, rounds: Rounds) -> None:
        self.loader, self.device = loader, settings.device
        self._settings, self._accelerator, self._rounds = settings, accelerator, rounds
        self._strategy = accelerator.training_type_plugin
        self._source = distribute(loader, settings, self._strategy)
        self._source.parts.snapshot()  # From here on, changes to its parts are noticed.
        self._epochs = self._passes_under_way = 0
        self._unfinished: _Pass | None = None
        self._saved: dict[str, Any] | None = None
        """This rank's record from ``load_state_dict``, if the next pass is to begin within an epoch."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        """The number of batches that a rank gets in a whole epoch."""
        if self._source.full_length is None:
            raise TypeError(f"The {self._settings.name} is a stream without a length.")
        return self._source.full_length

    def __iter__(self) -> Iterator[Any]:
        is_nested = self._passes_under_way > 0  # As when a loop scores its training set.
        source = (
            distribute(self.loader, replace(self._settings, is_first=False), self._strategy)
            if is_nested
            else self._source
        )
        self._passes_under_way += 1
        outer = self._unfinished if is_nested else None
        try:
            current, arrive = self._resume(source) if self._saved else (self._begin(source), lambda: None)
            joint_calls = self._rounds.joint_calls
            with closing(source.rounds()) as rounds:
                for batch, size, is_uneven in rounds:
                    current.rounds, self._unfinished = source.consumed, current
                    if self._strategy.data_parallel_size == 1:
                        yield batch
                    else:
                        yield from self._in_round(current, batch, size, is_uneven, joint_calls)
                    del batch
            arrive()
            self._unfinished = None
        finally:
            self._passes_under_way -= 1
            if is_nested:
                self._unfinished = outer
                source.close()

    def _begin(self, source: DistributedLoader) -> _Pass:
        current = _Pass(source, self._epochs, self._random(source).state_dict(), source.parts.snapshot())
        self._epochs += 1
        source.leave_out(0)
        source.set_epoch(current.epoch)
        return current

    def _random(self, source: DistributedLoader) -> RandomState:
        return RandomState(self._accelerator, {TRAIN: [source]})

    # A round on several ranks

    def _in_round(
        self, current: _Pass, batch: Any, size: int | None, is_uneven: bool, joint_calls: int
    ) -> Iterator[Any]:
        """``joint_calls`` is their count when the pass began."""
        is_idle = batch is NO_BATCH
        guard: AbstractContextManager[None] = nullcontext()
        if is_uneven and self._body_needs_all_ranks(current, joint_calls):
            batch = UnevenBatches(self._strategy, batch).batch
            batch = move_to_device(batch, self.device) if is_idle else batch
        elif is_idle:
            return
        elif is_uneven:
            guard = self._strategy.uneven_round()
        source = current.source
        has_full_batches = source.is_sharded and type(getattr(self.loader, "batch_sampler", None)) is BatchSampler
        may_differ = not has_full_batches or current.rounds == source.length
        self._rounds.begin(opened := Round(0 if is_idle else 1 if size is None else size, may_differ, is_idle))
        try:
            with guard:
                yield batch
        finally:
            self._rounds.end(opened)
        if is_idle and not (opened.has_backward or opened.was_asked):
            warn(
                f"The {self._settings.name} had no batch left for this rank, which got a copy of another's to keep the "
                "ranks in step. Leave it out of your totals: fabric.has_dummy_batch says when."
            )

    def _body_needs_all_ranks(self, current: _Pass, joint_calls: int) -> bool:
        """Going by this pass's earlier rounds. If it does not, as in most evaluation, an idle rank skips the round."""
        if self._strategy.needs_every_rank_to_step or self._rounds.joint_calls > joint_calls:
            return True
        return current.rounds == current.first_round + 1 and torch.is_grad_enabled()

    # Saving and resuming

    def state_dict(self) -> dict[str, Any]:
        """The position, and each rank's random state. All ranks call this; rank 0 gets all of it."""
        source, unfinished = self._source, self._unfinished
        if self._saved:
            mine = self._saved
        elif unfinished:
            source = unfinished.source
            mine = {
                "epoch": unfinished.epoch,
                "objects": source.parts.state(unfinished.objects_at_start),
                "at_epoch_start": unfinished.random_at_start,
                "position": source.position(unfinished.rounds),
            }
        else:
            objects = source.parts.state(source.parts.snapshot())
            mine = {"epoch": self._epochs, "objects": objects, "carried_over": source.carried_over()}
        mine = mine | {"random": self._random(source).state_dict(), "unsaved": source.parts.unsaved()}
        return {"loader_format": _FORMAT, "ranks": rank_records.of_data_parallel_ranks(self._strategy, mine)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or state.get("loader_format") != _FORMAT:
            raise CheckpointError("This entry of the checkpoint is no state of a loader that this torchere can read.")
        saved, say, source = (
            rank_records.SavedRanks.select(state["ranks"], self._strategy),
            self._settings.trainer.say,
            self._source,
        )
        mine, has_same_ranks = saved.mine, saved.count == self._strategy.data_parallel_size
        say(resume_warnings.what_is_unsaved(mine["unsaved"]))
        if not has_same_ranks:
            say(f"{saved.count} ranks saved the {self._settings.name}, so the run will not repeat theirs to the bit.")
            mine = mine | {"carried_over": None} | ({} if source.follows_any_layout else {"objects": {}})
        self._epochs, self._unfinished, self._saved = mine["epoch"], None, mine if "position" in mine else None
        if not self._saved:
            source.parts.restore(mine["objects"])
            source.carry_over(mine["carried_over"])
        self._random(source).load_state_dict(mine["random"])

    def _resume(self, source: DistributedLoader) -> tuple[_Pass, Callable[[], None]]:
        """Draw the epoch's order as it was drawn, and pass over the batches that are done.

        The function gives the program its present random state back, if that has not happened yet.
        """
        saved, self._saved = self._saved or {}, None
        present = [self._accelerator.random_state()]

        def arrive(saw_the_same_batches: bool = True) -> None:
            if present:
                self._accelerator.set_random_state(present.pop())
                self._settings.trainer.say(None if saw_the_same_batches else resume_warnings.OTHER_BATCHES)

        self._random(source).load_state_dict(saved["at_epoch_start"])
        source.parts.restore(saved["objects"])
        current = self._begin(source)
        current.rounds = current.first_round = source.seek(saved["position"], arrive, lambda *_: None)
        return current, arrive
