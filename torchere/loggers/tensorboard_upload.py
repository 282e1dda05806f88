"""TensorBoard's event files on a remote file system. Importing this needs tensorboard."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, Any

from torch.utils.tensorboard import SummaryWriter

from torchere.plugins.io.files import file_system, write_whole


class UploadingWriter(SummaryWriter):
    """Writes into a temporary folder, and on each ``flush`` uploads, whole, the files that have grown.

    TensorBoard itself would append to the remote file, or reach S3 through a client that lacks fsspec's settings.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._folder = url, Path(tempfile.mkdtemp(prefix="torchere-events-"))
        self._uploaded_sizes: dict[Path, int] = {}
        self._flushed_at = time.monotonic()
        super().__init__(str(self._folder), **options)

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flushed_at >= self.flush_secs:
            self.flush()

    def flush(self) -> None:
        try:
            super().flush()
            self._upload()
        finally:
            self._flushed_at = time.monotonic()

    def close(self) -> None:
        super().close()
        try:
            self._upload()
        except Exception as error:
            raise OSError(f"{error}. The events for {self._url} are kept in {self._folder}") from error
        shutil.rmtree(self._folder, ignore_errors=True)
        self._uploaded_sizes.clear()

    def _upload(self) -> None:
        system, target = file_system(self._url)
        for path in sorted(filter(Path.is_file, self._folder.rglob("*"))):
            if (size := path.stat().st_size) != self._uploaded_sizes.get(path):

                def copy(remote: IO[bytes], path: Path = path) -> None:
                    with path.open("rb") as local:
                        shutil.copyfileobj(local, remote)

                write_whole(system, f"{target}/{path.relative_to(self._folder).as_posix()}", copy)
                self._uploaded_sizes[path] = size
