"""Loggers that write to ``save_dir/name/version_N``."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torchere.data.sampler_sharding import Ranks
from torchere.loggers.base import Logger
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system
from torchere.rank_zero import rank_zero_only


class VersionedLogger(Logger):
    """Gives each run a folder of its own, and keeps its hyperparameters there in ``hparams.yaml``."""

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
    ) -> None:
        self.save_dir = os.path.expanduser(save_dir)
        self.prefix = prefix
        self._name = name or ""
        self._version = version
        self._is_settled = version is not None
        self._writes: bool | None = None
        self._hparams: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        if self._version is None:
            system, root = file_system(self.root_dir)
            entries = system.ls(root, detail=False) if system.isdir(root) else []
            taken = [int(match[1]) for entry in entries if (match := re.search(r"/version_(\d+)/?$", entry))]
            self._version = max(taken, default=-1) + 1
        return self._version

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        return self.version_dir

    @property
    def version_dir(self) -> str:
        return os.path.join(self.root_dir, self.version if isinstance(self.version, str) else f"version_{self.version}")

    @property
    def writes(self) -> bool:
        """Whether this is the rank that writes."""
        return rank_zero_only.rank == 0 if self._writes is None else self._writes

    def open(self, ranks: Ranks) -> None:
        self._writes = ranks.is_global_zero
        if self._writes:
            self.claim_folder()
        self.settle(ranks.broadcast(self.version if self._writes else 0))

    def settle(self, version: int | str) -> None:
        """Take the version that the writing rank has claimed."""
        self._version, self._is_settled = version, True

    def claim_folder(self) -> None:
        """Making the folder is the claim, so two jobs that start at once get different versions."""
        was_seen = self._version is not None  # The program may have put files there already.
        while not self._is_settled:
            system, folder = file_system(self.version_dir)
            with suppress(FileExistsError):
                system.makedirs(folder, exist_ok=was_seen)
                self._is_settled = True
                return
            self._version = int(self.version) + 1

    def prefixed(self, name: str) -> str:
        return f"{self.prefix}-{name}" if self.prefix else name

    def file(self, name: str, mode: str) -> Any:
        """Open a text file in this run's folder."""
        self.claim_folder()
        system, folder = file_system(self.log_dir)
        system.makedirs(folder, exist_ok=True)
        return system.open(f"{folder}/{name}", mode, encoding="utf-8", newline="")

    def log_hyperparams(self, params: Mapping[str, Any] | Namespace) -> None:
        import yaml

        if self.writes:
            self._hparams |= readable(params)
            with self.file("hparams.yaml", "w") as file:
                yaml.safe_dump(self._hparams, file, allow_unicode=True, sort_keys=False)


def readable(value: Any) -> Any:
    if isinstance(value, (Mapping, Namespace)):
        items = vars(value) if isinstance(value, Namespace) else value
        return {str(key): readable(item) for key, item in items.items()}
    if isinstance(value, (list, tuple)):
        return [readable(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return value if type(value) in (type(None), bool, int, float, str) else str(value)
