"""Checkpoints as ``torch.save`` files, on any file system that fsspec knows."""

import io
import pickle
import posixpath
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import IO, Any, cast

import torch

from torchere.errors import CheckpointError
from torchere.plugins.io import damage, mapped
from torchere.plugins.io.base import CheckpointIO, Location
from torchere.plugins.io.files import file_system as file_system
from torchere.plugins.io.files import is_remote, with_retries, write_whole
from torchere.plugins.io.pickled_hyperparameters import load_without_objects

_UNFINISHED = ".ckpt.partial"
_ABANDONED_AFTER = timedelta(hours=1)


class TorchCheckpointIO(CheckpointIO):
    """Writes a checkpoint whole or not at all, and refuses to load one that does not match its checksums."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        system, target = file_system(path, storage_options)
        try:
            if system.isdir(target):
                raise IsADirectoryError("it is a folder; add a file name")
            write_whole(system, target, partial(_save, checkpoint), _UNFINISHED)
        except Exception as error:
            raise CheckpointError(
                f"Could not write the checkpoint {path}: {error}. Any earlier file there is unchanged."
            ) from error
        _remove_abandoned(system, target)

    def load_checkpoint(self, path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        if isinstance(path, io.IOBase):  # An open file, as load_from_checkpoint may be given.
            return read_checkpoint(cast(IO[bytes], path), weights_only, "the open file")
        system, source = file_system(path)
        if not system.isfile(source):
            raise FileNotFoundError(f"There is no checkpoint file at {path}.")

        def read(plain: Any) -> dict[str, Any]:
            with plain.open(source, "rb") as file:
                return read_checkpoint(file, weights_only, path, None if is_remote(system) else source)

        return with_retries(system, read)

    def remove_checkpoint(self, path: Location) -> None:
        system, target = file_system(path)
        with suppress(FileNotFoundError):
            system.rm_file(target)


def _save(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        if damage.is_about_the_archive(error) and error.__context__:  # A write failed, and then closing the archive.
            raise error.__context__ from None
        raise


def read_checkpoint(
    file: IO[bytes], weights_only: bool | None, name: object, local_path: str | None = None
) -> dict[str, Any]:
    """From an open file, which errors call ``name``. With its ``local_path`` it may be mapped."""
    with damage.reading(file) as content:
        is_checked = damage.check_archive(content, name)
        if local_path and (in_file := mapped.try_to_map(local_path, weights_only is not False)):
            return in_file
        content.seek(0)
        return _load(content, weights_only, name, is_checked)


def _load(file: IO[bytes], weights_only: bool | None, name: object, is_checked: bool) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=weights_only is not False)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            if (plain := load_without_objects(file)) is not None:
                return plain
            raise CheckpointError(
                f"The checkpoint {name} holds Python objects, and loading them can run code. "
                "If you trust the file, pass weights_only=False."
            ) from error
        if is_checked and not damage.is_about_the_archive(error):  # As when it names a class that is gone.
            raise CheckpointError(f"{name} is undamaged, but could not be loaded: {error!r}") from error
        raise damage.damaged(name, type(error).__name__) from error
    return checkpoint


def _remove_abandoned(system: Any, just_written: str) -> None:
    """A writer that was killed leaves its temporary file, which may be huge. A recent one may still be growing."""
    system = system.plain if is_remote(system) else system  # Tidying is not worth a retry, nor an error.
    with suppress(Exception):
        for path in system.ls(posixpath.dirname(just_written), detail=False):
            if path.endswith(_UNFINISHED) and system.modified(just_written) - system.modified(path) > _ABANDONED_AFTER:
                system.rm_file(path)
