"""From ``ckpt_path``, which may be ``"last"`` or ``"best"``, to a loaded checkpoint."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from torchere.callbacks import Checkpoint
from torchere.callbacks.checkpoint_folders import folders_to_search
from torchere.checkpoint_format import check_format
from torchere.errors import CheckpointError, NoSuchCheckpoint, warn
from torchere.plugins.io import mapped, safetensors_files
from torchere.plugins.io.base import Location, load_through
from torchere.plugins.io.damage import DamagedCheckpoint
from torchere.plugins.io.torch_io import file_system
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.checkpointing.identity import differences
from torchere.trainer.checkpointing.restoring import check_resumable
from torchere.weight_loading import with_tied_names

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
    paths: list[str] = []
    damage: list[str] = []
    for path in _newest_first(trainer, weights_only, folders, extensions):
        paths.append(path)
        try:
            checkpoint = load(path, check=False)
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if wanted == "best":  # An earlier checkpoint does not know which is the best.
                raise
            damage.append(str(error))
            continue
        if (is_fit or wanted == "best") and "optimizer_states" not in checkpoint:  # It holds only the weights.
            continue
        _check_same_model(trainer, checkpoint, path, str(wanted))
        if wanted == "best":
            path = _best_named_in(trainer.checkpoint_callback, checkpoint, path)
            checkpoint = load(path)
        elif is_fit:
            check_resumable(checkpoint, path)
        if damage and trainer.is_global_zero:
            warn(f'ckpt_path="last" goes back to {path}, because what is newer is damaged. {" ".join(damage)}')
        trainer.say(f"{'Resuming from' if is_fit else 'Using'} {path}")
        return checkpoint
    trainer.ckpt_path = None
    place = " or ".join(folders)
    if damage:  # Starting afresh would hide the loss of a run's work.
        raise DamagedCheckpoint(
            f'ckpt_path="last" found no checkpoint in {place} that it can use. {" ".join(damage)} '
            "To start afresh, move the damaged files away."
        )
    problem = f"The checkpoints in {place} hold only weights" if paths else f"There is no checkpoint in {place}"
    if is_fit and wanted == "last":
        trainer.say(f"{problem}, so training starts afresh.")
        return None
    remedy = "Give a path." if paths else "Run fit first, or give a path."
    raise NoSuchCheckpoint(f"{problem}, so ckpt_path={wanted!r} means nothing. {remedy}")


def _load(trainer: Trainer, weights_only: bool | None, path: str, check: bool = True) -> dict[str, Any]:
    if safetensors_files.is_safetensors(path):
        weights = with_tied_names(trainer.lightning_module, safetensors_files.stand_ins(path))
        checkpoint: dict[str, Any] = mapped.LazyCheckpoint(state_dict=weights)
    else:
        checkpoint = read_on_all_ranks(trainer.strategy, path, weights_only)
    check_format(checkpoint, path)
    if check and trainer.state.fn == "fit":
        check_resumable(checkpoint, path)
    trainer.ckpt_path = path
    return checkpoint


def read_on_all_ranks(strategy: TrainingTypePlugin, path: str, weights_only: bool | None) -> dict[str, Any]:
    """If any rank finds the file damaged or missing, all raise. Each may have a copy, or a shard, of its own."""
    purpose = "reading the checkpoint"
    try:
        checkpoint: dict[str, Any] = mapped.load_lazily(partial(strategy.load_checkpoint, path, weights_only))
    except (DamagedCheckpoint, FileNotFoundError) as error:
        strategy.gather_objects([str(error)], purpose)
        raise
    for rank, problems in enumerate(strategy.gather_objects(list[str](), purpose)):
        if problems:
            raise DamagedCheckpoint(f"On rank {rank}: {problems[0]}")
    return checkpoint


def _newest_first(
    trainer: Trainer, weights_only: bool | None, folders: list[str], extensions: tuple[str, ...]
) -> Iterator[str]:
    """Rank 0's list, on all ranks. S3 keeps times to the second, so files of one time are ordered by their steps."""
    strategy = trainer.strategy
    for paths in strategy.broadcast(_grouped_by_time(folders, extensions) if trainer.is_global_zero else []):
        if len(paths) > 1:
            if trainer.is_global_zero:
                paths.sort(key=partial(_progress_in, strategy, weights_only), reverse=True)
            paths = strategy.broadcast(paths)
        yield from paths


def _grouped_by_time(folders: list[str], extensions: tuple[str, ...]) -> list[list[str]]:
    """The checkpoints' paths, with the newest group first."""
    times = {}
    for folder in folders:
        system, inner = file_system(folder)
        for path in system.find(inner) if system.isdir(inner) else ():
            if path.endswith(extensions) and ".shards/" not in path:
                with suppress(FileNotFoundError):  # A job that is still training may have just replaced it.
                    times[system.unstrip_protocol(path) if "://" in folder else path] = system.modified(path)
    paths = sorted(times, key=times.__getitem__, reverse=True)
    return [list(group) for _, group in groupby(paths, times.__getitem__)]


def _progress_in(strategy: TrainingTypePlugin, weights_only: bool | None, path: str) -> tuple[float, float]:
    """A file that cannot be read counts as the newest, so that it is reported and not passed over in silence."""
    try:
        checkpoint = mapped.load_lazily(partial(load_through, strategy.checkpoint_io, path, weights_only))
        return checkpoint["global_step"], checkpoint["epoch"]
    except Exception:
        return math.inf, math.inf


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
