"""Reading a folder of shards, and checking each piece on the way."""

import io
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchere.plugins.io import damage
from torchere.plugins.io.stored import Region


class ShardReader:
    """Fetches each piece with one request, which is retried on its own.

    ``index`` is the folder's, already loaded. torch's reader would unpickle it, whatever code it names, and reads only
    into tensors that exist already, all in one call.
    """

    def __init__(self, system: Any, folder: str, index: Any) -> None:
        self._system, self._folder, self._tensors = system, folder, index.state_dict_metadata
        self._places = {(piece.fqn, piece.offset): place for piece, place in index.storage_data.items()}
        self._size_of = cache(system.size)

    def read(self, name: str, region: Region) -> Tensor:
        """That region of a tensor, from the pieces that it overlaps."""
        described = self._tensors[name]
        values = torch.empty(
            [part.stop - part.start for part in region], dtype=described.properties.dtype, device="cpu"
        )
        for chunk in described.chunks:
            held = zip(region, chunk.offsets, chunk.sizes, strict=True)
            overlap = [(max(part.start, start), min(part.stop, start + size)) for part, start, size in held]
            if all(start < stop for start, stop in overlap):
                piece = self._piece_at(self._places[name, chunk.offsets])
                values[_from(overlap, [part.start for part in region])] = piece[_from(overlap, chunk.offsets)]
        return values

    def check(self, rank: int, world_size: int) -> None:
        """Raise if this rank's turn of the files is damaged. With as many ranks as wrote them, that is its own."""
        places = {(place.relative_path, place.offset): place for place in self._places.values()}
        files = sorted({name for name, _ in places}, key=lambda name: (len(name), name))[rank::world_size]
        for (name, _), place in places.items():
            if name in files:
                self._piece_at(place)

    def _piece_at(self, place: Any) -> Tensor:
        name, end = place.relative_path, place.offset + place.length
        if self._size_of(path := f"{self._folder}/{name}") < end:
            raise damage.damaged(name, f"it ends before byte {end}")
        content = io.BytesIO(self._system.cat_file(path, start=place.offset, end=end))
        damage.check_archive(content, name)
        content.seek(0)
        try:
            piece: Tensor = torch.load(content, "cpu", weights_only=True)
        except Exception as error:
            raise damage.damaged(name, type(error).__name__) from error
        return piece


def _from(bounds: list[tuple[int, int]], origin: Any) -> Region:
    return tuple(slice(start - zero, stop - zero) for (start, stop), zero in zip(bounds, origin, strict=True))
