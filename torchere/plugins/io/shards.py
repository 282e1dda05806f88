"""Sharded tensors of a checkpoint, in a folder of ``torch.distributed.checkpoint`` beside its file.

The file holds a meta tensor in the place of each, and the folder's name under ``"shards"``. A folder is never
written twice, so replacing the file is all that it takes to replace a checkpoint.
"""

import dataclasses
import os
import pickle
import re
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchere.batches.nesting import is_sharded, leaves, map_tensors
from torchere.errors import CheckpointError
from torchere.internals.tensors import LAYOUT_LOADER
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system, sync


def new_folder(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex[:8]}.shards"


def write(checkpoint: dict[str, Any], folder: str, group: Any) -> dict[str, Any]:
    """All ranks write their shares. Returns the rest of the checkpoint."""
    import torch.distributed.checkpoint as dcp

    names: dict[Tensor, list[str]] = {}  # Tied weights are one tensor with several names.
    for name, leaf in leaves(checkpoint, ""):
        if is_sharded(leaf):
            names.setdefault(leaf, []).append(name)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.9 warns of its own call.
            once = {first: tensor for tensor, (first, *_) in names.items()}
            dcp.save(once, checkpoint_id=folder, process_group=group)
    except dcp.CheckpointException as error:
        (cause, _), *_ = error.failures.values()
        raise CheckpointError(f"Could not write {folder}: {cause}. Any earlier checkpoint is unchanged.") from error
    aliases = {first: others for first, *others in names.values() if others}
    if aliases and dist.get_rank(group) == 0:
        _add_to_index(folder, aliases)
    rest = map_tensors(checkpoint, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta") if is_sharded(t) else t)
    return {**rest, "shards": os.path.basename(folder)}


def _add_to_index(folder: str, aliases: dict[str, list[str]]) -> None:
    """Point the other names of a tied weight at the bytes of its first, so that any reader finds all of them."""
    system, path = file_system(os.path.join(folder, ".metadata"))
    with system.open(path, "rb") as file:
        index = _IndexChecker(file).load()
    for piece, place in list(index.storage_data.items()):
        for alias in aliases.get(piece.fqn, ()):
            index.state_dict_metadata[alias] = index.state_dict_metadata[piece.fqn]
            index.planner_data[alias] = (alias,)
            index.storage_data[dataclasses.replace(piece, fqn=alias)] = place
    with system.open(path, "wb") as file:
        pickle.dump(index, file)
        sync(file)


def _whole(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu")


def read(checkpoint: dict[str, Any], path: Location, allocate: Callable[[Tensor], Tensor] = _whole) -> dict[str, Any]:
    """The checkpoint with its sharded tensors, if it has any, read into what ``allocate`` makes for them."""
    if not isinstance(checkpoint, dict) or "shards" not in checkpoint:
        return checkpoint
    import torch.distributed.checkpoint as dcp

    folder = os.path.join(os.path.dirname(path), checkpoint.pop("shards"))
    wanted = {name for name, leaf in leaves(checkpoint, "") if isinstance(leaf, Tensor) and leaf.is_meta}
    filled: dict[str, Any] = map_tensors(checkpoint, lambda tensor: allocate(tensor) if tensor.is_meta else tensor)
    try:
        system, index = file_system(os.path.join(folder, ".metadata"))
        with system.open(index, "rb") as file:
            _IndexChecker(file).load()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.load({n: leaf for n, leaf in leaves(filled, "") if n in wanted}, checkpoint_id=folder, no_dist=True)
    except (OSError, pickle.UnpicklingError, EOFError, dcp.CheckpointException) as error:
        raise CheckpointError(
            f"The tensors of {path} are in {folder}, which is missing or damaged. Copy the two together."
        ) from error
    return filled


class _IndexChecker(pickle.Unpickler):
    """torch would unpickle the folder's index, whatever code it names."""

    def find_class(self, module: str, name: str) -> Any:
        is_record = module.startswith("torch.distributed.checkpoint.") and re.search(
            "(Metadata|Meta|Info|Index|Properties|ENCODING)$", name
        )
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_path = module.startswith("pathlib") and name.endswith("Path")
        if "." in name or not (is_record or is_dtype or is_path or (module, name) in _HELPERS):
            raise pickle.UnpicklingError(f"It names {module}.{name}.")
        return super().find_class(module, name)


_HELPERS = {("torch", "Size"), LAYOUT_LOADER}


def remove(path: str, keep: str = "") -> None:
    """Delete the folders that were written for ``path``."""
    system, inner = file_system(path)
    pattern = re.compile(re.escape(inner) + r"\.[0-9a-f]{8}\.shards/?")
    for found in system.ls(os.path.dirname(inner), detail=False):
        if pattern.fullmatch(found) and os.path.basename(found.rstrip("/")) != os.path.basename(keep):
            system.rm(found, recursive=True)
