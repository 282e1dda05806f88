"""Hyperparameters in files of their own: a logger's ``hparams.yaml``, or a table of keys and values."""

import ast
import csv
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import yaml

from torchere.configs import to_builtin
from torchere.errors import ConfigurationError, warn
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system


class _Loader(yaml.SafeLoader):
    """Lightning writes tuples with a tag of their own. Other objects stay refused, since loading them runs code."""


def _as_tuple(loader: _Loader, node: Any) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node))


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _as_tuple)


def load_hparams(path: Location) -> dict[str, Any]:
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".csv", ".yaml", ".yml"):
        raise ConfigurationError(f"hparams_file={os.fspath(path)!r}: give a .yaml, .yml or .csv file.")
    return load_hparams_from_tags_csv(path) if extension == ".csv" else load_hparams_from_yaml(path)


def load_hparams_from_yaml(config_yaml: Location, use_omegaconf: bool = True) -> dict[str, Any]:
    """A plain dict, whatever ``use_omegaconf`` says."""
    with _open(config_yaml, "r") as file:
        try:
            values = yaml.load(file, _Loader)
        except yaml.YAMLError as error:
            raise ConfigurationError(f"{config_yaml} is not YAML of plain values: {error}") from None
    if not isinstance(values, dict | None):
        raise ConfigurationError(f"{config_yaml} holds a {type(values).__name__}. Write lines of `name: value`.")
    return values or {}


def save_hparams_to_yaml(
    config_yaml: Location, hparams: Mapping[str, Any] | Namespace, use_omegaconf: bool = True
) -> None:
    """A value that is no plain data is left out, with a warning."""
    entries = []
    for name, value in _as_dict(hparams).items():
        try:
            entries.append(yaml.safe_dump({name: value}, allow_unicode=True, sort_keys=False))
        except yaml.YAMLError:
            warn(f"{config_yaml} leaves out {name!r}: YAML cannot hold a {type(value).__name__} as plain data.")
    with _open(config_yaml, "w") as file:
        file.writelines(entries)


def load_hparams_from_tags_csv(tags_csv: Location) -> dict[str, Any]:
    with _open(tags_csv, "r") as file:
        rows = [row for row in csv.reader(file) if row][1:]
    for row in (row for row in rows if len(row) != 2):
        raise ConfigurationError(f"{tags_csv} has the row {row}. Write a key, a comma and a value in each.")
    return {name: _parsed(text) for name, text in rows}


def save_hparams_to_tags_csv(tags_csv: Location, hparams: Mapping[str, Any] | Namespace) -> None:
    """Text that would be read back as something else, such as ``"007"`` or ``"1e3"``, is put in quotes."""
    with _open(tags_csv, "w") as file:
        rows = ((name, v if _parsed(str(v)) == v else repr(v)) for name, v in _as_dict(hparams).items())
        csv.writer(file).writerows([("key", "value"), *((name, str(value)) for name, value in rows)])


def _parsed(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _as_dict(hparams: Mapping[str, Any] | Namespace) -> dict[str, Any]:
    return dict(to_builtin(vars(hparams) if isinstance(hparams, Namespace) else hparams))


def _open(path: Location, mode: str) -> Any:
    system, inner = file_system(path)
    return system.open(inner, mode, encoding="utf-8-sig" if mode == "r" else "utf-8", newline="")
