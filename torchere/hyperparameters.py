"""Remembering a constructor's arguments, so that a checkpoint can build the object again."""

import copy
import inspect
import io
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from torchere import changed_arguments, configs
from torchere.errors import CheckpointError, ConfigurationError
from torchere.internals.lightning_cli import INSTANTIATOR
from torchere.large_values import abridged
from torchere.plain_values import AttributeDict as AttributeDict
from torchere.plain_values import NotPlainError, from_plain, to_plain

T = TypeVar("T")


class HyperparametersMixin:
    _hparams_name: str | None = None
    """The one argument that held them all, if there was such a one."""
    _log_hyperparams = False
    _pickles_hparams = False
    """Whether checkpoints hold them as they are, objects too, beside the plain copy. ``as_lightning`` sets it."""
    _hparams_unset: dict[str, str]
    """If they came in one config: the text of its missing values and broken interpolations."""
    _hparams_timeless: dict[str, tuple[str, str]]
    """If they came in one config: each of its strings, with and without the time at which the program started."""
    _hparams_as_built: dict[str, Any]
    """The settings in each nested config, as the constructor saw them."""
    _hparams_changed_for_another: list[str]
    """Those of these settings that were changed to build another instance."""
    _hparams_described: dict[str, tuple[Any, dict[str, Any]]]
    """Each value that is no plain data, with the description by which ``ckpt_path="last"`` knows it."""

    @property
    def hparams(self) -> AttributeDict:
        hparams: AttributeDict = vars(self).setdefault("_hparams", AttributeDict())
        return hparams

    @property
    def hparams_initial(self) -> AttributeDict:
        """The values as they were saved, whatever has changed ``hparams`` since."""
        return AttributeDict(vars(self).get("_hparams_initial", {}))

    def remove_ignored_hparams(self, ignore_list: Sequence[str]) -> None:
        for name in ignore_list:
            self.hparams.pop(name, None)

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Call in ``__init__``. Keeps all its arguments, those named, or the items of one mapping or Namespace."""
        arguments = _constructor_arguments(self, frame or sys._getframe(1))
        ignored = [ignore] if isinstance(ignore, str) else ignore or ()
        values = {} if args else dict(arguments)
        for arg in args:
            if isinstance(arg, (Mapping, Namespace)):
                items = _read_config(self, arg, ignored) if configs.is_config(arg) else arg
                values.update(vars(arg) if isinstance(arg, Namespace) else items)
                self._hparams_name = next((name for name, value in arguments.items() if value is arg), None)
            elif isinstance(arg, str) and arg in arguments:
                values[arg] = arguments[arg]
            else:
                raise ConfigurationError(
                    f"save_hyperparameters({arg!r}): pass a dict, a Namespace, a DictConfig, or names of arguments of "
                    f"{type(self).__name__}(), which are: {', '.join(arguments)}."
                )
        self.hparams.update({name: value for name, value in values.items() if name not in ignored})
        self.remove_ignored_hparams(ignored)  # A base class may have saved them.
        vars(self).update(_hparams_initial=copy.copy(self.hparams), _log_hyperparams=logger)
        if isinstance(arguments.get(self._hparams_name or ""), Namespace):
            vars(self)["_hparams_were_namespace"] = True
        changed_arguments.remember(self, self.hparams)


def _read_config(owner: HyperparametersMixin, config: Any, ignored: Sequence[str]) -> dict[str, Any]:
    """The items of a ``DictConfig``. What is lost in taking them out of it is noted on ``owner``."""
    values, unset = configs.entries(config)
    timeless = configs.without_start_time(config)
    vars(owner).update(
        _hparams_unset={name: text for name, text in unset.items() if name not in ignored},
        _hparams_timeless={name: (text, timeless[name]) for name, text in values.items() if isinstance(text, str)},
    )
    return values


def _constructor_arguments(instance: Any, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of every ``__init__`` under way for ``instance``. A subclass's win over its base's."""
    arguments: dict[str, Any] = {}
    while frame is not None:
        names, _, keywords, local = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and local.get(names[0]) is instance:
            arguments |= {name: local[name] for name in names[1:] if name in local} | local.get(keywords or "", {})
        frame = frame.f_back
    return arguments


def storable(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The values that can be stored as plain data, so stored, and the names of the others."""
    stored, left_out = {}, []
    for name, value in values.items():
        try:
            stored[name] = to_plain(value)
        except NotPlainError:
            left_out.append(name)
    return stored, left_out


def never_stored(owner: HyperparametersMixin) -> list[str]:
    """The names of the hyperparameters that a checkpoint does not hold in any form."""
    left_out = storable(owner.hparams)[1]
    return [name for name in left_out if not (owner._pickles_hparams and _can_be_pickled(owner.hparams[name]))]


def _can_be_pickled(value: Any) -> bool:
    try:
        torch.save(value, io.BytesIO())
    except Exception:  # Each kind of object fails in a way of its own.
        return False
    return True


def identity_of(owner: HyperparametersMixin) -> dict[str, Any]:
    """What tells one trial from another: the stored values, and a name for each that is no plain data.

    A large value counts by its checksum, or a checkpoint would hold it twice.
    """
    values = configs.without_start_time(dict(owner.hparams))
    for name, (text, timeless) in vars(owner).get("_hparams_timeless", {}).items():
        if isinstance(values.get(name), str) and values[name] == text:
            values[name] = timeless
    stored, left_out = storable(values)
    short = {name: abridged(value) for name, value in stored.items()}
    return short | {name: name_of(owner.hparams[name]) for name in left_out}


def name_of(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    return str(value.__qualname__) if inspect.isclass(value) or inspect.isroutine(value) else type(value).__qualname__


def checkpoint_entries(owner: HyperparametersMixin, prefix: str = "") -> dict[str, Any]:
    if not owner.hparams and not vars(owner).get("_hparams_unset"):
        return {}
    stored, left_out = storable(owner.hparams)
    entries: dict[str, Any] = {"hyper_parameters": stored, "hparams_name": owner._hparams_name or "kwargs"}
    if left_out:
        entries["hparams_left_out"] = left_out
    if owner._pickles_hparams:
        lost = never_stored(owner)
        kept = {name: value for name, value in owner.hparams.items() if name not in lost}
        # Saving would turn a config into a dict. Its plain copy comes back as a config.
        with_configs = {name: stored[name] for name in stored if configs.to_builtin(kept[name]) is not kept[name]}
        entries |= {"hyper_parameters": kept | with_configs, "hparams_plain": stored}
    if "_hparams_were_namespace" in vars(owner):
        entries["hparams_container"] = "namespace"
    if "_hparams_unset" in vars(owner):
        entries |= {"hparams_container": "config", "hparams_unset": dict(vars(owner)["_hparams_unset"])}
    return {prefix + key: value for key, value in entries.items()}


def with_hparams_of(file: Any, checkpoint: Mapping[str, Any], prefix: str = "") -> Mapping[str, Any]:
    """For ``construct``: the checkpoint, with a file's values in place of its hyperparameters if there is a file."""
    if file is None:
        return checkpoint
    from torchere.hyperparameter_files import load_hparams

    return {**checkpoint, f"{prefix}hyper_parameters": load_hparams(file)}


def construct(cls: type[T], checkpoint: Mapping[str, Any], overrides: dict[str, Any], prefix: str = "") -> T:
    """Call ``cls`` with the hyperparameters in ``checkpoint``, of which ``overrides`` replace some."""
    signature = inspect.signature(cls.__init__)
    whole = checkpoint.get(f"{prefix}hparams_name")
    # The second is where the first releases of Lightning kept them.
    stored = checkpoint.get(f"{prefix}hyper_parameters", checkpoint.get(f"{prefix}module_arguments", {}))
    missing = [name for name in checkpoint.get(f"{prefix}hparams_left_out", ()) if name not in {*overrides, *stored}]
    if missing and whole not in overrides:
        raise CheckpointError(
            f"The checkpoint's {cls.__name__} was built with {', '.join(missing)}, which could not be stored as plain "
            "data, and a default would make another model. Pass the same to load_from_checkpoint, by keyword. If the "
            "file was written under `torchere run` and you trust it, pass weights_only=False."
        )
    values = {name: from_plain(value) for name, value in stored.items() if name not in overrides}
    if INSTANTIATOR in values and whole in (None, "kwargs"):  # LightningCLI stored a config in place of objects.
        return cast(T, import_module("torchere.cli.hyperparameters").rebuild(cls, values, overrides))
    passed = {} if whole in overrides else storable(values)[0]
    if whole in signature.parameters and whole != "kwargs":
        inner = {name: overrides.pop(name) for name in list(overrides) if name not in signature.parameters}
        values = {str(whole): _in_container(values | inner, checkpoint, prefix)}
    elif not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        values = {name: value for name, value in values.items() if name in signature.parameters}
        passed = {name: value for name, value in passed.items() if name in values}
    try:
        signature.bind(None, **values | overrides)
    except TypeError as error:
        raise CheckpointError(
            f"Cannot build a {cls.__name__} from the checkpoint: {error}. Pass what it lacks to load_from_checkpoint "
            "by keyword; save_hyperparameters() in __init__ stores all that is plain data."
        ) from None
    built = cls(**values | overrides)
    changed_arguments.warn_if_changed_by_constructor(cls, passed, storable(getattr(built, "hparams", {}))[0])
    return built


def _in_container(items: dict[str, Any], checkpoint: Mapping[str, Any], prefix: str) -> Any:
    """The one argument that held all hyperparameters."""
    container = checkpoint.get(f"{prefix}hparams_container")
    if container == "config":
        return configs.from_source(checkpoint[f"{prefix}hparams_unset"] | configs.to_source(items), AttributeDict)
    return Namespace(**items) if container == "namespace" else AttributeDict(items)
