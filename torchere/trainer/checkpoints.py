"""What goes into a checkpoint, and what a run takes from one."""

from __future__ import annotations

import os
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from torchere.checkpoint_format import HEADER, load_weights, with_plain_keys
from torchere.errors import CheckpointError
from torchere.hyperparameters import checkpoint_entries
from torchere.plugins import NativeMixedPrecisionPlugin
from torchere.plugins.io import mapped
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.trainer.finite_weights import non_finite_weights
from torchere.trainer.lightning_checkpoints import is_lightnings, progress_of, scaler_state
from torchere.trainer.parameter_groups import add_missing_groups
from torchere.trainer.places import Places

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def collect(run: Run, weights_only: bool) -> dict[str, Any]:
    """All ranks call this together."""
    trainer, strategy, module, datamodule = run.trainer, run.trainer.strategy, run.module, run.datamodule
    checkpoint: dict[str, Any] = {
        **HEADER,
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": with_plain_keys(strategy.module_state()),
        "loops": {},
        "model_class": type(module).__qualname__,
        **checkpoint_entries(module),
    }
    if not weights_only and (record := trainer.training_record()):
        states = {
            "callbacks": {c.state_key: state for c in trainer.callbacks if (state := c.state_dict())},
            "optimizer_states": [strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        }
        if any(run.identity.values()):
            record = record | {"identity": run.identity}
        checkpoint |= _without_numpy(states | {"loops": record})
        if precision_state := trainer.precision_plugin.state_dict():
            checkpoint[type(trainer.precision_plugin).__qualname__] = precision_state
    if datamodule is not None:
        checkpoint |= checkpoint_entries(datamodule, "datamodule_")
        if state := datamodule.state_dict():
            checkpoint[type(datamodule).__qualname__] = state
    run.hooks.save_checkpoint(checkpoint)
    return checkpoint


def _without_numpy(value: Any) -> Any:
    """A schedule written with numpy leaves its scalars in the optimizer, and they would not load safely."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if type(value) in (dict, Counter):
        return type(value)({_without_numpy(key): _without_numpy(item) for key, item in value.items()})
    return type(value)(map(_without_numpy, value)) if type(value) in (list, tuple) else value


def save(run: Run, path: Location, weights_only: bool, storage_options: Any) -> None:
    """Rank 0 writes. The others wait for it, and share its error if it fails."""
    trainer = run.trainer
    checkpoint = collect(run, weights_only)
    failure = None
    try:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.save()  # So that the logs reach as far as the checkpoint does.
        trainer.strategy.save_checkpoint(checkpoint, os.fspath(path), storage_options)
    except Exception as error:
        failure = str(error)
        raise
    finally:
        failure = trainer.strategy.broadcast(failure)
    if failure is not None:
        raise CheckpointError(failure)


def save_alone(run: Run, path: Location, weights_only: bool, storage_options: Any) -> None:
    trainer = run.trainer
    system, inner = file_system(path, storage_options)
    if system.exists(inner) and spoilt_weights(run):
        raise CheckpointError(f"The weights are no longer finite, so {path} is kept as it is.")
    trainer.strategy.save_checkpoint(collect(run, weights_only), os.fspath(path), storage_options)
    trainer.strategy.checkpoint_io.teardown()


def spoilt_weights(run: Run) -> set[str]:
    """Those of this rank that training has made NaN or infinite."""
    return set(non_finite_weights(run.module)) - set(run.trainer.infinite_from_the_start)


def restore_weights(run: Run, checkpoint: dict[str, Any]) -> None:
    load = partial(run.trainer.strategy.load_module_state, strict=run.module.strict_loading)
    load_weights(run.module, mapped.borrow(checkpoint, "state_dict"), load, run.trainer.ckpt_path)
    if run.datamodule is not None and (key := type(run.datamodule).__qualname__) in checkpoint:
        run.datamodule.load_state_dict(checkpoint[key])


def check_resumable(checkpoint: dict[str, Any], path: Location) -> None:
    has_counters = is_lightnings(checkpoint) or "progress" in checkpoint.get("loops", {})
    if "optimizer_states" not in checkpoint or not has_counters:
        what = "no counters that torchere can read" if "optimizer_states" in checkpoint else "only weights"
        raise CheckpointError(
            f"{path} holds {what}, so fit cannot resume from it. To start from its weights, "
            "build the model with load_from_checkpoint and leave ckpt_path out."
        )


def restore_training(run: Run, checkpoint: dict[str, Any], places: Places) -> None:
    trainer = run.trainer
    optimizer_states = mapped.entry_for(trainer.strategy.load_optimizer_state, checkpoint, "optimizer_states")
    added = checkpoint["loops"].get("added_groups") or [[]] * len(trainer.optimizers)
    for optimizer, state, names in zip(trainer.optimizers, optimizer_states, added, strict=False):
        add_missing_groups(run.module, optimizer, names, total=len(state.get("param_groups", ())))
        if (saved := len(state.get("param_groups", ()))) > (own := len(optimizer.param_groups)):
            raise CheckpointError(
                f"The optimizer in {trainer.ckpt_path} has {saved} parameter groups, and this model's has {own}. If a "
                "hook added layers too, build them from the start, frozen until they are wanted."
            )
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    try:
        for optimizer, state in zip(trainer.optimizers, optimizer_states, strict=True):
            trainer.strategy.load_optimizer_state(optimizer, state)
            vars(optimizer)["_opt_called"] = True  # Or a scheduler that is due first would warn of the order.
        for scheduler, state in zip(schedulers, checkpoint["lr_schedulers"], strict=True):
            scheduler.load_state_dict(state)
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"{trainer.ckpt_path} has {len(optimizer_states)} optimizers and "
            f"{len(checkpoint['lr_schedulers'])} schedulers, which do not match this model's {len(trainer.optimizers)} "
            f"and {len(schedulers)} ({error}). To train in another way, start from load_from_checkpoint."
        ) from error
    if (key := type(trainer.precision_plugin).__qualname__) in checkpoint:
        trainer.precision_plugin.load_state_dict(checkpoint[key])
    run.hooks.callbacks_load_checkpoint(checkpoint)
    for callback in trainer.callbacks:
        if callback.state_key in checkpoint["callbacks"]:
            callback.load_state_dict(checkpoint["callbacks"][callback.state_key])
    if is_lightnings(checkpoint):
        if isinstance(trainer.precision_plugin, NativeMixedPrecisionPlugin):
            trainer.precision_plugin.load_state_dict(scaler_state(checkpoint))
        vars(trainer.progress).update(vars(progress_of(checkpoint)))
        places.expect_unrecorded()
    else:
        places.expect(checkpoint["loops"])
