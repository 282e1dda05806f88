"""Loggers that write to ``save_dir/name/version_N``."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.errors import ConfigurationError, warn
from torchere.loggers.built_in import BuiltInLogger
from torchere.loggers.values import Params, as_dict, readable
from torchere.plugins.io.base import Location
from torchere.plugins.io.files import create_marker, file_system, is_remote, write_bytes

if TYPE_CHECKING:
    from torchere.data.ranks import Ranks

_CLAIM = ".claimed"


def _checked_version(owner: object, version: Any) -> Any:
    """Whatever prints well can name a folder, such as a learning rate or a UUID."""
    if isinstance(version, bool) or not isinstance(version, Hashable):
        check.reject(owner, "version", version, "give a number, a string, or None for the next free number.")
    return os.fspath(version) if isinstance(version, os.PathLike) else version


def version_name(version: int | str) -> str:
    return version if isinstance(version, str) else f"version_{version}"


class VersionedLogger(BuiltInLogger):
    """Gives each run a folder of its own, and keeps its hyperparameters there in ``hparams.yaml``."""

    NAME_HPARAMS_FILE = "hparams.yaml"

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
    ) -> None:
        self._save_dir: str = os.path.expanduser(check.path(self, "save_dir", save_dir))
        self.prefix = prefix
        self._name: str = os.fspath(check.path(self, "name", name, optional=True) or "")
        self._version: int | str | None = _checked_version(self, version)
        self._has_given_version = version is not None
        self._chosen_version: int | str | None = None
        """The latest that the user did not choose. Programs for Lightning set ``_version`` between folds."""
        self._is_settled = version is not None
        self._hparams: dict[str, Any] = {}

    def _start_afresh(self) -> None:
        """Before it serves another model. A version that the user gave stays."""
        self._leave_folder()
        self._hparams = {}

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @save_dir.setter
    def save_dir(self, folder: Any) -> None:
        """What was logged so far stays where it is."""
        folder = os.path.expanduser(check.path(self, "save_dir", folder))
        if folder != vars(self).get("_save_dir", folder):
            self._leave_folder()
        self._save_dir = folder

    def _leave_folder(self) -> None:
        if not self._has_given_version and self._version == self._chosen_version:
            self._version, self._is_settled = None, False

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = self._chosen_version = self._get_next_version()
        return self._version

    def _get_next_version(self) -> int | str:
        """Subclasses that were written for Lightning override this under this name."""
        system, root = file_system(self.root_dir)
        entries = system.ls(root, detail=False) if system.isdir(root) else []
        taken = [int(match[1]) for entry in entries if (match := re.search(r"/version_(\d+)/?$", entry))]
        return max(taken, default=-1) + 1

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        return self.version_dir

    @property
    def version_dir(self) -> str:
        return os.path.join(self.root_dir, version_name(self.version))

    def open(self, ranks: Ranks) -> None:
        self._writes = ranks.is_global_zero
        if self._writes:
            self.claim_folder()
            self._opened_as = self._place()
        self.settle(ranks.broadcast(self.version if self._writes else 0))

    def _place(self) -> tuple[Any, ...]:
        return self.log_dir, self.prefix

    def settle(self, version: int | str) -> None:
        """Take the version that the writing rank has claimed."""
        self._version = self._chosen_version = version
        self._is_settled = True

    def claim_folder(self) -> None:
        """Take the first version that no other job has, even one that starts at the same moment."""
        was_seen = self._version is not None  # The program may have put files there already.
        while not self._is_settled:
            system, folder = file_system(self.version_dir)
            is_ours_to_count = isinstance(self._version, int) and self._version == self.version  # Not a subclass's.
            if is_ours_to_count and is_remote(system):
                self._is_settled = _claim_in_bucket(system, folder, may_exist=was_seen)
            else:
                self._is_settled = _make_folder(system, folder, may_exist=was_seen or not is_ours_to_count)
            if self._is_settled:
                return
            if not is_ours_to_count:
                raise ConfigurationError(f"{folder} is a file. Move it, or give the logger another version.")
            if was_seen and is_remote(system):
                warn(
                    f"Another job has taken {self.version_dir} since this program read it from the logger, which moves "
                    "on to the next version. To keep paths that were made from it apart, give each job a version."
                )
            self._version = self._chosen_version = int(self.version) + 1
            was_seen = False

    def file(self, name: str, mode: str) -> Any:
        """Open a text file in this run's folder."""
        self.claim_folder()
        return open_text(self.log_dir, name, mode)

    def log_hyperparams(self, params: Params = None) -> None:
        if self.writes:
            self._hparams |= readable(as_dict(params))
            self.claim_folder()
            write_yaml(self._hparams, os.path.join(self.log_dir, self.NAME_HPARAMS_FILE))


def _make_folder(system: Any, folder: str, may_exist: bool) -> bool:
    with suppress(FileExistsError):
        system.makedirs(folder, exist_ok=may_exist)
        return True
    return False


def _claim_in_bucket(system: Any, folder: str, may_exist: bool) -> bool:
    """A bucket has no folders, so making one claims nothing."""
    if not may_exist and system.exists(folder):
        return False
    return _make_folder(system, folder, may_exist=True) and create_marker(system, f"{folder}/{_CLAIM}")


def open_text(folder: str, name: str, mode: str) -> Any:
    system, inner = file_system(folder)
    system.makedirs(inner, exist_ok=True)
    return system.open(f"{inner}/{name}", mode, encoding="utf-8", newline="")


def write_yaml(values: Mapping[str, Any], path: str) -> None:
    import yaml

    text = yaml.safe_dump(readable(values), allow_unicode=True, sort_keys=False)
    write_bytes(*file_system(path), text.encode())
