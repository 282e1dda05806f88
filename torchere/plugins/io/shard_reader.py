"""Reading a folder of shards, and checking each piece on the way. Importing this takes a second."""

import io
from functools import cache
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.futures import Future

from torchere.plugins.io import damage


class CheckingReader(dcp.FileSystemReader):
    """Fetches each piece that this rank needs with one request, which is retried on its own.

    ``index`` is the folder's, already loaded. torch's reader would unpickle it, whatever code it names.
    """

    def __init__(self, system: Any, folder: str, index: dcp.Metadata) -> None:
        super().__init__(folder)
        self._system, self._folder, self._index = system, folder, index
        self._size_of = cache(system.size)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            piece = self._piece_at(self._index.storage_data[item.storage_index])
            for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                piece = piece.narrow(dimension, start, length)
            planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(piece))
        done = Future[None]()
        done.set_result(None)
        return done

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
