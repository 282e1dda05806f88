"""Finding damage in what ``torch.save`` wrote: a zip archive with a checksum for each tensor, which torch ignores."""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from torchere.errors import CheckpointError

_CHUNK = 2**20
_FOLDER_ATTRIBUTE = 0x10


class DamagedCheckpoint(CheckpointError):
    """The bytes of a checkpoint are not those that were written. ``ckpt_path="last"`` goes on to the one before."""


def damaged(name: object, detail: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"Could not read {name} ({detail}). It is cut short, damaged or no checkpoint: "
        "copy it again, or use an earlier one."
    )


def check_archive(file: IO[bytes], name: object) -> bool:
    """Raise if an entry differs from its checksum. False if the file is no archive, as in torch's legacy format.

    It reads a small piece at a time, and so takes no memory.
    """
    try:
        archive = zipfile.ZipFile(file)
    except Exception:
        return False
    with archive:
        for entry in archive.infolist():
            try:
                _check_entry(archive, entry)
            except Exception as error:
                raise damaged(name, str(error) or type(error).__name__) from error
    return True


def _check_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    if entry.file_size and entry.external_attr & _FOLDER_ATTRIBUTE:  # torch would leave the tensor unfilled.
        raise zipfile.BadZipFile(f"{entry.filename!r} is marked as a folder")
    with archive.open(entry) as content:
        # After torch.serialization.set_crc32_options(False), every checksum is written as 0.
        while entry.CRC and content.read(_CHUNK):  # zipfile compares the checksum when it reaches the end.
            pass


def is_about_the_archive(error: BaseException) -> bool:
    """Whether torch's zip reader has refused the file. Its errors have no class of their own."""
    return isinstance(error, RuntimeError) and any(text in str(error) for text in ("PytorchStream", "inline_container"))


@contextmanager
def reading(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file from its present position on, as a file of its own.

    zipfile and torch report a lost connection as a bad archive. If a read has failed, its error is raised instead.
    """
    start = file.tell()
    file.seek(0, os.SEEK_END)
    part = _Part(file, start, file.tell() - start)
    try:
        yield io.BufferedReader(part)
    finally:
        if part.failure is not None:
            raise part.failure from part.failure.__cause__


class _Part(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("A position before the start of the file was asked for.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._length - self._position, _CHUNK)) <= 0:
            return 0
        try:
            self._file.seek(self._start + self._position)
            data = self._file.read(size)
        except Exception as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
