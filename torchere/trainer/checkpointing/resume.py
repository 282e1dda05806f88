"""Returning the fit loop to a saved state."""

from collections.abc import Collection, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from torchere.data.distributed_loader import DistributedLoader, Round
from torchere.metric_objects import set_metric_states
from torchere.seed import branch_off
from torchere.trainer.checkpointing import migrations, resume_warnings
from torchere.trainer.checkpointing.catching_up import CatchUpProgress
from torchere.trainer.checkpointing.due_hooks import call_due_hooks, load_due_hooks
from torchere.trainer.checkpointing.loop_state import LoopState
from torchere.trainer.checkpointing.parameter_groups import adding_no_group_twice
from torchere.trainer.checkpointing.rank_records import SavedRanks
from torchere.trainer.checkpointing.repeated_hooks import repeat_epoch_start, undo
from torchere.trainer.checkpointing.replaced_optimizers import put_in_place
from torchere.trainer.checkpointing.restoring import restore_optimizers
from torchere.trainer.logging.accumulators import merge
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.snapshots.training_state import OptimizerSettings
from torchere.trainer.state import TRAIN, VALIDATE, Phase, Stage


class Stopping(Protocol):
    """What a resume needs of ``loops/stopping.py``, which is on a higher floor."""

    def agree(self) -> None: ...

    def exit_if_signalled(self) -> None: ...


class ResumedLoopState(LoopState):
    """Restores the saved state when the loop reports the moments to which it belongs.

    The order of an epoch was drawn as it began. So a resumed epoch begins again from the random state of that
    moment, passes over the batches that are done, and only then takes the state of the moment of saving.
    """

    def load_state_dict(self, state: dict[str, Any], stopping: Stopping, restored_attributes: Collection[str]) -> None:
        """``restored_attributes`` are those that the module's ``on_load_checkpoint`` has set."""
        trainer, progress = self._trainer, self._progress
        self._stopping, self._restored_attributes = stopping, restored_attributes
        self._ranks: SavedRanks | None = SavedRanks.select(state["ranks"], self._strategy)
        """None once the loop has returned to them."""
        self._deferred = {key: state[key] for key in state.keys() & {"undo", "gradients"}}
        """Applied only if training goes on: a run with nothing left to train ends as the saved one did."""
        self._random_to_draw_order: dict[str, Any] = {}
        self._random_on_arrival: dict[str, Any] = {}
        vars(progress).update(state["progress"])
        trainer.metrics.load_state_dict(self._mine["metrics"])
        trainer.should_stop = state.get("should_stop", False)
        self._due: dict[str, list[str]] = state["due_hooks"]
        # An epoch that was cut short has had its end hooks. Lightning does not say, and keeps no random state.
        has_ended = ("schedule" in state and "unfinished_end" not in state) or "random" not in self._mine
        progress.awaits_end_hooks = progress.phase == Phase.BATCHES and progress.rounds > 0 and not has_ended
        if "waiting_optimizers" in state:
            settings = {key: state[key] for key in state.keys() & {"group_counts", "schedule"}}
            self._waiting = {"waiting_optimizers": settings | state["waiting_optimizers"]}
            self._waiting["replaced_optimizers"] = state["replaced_optimizers"]
        else:
            self._waiting = {}
            self._load_settings(state)

    def _load_settings(self, state: dict[str, Any]) -> None:
        """Those that the optimizers had before the end hooks of an epoch that was cut short."""
        trainer = self._trainer
        for optimizer, count in zip(trainer.optimizers, state.get("group_counts", ()), strict=False):
            del optimizer.param_groups[count:]  # The hook that added them as the epoch was cut short will run again.
        if "schedule" in state:
            OptimizerSettings(trainer.optimizers, trainer.lr_scheduler_configs).load_state_dict(state["schedule"])

    def _load_replaced_optimizers(self) -> None:
        if not self._waiting:
            return
        layout, states = self._waiting["replaced_optimizers"], self._waiting["waiting_optimizers"]
        self._accumulation.follow_optimizers()
        put_in_place(self._trainer, layout)
        self._accumulation.follow_optimizers()
        restore_optimizers(self._trainer, states, layout["groups"])
        self._load_settings(states)
        self._waiting = {}

    @property
    def _saved(self) -> SavedRanks:
        assert self._ranks is not None
        return self._ranks

    @property
    def _is_new_rank(self) -> bool:
        return self._strategy.data_parallel_rank >= self._saved.count

    @property
    def _has_same_ranks(self) -> bool:
        return self._saved.count == self._strategy.data_parallel_size

    @property
    def _mine(self) -> dict[str, Any]:
        return self._saved.mine

    # What the loop reports

    def starting_fit(self) -> AbstractContextManager[None]:
        return adding_no_group_twice(self._trainer.optimizers)

    def open_loaders(self) -> None:
        self._random_at_reload = self._mine.get("at_reload")
        super().open_loaders()
        for loader in self._loaders[TRAIN] if self._has_same_ranks else ():
            loader.carry_over(self._mine.get("carried_over"))

    def _open_train_loader(self) -> None:
        with self._drawing_as_at_reload(self._random_at_reload):
            super()._open_train_loader()

    def _open_validation_loaders(self, stage: str | None) -> None:
        request = self._mine.get("validation_request")
        if not (request and self._trainer.reload_dataloaders_every_n_epochs):
            super()._open_validation_loaders(stage)
            return
        with self._drawing_as_at_reload(request["random"]), self._as_if_in(request["epoch"], request["stage"]):
            self._loaders.request_validation()

    @contextmanager
    def _drawing_as_at_reload(self, random_state: dict[str, Any] | None) -> Iterator[None]:
        accelerator = self._trainer.accelerator
        if not (random_state and self._trainer.reload_dataloaders_every_n_epochs):
            yield
            return
        with Snapshot(RandomState(accelerator)):
            accelerator.set_random_state(random_state)
            yield

    @contextmanager
    def starting_training(self) -> Iterator[None]:
        if self._progress.epoch_is_over and "monitors" not in self._due:
            self._progress.start_epoch(self._progress.epoch + 1)
        with adding_no_group_twice(self._trainer.optimizers):
            yield

    def begin_epoch(self) -> DistributedLoader:
        if not self._ranks:
            return super().begin_epoch()
        self._flags_at_first = self._flags.state_dict()
        self._warn_if_inexact()
        self._apply_deferred()
        objects = self._saved_loader_objects()
        if "random" in self._mine:
            self._load_random_state(self._mine.get("at_epoch_start", self._mine["random"]), TRAIN, VALIDATE)
            self._has_own_random_stream = not self._is_new_rank and self._mine.get("has_own_random_stream", True)
        if self._progress.phase == Phase.START:
            self._load_replaced_optimizers()
            self._load_flags_and_metrics()
            self._ranks = None
            self._prepare_loader(objects)
        else:
            self._prepare_loader(objects)
            self._return_into_epoch(self._loaders.train)
        return self._loaders.train

    def rounds_of(self, loader: DistributedLoader) -> Generator[Round, None, None]:
        return self._rounds_from_saved(loader) if self._random_to_draw_order else loader.rounds()

    def _rounds_from_saved(self, loader: DistributedLoader) -> Generator[Round, None, None]:
        """This runs only when the first batch is asked for: the loop may validate, or stop, before that."""
        self._random_on_arrival = self._random.state_dict()
        self._load_random_state(self._random_to_draw_order, TRAIN)
        self._random_to_draw_order = {}
        yield from loader.rounds()

    # The way back

    def _warn_if_inexact(self) -> None:
        trainer, mine = self._trainer, self._mine
        trainer.say(resume_warnings.what_is_inexact(self._loaders, self._progress.epoch, mine, self._saved.count))
        trainer.say(resume_warnings.what_is_unsaved(mine.get("unsaved", [])))

    def _apply_deferred(self) -> None:
        deferred, self._deferred = self._deferred, {}
        if "undo" in deferred:
            undo(self._trainer, deferred["undo"])
        if "gradients" in deferred:
            self._strategy.load_gradients(deferred["gradients"])

    def _saved_loader_objects(self) -> dict[str, Any]:
        loader, mine = self._loaders.train, self._mine
        # Rank 0 alone walks a sharded sampler, so its state serves any number of ranks.
        if not self._has_same_ranks and not loader.follows_any_layout:
            return {}
        return mine.get("loader_objects") or migrations.samplers_by_path(mine.get("samplers", []), loader)

    def _load_random_state(self, state: dict[str, Any], *stages: Stage) -> None:
        current = migrations.with_generators_by_path(state, self._loaders)
        RandomState(self._trainer.accelerator, self._loaders, stages).load_state_dict(current)

    def _load_flags_and_metrics(self) -> None:
        metrics, mine, strategy = self._trainer.metrics, self._mine, self._strategy
        metrics.load_state_dict(mine["metrics"])
        self._flags.load_state_dict(mine.get("switches", {}))
        self.note_flags()
        taken_over = self._saved.taken_over
        self._collected.load([rank.get("collected", {}) for rank in taken_over], strategy.root_device)
        if "totals" in mine:
            metrics.load_totals(merge(rank["totals"] for rank in taken_over))
        if self._has_same_ranks:
            set_metric_states(self._module, mine["metric_objects"])

    def _return_into_epoch(self, loader: DistributedLoader) -> None:
        trainer, progress, mine, is_new_rank = self._trainer, self._progress, self._mine, self._is_new_rank
        if progress.phase <= Phase.VALIDATION:
            loader.set_epoch(progress.epoch)
            self._repeat_epoch_start()
            self._loaders.refresh(TRAIN)
        self._load_replaced_optimizers()
        self._load_flags_and_metrics()
        self._ranks = None
        trainer.say(resume_warnings.what_is_uncalled(load_due_hooks(self._hooks, self._due)))
        to_draw_order = self._random.state_dict()
        # Within the batches, the training loader's own generators are brought along by passing over those done.
        stages = (VALIDATE,) if progress.phase == Phase.BATCHES else (TRAIN, VALIDATE)
        self._load_random_state(mine.get("random", to_draw_order), *stages)
        if is_new_rank:
            branch_off(self._strategy.data_parallel_rank)
        if progress.phase == Phase.BATCHES:
            report = CatchUpProgress(self._strategy, trainer.say, self._stopping.exit_if_signalled, progress.rounds)
            progress.rounds = loader.seek(mine["position"], self._arrive, report)
            if loader.is_seeking:
                self._random_to_draw_order = to_draw_order
            else:
                self._load_random_state(to_draw_order, TRAIN)
        self._call_due_hooks()

    def _repeat_epoch_start(self) -> None:
        """For the listeners that the saved run had called. The others have their first turn still to come."""
        not_yet = self._due.get("on_train_epoch_start", ())
        called = [
            listener for key, listener in self._hooks.of[TRAIN].epoch_start.listeners.items() if key not in not_yet
        ]
        trainer = self._trainer
        restored = list(trainer.optimizers), list(trainer.lr_scheduler_configs)
        with adding_no_group_twice(trainer.optimizers):
            repeat_epoch_start(trainer, called, self._restored_attributes)
        if not self._waiting:  # The saved run had replaced none of them.
            trainer.optimizers, trainer.lr_scheduler_configs = restored
        self.note_epoch_start()

    def _call_due_hooks(self) -> None:
        if "on_train_epoch_start" in self._due:
            self._hooks.of[TRAIN].epoch_start()
            self.note_epoch_start()
        elif self._due.keys() & {"on_train_round_end", "on_validation_end"}:
            call_due_hooks(self._trainer, self._hooks)
            self._stopping.agree()

    def _arrive(self, saw_the_same_batches: bool) -> None:
        """The loader has passed over the batches that are done."""
        state, self._random_on_arrival = self._random_on_arrival, {}
        self._load_random_state(state, VALIDATE)
        self._trainer.say(None if saw_the_same_batches else resume_warnings.OTHER_BATCHES)

    # Saving again, before the way back is complete

    def _state_of_ranks(self) -> dict[str, Any]:
        if not self._ranks:
            return super()._state_of_ranks()
        waiting, ranks = self._deferred | self._waiting, self._ranks.rejoined(self._strategy)
        return {"progress": self._counters(0), "due_hooks": self._due, "ranks": ranks} | waiting

    def _random_to_go_on_with(self) -> dict[str, Any]:
        return self._random_on_arrival or super()._random_to_go_on_with()
