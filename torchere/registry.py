"""One table of names for accelerators, training types and precisions."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any, TypeVar, overload

from torchere.errors import ConfigurationError

C = TypeVar("C", bound=type)

KINDS = ("accelerator", "strategy", "precision")
"""What a base class may declare as its ``kind``. Each is also the Trainer argument that takes it."""

ENTRY_POINT_GROUP = "torchere.plugins"
"""An installed package offers a plugin with ``name = "module:Class"`` in this group."""


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    cls: type
    description: str
    init_params: dict[str, Any]


class Registry:
    """Maps a name to a class and the arguments to build it with."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}
        self._deferred: dict[str, tuple[str, str, str]] = {}
        """For each built-in name that has not been used yet: its kind, and the module and the name of its class."""

    @overload
    def register(
        self, name: str, cls: C, description: str | None = ..., override: bool = ..., **init_params: Any
    ) -> C: ...

    @overload
    def register(
        self,
        name: str,
        cls: None = ...,
        description: str | None = ...,
        override: bool = ...,
        **init_params: Any,
    ) -> Callable[[C], C]: ...

    def register(
        self,
        name: str,
        cls: type | None = None,
        description: str | None = None,
        override: bool = False,
        **init_params: Any,
    ) -> Any:
        """Make ``name`` mean ``cls(**init_params)``. Without ``cls`` this is a class decorator."""
        if not isinstance(name, str):
            raise ConfigurationError(f'register() takes a name first, not {name!r}: register("my_name", ...).')

        def add(cls: C) -> C:
            kind = getattr(cls, "kind", None)
            if not isinstance(cls, type) or kind not in KINDS:
                raise ConfigurationError(
                    f"Cannot register {cls!r} as {name!r}. Pass a subclass of Accelerator, "
                    "TrainingTypePlugin or PrecisionPlugin: the class itself, not an instance."
                )
            self._claim(name, override)
            summary = description or (cls.__doc__ or "").strip().partition("\n")[0]
            self._entries[name] = Entry(name, kind, cls, summary, init_params)
            return cls

        return add if cls is None else add(cls)

    def alias(self, alias: str, name: str) -> None:
        """Make ``alias`` another spelling of ``name``, whatever that is registered as later."""
        self._claim(alias, override=False)
        self._aliases[alias] = self.entry(name).name

    def _defer(self, kind: str, names: Iterable[str], module: str, class_name: str) -> None:
        """Reserve the names that this class's ``register_strategies`` adds. It is imported when one is first used."""
        self._deferred |= dict.fromkeys(names, (kind, module, class_name))

    def _register_deferred(self, name: str) -> None:
        _, module, class_name = place = self._deferred[name]
        getattr(import_module(module), class_name).register_strategies(own := Registry())
        if name in self._deferred:  # Else another thread was quicker.
            self._entries |= own._entries
            self._aliases |= own._aliases
            self._deferred = {other: at for other, at in self._deferred.items() if at != place}

    def _claim(self, name: str, override: bool) -> None:
        if self._find(name) and not override:
            raise ConfigurationError(
                f"{name!r} already names {self.entry(name).cls.__name__}. "
                "Choose another name, or pass override=True to replace it."
            )
        self._aliases.pop(name, None)

    def remove(self, name: str) -> None:
        self.entry(name)
        del (self._aliases if name in self._aliases else self._entries)[name]

    def entry(self, name: str | int, kind: str | None = None) -> Entry:
        """What ``name`` is registered as. With ``kind``, a name of another kind is an error."""
        found = self._find(name) or self._load(str(name)) or self._find(str(name).lower())
        if found and kind in (None, found.kind):
            return found
        names = self.names(kind)
        if found:
            problem = f"{name!r} is no {kind}: pass it as {found.kind}={name!r}."
        else:
            problem = f"Unknown {kind or 'name'} {name!r}."
            for nearest in difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5):
                problem += f" Did you mean {nearest!r}?"
        raise ConfigurationError(f"{problem} Choose from: {', '.join(names)}.")

    def get(self, name: str | int, /, **overrides: Any) -> Any:
        """A new instance. It learns its name as ``accelerator_name``, ``strategy_name`` or ``precision_name``."""
        entry = self.entry(name)
        instance = entry.cls(**(entry.init_params | overrides))
        setattr(instance, f"{entry.kind}_name", entry.name)
        return instance

    def available_accelerators(self) -> list[str]:
        return self._names("accelerator")

    def available_strategies(self) -> list[str]:
        return self._names("strategy")

    def available_precisions(self) -> list[str]:
        return self._names("precision")

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None or name in _installed()

    def __getitem__(self, name: str) -> dict[str, Any]:
        """The entry as Lightning's registries give it: a dict, with the class under the name of its kind."""
        entry = self.entry(name)
        return {
            entry.kind: entry.cls,
            f"{entry.kind}_name": entry.name,
            "description": entry.description,
            "init_params": entry.init_params,
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def names(self, kind: str | None = None) -> list[str]:
        """Those of one kind or of all, and those of installed plugins, whose kind only importing them would tell."""
        return sorted({*self._names(kind), *(name for name in _installed() if not self._find(name))})

    def _load(self, name: str) -> Entry | None:
        if (point := _installed().get(name)) is None:
            return None
        try:
            cls = point.load()
            if not self._find(name):  # Importing it may have registered it.
                self.register(name, cls)
        except Exception as error:
            raise ConfigurationError(
                f"The package {point.dist.name} offers {name!r} as {point.value}, which failed to load: "
                f"{type(error).__name__}: {error}. Reinstall or upgrade that package."
            ) from error
        return self._find(name)

    def _find(self, name: object) -> Entry | None:
        if str(name) in self._deferred:
            self._register_deferred(str(name))
        return self._entries.get(self._aliases.get(str(name), str(name)))

    def _names(self, kind: str | None) -> list[str]:
        entries = {name: self._find(name) for name in (*self._entries, *self._aliases)}
        kinds = {name: entry.kind for name, entry in entries.items() if entry}
        kinds |= {name: own_kind for name, (own_kind, _, _) in self._deferred.items()}
        return sorted(name for name, own_kind in kinds.items() if kind in (None, own_kind))


def _installed() -> dict[str, Any]:
    return {point.name: point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


StrategyRegistry = Registry()
