"""Sharded tensors of a checkpoint, in a folder of ``torch.distributed.checkpoint`` beside its file.

The file holds a meta tensor in the place of each, and the folder's name under ``"shards"``. A folder is never
written twice, so replacing the file is all that it takes to replace a checkpoint.

Each piece of a tensor is a ``torch.save`` archive with its own checksums. The folder's index has none, so the file
holds one for it, under ``"shards_checksum"``.
"""

import dataclasses
import io
import os
import pickle
import re
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchere.batches.nesting import is_sharded, leaves, map_tensors
from torchere.errors import CheckpointError
from torchere.internals.tensors import LAYOUT_LOADER
from torchere.plugins.io import damage, stored
from torchere.plugins.io.base import Location
from torchere.plugins.io.files import file_system, with_retries, write_bytes
from torchere.plugins.io.shard_reader import ShardReader

_INDEX = ".metadata"


def new_folder(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex[:8]}.shards"


def write(checkpoint: dict[str, Any], folder: str, group: Any) -> dict[str, Any]:
    """All ranks write their shares. Returns the rest of the checkpoint."""
    import torch.distributed.checkpoint as dcp

    names: dict[Tensor, list[str]] = {}  # Tied weights are one tensor with several names.
    for name, leaf in leaves(checkpoint, ""):
        if is_sharded(leaf):
            names.setdefault(leaf, []).append(name)
    system, inner = file_system(folder)

    def save(_: Any) -> None:
        with _calling_torch():  # Every rank gets the same error, so all of them try again or none does.
            once = {first: tensor for tensor, (first, *_) in names.items()}
            dcp.save(once, checkpoint_id=folder, process_group=group)

    rest = map_tensors(checkpoint, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta") if is_sharded(t) else t)
    rest = {**rest, "shards": os.path.basename(folder)}
    try:
        with_retries(system, save)
        if dist.get_rank(group) == 0:
            aliases = {first: others for first, *others in names.values() if others}
            rest["shards_checksum"] = _finish_index(system, f"{inner}/{_INDEX}", aliases)
    except Exception as error:
        if dist.get_rank(group) == 0:
            with suppress(Exception):  # On a full disk, what was written would keep the next save from fitting.
                system.rm(inner, recursive=True)
        raise CheckpointError(f"Could not write {folder}: {error}. Any earlier checkpoint is unchanged.") from error
    return rest


@contextmanager
def _calling_torch() -> Iterator[None]:
    """Silences what does not concern the user, and raises the first rank's own error in place of torch's summary."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.9 warns of its own call.
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")  # That of an earlier attempt.
            yield
    except dcp.CheckpointException as error:
        (cause, _), *_ = error.failures.values()
        raise cause from error


def _finish_index(system: Any, path: str, aliases: dict[str, list[str]]) -> int:
    """Point the other names of a tied weight at the bytes of its first, for any reader. Returns the checksum."""
    content = system.cat_file(path)
    if aliases:
        index = _IndexChecker(io.BytesIO(content)).load()
        for piece, place in list(index.storage_data.items()):
            for alias in aliases.get(piece.fqn, ()):
                index.state_dict_metadata[alias] = index.state_dict_metadata[piece.fqn]
                index.planner_data[alias] = (alias,)
                index.storage_data[dataclasses.replace(piece, fqn=alias)] = place
        write_bytes(system, path, content := pickle.dumps(index))
    return zlib.crc32(content)


def read(checkpoint: dict[str, Any], path: Location) -> dict[str, Any]:
    """The checkpoint with its sharded tensors, if it has any, whole and in memory."""
    if not has_shards(checkpoint):
        return checkpoint
    with _reading(checkpoint, path) as reader:
        return _replace_tensors(checkpoint, lambda name, like: reader.read(name, stored.all_of(like)))


def leave_stored(
    checkpoint: dict[str, Any],
    path: Location,
    turn: tuple[int, int] | None = None,
    load: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Any]:
    """The same, with a stand-in of ``stored.py`` for each.

    ``turn`` is this rank and the number of ranks, which then check all pieces between them before any is used.
    """
    if not has_shards(checkpoint):
        return checkpoint
    with _reading(checkpoint, path) as reader:
        if turn:
            reader.check(*turn)
    return _replace_tensors(checkpoint, lambda name, like: stored.stand_in(like, partial(reader.read, name), load))


def has_shards(checkpoint: Any) -> bool:
    return isinstance(checkpoint, dict) and "shards" in checkpoint


def _replace_tensors(checkpoint: dict[str, Any], make: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    names = {leaf: name for name, leaf in leaves(checkpoint, "") if isinstance(leaf, Tensor) and leaf.is_meta}
    replaced: dict[str, Any] = map_tensors(checkpoint, lambda t: make(names[t], t) if t in names else t)
    return replaced


@contextmanager
def _reading(checkpoint: dict[str, Any], path: Location) -> Iterator[ShardReader]:
    folder = os.path.join(os.path.dirname(path), checkpoint.pop("shards"))
    system, inner = file_system(folder)
    try:
        yield ShardReader(system, inner, _read_index(system, inner, checkpoint.pop("shards_checksum", None)))
    except Exception as error:
        if not isinstance(error, (FileNotFoundError, damage.DamagedCheckpoint)):
            raise CheckpointError(f"Could not read the tensors of {path} from {folder}: {error}") from error
        raise damage.DamagedCheckpoint(
            f"The tensors of {path} are in {folder}, which is missing or damaged. Copy the two together. {error}"
        ) from error


def _read_index(system: Any, folder: str, checksum: int | None) -> Any:
    """Earlier releases wrote no ``checksum``."""
    content = system.cat_file(f"{folder}/{_INDEX}")
    if checksum not in (None, zlib.crc32(content)):
        raise damage.damaged(_INDEX, "wrong checksum")
    try:
        return _IndexChecker(io.BytesIO(content)).load()
    except Exception as error:
        raise damage.damaged(_INDEX, str(error)) from error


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
    with suppress(FileNotFoundError):  # In a bucket, a folder goes with its last file.
        for found in system.ls(os.path.dirname(inner), detail=False):
            if pattern.fullmatch(found) and os.path.basename(found.rstrip("/")) != os.path.basename(keep):
                system.rm(found, recursive=True)
