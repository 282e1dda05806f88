"""jsonargparse's parser, for the classes of a training program.

jsonargparse parses the arguments of each nested class with another parser of the same class. So what is overridden
here holds at any depth.
"""

import sys
from argparse import SUPPRESS
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
import yaml
from torch.optim import Optimizer

from torchere.callbacks import Callback
from torchere.cli import signatures, wrong_keys
from torchere.cli.class_paths import built_in_classes, translated, translated_flags
from torchere.cli.loading import translating_mode
from torchere.cli.optimizers import LRSchedulerTypeTuple
from torchere.cli.requirement import ArgumentParser, Namespace, require_jsonargparse
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.trainer import Trainer

AUTOMATIC = "AUTOMATIC"


class OptimizerGroup(NamedTuple):
    """The arguments of an optimizer or a scheduler. A tuple of classes lets the config choose among subclasses."""

    classes: type | tuple[type, ...]
    link_to: str


@cache
def _prepare_jsonargparse() -> None:
    import jsonargparse

    jsonargparse.set_parsing_settings(config_read_mode_fsspec_enabled=True)
    jsonargparse.register_unresolvable_import_paths(torch)
    built_in_classes()


def as_class(factory: Callable[..., Any]) -> type:
    """For a function, a subclass of what it returns, whose constructor calls it."""
    from jsonargparse.typing import class_from_function

    if isinstance(factory, type):
        return factory
    if not hasattr(factory, "__qualname__"):
        raise ConfigurationError(f"Give LightningCLI a class or a function, and not this {type(factory).__name__}.")
    try:
        return class_from_function(factory, name=f"{factory.__name__}_{id(factory)}")
    except ValueError as error:
        raise ConfigurationError(f"Annotate {factory.__name__} with the class that it returns: {error}.") from None


class LightningArgumentParser(ArgumentParser):
    """Takes the arguments of ``jsonargparse.ArgumentParser``."""

    def __init__(
        self,
        *args: Any,
        description: str | None = "Train, validate, test or predict.",
        env_prefix: str | bool = "PL",
        default_env: bool = False,
        **kwargs: Any,
    ) -> None:
        require_jsonargparse()
        _prepare_jsonargparse()
        self._given_mode = kwargs.get("parser_mode", "yaml")
        kwargs["parser_mode"] = translating_mode(self._given_mode)
        kwargs.setdefault("allow_abbrev", False)  # Or a wrong --model.lr would set --model.lr_decay.
        super().__init__(*args, description=description, env_prefix=env_prefix, default_env=default_env, **kwargs)
        self.callback_keys: list[str] = []
        self.optimizer_groups: dict[str, OptimizerGroup] = {}
        self.lr_scheduler_groups: dict[str, OptimizerGroup] = {}
        self.subcommand_parsers: dict[str, Any] = {}
        self._class_name: str | None = None
        self._defaults_to_drop: dict[str, Any] = {}

    def add_lightning_class_args(
        self,
        lightning_class: Callable[..., Trainer | Module | DataModule | Callback],
        nested_key: str,
        subclass_mode: bool = False,
        required: bool = True,
    ) -> list[str]:
        """Add the arguments of a class, or of a function that returns one, under ``nested_key``, and return their keys.

        With ``subclass_mode`` the config names a subclass, and must do so if it is ``required``.
        """
        cls = as_class(lightning_class)
        if not issubclass(cls, (Trainer, Module, DataModule, Callback)):
            raise ConfigurationError(
                f"{lightning_class!r} makes no Trainer, LightningModule, LightningDataModule or Callback of "
                "torchere's. If it derives from Lightning's, start the program with `torchere run`. For any other "
                "class, use parser.add_class_arguments."
            )
        if issubclass(cls, Callback):
            self.callback_keys.append(nested_key)
        if subclass_mode:
            self.add_subclass_arguments(cls, nested_key, fail_untyped=False, required=required)
            return [nested_key]
        is_built_later = issubclass(cls, Trainer)  # It needs the callbacks of the other keys.
        return self.add_class_arguments(
            cls, nested_key, fail_untyped=False, instantiate=not is_built_later, sub_configs=True
        )

    def add_optimizer_args(
        self,
        optimizer_class: type[Optimizer] | tuple[type[Optimizer], ...] = (Optimizer,),
        nested_key: str = "optimizer",
        link_to: str = AUTOMATIC,
    ) -> None:
        """A tuple admits all subclasses. ``link_to`` names an argument that gets the choice, for instantiate_class."""
        self._add_choice(optimizer_class, Optimizer, nested_key, "params")
        self.optimizer_groups[nested_key] = OptimizerGroup(optimizer_class, link_to)

    def add_lr_scheduler_args(
        self,
        lr_scheduler_class: type | tuple[type, ...] = LRSchedulerTypeTuple,
        nested_key: str = "lr_scheduler",
        link_to: str = AUTOMATIC,
    ) -> None:
        """Like ``add_optimizer_args``."""
        self._add_choice(lr_scheduler_class, LRSchedulerTypeTuple[0], nested_key, "optimizer")
        self.lr_scheduler_groups[nested_key] = OptimizerGroup(lr_scheduler_class, link_to)

    def _add_choice(self, classes: type | tuple[type, ...], base: type, key: str, given_later: str) -> None:
        for cls in classes if isinstance(classes, tuple) else (classes,):
            if not (isinstance(cls, type) and issubclass(cls, base)):
                raise ConfigurationError(f"For --{key}, give a subclass of {base.__name__} or a tuple, not {cls!r}.")
        options: dict[str, Any] = {"skip": {given_later}, "instantiate": False, "fail_untyped": False}
        if isinstance(classes, tuple):
            self.add_subclass_arguments(classes, key, **options)
        else:
            self.add_class_arguments(classes, key, sub_configs=True, **options)

    # jsonargparse's methods

    def add_class_arguments(
        self, class_type: type, nested_key: str | None = None, *args: Any, **kwargs: Any
    ) -> list[str]:
        skip, prefix = set(kwargs.pop("skip", None) or ()), f"{nested_key}." if nested_key else ""
        skip |= signatures.refused_by(class_type)
        retyped = {each.name: each for each in signatures.retyped_parameters(class_type) if each.name not in skip}
        added: list[str] = super().add_class_arguments(
            class_type, nested_key, *args, skip=skip | set(retyped), **kwargs
        )
        name = getattr(class_type, "__name__", "")
        self._class_name = self._class_name if nested_key else name
        group = (self.groups or {}).get(nested_key or name, self)
        if retyped:
            function = signatures.function_with(list(retyped.values()))
            added += group.add_function_arguments(
                function, nested_key, as_group=False, fail_untyped=False, sub_configs=kwargs.get("sub_configs", False)
            )
        for argument, extra in signatures.extras_of(class_type).items():
            is_absent = prefix + argument not in added and argument not in skip
            if is_absent:
                group.add_argument(f"--{prefix}{argument}", type=extra.type, default=SUPPRESS, help="As in Lightning.")
            if is_absent or argument in retyped:
                self._defaults_to_drop[prefix + argument] = extra.default
        return added

    def instantiate(self, namespace: Namespace, *args: Any, **kwargs: Any) -> Namespace:
        kept = namespace.clone()
        for key, default in self._defaults_to_drop.items():
            if key in kept and kept[key] in (None, default):
                del kept[key]
        built: Namespace = super().instantiate(kept, *args, **kwargs)
        return built

    def set_defaults(self, *args: dict[str, Any], **kwargs: Any) -> None:
        super().set_defaults(*map(translated, args), **translated(kwargs))

    def parse_args(self, args: Sequence[str] | None = None, *more: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        with self._parsing():
            is_text = all(isinstance(word, str) for word in words)  # jsonargparse says so if it is not.
            config = super().parse_args(list(translated_flags(words)) if is_text else words, *more, **kwargs)
            for key in ("trainer.accelerator", "trainer.strategy", "trainer.profiler"):
                # These may be strings, so jsonargparse keeps a class with a wrong key as text. This shows the error.
                if isinstance(text := config.get(key), str) and text.startswith("{"):
                    with suppress(yaml.YAMLError):
                        self.parse_object({key: yaml.safe_load(text)}, defaults=False)
            return config

    def parse_object(self, obj: Namespace | dict[str, Any], *args: Any, **kwargs: Any) -> Namespace:
        with self._parsing():
            wrong_keys.note_strays(obj)
            config: Namespace = super().parse_object(translated(obj), *args, **kwargs)
            return config

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        with wrong_keys.noting_strays():
            try:
                yield
            except ConfigurationError as error:
                self.error(str(error), error)
            except UnicodeDecodeError as error:
                self.error(
                    f"A config file is not {error.encoding} text. Save it as UTF-8, and set PYTHONUTF8=1.", error
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned rank gets its parser by pickle, and has made none."""
        vars(self).update(state)
        _prepare_jsonargparse()
        translating_mode(self._given_mode)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        owner = self._class_name or getattr(self, "subcommand", self.prog)
        super().error(wrong_keys.explain(message, self, owner, self.subcommand_parsers), ex)
