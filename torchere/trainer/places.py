"""A rank's place in training: all that it needs, beside weights and counters, to go on to the same bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from torchere.data.distributed_loader import DistributedLoader
from torchere.errors import warn
from torchere.hooks import overrides
from torchere.metric_objects import metric_states, set_metric_states
from torchere.module import Module
from torchere.plain_values import size_of
from torchere.seed import branch_off
from torchere.trainer.catching_up import CatchUpProgress
from torchere.trainer.inexact import OTHER_BATCHES, what_is_inexact, what_is_unsaved
from torchere.trainer.ledger import merge
from torchere.trainer.migrations import samplers_by_path
from torchere.trainer.parameter_groups import added_groups, adding_no_group_twice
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
    from torchere.trainer.trainer import Trainer

_BETWEEN_EPOCHS = (Phase.NEXT_EPOCH, Phase.START)
_APPLIED_LATER = {"undo", "gradients"}  # A run with nothing left to train ends as the saved one did.
_LARGE = 2**20  # Bytes, of what is saved unasked.


def may_stop(trainer: Trainer) -> bool:
    """Whether ``min_epochs`` and ``min_steps`` have been reached."""
    return trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)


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
        self._loader_at_epoch_start: dict[str, Any] = {}
        self._lists_at_epoch_start: dict[str, int] = {}
        self._saved: list[dict[str, Any]] = []
        self._to_apply: dict[str, Any] = {}
        """The rest of a saved record, which waits for training to go on."""
        self._at_reload: dict[str, Any] | None = None
        self._switches_at_start: dict[str, bool] = {}
        self._switches_in_training: dict[str, bool] = {}
        self._before_last_hooks: BeforeHook | None = None
        self._has_branched = False
        self._group_counts = [len(optimizer.param_groups) for optimizer in run.trainer.optimizers]
        self._told_of_size: set[str] = set()
        self._random_on_arrival: dict[str, Any] = {}
        """While a resumed epoch passes over the batches that are done, the random state that it will go on with."""
        self.awaits_last_hooks = False
        """Whether this run resumes within an epoch whose last validation and hooks the saved run had not reached."""
        self.frozen: dict[str, Any] | None = None
        """The record of the moment when training ended. What runs after it does not move the place."""

    @property
    def is_resuming(self) -> bool:
        return bool(self._saved)

    # Saving: all ranks call these together

    def record(self) -> dict[str, Any]:
        """What a checkpoint holds under ``"loops"``."""
        record = self._record_of_loop()
        # A stop that is being carried out is not kept: whoever resumes from that wants to train on.
        is_still_to_come = self._run.preemption.is_saving or not may_stop(self._trainer)
        if is_still_to_come and self._trainer.strategy.reduce_boolean_decision(self._trainer.should_stop, all=False):
            record = record | {"should_stop": True}
        return record

    def _record_of_loop(self) -> dict[str, Any]:
        added = added_groups(self._run.module, self._trainer.optimizers, self._group_counts)
        return self._record_of_ranks() | ({"added_groups": added} if any(added) else {})

    def _record_of_ranks(self) -> dict[str, Any]:
        """Rounds that wait for their update are left to be done again."""
        if self.frozen:
            return self.frozen | (self._before_last_hooks.record() if self._before_last_hooks else {})
        if self._saved:  # Not yet back at the saved place.
            return {"progress": self._counters(0), "ranks": self._saved} | self._to_apply
        pending = min(self._updates.pending, self._trainer.progress.rounds)
        data, metrics = self._own_data_place(pending), self._own_metrics()
        mine = self._own_place(pending) | data | metrics | {"unsaved": data["unsaved"] + metrics["unsaved"]}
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
            "random": self._random_on_arrival or random_state(run),
            "has_own_random_stream": self._has_branched,
            "is_exact": not (pending or is_amid_round or run.is_amid_evaluation),
            "switches": {name: on for name, on in switches.items() if self._switches_at_start.get(name, on) != on},
        }

    def _own_data_place(self, pending: int) -> dict[str, Any]:
        progress = self._trainer.progress
        place: dict[str, Any] = {"at_reload": self._at_reload, "unsaved": []}
        for feed in self._run.feeds.get(TRAIN, ()):
            if progress.phase != Phase.BATCHES or not feed.consumed:
                place["carried_over"] = feed.carried_over()
            snapshot = self._loader_at_epoch_start if self._is_in_epoch else feed.parts.snapshot()
            place |= {"loader_objects": feed.parts.state(snapshot), "unsaved": feed.parts.unsaved()}
            if self._is_in_epoch:
                place |= {"at_epoch_start": self._at_epoch_start, "position": feed.position(progress.rounds - pending)}
        return place

    def _own_metrics(self) -> dict[str, Any]:
        module, metrics, in_epoch = self._run.module, self._trainer.metrics, self._is_in_epoch
        place: dict[str, Any] = {"metrics": metrics.latest(), "unsaved": []}
        if in_epoch and metrics.training_epoch:
            place["totals"] = {name: total.as_plain() for name, total in metrics.training_epoch.totals.items()}
        if in_epoch and overrides(module, "on_train_epoch_end", Module):
            place["collected"], place["unsaved"] = collected_outputs(module, self._lists_at_epoch_start)
            self._warn_of_large(place["collected"])
        # At an epoch's end the logged ones are about to be reset.
        logged = {t.metric_path for t in metrics.epoch.totals.values()} if metrics.epoch else set()
        logged = set() if in_epoch and metrics.epoch and metrics.epoch.training else logged
        return place | {"metric_objects": {path: s for path, s in metric_states(module).items() if path not in logged}}

    def _warn_of_large(self, collected: dict[str, Any]) -> None:
        for name in collected.keys() - self._told_of_size if self._trainer.is_global_zero else ():
            if (size := size_of(collected[name])) > _LARGE:
                self._told_of_size.add(name)
                warn(
                    f"{type(self._run.module).__name__}.{name} adds {size / 2**20:.1f} MiB for each rank to a "
                    "checkpoint within an epoch. It is saved as a list that was empty when the epoch began, since "
                    "on_train_epoch_end may read it. If it holds data that is made again anyway, keep it in a tuple."
                )

    def _counters(self, pending: int) -> dict[str, Any]:
        progress = self._trainer.progress
        rounds, total = progress.rounds - pending, progress.total_rounds - pending
        return asdict(replace(progress, rounds=rounds, total_rounds=total, phase=int(progress.phase)))

    def freeze(self) -> None:
        """An epoch that is cut short still gets its last hooks, which may step a scheduler before its time."""
        if not self.frozen:
            self.frozen = self._record_of_loop()
            if self._trainer.progress.phase == Phase.BATCHES:
                counts = [len(optimizer.param_groups) for optimizer in self._trainer.optimizers]
                self.frozen |= {"schedule": schedule_of(self._trainer), "group_counts": counts}

    @contextmanager
    def ending_early(self) -> Iterator[None]:
        """Around those last hooks. What they change is noted, for a resumed run to undo."""
        self._before_last_hooks = BeforeHook(self._trainer, "on_train_epoch_end")
        try:
            yield
            self.frozen = self._record_of_loop()
        finally:
            self._before_last_hooks = None

    def note_epoch_start(self) -> None:
        """Call after the epoch's start hooks. A list that they have emptied collects this epoch's outputs too."""
        self._lists_at_epoch_start |= {name: 0 for name, length in list_lengths(self._run.module).items() if not length}
        self.note_switches()

    def note_switches(self) -> None:
        """Call while layers are frozen, and in the modes, as they are for training."""
        self._switches_in_training = switches_of(self._run.module)

    # Resuming

    def expect(self, record: dict[str, Any]) -> None:
        vars(self._trainer.progress).update(record["progress"])
        self._saved, self._to_apply = record["ranks"], {key: record[key] for key in record.keys() & _APPLIED_LATER}
        self._trainer.metrics.set_latest(self._mine["metrics"])
        self._trainer.should_stop = record.get("should_stop", False)
        self.awaits_last_hooks = self._trainer.progress.phase == Phase.BATCHES and "schedule" not in record
        for optimizer, count in zip(self._trainer.optimizers, record.get("group_counts", ()), strict=False):
            del optimizer.param_groups[count:]  # The hook that added them as the epoch was cut short will run again.
        if "schedule" in record:
            set_schedule(self._trainer, record["schedule"])

    def expect_unrecorded(self) -> None:
        """Go on from the counters alone, with the random state as it is."""
        position = {"rounds": self._trainer.progress.rounds, "offset": 0}
        self._saved = [
            {"metrics": {}, "metric_objects": {}, "is_exact": True, "position": position}
        ] * self._trainer.world_size

    def repeating_hooks(self) -> AbstractContextManager[None]:
        """Around the start hooks, which a resumed run calls a second time."""
        return adding_no_group_twice(self._trainer.optimizers) if self._saved else nullcontext()

    @property
    def _mine(self) -> dict[str, Any]:
        rank = self._trainer.global_rank
        return self._saved[rank if rank < len(self._saved) else 0]

    def open_feeds(self) -> None:
        saved = self._mine if self._saved else {}
        self._at_reload = saved.get("at_reload")
        self._run.open_training_feeds(self._at_reload)
        for feed in self._run.feeds[TRAIN]:
            feed.parts.snapshot()  # From here on, changes to its parts are noticed.
        for feed in self._run.feeds[TRAIN] if len(self._saved) == self._trainer.world_size else ():
            feed.carry_over(saved.get("carried_over"))

    def begin_epoch(self) -> DistributedLoader:
        """Set the random state that this epoch's order is drawn from, and return the feed to draw it with."""
        trainer, progress = self._trainer, self._trainer.progress
        self._switches_at_start = self._switches_at_start or switches_of(self._run.module)
        # Rank 0 alone walks a dealt sampler, so its memory serves any number of ranks.
        is_mine = len(self._saved) == trainer.world_size or (
            self._saved and self._run.feeds[TRAIN][0].follows_any_layout
        )
        loader_objects = self._saved_loader_objects() if is_mine else {}
        if self._saved:
            trainer.say(what_is_inexact(self._run, self._mine, len(self._saved)))
            trainer.say(what_is_unsaved(self._mine.get("unsaved", [])))
            self._apply_the_rest()
            if "random" in self._mine:
                set_random_state(self._run, self._mine.get("at_epoch_start", self._mine["random"]))
                is_new_rank = trainer.global_rank >= len(self._saved)
                self._has_branched = not is_new_rank and self._mine.get("has_own_random_stream", True)
            if progress.phase == Phase.START:
                self._take_up_state()
                self._saved = []
        if not self._has_branched and self._run.feeds[TRAIN][0].is_sharded and trainer.global_rank:
            branch_off(trainer.global_rank)  # Or all ranks would draw the same dropout masks and noise.
        self._has_branched = True
        self._at_epoch_start, self._lists_at_epoch_start = random_state(self._run), list_lengths(self._run.module)
        if self._run.reload_feeds_if_due(progress.epoch):
            self._at_reload, loader_objects = self._at_epoch_start["accelerator"], {}
        feed = self._run.feeds[TRAIN][0]
        feed.parts.restore(loader_objects)
        self._loader_at_epoch_start = feed.parts.snapshot()
        feed.leave_out(0)
        return feed

    def _saved_loader_objects(self) -> dict[str, Any]:
        mine = self._mine
        return mine.get("loader_objects") or samplers_by_path(mine.get("samplers", []), self._run.feeds[TRAIN][0])

    def _apply_the_rest(self) -> None:
        record, self._to_apply = self._to_apply, {}
        if "undo" in record:
            undo(self._trainer, record["undo"])
        for name, parameter in self._run.module.named_parameters():
            if name in record.get("gradients", ()):
                parameter.grad = record["gradients"][name].to(parameter)

    def return_to_saved(self, feed: DistributedLoader, validate_if_due: Callable[[], None]) -> None:
        """Go to the place within an epoch, after that epoch's start hook has run again."""
        trainer, progress, mine = self._trainer, self._trainer.progress, self._mine
        is_new_rank = trainer.global_rank >= len(self._saved)
        self._take_up_state()
        self._saved, self.awaits_last_hooks = [], False
        to_draw_order = random_state(self._run)
        set_random_state(
            self._run,
            mine.get("random", to_draw_order),
            (VALIDATE,) if progress.phase == Phase.BATCHES else (TRAIN, VALIDATE),
        )
        if is_new_rank:
            branch_off(trainer.global_rank)
        if progress.phase == Phase.BATCHES:
            # The training loader's own generators are left out: passing over the batches brings them along.
            report = CatchUpProgress(
                trainer.strategy, trainer.say, self._run.save_and_exit_if_signalled, progress.rounds
            )
            progress.rounds = feed.seek(mine["position"], self._arrive, report)
            validate_if_due()
            if feed.is_seeking:
                self._random_on_arrival = random_state(self._run)
            set_random_state(self._run, to_draw_order, (TRAIN,))

    def stay_at_saved(self) -> None:
        """For a resumed epoch that has no batch left to train on, and so never passes over the others."""
        if self._random_on_arrival:
            self._arrive(came_the_same_way=True)

    def _arrive(self, came_the_same_way: bool) -> None:
        state, self._random_on_arrival = self._random_on_arrival, {}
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
