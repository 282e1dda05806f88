"""The lists in which a module collects its steps' outputs, for ``on_train_epoch_end`` to read."""

from typing import Any

import torch
from torch import nn

from torchere.batches.nesting import map_tensors, move_to_device, tensors_in
from torchere.errors import warn
from torchere.plain_values import NotPlainError, from_plain, size_of, to_plain
from torchere.trainer.snapshots.module_state import ListLengths

_LARGE = 2**20  # Bytes, of what is saved unasked.


class CollectedOutputs:
    """Those of the module's lists that were empty as the epoch began."""

    def __init__(self, module: nn.Module, warns: bool) -> None:
        self._module, self._warns = module, warns
        self._lengths = ListLengths(module)
        self._were_filled: set[str] = set()
        self._told_of_size: set[str] = set()

    def begin_epoch(self) -> None:
        self._were_filled = self._filled()

    def note_emptied(self) -> None:
        """A list that the epoch's start hooks have emptied collects this epoch's outputs too."""
        self._were_filled -= {name for name, length in self._lengths.state_dict().items() if not length}

    def _filled(self) -> set[str]:
        return {name for name, length in self._lengths.state_dict().items() if length}

    def copy(self) -> tuple[dict[str, Any], list[str]]:
        """The lists as plain data, and the names of those that cannot be saved."""
        collected, unsaved = {}, []
        for name in sorted(self._filled() - self._were_filled):
            items = getattr(self._module, name)
            try:
                plain = to_plain(map_tensors(items, lambda tensor: tensor.detach().to("cpu", copy=True)))
            except NotPlainError:
                unsaved.append(f"{type(self._module).__name__}.{name}")
            else:
                collected[name] = {"items": plain, "on_device": not all(t.is_cpu for t in tensors_in(items))}
                self._warn_if_large(name, collected[name])
        return collected, unsaved

    def load(self, of_ranks: list[dict[str, Any]], device: torch.device) -> None:
        """Join the copies of all saved ranks whose work this rank takes over."""
        for name in {name for collected in of_ranks for name in collected}:
            saved = [collected[name] for collected in of_ranks if name in collected]
            items = [item for part in saved for item in from_plain(part["items"])]
            setattr(self._module, name, move_to_device(items, device) if saved[0]["on_device"] else items)
            self._were_filled.discard(name)

    def _warn_if_large(self, name: str, saved: Any) -> None:
        if self._warns and name not in self._told_of_size and (size := size_of(saved)) > _LARGE:
            self._told_of_size.add(name)
            warn(
                f"{type(self._module).__name__}.{name} adds {size / 2**20:.1f} MiB for each rank to a "
                "checkpoint within an epoch. It is saved as a list that was empty when the epoch began, since "
                "on_train_epoch_end may read it. If it holds data that is made again anyway, keep it in a tuple."
            )
