"""From ``ckpt_path``, which may be ``"last"`` or ``"best"``, to a loaded checkpoint."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchere.batches.nesting import map_tensors
from torchere.checkpoint_format import check_format
from torchere.errors import CheckpointError
from torchere.hyperparameters import HyperparametersMixin, identity_of, storable
from torchere.large_values import abridged
from torchere.plain_values import without_derived
from torchere.plugins.io import mapped
from torchere.plugins.io.torch_io import file_system
from torchere.trainer.checkpoints import check_resumable
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.run import Run


def find_checkpoint(run: Run) -> dict[str, Any] | None:
    """Rank 0 chooses the file, and every rank reads it."""
    trainer, wanted, is_fit = run.trainer, run.call.ckpt_path, run.call.stage == TRAIN
    trainer.ckpt_path = None
    if wanted is None:
        return None
    if wanted == "best" and trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_path:
        wanted = trainer.checkpoint_callback.best_model_path
    if wanted not in ("last", "best"):
        return _load(run, os.fspath(wanted))
    folders = _folders(run)
    extensions = (".ckpt", *(callback.FILE_EXTENSION for callback in trainer.checkpoint_callbacks))
    paths = trainer.strategy.broadcast(_newest_first(folders, extensions) if trainer.is_global_zero else [])
    for path in paths:
        checkpoint = _load(run, path, check=False)
        if (is_fit or wanted == "best") and "optimizer_states" not in checkpoint:  # It holds only the weights.
            continue
        _check_same_model(run, checkpoint, path, str(wanted))
        if wanted == "best":
            path = _best_named_in(run, checkpoint, path)
            checkpoint = _load(run, path)
        elif is_fit:
            check_resumable(checkpoint, path)
        trainer.say(f"{'Resuming from' if is_fit else 'Using'} {path}")
        return checkpoint
    trainer.ckpt_path = None
    place = " or ".join(folders)
    problem = f"The checkpoints in {place} hold only weights" if paths else f"There is no checkpoint in {place}"
    if is_fit and wanted == "last":
        trainer.say(f"{problem}, so training starts afresh.")
        return None
    remedy = "Give a path." if paths else "Run fit first, or give a path."
    raise CheckpointError(f"{problem}, so ckpt_path={wanted!r} means nothing. {remedy}")


def _load(run: Run, path: str, check: bool = True) -> dict[str, Any]:
    load = partial(run.trainer.strategy.load_checkpoint, path, run.call.weights_only)
    checkpoint: dict[str, Any] = mapped.load_lazily(load)
    check_format(checkpoint, path)
    if check and run.call.stage == TRAIN:
        check_resumable(checkpoint, path)
    run.trainer.ckpt_path = path
    return checkpoint


def _folders(run: Run) -> list[str]:
    trainer = run.trainer
    of_all_versions = (trainer.logger and trainer.logger.root_dir) or os.path.join(trainer.log_dir, "checkpoints")
    folders = [callback.given_dirpath or of_all_versions for callback in trainer.checkpoint_callbacks]
    return list(dict.fromkeys(folders or [of_all_versions]))


def _newest_first(folders: list[str], extensions: tuple[str, ...]) -> list[str]:
    found = {}
    for folder in folders:
        system, inner = file_system(folder)
        for path in system.find(inner) if system.isdir(inner) else ():
            if path.endswith(extensions) and ".shards/" not in path:
                found[system.unstrip_protocol(path) if "://" in folder else path] = system.modified(path)
    return sorted(found, key=found.__getitem__, reverse=True)


def identity(run: Run) -> dict[str, dict[str, Any]]:
    """The hyperparameters of the module and the data module, by the prefix of their keys in a checkpoint."""
    return {prefix: identity_of(owner) for prefix, owner in _owners(run).items()}


def _owners(run: Run) -> dict[str, HyperparametersMixin]:
    return {"": run.module} if run.datamodule is None else {"": run.module, "datamodule_": run.datamodule}


def _check_same_model(run: Run, checkpoint: dict[str, Any], path: str, wanted: str) -> None:
    """A file that nobody named may be another trial's."""
    differences = []
    if (saved_class := checkpoint.get("model_class")) not in (None, type(run.module).__qualname__):
        differences.append(f"it holds a {saved_class}, not a {type(run.module).__qualname__}")
    for prefix, owner in _owners(run).items():
        if not prefix or f"{prefix}hyper_parameters" in checkpoint:
            differences += _differences(checkpoint, prefix, run.identity[prefix], storable(owner.hparams)[0])
    if differences:
        raise CheckpointError(
            f"ckpt_path={wanted!r} found {path}, which is another model's: {'; '.join(differences)}. Give each "
            "experiment its own logger name or dirpath, or pass the path itself to use it anyway."
        )


def _differences(checkpoint: dict[str, Any], prefix: str, own: dict[str, Any], in_full: dict[str, Any]) -> list[str]:
    """A value fits if the saved run began with it, or had come to it.

    ``own`` has checksums for the large values, as a saved identity may. ``in_full`` has the values themselves.
    """
    stored = dict(checkpoint.get(f"{prefix}hyper_parameters", {}))
    unknown = {name: own.get(name) for name in checkpoint.get(f"{prefix}hparams_left_out", ())}
    at_start = checkpoint.get("loops", {}).get("identity", {}).get(prefix, unknown | stored)
    at_save = at_start | stored

    def fits(name: str) -> bool:
        value, began_with = in_full.get(name, own.get(name)), at_start.get(name)
        return _same(abridged(began_with), own.get(name)) or _same(began_with, value) or _same(at_save.get(name), value)

    return [
        f"{name} was {abridged(at_start.get(name))!r} and is {own.get(name)!r}"
        for name in at_start | own
        if not fits(name)
    ]


def _same(first: Any, second: Any) -> bool:
    first, second = (without_derived(map_tensors(value, Tensor.tolist)) for value in (first, second))
    return bool(first == second) or repr(first) == repr(second)  # NaN differs from itself.


def _best_named_in(run: Run, checkpoint: dict[str, Any], path: str) -> str:
    callback = run.trainer.checkpoint_callback
    best = callback and checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("best_model_path")
    if not best:
        raise CheckpointError(
            f'ckpt_path="best": {path} does not say which checkpoint this Trainer\'s ModelCheckpoint found best. '
            "Give it the monitor and mode that the earlier run had, or give a path."
        )
    system, inner = file_system(best)
    if not system.exists(inner):  # The folder may have been moved.
        return os.path.join(os.path.dirname(path), os.path.basename(best))
    return str(best)
