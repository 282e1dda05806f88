"""Weights in the safetensors format: one file, or a folder of them, as ``save_pretrained`` writes it."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from torchere.errors import CheckpointError, ConfigurationError
from torchere.plugins.io import damage, stored
from torchere.plugins.io.base import Location

_SUFFIX = ".safetensors"


def is_safetensors(path: Location) -> bool:
    return str(path).endswith(_SUFFIX) or bool(_files_in(Path(path)))


def stand_ins(path: Location) -> dict[str, Tensor]:
    """One of ``stored.py`` for each tensor, by name."""
    if not find_spec("safetensors"):
        raise ConfigurationError(f"Reading {path} needs safetensors. Run pip install 'torchere[safetensors]'.")
    from safetensors import SafetensorError, safe_open

    tensors: dict[str, Tensor] = {}
    for file in _files_in(Path(path)) or [Path(path)]:
        if not file.is_file():
            raise FileNotFoundError(f"There is no file at {file}. Safetensors are read from a local disk only.")
        try:
            with safe_open(file, "pt") as content:
                shapes = {name: content.get_slice(name).get_shape() for name in content.keys()}  # noqa: SIM118
                dtypes = {name: content.get_tensor(name).dtype for name in shapes}  # It is mapped, and not read.
        except SafetensorError as error:
            raise damage.damaged(file, str(error)) from error
        if twice := shapes.keys() & tensors.keys():
            raise CheckpointError(f"Several files in {path} hold {min(twice)}. Give the path of the one to load.")
        for name, shape in shapes.items():
            like = torch.empty(shape, dtype=dtypes[name], device="meta")
            tensors[name] = stored.stand_in(like, partial(_read, file.absolute(), name))
    return tensors


def _files_in(folder: Path) -> list[Path]:
    """Those that its index names, or else all."""
    index = folder / f"model{_SUFFIX}.index.json"
    if index.is_file():
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    return sorted(folder.glob(f"*{_SUFFIX}")) if folder.is_dir() else []


def _read(file: Path, name: str, region: stored.Region) -> Tensor:
    """The file is opened for each tensor, so that the pages of earlier ones are no longer mapped."""
    from safetensors import safe_open

    with safe_open(file, "pt") as content:
        part: Tensor = content.get_tensor(name)[region]
    return part
