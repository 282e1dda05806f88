"""Checkpoints as ``torch.save`` files, on any file system that fsspec knows."""

import io
import os
import pickle
import posixpath
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import IO, Any, cast

import torch

from torchere.errors import CheckpointError
from torchere.plugins.io import mapped
from torchere.plugins.io.base import CheckpointIO, Location
from torchere.plugins.io.pickled_hyperparameters import load_without_objects

_UNFINISHED = ".ckpt.partial"
_ABANDONED_AFTER = timedelta(hours=1)


def file_system(path: Location, storage_options: Any = None) -> tuple[Any, str]:
    """The fsspec file system that holds ``path``, and the path within it."""
    import fsspec  # Slow to import, and many runs never save.

    if "://" not in os.fspath(path):  # In a plain file name, "::" is text and not fsspec's chaining.
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(path))
    system, inner = fsspec.url_to_fs(os.fspath(path), **(storage_options or {}))
    return system, inner


def sync(file: Any) -> None:
    """Wait until what was written to the file would survive a crash of the machine."""
    file.flush()
    with suppress(io.UnsupportedOperation):  # A remote file is durable once it is closed.
        os.fsync(file.fileno())


class TorchCheckpointIO(CheckpointIO):
    """Writes a temporary file beside the target, syncs it and renames it, so a crash never leaves half a file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        system, target = file_system(path, storage_options)
        folder = posixpath.dirname(target)
        temporary = posixpath.join(folder, f".{uuid.uuid4().hex}{_UNFINISHED}")
        try:
            if system.isdir(target):
                raise IsADirectoryError("it is a folder; add a file name")
            system.makedirs(folder, exist_ok=True)
            with system.open(temporary, "wb") as file:
                torch.save(checkpoint, file)
                sync(file)
            system.mv(temporary, target)
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch hides it.
            raise CheckpointError(
                f"Could not write the checkpoint {path}: {cause}. Any earlier file there is unchanged."
            ) from error
        finally:
            if system.exists(temporary):
                system.rm_file(temporary)
        _remove_abandoned(system, target)

    def load_checkpoint(self, path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        from fsspec.implementations.local import LocalFileSystem

        if isinstance(path, io.IOBase):  # An open file, as load_from_checkpoint may be given.
            return read_checkpoint(cast(IO[bytes], path), weights_only, "the open file")
        system, source = file_system(path)
        if not system.isfile(source):
            raise FileNotFoundError(f"There is no checkpoint file at {path}.")
        if isinstance(system, LocalFileSystem) and (in_file := mapped.try_to_map(source, weights_only is not False)):
            return in_file
        with system.open(source, "rb") as file:
            return read_checkpoint(file, weights_only, path)

    def remove_checkpoint(self, path: Location) -> None:
        system, target = file_system(path)
        with suppress(FileNotFoundError):
            system.rm_file(target)


def read_checkpoint(file: IO[bytes], weights_only: bool | None, name: object) -> dict[str, Any]:
    """From an open file, which errors call ``name``."""
    try:
        checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=weights_only is not False)
    except Exception as error:
        if not isinstance(error, pickle.UnpicklingError) or "GLOBAL" not in str(error):
            raise CheckpointError(
                f"Could not read {name} ({type(error).__name__}). It is cut short, damaged or no checkpoint: "
                "copy it again, or use an earlier one."
            ) from error
        if (plain := load_without_objects(file)) is not None:
            return plain
        raise CheckpointError(
            f"The checkpoint {name} holds Python objects, and loading them can run code. "
            "If you trust the file, pass weights_only=False."
        ) from error
    return checkpoint


def _remove_abandoned(system: Any, just_written: str) -> None:
    """A writer that was killed leaves its temporary file, which may be huge. A recent one may still be growing."""
    with suppress(OSError, NotImplementedError):
        for path in system.ls(posixpath.dirname(just_written), detail=False):
            if path.endswith(_UNFINISHED) and system.modified(just_written) - system.modified(path) > _ABANDONED_AFTER:
                system.rm_file(path)
