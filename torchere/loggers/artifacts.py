"""Finding the checkpoints that a hosted logger has yet to upload."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torchere.errors import warn
from torchere.plugins.io.torch_io import file_system

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only", "every_n_train_steps")


@dataclass
class ModelFile:
    """A checkpoint on this machine's disk."""

    path: str
    shard_folders: list[str]
    """A sharded checkpoint opens only with its folder beside it, under the same name."""
    is_temporary: bool
    """Whether it is a copy from another file system, which is deleted once the upload call returns."""
    score: float | None
    is_best: bool
    callback: Any

    @property
    def aliases(self) -> list[str]:
        return ["latest", "best"] if self.is_best else ["latest"]

    def metadata(self, settings_key: str) -> dict[str, Any]:
        settings = {name: getattr(self.callback, name) for name in _SETTINGS if hasattr(self.callback, name)}
        return {"score": self.score, "original_filename": os.path.basename(self.path), settings_key: settings}


def new_checkpoints(callback: Any, uploaded: dict[str, Any]) -> Iterator[ModelFile]:
    """The callback's files that are new or rewritten, oldest first. Each joins ``uploaded`` once it is dealt with."""
    scores, best = _scores(callback), os.fspath(getattr(callback, "best_model_path", None) or "")
    written = {}
    for path in scores:
        system, inner = file_system(path)
        if system.isfile(inner):
            written[path] = system.modified(inner)
        elif path not in uploaded:
            uploaded[path] = None
            warn(f"log_model cannot upload the checkpoint {path}, because there is no such file.")
    for path in sorted(written, key=written.__getitem__):
        if uploaded.get(path) != written[path]:
            with _on_disk(path) as local:
                yield ModelFile(local, _shard_folders(local), local != path, scores[path], path == best, callback)
            uploaded[path] = written[path]


def _scores(callback: Any) -> dict[str, float | None]:
    """By path. A callback of the user's own may have only some of these attributes."""
    pairs = [
        (getattr(callback, "best_model_path", None), getattr(callback, "best_model_score", None)),
        *getattr(callback, "best_k_models", {}).items(),
        (getattr(callback, "last_model_path", None), getattr(callback, "current_score", None)),
    ]
    return {os.fspath(path): None if score is None else float(score) for path, score in pairs if path}


def _shard_folders(path: str) -> list[str]:
    system, inner = file_system(path)
    pattern = re.compile(re.escape(os.path.basename(inner)) + r"\.[0-9a-f]{8}\.shards")
    entries = (entry.rstrip("/") for entry in system.ls(os.path.dirname(inner), detail=False))
    return [entry for entry in entries if pattern.fullmatch(os.path.basename(entry))]


@contextmanager
def _on_disk(path: str) -> Iterator[str]:
    if "://" not in path:
        yield path
        return
    system, inner = file_system(path)
    with tempfile.TemporaryDirectory() as folder:
        for source in (inner, *(file for shards in _shard_folders(path) for file in system.find(shards))):
            copy = os.path.join(folder, os.path.relpath(source, os.path.dirname(inner)))
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            system.get_file(source, copy)
        yield os.path.join(folder, os.path.basename(inner))
