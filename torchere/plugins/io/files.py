"""Files on any file system that fsspec knows: fresh listings, retries, and writes that are whole or not at all."""

import errno
import io
import os
import pickle
import posixpath
import random
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from torchere.errors import CheckpointError, add_note
from torchere.plugins.io.base import Location

T = TypeVar("T")

RETRY_PAUSES: tuple[float, ...] = (1, 2, 4, 8)
"""The seconds before each further attempt at a remote operation, on top of the retries of the store's own client."""

_LASTING_ERRORS = (
    *(FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError),  # Clear answers.
    *(AttributeError, ImportError, MemoryError, NotImplementedError, TypeError, ValueError, pickle.PickleError),
    *(CheckpointError, Warning),
)
_LASTING_CODES = (errno.EINVAL, errno.ENOSYS)  # A bad request, and one that the store does not support.


def file_system(path: Location, storage_options: Any = None) -> tuple[Any, str]:
    """The fsspec file system that holds ``path``, and the path within it. It remembers no earlier listing."""
    import fsspec  # Slow to import, and many runs never save.
    from fsspec.implementations.local import LocalFileSystem

    if "://" not in os.fspath(path):  # In a plain file name, "::" is text and not fsspec's chaining.
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(path))
    system, inner = fsspec.url_to_fs(os.fspath(path), **(storage_options or {}))
    if isinstance(system, LocalFileSystem):
        return system, inner
    system.invalidate_cache()  # s3fs keeps listings for the life of the process, whatever other processes write.
    return RemoteFileSystem(system, os.fspath(path)), inner


class RemoteFileSystem:
    """Passes each call on to an fsspec file system, and makes it again after an error that may pass."""

    def __init__(self, plain: Any, url: str) -> None:
        self.plain, self.url = plain, url

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFileSystem, (self.plain, self.url)

    def __getattr__(self, name: str) -> Any:
        if not callable(found := getattr(self.plain, name)):
            return found
        return lambda *args, **kwargs: with_retries(self, lambda _: found(*args, **kwargs))

    # fsspec's own versions of these three answer False on an error. "last" would then start afresh during an outage.

    def exists(self, path: str) -> bool:
        return self._kind(path) is not None

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def _kind(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None


def is_remote(system: Any) -> bool:
    return isinstance(system, RemoteFileSystem)


def with_retries(system: Any, action: Callable[[Any], T]) -> T:
    """Call ``action`` with the plain file system. If that is remote, start it over after an error that may pass."""
    if not is_remote(system):
        return action(system)
    pauses = list(RETRY_PAUSES)
    while True:
        try:
            return action(system.plain)
        except Exception as error:
            if not _may_pass(error):
                raise
            if not pauses:
                add_note(error, f"{system.url} was tried {len(RETRY_PAUSES) + 1} times.")
                raise
        # Ranks that were throttled together should not return together. The global generator is the user's.
        time.sleep(pauses.pop(0) * random.SystemRandom().uniform(0.75, 1.25))
        system.plain.invalidate_cache()


def _may_pass(error: Exception) -> bool:
    """Each store's client has its own classes for a lost connection, so it is the lasting errors that are listed."""
    return not isinstance(error, _LASTING_ERRORS) and getattr(error, "errno", None) not in _LASTING_CODES


def sync(file: Any) -> None:
    """Wait until what was written to the file would survive a crash of the machine."""
    file.flush()
    with suppress(io.UnsupportedOperation):  # A remote file is durable once it is closed.
        os.fsync(file.fileno())


def write_whole(system: Any, path: str, write: Callable[[IO[bytes]], Any], unfinished: str = ".partial") -> None:
    """Replace ``path`` with what ``write`` writes, which may be called again. A failure or a kill keeps the old file.

    ``unfinished`` ends the name of the temporary file.
    """

    def attempt(plain: Any) -> None:
        if "s3" in ([plain.protocol] if isinstance(plain.protocol, str) else plain.protocol):
            _upload(plain, path, write)
        else:
            _write_and_rename(plain, path, write, unfinished)

    with_retries(system, attempt)


def write_bytes(system: Any, path: str, content: bytes) -> None:
    write_whole(system, path, lambda file: file.write(content))


def _upload(system: Any, path: str, write: Callable[[IO[bytes]], Any]) -> None:
    """S3 shows an object only once its upload is committed. A rename there would copy all of it."""
    file = system.open(path, "wb", autocommit=False)
    try:
        with file:
            write(file)
        file.commit()
    except BaseException:
        with suppress(Exception):
            file.discard()
        raise


def _write_and_rename(system: Any, path: str, write: Callable[[IO[bytes]], Any], unfinished: str) -> None:
    folder = posixpath.dirname(path)
    temporary = posixpath.join(folder, f".{uuid.uuid4().hex}{unfinished}")
    system.makedirs(folder, exist_ok=True)
    try:
        with system.open(temporary, "wb") as file:
            write(file)
            sync(file)
        system.mv(temporary, path)
    except BaseException:
        with suppress(Exception):
            system.rm_file(temporary)
        raise


def create_marker(system: Any, path: str) -> bool:
    """Create a small remote file. Of several processes that try this at once, only one gets True."""
    token = uuid.uuid4().hex.encode()
    try:
        system.pipe_file(path, token, mode="create")
    except FileExistsError:  # It may still be ours, if the store's first answer was lost and the request repeated.
        pass
    except (TypeError, NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _LASTING_CODES:
            raise
        if not system.exists(path):  # This store has no conditional write, so a short race remains.
            system.pipe_file(path, token)
    return bool(system.cat_file(path) == token)
