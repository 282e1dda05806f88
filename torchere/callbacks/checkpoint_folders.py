"""Where checkpoints go unless a ``dirpath`` is given, and where ``ckpt_path="last"`` looks for them."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from torchere.callbacks.checkpoint import Checkpoint
from torchere.errors import warn
from torchere.loggers import Logger
from torchere.loggers.versioned import VersionedLogger, version_name
from torchere.loggers.writing import surviving_failure
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

if TYPE_CHECKING:
    from torchere.trainer import Trainer


def absolute(path: Location) -> str:
    return os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(os.path.expanduser(path))


def default_folder(trainer: Trainer) -> str:
    """In the first logger's ``log_dir``, or else in ``save_dir/name/version``, of which any part may be missing.

    Broadcast the result: an experiment tracker may know its version only on rank 0, so the other ranks do not ask.
    """
    logger = trainer.logger if trainer.is_global_zero else None
    if logger is None or logger.log_dir:
        return os.path.join(trainer.log_dir, "checkpoints")
    version = "" if logger.version is None else _as_folder(version_name(logger.version))
    return os.path.join(_folder_of_name(trainer, logger), version, "checkpoints")


def last_resort_folder(trainer: Trainer) -> str:
    """``default_folder``, unless the logger fails to name it, as one that has to ask its server may."""
    with surviving_failure(trainer.logger, "name its folder"):
        return default_folder(trainer)
    return os.path.join(trainer.default_root_dir, "checkpoints")


def folders_to_search(trainer: Trainer) -> list[str]:
    """For ``"last"`` and ``"best"``. Their subfolders count too. All ranks call this together."""
    return trainer.strategy.broadcast(_folders_to_search(trainer) if trainer.is_global_zero else [])


def _folders_to_search(trainer: Trainer) -> list[str]:
    callbacks = trainer.checkpoint_callbacks
    uses_default = not callbacks or not all(getattr(each, "given_dirpath", dirpath_of(each)) for each in callbacks)
    return list(dict.fromkeys([*chosen_folders(trainer), *(_default_folders(trainer) if uses_default else ())]))


def dirpath_of(callback: Checkpoint | None) -> str | None:
    """A user's own kind of ``Checkpoint`` may have none."""
    folder = getattr(callback, "dirpath", None)
    return None if folder is None else os.fspath(folder)


def chosen_folders(trainer: Trainer) -> list[str]:
    """Those of the checkpoint callbacks, less the ones that were found for them by default."""
    pairs = ((dirpath_of(each), getattr(each, "_default_dirpath", None)) for each in trainer.checkpoint_callbacks)
    return [folder for folder, default in pairs if folder and folder != default]


def _default_folders(trainer: Trainer) -> list[str]:
    """A run that was named and has checkpoints resumes from its own. Any other may resume from an earlier version."""
    logger, own = trainer.logger, default_folder(trainer)
    system, inner = file_system(own)
    if logger is None or (_is_named(logger) and system.isdir(inner)):
        return [own]
    if logger.log_dir:
        return [logger.root_dir or own]
    system, inner = file_system(root := _folder_of_name(trainer, logger))
    entries = system.ls(inner, detail=False) if logger.name and system.isdir(inner) else []
    versions = [os.path.join(root, os.path.basename(entry.rstrip("/")), "checkpoints") for entry in entries]
    # Earlier releases wrote the checkpoints of all such loggers into the last of these.
    return [own, *versions, logger.root_dir or os.path.join(trainer.default_root_dir, "checkpoints")]


def warn_if_from_another_version(trainer: Trainer) -> None:
    """Two runs that differ only in their ``version``, such as folds, may be two trials and not one that resumes."""
    logger, path = trainer.logger, trainer.ckpt_path
    if logger is None or path is None or not _is_named(logger):
        return
    if absolute(path).startswith(os.path.join(absolute(default_folder(trainer)), "")):
        return
    root = logger.root_dir if logger.log_dir else logger.name and _folder_of_name(trainer, logger)
    if root and absolute(path).startswith(os.path.join(absolute(root), "")):
        warn(
            f'ckpt_path="last" found nothing of version {logger.version!r}, and resumes from {path}. '
            f"If these are separate trials, give each {type(logger).__name__} its own name. If they are one, keep the "
            "version, or pass the path itself."
        )


def _is_named(logger: Logger) -> bool:
    """Whether the version is a name, and not the next free number."""
    return isinstance(logger.version, str) or (isinstance(logger, VersionedLogger) and logger._has_given_version)


def _folder_of_name(trainer: Trainer, logger: Logger) -> str:
    return os.path.join(logger.save_dir or trainer.default_root_dir, _as_folder(logger.name or ""))


def _as_folder(name: Any) -> str:
    """A tracker's names are free text. A slash makes a subfolder, but no name leads out of ``save_dir``."""
    parts = re.sub(r"[\x00-\x1f]", "_", str(name)).split("/")
    return "/".join("__" if part == ".." else part for part in parts if part)
