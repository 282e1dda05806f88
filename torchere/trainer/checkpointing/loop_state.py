"""The fit loop's state: all that the ranks need, beside weights and optimizers, to go on to the same bits."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from torchere.data.distributed_loader import DistributedLoader, Round
from torchere.hooks import overrides
from torchere.metric_objects import metric_states
from torchere.module import Module
from torchere.seed import branch_off
from torchere.trainer.checkpointing.collected_outputs import CollectedOutputs
from torchere.trainer.checkpointing.parameter_groups import added_groups
from torchere.trainer.checkpointing.repeated_hooks import BeforeEarlyEnd
from torchere.trainer.checkpointing.replaced_optimizers import layout_of
from torchere.trainer.hook_table import Hooks
from torchere.trainer.loaders import Loaders
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.snapshots.module_state import Flags
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.snapshots.training_state import OptimizerSettings, StrategyState
from torchere.trainer.state import TRAIN, VALIDATE, Phase

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Accumulation(Protocol):
    """What a checkpoint must know of the update that is under way."""

    pending: int
    rounds_in_step: int

    def unapplied_gradients(self) -> dict[str, Tensor]: ...

    def follow_optimizers(self) -> None: ...

    def rounding_depends_on_earlier_steps(self) -> bool: ...


class LoopState:
    """The loop reports to this as it goes, and ``state_dict`` turns that into a checkpoint's ``"loops"``.

    All ranks call each method together. docs/checkpoints.md describes the keys.
    """

    def __init__(self, trainer: Trainer, hooks: Hooks, loaders: Loaders, accumulation: Accumulation) -> None:
        self._trainer, self._hooks, self._loaders, self._accumulation = trainer, hooks, loaders, accumulation
        self._module, self._strategy, self._progress = trainer.lightning_module, trainer.strategy, trainer.progress
        self._random = RandomState(trainer.accelerator, loaders)
        self._flags = Flags(self._module)
        self._collected = CollectedOutputs(self._module, warns=trainer.is_global_zero)
        self._configured = self._optimizers_and_schedulers()
        self._group_counts = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
        self._random_at_epoch_start: dict[str, Any] = {}
        self._random_at_reload: dict[str, Any] | None = None
        self._loader_at_epoch_start: dict[str, Any] = {}
        self._flags_at_first: dict[str, bool] = {}
        self._flags_in_training: dict[str, bool] = {}
        self._has_own_random_stream = False
        self._early_end: BeforeEarlyEnd | None = None
        self.final: dict[str, Any] | None = None
        """The state when training ended. Later hooks may change more, but a checkpoint must resume from there."""
        # One listener may unfreeze a layer, and the next one save.
        hooks.of[TRAIN].epoch_start.before_each = hooks.of[TRAIN].epoch_end.before_each = self.note_flags

    # What the loop reports, in this order

    def starting_fit(self) -> AbstractContextManager[None]:
        """Around ``on_fit_start``."""
        return nullcontext()

    def open_loaders(self) -> None:
        """In Lightning's order: a sanity check asks for the validation loaders first, and its draws are undone."""
        if self._trainer.num_sanity_val_steps:
            with Snapshot(RandomState(self._trainer.accelerator)):
                self._open_validation_loaders("sanity_check")
            self._open_train_loader()
        else:
            self._open_train_loader()
            self._open_validation_loaders(None)
        for loader in self._loaders[TRAIN]:
            loader.parts.snapshot()  # From here on, changes to its parts are noticed.

    def _open_train_loader(self) -> None:
        """Where loaders are reloaded, a run that starts in a later epoch asks for it as the last reload did."""
        every, epoch = self._trainer.reload_dataloaders_every_n_epochs, self._progress.epoch
        if every and epoch:
            with self._as_if_in(epoch - epoch % every, None):
                self._loaders.reload(TRAIN)
        else:
            self._loaders.open(TRAIN)

    def _open_validation_loaders(self, stage: str | None) -> None:
        """Loaders that are reloaded may depend on the epoch, so they are not asked for in one without validation."""
        trainer = self._trainer
        if stage is None and trainer.reload_dataloaders_every_n_epochs and (trainer.check_val_every_n_epoch or 1) > 1:
            self._loaders.awaits_validation = trainer.enable_validation
            return
        with self._as_if_in(self._progress.epoch, stage):
            self._loaders.request_validation()

    @contextmanager
    def _as_if_in(self, epoch: int, stage: str | None) -> Iterator[None]:
        """What a loader's hook sees as ``current_epoch`` and as the Trainer's stage."""
        progress, state = self._progress, self._trainer.state
        present, (progress.epoch, state.stage) = (progress.epoch, state.stage), (epoch, stage)
        try:
            yield
        finally:
            progress.epoch, state.stage = present

    def starting_training(self) -> AbstractContextManager[None]:
        """Around ``on_train_start``."""
        return nullcontext()

    def begin_epoch(self) -> DistributedLoader:
        """Note what this epoch's order will be drawn from, and return the loader to draw it with."""
        self._flags_at_first = self._flags_at_first or self._flags.state_dict()
        self._prepare_loader({})
        return self._loaders.train

    def _prepare_loader(self, objects: dict[str, Any]) -> None:
        """``objects`` is a state for the loader's sampler and other parts."""
        rank = self._strategy.data_parallel_rank
        if rank and not self._has_own_random_stream and self._loaders.train.is_sharded:
            branch_off(rank)  # Or all ranks would draw the same dropout masks and noise.
        self._has_own_random_stream = True
        self._random_at_epoch_start = self._random.state_dict()
        self._collected.begin_epoch()
        every, epoch = self._trainer.reload_dataloaders_every_n_epochs, self._progress.epoch
        if every and epoch and epoch % every == 0 and self._progress.phase <= Phase.VALIDATION:
            self._loaders.reload(TRAIN)
            self._random_at_reload, objects = self._random_at_epoch_start["accelerator"], {}
        if every and not self._loaders[VALIDATE] and self._progress.phase <= Phase.VALIDATION:
            with Snapshot(RandomState(self._trainer.accelerator)):  # A resume may not repeat this.
                self._loaders.request_missing_validation()
        loader = self._loaders.train
        loader.parts.restore(objects)
        self._loader_at_epoch_start = loader.parts.snapshot()
        loader.leave_out(0)

    def note_epoch_start(self) -> None:
        """Call after the epoch's start hooks."""
        self._collected.note_emptied()
        self.note_flags()

    def rounds_of(self, loader: DistributedLoader) -> Generator[Round, None, None]:
        return loader.rounds()

    def note_flags(self) -> None:
        """Call while layers are frozen, and in the modes, as they are for training."""
        self._flags_in_training = self._flags.state_dict()

    def training_ends(self) -> None:
        if self.final:
            return
        trainer, self.final = self._trainer, self._state_of_loop()
        if self._progress.phase == Phase.BATCHES:  # The epoch's last hooks may step a scheduler before its time.
            settings = OptimizerSettings(trainer.optimizers, trainer.lr_scheduler_configs).state_dict()
            counts = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
            self.final |= {"schedule": settings, "group_counts": counts}

    @contextmanager
    def ending_early(self) -> Iterator[None]:
        """Around ``on_train_epoch_end`` of an epoch that is cut short. A resumed run will undo what it changes."""
        listeners = (*self._hooks.of[TRAIN].epoch_end, *self._hooks.monitors_epoch_end)
        self._early_end = BeforeEarlyEnd(self._trainer, listeners)
        self._hooks.monitors_epoch_end.schedule()
        try:
            yield
            self.final = self._state_of_loop()
        finally:
            self._early_end = None

    # Saving

    def state_dict(self, keeps_stop: bool) -> dict[str, Any]:
        """A stop that is being carried out is left out unless ``keeps_stop``: whoever resumes wants to train on."""
        trainer, state = self._trainer, self._state_of_loop()
        is_still_to_come = keeps_stop or not self._progress.has_reached(trainer.min_epochs, trainer.min_steps)
        if is_still_to_come and self._strategy.reduce_boolean_decision(trainer.should_stop, all=False):
            return state | {"should_stop": True}
        return state

    def _state_of_loop(self) -> dict[str, Any]:
        if self.final and self._early_end:
            is_unfinished = self._hooks.of[TRAIN].epoch_end.due or self._hooks.monitors_epoch_end.due
            state = self.final | self._early_end.changes() | ({"unfinished_end": True} if is_unfinished else {})
        elif self.final:
            state = self.final
        else:
            state = self._state_of_ranks() | self._state_of_strategy()
        return state if "waiting_optimizers" in state else state | self._state_of_optimizers()

    def _optimizers_and_schedulers(self) -> list[Any]:
        return [*self._trainer.optimizers, *(config.scheduler for config in self._trainer.lr_scheduler_configs)]

    def _state_of_optimizers(self) -> dict[str, Any]:
        """How they differ from those that ``configure_optimizers`` builds."""
        trainer = self._trainer
        self._accumulation.follow_optimizers()
        if self._optimizers_and_schedulers() != self._configured:
            return {"replaced_optimizers": layout_of(self._module, trainer.optimizers, trainer.lr_scheduler_configs)}
        added = added_groups(self._module, trainer.optimizers, self._group_counts)
        return {"added_groups": added} if any(added) else {}

    def _state_of_strategy(self) -> dict[str, Any]:
        mine = StrategyState(self._strategy).state_dict()
        of_ranks = self._strategy.gather_objects(mine, "saving the strategy's state")
        return {"strategy": {type(self._strategy).__qualname__: of_ranks}} if any(of_ranks) else {}

    def _state_of_ranks(self) -> dict[str, Any]:
        """Rounds that wait for their update are left to be done again."""
        pending = min(self._accumulation.pending or self._accumulation.rounds_in_step, self._progress.rounds)
        data, metrics = self._data_state(pending), self._metric_state()
        mine = self._rank_state(pending) | data | metrics | {"unsaved": data["unsaved"] + metrics["unsaved"]}
        state = {
            "progress": self._counters(pending),
            "due_hooks": self._due_hooks(pending),
            "ranks": self._strategy.gather_data_parallel(mine, "saving a checkpoint"),
        }
        gradients = self._accumulation.unapplied_gradients()
        return state | ({"gradients": gradients} if gradients else {})

    @property
    def _phase(self) -> int:
        """The phase to resume in. An epoch has not ended until all its end hooks have been called."""
        return Phase.VALIDATION if self._hooks.of[TRAIN].epoch_end.due else self._progress.phase

    @property
    def _is_in_epoch(self) -> bool:
        return Phase.START < self._phase < Phase.DECISIONS

    def _counters(self, pending: int) -> dict[str, Any]:
        rounds, total = self._progress.rounds - pending, self._progress.total_rounds - pending
        counters = asdict(replace(self._progress, rounds=rounds, total_rounds=total, phase=int(self._phase)))
        del counters["awaits_end_hooks"]
        return counters

    def _due_hooks(self, pending: int) -> dict[str, list[str]]:
        """For each hook that is scheduled or under way, the listeners that have not been called yet."""
        done_again = ("on_train_batch_end", "on_train_round_end") if pending else ()
        hooks = {} if self._trainer.sanity_checking else self._hooks.in_checkpoints
        return {name: [*hook.due] for name, hook in hooks.items() if hook.due and name not in done_again}

    def _rank_state(self, pending: int) -> dict[str, Any]:
        trainer, progress = self._trainer, self._progress
        is_amid_round = progress.phase == Phase.BATCHES and self._loaders.train.consumed > progress.rounds
        is_amid_validation = (trainer.validating or trainer.sanity_checking) and (
            self._hooks.of[VALIDATE].end.due is None or trainer.metrics.has_unreduced_values
        )
        # Validation, or a hook that saves, may have frozen the module for the moment.
        is_between_rounds = progress.phase == Phase.BATCHES and progress.rounds and trainer.metrics.batch is None
        is_in_no_hook = trainer.training and (is_between_rounds or progress.phase in (Phase.NEXT_EPOCH, Phase.START))
        flags = self._flags.state_dict() if is_in_no_hook else self._flags_in_training
        return {
            "random": self._random_to_go_on_with(),
            "has_own_random_stream": self._has_own_random_stream,
            "is_exact": not (pending or is_amid_round or is_amid_validation),
            "has_changed_graphs": self._accumulation.rounding_depends_on_earlier_steps(),
            "switches": {name: on for name, on in flags.items() if self._flags_at_first.get(name, on) != on},
        }

    def _random_to_go_on_with(self) -> dict[str, Any]:
        return self._random.state_dict()

    def _data_state(self, pending: int) -> dict[str, Any]:
        state: dict[str, Any] = {"at_reload": self._random_at_reload, "unsaved": []}
        if self._loaders.validation_request:
            state["validation_request"] = self._loaders.validation_request
        for loader in self._loaders[TRAIN]:
            if self._phase != Phase.BATCHES or not loader.consumed:
                state["carried_over"] = loader.carried_over()
            snapshot = self._loader_at_epoch_start if self._is_in_epoch else loader.parts.snapshot()
            state |= {"loader_objects": loader.parts.state(snapshot), "unsaved": loader.parts.unsaved()}
            if self._is_in_epoch:
                position = loader.position(self._progress.rounds - pending)
                state |= {"at_epoch_start": self._random_at_epoch_start, "position": position}
        return state

    def _metric_state(self) -> dict[str, Any]:
        metrics, in_epoch = self._trainer.metrics, self._is_in_epoch
        state: dict[str, Any] = {"metrics": metrics.state_dict(), "unsaved": []}
        if in_epoch and metrics.training_epoch:
            state["totals"] = {name: total.as_plain() for name, total in metrics.training_epoch.totals.items()}
        if in_epoch and overrides(self._module, "on_train_epoch_end", Module):
            state["collected"], state["unsaved"] = self._collected.copy()
        # At the end of a training epoch or a validation run, the metric objects that it logged are about to be reset.
        is_ending = metrics.epoch and not (in_epoch and metrics.epoch.training)
        logged = {total.metric_path for total in metrics.epoch.totals.values()} if metrics.epoch and is_ending else ()
        objects = {path: of_metric for path, of_metric in metric_states(self._module).items() if path not in logged}
        return state | {"metric_objects": objects}
