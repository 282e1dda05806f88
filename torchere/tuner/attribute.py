"""The attribute that holds the value that is searched for."""

from collections.abc import Mapping
from typing import Any

from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError
from torchere.module import Module


class MissingAttributeError(ConfigurationError, AttributeError):
    """Programs that were written for Lightning catch it as either."""


class TunedAttribute:
    """The first of ``names`` that the module, the data module or the ``hparams`` of either has.

    ``argument`` is what the user can name another attribute with.
    """

    def __init__(self, module: Module, datamodule: DataModule | None, names: tuple[str, ...], argument: str) -> None:
        owners = [owner for owner in (module, datamodule) if owner is not None]
        for name in names:
            self.name = name
            self._owners = [owner for owner in owners if hasattr(owner, name)]
            self._with_hparam = [owner for owner in owners if _has(owner.hparams, name)]
            if self._owners or self._with_hparam:
                return
        raise MissingAttributeError(
            f"There is no {' or '.join(names)} to tune in {type(module).__name__}, its data module or their hparams. "
            f"Keep the value in such an attribute, or name yours with {argument}=."
        )

    def held_twice_by(self, owner: object) -> bool:
        return all(any(each is owner for each in group) for group in (self._owners, self._with_hparam))

    def set(self, value: float) -> None:
        """In every place that has it."""
        for place in self._places():
            self._put(place, value)

    def state_dict(self) -> list[tuple[Any, Any]]:
        """For a ``Snapshot``, which would otherwise miss a value in a config object or behind a property."""
        return [
            (place, place[self.name] if isinstance(place, dict) else getattr(place, self.name))
            for place in self._places()
        ]

    def load_state_dict(self, state: list[tuple[Any, Any]]) -> None:
        for place, value in state:
            self._put(place, value)

    def _places(self) -> list[Any]:
        """A property without a setter reads one of the others."""
        places: list[Any] = [owner.hparams for owner in self._with_hparam]
        places += [owner for owner in self._owners if not _is_read_only(owner, self.name)]
        if not places:
            raise ConfigurationError(f"{self.name} is a property without a setter, so it cannot be tuned. Give it one.")
        return places

    def _put(self, place: Any, value: Any) -> None:
        if isinstance(place, dict):
            place[self.name] = value
        else:
            setattr(place, self.name, value)


def _has(hparams: Any, name: str) -> bool:
    return name in hparams if isinstance(hparams, Mapping) else hasattr(hparams, name)


def _is_read_only(owner: object, name: str) -> bool:
    found = getattr(type(owner), name, None)
    return isinstance(found, property) and found.fset is None
