"""From ``ckpt_path``, which may be ``"last"`` or ``"best"``, to a loaded checkpoint."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from torchere.callbacks import Checkpoint
from torchere.callbacks.checkpoint_folders import folders_to_search
from torchere.checkpoint_format import check_format
from torchere.errors import CheckpointError, NoSuchCheckpoint
from torchere.plugins.io import mapped
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.trainer.checkpointing.identity import differences
from torchere.trainer.checkpointing.restoring import check_resumable

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


def find_checkpoint(trainer: Trainer, wanted: Location | None, weights_only: bool | None) -> dict[str, Any] | None:
    """Rank 0 chooses the file, and every rank reads it."""
    is_fit, load = trainer.state.fn == "fit", partial(_load, trainer, weights_only)
    trainer.ckpt_path = None
    if wanted is None:
        return None
    if wanted == "best":
        wanted = getattr(trainer.checkpoint_callback, "best_model_path", None) or wanted
    if wanted not in ("last", "best"):
        return load(os.fspath(wanted))
    folders = folders_to_search(trainer)
    extensions = (".ckpt", *(getattr(each, "FILE_EXTENSION", ".ckpt") for each in trainer.checkpoint_callbacks))
    paths = trainer.strategy.broadcast(_newest_first(folders, extensions) if trainer.is_global_zero else [])
    for path in paths:
        checkpoint = load(path, check=False)
        if (is_fit or wanted == "best") and "optimizer_states" not in checkpoint:  # It holds only the weights.
            continue
        _check_same_model(trainer, checkpoint, path, str(wanted))
        if wanted == "best":
            path = _best_named_in(trainer.checkpoint_callback, checkpoint, path)
            checkpoint = load(path)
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
    raise NoSuchCheckpoint(f"{problem}, so ckpt_path={wanted!r} means nothing. {remedy}")


def _load(trainer: Trainer, weights_only: bool | None, path: str, check: bool = True) -> dict[str, Any]:
    load = partial(trainer.strategy.load_checkpoint, path, weights_only)
    checkpoint: dict[str, Any] = mapped.load_lazily(load)
    check_format(checkpoint, path)
    if check and trainer.state.fn == "fit":
        check_resumable(checkpoint, path)
    trainer.ckpt_path = path
    return checkpoint


def _newest_first(folders: list[str], extensions: tuple[str, ...]) -> list[str]:
    found = {}
    for folder in folders:
        system, inner = file_system(folder)
        for path in system.find(inner) if system.isdir(inner) else ():
            if path.endswith(extensions) and ".shards/" not in path:
                found[system.unstrip_protocol(path) if "://" in folder else path] = system.modified(path)
    return sorted(found, key=found.__getitem__, reverse=True)


def _check_same_model(trainer: Trainer, checkpoint: dict[str, Any], path: str, wanted: str) -> None:
    """A file that nobody named may be another trial's."""
    if found := differences(checkpoint, trainer.lightning_module, trainer.datamodule):
        raise CheckpointError(
            f"ckpt_path={wanted!r} found {path}, which is another model's: {'; '.join(found)}. Give each "
            "experiment its own logger name or dirpath, or pass the path itself to use it anyway. fit then "
            "restores the saved optimizer settings too, such as the learning rate."
        )


def _best_named_in(callback: Checkpoint | None, checkpoint: dict[str, Any], path: str) -> str:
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
