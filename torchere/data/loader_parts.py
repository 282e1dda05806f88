"""The objects in a loader that have a state: generators, samplers, datasets, transforms and collate functions."""

from collections.abc import Collection
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchere.data import generators
from torchere.data.generators import GeneratorState
from torchere.data.loaders import allows_variants, samplers_of
from torchere.data.object_state import Kept, ObjectState
from torchere.data.own_state import is_stateful
from torchere.data.random_states import RandomStates
from torchere.data.reachable import Search
from torchere.internals.data_loading import attributes_without_iterator

_SAVED_ELSEWHERE = (nn.Module, Optimizer, LRScheduler)
_CODE = (type, FunctionType, MethodType, BuiltinFunctionType)


class LoaderParts:
    """They are searched for once, when they are first asked for. Each is known by its path from the loader.

    ``trainer`` is not searched. ``owners``, the module and the data module, save their own state, so only generators
    are looked for in them.
    """

    def __init__(self, loader: Any, trainer: Any, owners: Collection[Any]) -> None:
        self._loader, self.trainer, self._owners = loader, trainer, owners

    @cached_property
    def _loading(self) -> Search:
        """What makes a batch from its indices. Of any iterable but a DataLoader, that is all of it."""
        loader = self._loader
        if not isinstance(loader, DataLoader):
            return Search({"loader": loader}, [self.trainer])
        return Search({"dataset": loader.dataset, "collate_fn": loader.collate_fn}, [self.trainer, loader])

    @cached_property
    def _sampling(self) -> Search:
        """What chooses the indices, and whatever else a DataLoader holds."""
        loader = self._loader
        if not isinstance(loader, DataLoader):
            return Search({}, [])
        return Search(attributes_without_iterator(loader), [self.trainer, loader, loader.dataset, loader.collate_fn])

    # Generators

    @cached_property
    def _generators_for_loading(self) -> dict[str, Any]:
        return _generators_in(self._loading)

    @cached_property
    def _generators_for_sampling(self) -> dict[str, Any]:
        return _generators_in(self._sampling)

    @cached_property
    def _generators(self) -> dict[str, Any]:
        return self._generators_for_loading | self._generators_for_sampling

    @property
    def sampling_states(self) -> RandomStates:
        return RandomStates(self._generators_for_sampling)

    @property
    def all_states(self) -> RandomStates:
        return RandomStates(self._generators)

    def generator_states(self, only_for_loading: bool = False) -> dict[str, GeneratorState]:
        chosen = self._generators_for_loading if only_for_loading else self._generators
        return {path: generators.state_of(generator) for path, generator in chosen.items()}

    def set_generator_states(self, states: dict[str, GeneratorState]) -> None:
        for path, generator in self._generators.items():
            if path in states:
                generators.set_state(generator, states[path])

    def paths_of(self, generator: Any) -> list[str]:
        return [path for path, candidate in self._generators.items() if candidate is generator]

    @property
    def loads_with_generators(self) -> bool:
        return bool(self._generators_for_loading)

    @property
    def sampler_shares_a_generator(self) -> bool:
        """Whether the indices may depend on how many numbers the loading has drawn.

        A module's variable does not count: all classes of a script reach the generator that it gives to its loader.
        """
        held = (g for path, g in self._generators_for_loading.items() if path.startswith(("dataset", "collate_fn")))
        return not {*map(id, held)}.isdisjoint(map(id, self._generators_for_sampling.values()))

    # Other state

    @cached_property
    def objects(self) -> dict[str, ObjectState]:
        """Ask before training, because each notes how it was at first."""
        for_loading = set(map(id, self._loading.found.values()))
        found = {path: part for path, part in self._sampling.found.items() if id(part) not in for_loading}
        samplers = set(map(id, samplers_of(self._loader)))  # A combination of streams may hold DataLoaders.
        objects: dict[str, ObjectState] = {}
        covered: tuple[str, ...] = ()  # The paths of objects whose state_dict speaks for all within them.
        for path, part in (found | self._loading.found).items():
            if path.startswith(covered) or not self._may_have_state(part):
                continue
            is_stream = path not in found and (part is self._loader or isinstance(part, IterableDataset))
            has_state_dict = is_stateful(part) and not isinstance(part, _SAVED_ELSEWHERE)
            covered += (f"{path}.", f"{path}[") if has_state_dict else ()
            if has_state_dict and self._is_left_alone(part, is_stream):
                continue
            is_sampler = (path in found or id(part) in samplers) and hasattr(type(part), "__iter__")
            kept = Kept.INDICES if is_sampler else Kept.SCALARS if is_stream or has_state_dict else Kept.NOTHING
            objects[path] = ObjectState(part, kept, uses_state_dict=has_state_dict and not is_stateful(self._loader))
        loader = self._loader
        if isinstance(loader, DataLoader) and not allows_variants(loader) and not is_stateful(loader):
            objects["loader"] = ObjectState(loader, Kept.INDICES, uses_state_dict=False)  # It may count its passes.
        return objects

    @property
    def outside(self) -> tuple[Any, ...]:
        """What the loader may refer to, and is no part of it."""
        return (self.trainer, *self._owners)

    def with_set_epoch(self) -> list[Any]:
        """The outermost objects that have a ``set_epoch``, but for the samplers, which the Trainer tells itself."""
        told, found = set(map(id, samplers_of(self._loader))), []
        covered: tuple[str, ...] = ()
        for path, part in ({"self": self._loader} | self._loading.found).items():
            is_outside = any(part is owner for owner in self._owners)
            if path.startswith(covered) or not (is_outside or hasattr(type(part), "set_epoch")):
                continue
            covered += (f"{path}.", f"{path}[")
            found += [] if is_outside or id(part) in told else [part]
        return found

    def _may_have_state(self, part: Any) -> bool:
        """Samples, of which there may be millions, are not watched: only what iterates, loads or is called."""
        cls = type(part)
        if issubclass(cls, (*_CODE, dict, list, tuple)) or any(part is owner for owner in self._owners):
            return False
        return (
            issubclass(cls, Dataset) or any(hasattr(cls, name) for name in ("__iter__", "state_dict")) or callable(part)
        )

    def _is_left_alone(self, part: Any, is_stream: bool) -> bool:
        """A loader with a ``state_dict`` saves its stream itself.

        A stream with ``set_epoch``, such as Hugging Face's, would start every later pass from a state that it is given.
        """
        is_loader = part is self._loader or isinstance(part, DataLoader)
        return is_loader or (is_stream and (is_stateful(self._loader) or hasattr(part, "set_epoch")))

    def snapshot(self) -> dict[str, Any]:
        """Quick enough for every epoch. ``state`` makes data for a checkpoint of it."""
        return {path: watched.snapshot() for path, watched in self.objects.items() if watched.kept is not Kept.NOTHING}

    def state(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        return {path: state for path, taken in snapshot.items() if (state := self.objects[path].state(taken))}

    def declared_state(self) -> dict[str, Any]:
        """The same for this moment, of the objects that have a ``state_dict``."""
        return self.state({path: own.snapshot() for path, own in self.objects.items() if own.uses_state_dict})

    def restore(self, states: dict[str, Any]) -> None:
        for path, watched in self.objects.items():
            if path in states:
                watched.restore(states[path])

    def unsaved(self) -> list[str]:
        """What has changed during training, and is in no state."""
        names = [name for watched in self.objects.values() for name in watched.unsaved()]
        unsearched = (search.gave_up_at for search in (self._loading, self._sampling))
        return [*dict.fromkeys(names), *(f"{path} and the rest, too many to search" for path in unsearched if path)]


def _generators_in(search: Search) -> dict[str, Any]:
    return {path: g for path, g in search.found.items() if generators.is_generator(g) and not generators.is_global(g)}
