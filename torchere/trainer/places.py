"""A rank's place in training: all that it needs, beside weights and counters, to go on to the same bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torchere.data.feeds import Feed
from torchere.data.metric_objects import metric_states, set_metric_states
from torchere.hooks import overrides
from torchere.module import Module
from torchere.seed import branch_off
from torchere.trainer.inexact import OTHER_BATCHES, what_is_inexact
from torchere.trainer.ledger import merge
from torchere.trainer.random_state import random_state, set_random_state
from torchere.trainer.repeated_hooks import BeforeHook, undo
from torchere.trainer.state import TRAIN, VALIDATE, Phase
from torchere.trainer.updates import Updates
from torchere.trainer.user_state import (
    collected_outputs,
    list_lengths,
    schedule_of,
    set_collected_outputs,
    set_schedule,
    set_switches,
    switches_of,
)

if TYPE_CHECKING:
    from torchere.trainer.run import Run

_BETWEEN_EPOCHS = (Phase.NEXT_EPOCH, Phase.START)
_APPLIED_LATER = {"undo", "gradients"}  # A run with nothing left to train ends as the saved one did.


class Places:
    """Notes the ranks' places for a checkpoint, and returns to them.

    The order of an epoch was drawn as it began. So a resumed epoch begins again from the random state of that
    moment, passes over the batches that are done, and only then takes up the state of the moment of saving.
    """

    def __init__(self, run: Run, updates: Updates) -> None:
        self._run = run
        self._trainer = run.trainer
        self._updates = updates
        self._at_epoch_start: dict[str, Any] = {}
        self._samplers_at_epoch_start: list[Any] = []
        self._lists_at_epoch_start: dict[str, int] = {}
        self._saved: list[dict[str, Any]] = []
        self._to_apply: dict[str, Any] = {}
        """The rest of a saved record, which waits for training to go on."""
        self._at_reload: dict[str, Any] | None = None
        self._switches_at_start: dict[str, bool] = {}
        self._switches_in_training: dict[str, bool] = {}
        self._before_last_hooks: BeforeHook | None = None
        self._has_branched = False
        self.frozen: dict[str, Any] | None = None
        """The record of the moment when training ended. What runs after it does not move the place."""

    @property
    def is_resuming(self) -> bool:
        return bool(self._saved)

    # Saving: all ranks call these together

    def record(self) -> dict[str, Any]:
        """What a checkpoint holds under ``"loops"``. Rounds that wait for their update are left to be done again."""
        if self.frozen:
            return self.frozen | (self._before_last_hooks.record() if self._before_last_hooks else {})
        if self._saved:  # Not yet back at the saved place.
            return {"progress": self._counters(0), "ranks": self._saved} | self._to_apply
        pending = min(self._updates.pending, self._trainer.progress.rounds)
        mine = self._own_place(pending) | self._own_data_place(pending) | self._own_metrics()
        ranks = self._trainer.strategy.gather_objects(mine, "saving a checkpoint")
        gradients = self._updates.loose_gradients()
        return {"progress": self._counters(pending), "ranks": ranks} | ({"gradients": gradients} if gradients else {})

    @property
    def _is_in_epoch(self) -> bool:
        return Phase.START < self._trainer.progress.phase < Phase.DECISIONS

    def _own_place(self, pending: int) -> dict[str, Any]:
        run, progress = self._run, self._trainer.progress
        is_amid_round = progress.phase == Phase.BATCHES and run.feeds[TRAIN][0].consumed > progress.rounds
        # Validation, or a hook that saves, may have switched the module for the moment.
        is_between_rounds = progress.phase == Phase.BATCHES and progress.rounds and self._trainer.metrics.batch is None
        is_in_no_hook = self._trainer.training and (is_between_rounds or progress.phase in _BETWEEN_EPOCHS)
        switches = switches_of(run.module) if is_in_no_hook else self._switches_in_training
        return {
            "random": random_state(run),
            "is_exact": not (pending or is_amid_round or run.is_amid_evaluation),
            "switches": {name: on for name, on in switches.items() if self._switches_at_start.get(name, on) != on},
        }

    def _own_data_place(self, pending: int) -> dict[str, Any]:
        progress = self._trainer.progress
        place: dict[str, Any] = {"at_reload": self._at_reload}
        for feed in self._run.feeds.get(TRAIN, ()):
            if progress.phase != Phase.BATCHES or not feed.consumed:
                place["carried_over"] = feed.carried_over()
            memory = feed.sampler_memory
            place["samplers"] = memory.state(self._samplers_at_epoch_start if self._is_in_epoch else memory.snapshot())
            if self._is_in_epoch:
                place |= {"at_epoch_start": self._at_epoch_start, "position": feed.position(progress.rounds - pending)}
        return place

    def _own_metrics(self) -> dict[str, Any]:
        module, metrics, in_epoch = self._run.module, self._trainer.metrics, self._is_in_epoch
        place: dict[str, Any] = {"metrics": metrics.latest()}
        if in_epoch and metrics.training_epoch:
            place["totals"] = {name: total.as_plain() for name, total in metrics.training_epoch.totals.items()}
        if in_epoch and overrides(module, "on_train_epoch_end", Module):
            place["collected"] = collected_outputs(module, self._lists_at_epoch_start)
        # At an epoch's end the logged ones are about to be reset.
        logged = {t.metric_path for t in metrics.epoch.totals.values()} if metrics.epoch else set()
        logged = set() if in_epoch and metrics.epoch and metrics.epoch.training else logged
        return place | {"metric_objects": {path: s for path, s in metric_states(module).items() if path not in logged}}

    def _counters(self, pending: int) -> dict[str, Any]:
        progress = self._trainer.progress
        rounds, total = progress.rounds - pending, progress.total_rounds - pending
        return asdict(replace(progress, rounds=rounds, total_rounds=total, phase=int(progress.phase)))

    def freeze(self) -> None:
        """An epoch that is cut short still gets its last hooks, which may step a scheduler before its time."""
        if not self.frozen:
            is_cut_short = self._trainer.progress.phase == Phase.BATCHES
            self.frozen = self.record() | ({"schedule": schedule_of(self._trainer)} if is_cut_short else {})

    @contextmanager
    def ending_early(self) -> Iterator[None]:
        """Around those last hooks. What they change is noted, for a resumed run to undo."""
        self._before_last_hooks = BeforeHook(self._trainer, "on_train_epoch_end")
        try:
            yield
            self.frozen = self.record()
        finally:
            self._before_last_hooks = None

    def note_switches(self) -> None:
        """Call while layers are frozen, and in the modes, as they are for training."""
        self._switches_in_training = switches_of(self._run.module)

    # Resuming

    def expect(self, record: dict[str, Any]) -> None:
        vars(self._trainer.progress).update(record["progress"])
        self._saved, self._to_apply = record["ranks"], {key: record[key] for key in record.keys() & _APPLIED_LATER}
        self._trainer.metrics.set_latest(self._mine["metrics"])
        if "schedule" in record:
            set_schedule(self._trainer, record["schedule"])

    def expect_unrecorded(self) -> None:
        """Go on from the counters alone, with the random state as it is."""
        position = {"rounds": self._trainer.progress.rounds, "offset": 0}
        self._saved = [
            {"metrics": {}, "metric_objects": {}, "is_exact": True, "position": position}
        ] * self._trainer.world_size

    @property
    def _mine(self) -> dict[str, Any]:
        rank = self._trainer.global_rank
        return self._saved[rank if rank < len(self._saved) else 0]

    def open_feeds(self) -> None:
        saved = self._mine if self._saved else {}
        self._at_reload = saved.get("at_reload")
        self._run.open_training_feeds(self._at_reload)
        for feed in self._run.feeds[TRAIN] if len(self._saved) == self._trainer.world_size else ():
            feed.carry_over(saved.get("carried_over"))

    def begin_epoch(self) -> Feed:
        """Set the random state that this epoch's order is drawn from, and return the feed to draw it with."""
        trainer, progress = self._trainer, self._trainer.progress
        self._switches_at_start = self._switches_at_start or switches_of(self._run.module)
        # Rank 0 alone walks a dealt sampler, so its memory serves any number of ranks.
        is_mine = len(self._saved) == trainer.world_size or (
            self._saved and self._run.feeds[TRAIN][0].follows_any_layout
        )
        samplers = self._mine.get("samplers", []) if is_mine else []
        if self._saved:
            trainer.say(what_is_inexact(self._run, self._mine, len(self._saved)))
            self._apply_the_rest()
            if "random" in self._mine:
                set_random_state(self._run, self._mine.get("at_epoch_start", self._mine["random"]))
                self._has_branched = trainer.global_rank < len(self._saved)
            if progress.phase == Phase.START:
                self._take_up_state()
                self._saved = []
        if not self._has_branched and self._run.feeds[TRAIN][0].dealt and trainer.global_rank:
            branch_off(trainer.global_rank)  # Or all ranks would draw the same dropout masks and noise.
        self._has_branched = True
        self._at_epoch_start, self._lists_at_epoch_start = random_state(self._run), list_lengths(self._run.module)
        if self._run.reload_feeds_if_due(progress.epoch):
            self._at_reload, samplers = self._at_epoch_start["accelerator"], []
        feed = self._run.feeds[TRAIN][0]
        feed.sampler_memory.restore(samplers)
        self._samplers_at_epoch_start = feed.sampler_memory.snapshot()
        feed.leave_out(0)
        return feed

    def _apply_the_rest(self) -> None:
        record, self._to_apply = self._to_apply, {}
        if "undo" in record:
            undo(self._trainer, record["undo"])
        for name, parameter in self._run.module.named_parameters():
            if name in record.get("gradients", ()):
                parameter.grad = record["gradients"][name].to(parameter)

    def return_to_saved(self, feed: Feed, validate_if_due: Callable[[], None]) -> None:
        """Go to the place within an epoch, after that epoch's start hook has run again."""
        trainer, progress, mine = self._trainer, self._trainer.progress, self._mine
        is_new_rank = trainer.global_rank >= len(self._saved)
        self._take_up_state()
        self._saved = []
        to_draw_order = random_state(self._run)
        set_random_state(
            self._run,
            mine.get("random", to_draw_order),
            (VALIDATE,) if progress.phase == Phase.BATCHES else (TRAIN, VALIDATE),
        )
        if is_new_rank:
            branch_off(trainer.global_rank)
        if progress.phase == Phase.BATCHES:
            now: dict[str, Any] = {}
            # The training loader's own generators are left out: passing over the batches brings them along.
            progress.rounds = feed.seek(mine["position"], partial(self._arrive, now))
            validate_if_due()
            now.update(random_state(self._run))
            set_random_state(self._run, to_draw_order, (TRAIN,))

    def _arrive(self, state: dict[str, Any], came_the_same_way: bool) -> None:
        set_random_state(self._run, state, (VALIDATE,))
        self._trainer.say(None if came_the_same_way else OTHER_BATCHES)

    def _take_up_state(self) -> None:
        trainer, mine = self._trainer, self._mine
        trainer.metrics.set_latest(mine["metrics"])
        set_switches(self._run.module, mine.get("switches", {}))
        self.note_switches()
        inherited = self._saved[trainer.global_rank :: trainer.world_size]
        collected = [place.get("collected", {}) for place in inherited]
        set_collected_outputs(self._run.module, collected, trainer.strategy.root_device)
        self._lists_at_epoch_start |= {name: 0 for of_rank in collected for name in of_rank}
        if "totals" in mine:
            trainer.metrics.take_up(merge(place["totals"] for place in inherited))
        if len(self._saved) == trainer.world_size:
            set_metric_states(self._run.module, mine["metric_objects"])
