"""Giving each part of a run its state from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torchere import frozen_weights, plugins
from torchere.checkpoint_format import load_module_weights, loops_in
from torchere.errors import CheckpointError, warn
from torchere.internals.optimizers import mark_as_stepped
from torchere.module import Module, loads_strictly
from torchere.plugins.io import mapped
from torchere.plugins.io.base import Location
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.checkpointing import lightning, migrations, rank_records
from torchere.trainer.checkpointing.parameter_groups import AddedGroups, add_missing_groups
from torchere.trainer.checkpointing.saving import excludes_frozen_weights
from torchere.trainer.hook_table import Hooks
from torchere.trainer.logging import logger_states
from torchere.trainer.snapshots.training_state import CallbackStates, DataModuleState

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


def check_resumable(checkpoint: dict[str, Any], path: Location) -> None:
    has_counters = lightning.is_lightnings(checkpoint) or "progress" in loops_in(checkpoint)
    if "optimizer_states" not in checkpoint or not has_counters:
        what = "no counters that torchere can read" if "optimizer_states" in checkpoint else "only weights"
        raise CheckpointError(
            f"{path} holds {what}, so fit cannot resume from it. To start from its weights, "
            "build the model with load_from_checkpoint and leave ckpt_path out."
        )


def call_load_hook(module: Module, checkpoint: dict[str, Any]) -> set[str]:
    """Call the module's ``on_load_checkpoint``. Returns the names of the attributes which that has set."""
    before = dict(vars(module))
    mapped.call_hook(module.on_load_checkpoint, checkpoint)
    return {name for name, value in vars(module).items() if value is not before.get(name)}


def restore_weights(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Restore what evaluation needs too: the weights, and the data module's state."""
    module = trainer.lightning_module
    load = partial(trainer.strategy.load_module_state, strict=loads_strictly(module))
    load_module_weights(module, checkpoint, load, trainer.ckpt_path)
    if excludes_frozen_weights(trainer):
        frozen_weights.note_loaded(module, mapped.borrow(checkpoint, "state_dict"))
    DataModuleState(trainer.datamodule).load_state_dict(checkpoint)


def restore_training(trainer: Trainer, hooks: Hooks, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Restore optimizers, plugins and callbacks. Returns the fit loop's state, in the current format.

    Its ``"ranks"`` may still be in the file, for each rank to take its own with ``SavedRanks``.
    """
    precision, loops = trainer.precision_plugin, loops_in(checkpoint)
    if "replaced_optimizers" in loops:
        waiting = {key: checkpoint[key] for key in ("optimizer_states", "lr_schedulers")}
        loops.setdefault("waiting_optimizers", waiting)
    else:
        restore_optimizers(trainer, checkpoint, loops.get("added_groups"))
    _restore_strategy(trainer.strategy, loops.get("strategy", {}), trainer.say)
    if (key := type(precision).__qualname__) in checkpoint:
        precision.load_state_dict(checkpoint[key])
    hooks.callbacks_load_checkpoint(checkpoint)
    CallbackStates(trainer.callbacks).load_state_dict(checkpoint["callbacks"])
    _warn_of_missing_callbacks(trainer, checkpoint["callbacks"])
    logger_states.load(trainer.loggers, checkpoint.get("loggers", {}))
    if lightning.is_lightnings(checkpoint):
        if isinstance(precision, plugins.NativeMixedPrecisionPlugin):
            precision.load_state_dict(lightning.scaler_state(checkpoint))
        return lightning.loop_state(checkpoint, trainer.strategy.data_parallel_size)
    loops = loops_in(checkpoint)  # A callback may have replaced it.
    mapped.copy_into_memory([value for key, value in loops.items() if key not in ("ranks", "strategy")])
    return loops if "due_hooks" in loops else loops | {"due_hooks": migrations.due_hooks(checkpoint, hooks)}


def _warn_of_missing_callbacks(trainer: Trainer, saved: dict[str, Any]) -> None:
    """A ModelCheckpoint that monitors nothing, as the default one, has only the name of a file to lose."""
    known = {callback.state_key for callback in trainer.callbacks}
    known |= {key for key, state in saved.items() if isinstance(state, dict) and state.get("monitor", "") is None}
    if (missing := [str(key) for key in saved if key not in known]) and trainer.is_global_zero:
        warn(
            f"{trainer.ckpt_path} holds the state of callbacks that this Trainer lacks, and it is lost from here on: "
            f"{', '.join(missing)}. To keep it, pass those callbacks with the same settings."
        )


def _restore_strategy(strategy: TrainingTypePlugin, saved: dict[str, list[Any]], say: Callable[[str], None]) -> None:
    for name, of_ranks in saved.items():
        if name == type(strategy).__qualname__:
            rank = strategy.global_rank if len(of_ranks) == strategy.world_size else 0
            strategy.load_state_dict(rank_records.take(of_ranks, rank))
        else:
            say(f"This run's {type(strategy).__qualname__} leaves out the state of {name} that the checkpoint holds.")


def restore_optimizers(trainer: Trainer, checkpoint: dict[str, Any], added: AddedGroups | None) -> None:
    optimizer_states = mapped.entry_for(trainer.strategy.load_optimizer_state, checkpoint, "optimizer_states")
    added = added or [[]] * len(trainer.optimizers)
    for optimizer, state, names in zip(trainer.optimizers, optimizer_states, added, strict=False):
        add_missing_groups(trainer.lightning_module, optimizer, names, total=len(state.get("param_groups", ())))
        if (saved := len(state.get("param_groups", ()))) > (own := len(optimizer.param_groups)):
            raise CheckpointError(
                f"The optimizer in {trainer.ckpt_path} has {saved} parameter groups, and this model's has {own}. If a "
                "hook added layers too, build them from the start, frozen until they are wanted."
            )
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    try:
        for optimizer, state in zip(trainer.optimizers, optimizer_states, strict=True):
            trainer.strategy.load_optimizer_state(optimizer, state)
            mark_as_stepped(optimizer)
        for scheduler, state in zip(schedulers, checkpoint["lr_schedulers"], strict=True):
            scheduler.load_state_dict(state)
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"{trainer.ckpt_path} has {len(optimizer_states)} optimizers and "
            f"{len(checkpoint['lr_schedulers'])} schedulers, which do not match this model's {len(trainer.optimizers)} "
            f"and {len(schedulers)} ({error}). To train in another way, start from load_from_checkpoint."
        ) from error
