"""Hyperparameters as the config gave them, so that a checkpoint can build injected objects again."""

import inspect
from argparse import ArgumentError
from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeVar

from torchere.cli import untrusted
from torchere.cli.class_paths import translated
from torchere.cli.parser import LightningArgumentParser
from torchere.cli.requirement import Namespace, require_jsonargparse
from torchere.cli.signatures import argument_names
from torchere.errors import CheckpointError, ConfigurationError
from torchere.hyperparameters import HyperparametersMixin, storable
from torchere.internals.lightning_cli import CLASS_PATH, INSTANTIATOR

T = TypeVar("T")

_INSTANTIATORS = ("lightning.pytorch.cli.instantiate_module", "pytorch_lightning.cli.instantiate_module")
"""The first is written, so that Lightning can load the file too. Neither is ever imported."""

_NOT_DESCRIBED = "Unable to serialize instance"
"""What jsonargparse writes for a default such as a lambda."""


def flattened(section: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in the ``model`` or ``data`` of a config. In subclass mode the class is among them."""
    if "class_path" not in section:
        return dict(section)
    return {CLASS_PATH: section["class_path"], **section.get("init_args", {}), **section.get("dict_kwargs", {})}


class ConstructorCalls:
    """An instantiator for jsonargparse, which notes what each object is built with."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._is_open = True

    def close(self) -> None:
        """An injected callable holds on to its instantiator, which must then keep nothing alive."""
        self._calls, self._is_open = {}, False

    def __call__(self, cls: type[T], /, *args: Any, applied_instantiation_links: dict[str, Any], **kwargs: Any) -> T:
        built = cls(*args, **kwargs)
        if (
            self._is_open and type(built) is cls
        ):  # Otherwise a function made it, perhaps with other arguments than these.
            self._calls[id(built)] = kwargs, applied_instantiation_links
        return built

    def record(self, owner: Any, key: str, config: dict[str, Any]) -> None:
        """``owner`` was built from ``config[key]``, which lacks the values that were linked in from other objects."""
        if id(owner) not in self._calls:
            return
        passed, links = self._calls[id(owner)]
        for target, value in links.items():
            *parents, last = target.split(".")
            if parents[:1] == [key]:
                reduce(lambda part, name: part.setdefault(name, {}), parents, config)[last] = value
        record(owner, passed, flattened(config.get(key) or {}))


def record(owner: Any, passed: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Among the hyperparameters that ``owner`` saved, put ``config`` in place of the objects that it was ``passed``."""
    if not isinstance(owner, HyperparametersMixin) or not owner.hparams_initial or owner._hparams_name:
        return
    saved = {name: value for name, value in owner.hparams.items() if name in passed and value is passed[name]}
    objects = storable(saved)[1]
    dataclasses = [name for name in saved if _has_dict(config.get(name)) and not _has_dict(saved[name])]
    described = (name for name in (*objects, *dataclasses) if name in config)
    entries = {name: config[name] for name in described if _NOT_DESCRIBED not in str(config[name])}
    entries[INSTANTIATOR] = _INSTANTIATORS[0]
    if CLASS_PATH in config:
        entries[CLASS_PATH] = config[CLASS_PATH]
    owner.hparams.update(entries)
    vars(owner)["_hparams_initial"].update(entries)


def _has_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_has_dict, value)))


def takes_any_keyword(cls: type) -> bool:
    return inspect.getfullargspec(cls).varkw is not None


def instantiate_module(class_type: type[T], config: Mapping[str, Any]) -> T:
    """Build a module or a datamodule from the hyperparameters that it saved under LightningCLI."""
    return rebuild(class_type, {INSTANTIATOR: _INSTANTIATORS[0], **config}, {})


def rebuild(base: type[T], stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> T:
    """For ``load_from_checkpoint``. ``stored`` comes from the file, and ``overrides`` from the caller."""
    if stored[INSTANTIATOR] not in _INSTANTIATORS:
        raise ConfigurationError(
            f"The checkpoint asks to be built by {stored[INSTANTIATOR]!r}, and torchere calls no function that a file "
            "names. Build the model yourself, and load the file's state_dict into it."
        )
    cls = untrusted.imported_subclass(stored[CLASS_PATH], (base,)) if CLASS_PATH in stored else base
    require_jsonargparse()
    accepted = inspect.signature(cls).parameters
    values = {name: value for name, value in stored.items() if name in accepted or takes_any_keyword(cls)}
    values = {name: value for name, value in values.items() if name not in (INSTANTIATOR, CLASS_PATH, *overrides)}
    specs = {name: value for name, value in overrides.items() if _has_dict(value)}
    arguments = {**_built(cls, values, is_trusted=False), **overrides, **_built(cls, specs, is_trusted=True)}
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise CheckpointError(
            f"Cannot build a {cls.__name__} from the checkpoint: {error}. Pass it to load_from_checkpoint by keyword."
        ) from None
    built: T = cls(**arguments)
    record(built, arguments, {**{name: stored[name] for name in stored if name not in overrides}, **specs})
    return built


def parsed(cls: type, values: Mapping[str, Any], is_trusted: bool) -> tuple[LightningArgumentParser, Namespace]:
    """Those of ``values`` that may stand for objects, checked against the constructor of ``cls``. Nothing is built."""
    parser = LightningArgumentParser(exit_on_error=False)
    known = argument_names(cls)
    given = translated({name: values[name] for name in values if name in known and _may_be_object(values[name])})
    parser.add_class_arguments(cls, fail_untyped=False, skip=set(known - given.keys()))
    try:
        if is_trusted:
            return parser, parser.parse_object(given)
        with untrusted.no_imports():
            config = parser.parse_object(given)
    except (ArgumentError, ImportError) as error:
        raise ConfigurationError(f"The checkpoint's hyperparameters do not fit {cls.__name__}. {error}") from None
    for name, value in values.items():
        untrusted.check(config.get(name, value), cls)
    return parser, config


def _may_be_object(value: Any) -> bool:
    return type(value) in (str, list, dict)


def _built(cls: type, values: dict[str, Any], is_trusted: bool) -> dict[str, Any]:
    parser, config = parsed(cls, values, is_trusted)
    objects = parser.instantiate(config)
    for name, parameter in inspect.signature(cls).parameters.items():
        # A class that is the default of a Callable is saved as its path, from which jsonargparse makes an instance.
        if isinstance(values.get(name), str) and type(objects.get(name)) is parameter.default is not str:
            objects[name] = parameter.default
    return {name: objects.get(name, value) for name, value in values.items()}
