"""Copying buffers between ranks, which may each have assigned, resized or registered some."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchere.distributed import collectives, process_group
from torchere.distributed.reductions import Ranks, all_alike, distinct
from torchere.internals.ddp import ignored_names
from torchere.internals.modules import buffer_slots, buffers_in, unsaved_buffers
from torchere.strategies.shared_state import checksums
from torchere.strategies.shared_state.watch import Watch

_LARGE = 2**16  # Bytes. A smaller buffer is sent sooner than compared.


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    persistent: bool


class SharedBuffers:
    """A broadcast needs the same shapes on all ranks. So after a change on any, all first agree on them anew."""

    def __init__(self, module: nn.Module, list_shared: Callable[[], Iterable[Tensor]], ranks: Ranks) -> None:
        self._module, self._list_shared, self._ranks = module, list_shared, ranks
        self._watch = Watch(module)
        self._shapes: list[Any] = []
        self._layouts: dict[str, Layout] = {}
        self._local: set[str] = set()  # Those of a submodule that some rank lacks, and caches that would shrink.
        self._slots: list[tuple[Any, str]] = []

    def have_changed(self) -> bool:
        """On this rank, in more than their values."""
        return self._watch.has_changed() or self._present_shapes() != self._shapes

    def copy_from(self, src: int, any_changed: bool) -> None:
        """All ranks call this, with the same answer to whether ``have_changed`` is true on any."""
        if any_changed:
            self._agree_on_layouts(src)
        if self._slots:
            collectives.copy_from(src, (slots[name] for slots, name in self._slots))

    def copy_differing(self, src: int, any_changed: bool) -> None:
        """The same, but large ones, such as quantised weights, are sent only if they differ between ranks."""
        if any_changed:
            self._agree_on_layouts(src)
        buffers = [slots[name] for slots, name in self._slots]
        large = [buffer for buffer in buffers if buffer.numel() * buffer.element_size() >= _LARGE]
        alike = set(large).difference(checksums.differing(self._ranks, large, "comparing large buffers"))
        collectives.copy_from(src, (buffer for buffer in buffers if buffer not in alike))

    def _present_shapes(self) -> list[Any]:
        held = buffers_in(self._watch.parts)
        return [(name, buffer.size(), buffer.dtype) if buffer is not None else None for name, buffer in held]

    def _present_layouts(self) -> dict[str, Layout]:
        shared, ignored = set(self._list_shared()), ignored_names(self._module)
        layouts = {}
        for path, part in self._module.named_modules():
            for name, buffer in buffer_slots(part).items():
                full_name = f"{path}.{name}" if path else name
                if buffer in shared and full_name not in ignored and not nn.parameter.is_lazy(buffer):
                    is_saved = name not in unsaved_buffers(part)
                    layouts[full_name] = Layout(tuple(buffer.shape), buffer.dtype, buffer.device.type, is_saved)
        return layouts

    def _agree_on_layouts(self, src: int) -> None:
        own, parts = self._present_layouts(), dict(self._module.named_modules())
        changes = {name: own.get(name) for name in self._layouts | own if own.get(name) != self._layouts.get(name)}
        of_ranks = {src: changes}  # A buffer that grows in every step usually does so alike on all ranks.
        if not all_alike(self._ranks, changes, "comparing buffers"):
            of_ranks = dict(enumerate(process_group.gather_objects(changes, "comparing buffers")))
        names = list(dict.fromkeys(name for of_rank in of_ranks.values() for name in of_rank))
        sources = {
            name: _source_of({r: new[name] for r, new in of_ranks.items() if name in new}, src) for name in names
        }
        declined = [
            name
            for name, source in sources.items()
            if name.rpartition(".")[0] not in parts or _cache_size(own.get(name)) > _size(of_ranks[source][name])
        ]
        local = {name for of_rank in distinct(self._ranks, declined, "comparing buffers") for name in of_rank}
        self._local = self._local.difference(names) | local
        for name, source in sources.items():
            if name in local:
                continue
            path, _, own_name = name.rpartition(".")
            if (layout := of_ranks[source][name]) != own.get(name):
                _make_room(parts[path], own_name, layout)
            if layout and source != src:
                collectives.copy_from(source, [buffer_slots(parts[path])[own_name]])
        self._watch.reset()
        self._shapes, self._layouts = self._present_shapes(), self._present_layouts()
        places = (name.rpartition(".") for name in sorted(self._layouts.keys() - self._local))
        self._slots = [(buffer_slots(parts[path]), name) for path, _, name in places]


def _source_of(changed: dict[int, Layout | None], src: int) -> int:
    """One of the ranks that changed the buffer. A cache that grows on demand must not shrink, so its largest wins."""
    return max(changed, key=lambda rank: (_cache_size(changed[rank]), rank == src))


def _size(layout: Layout | None) -> int:
    return math.prod(layout.shape) if layout else 0


def _cache_size(layout: Layout | None) -> int:
    return 0 if layout and layout.persistent else _size(layout)


def _make_room(owner: nn.Module, name: str, layout: Layout | None) -> None:
    if layout is None:
        buffer_slots(owner)[name] = None
    else:
        vars(owner).pop(name, None)  # A placeholder, on a rank that has yet to register the buffer.
        empty = torch.empty(layout.shape, dtype=layout.dtype, device=layout.device_type)
        owner.register_buffer(name, empty, layout.persistent)
