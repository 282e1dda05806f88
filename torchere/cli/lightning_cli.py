"""LightningCLI: parse a command line, build the classes, and call the Trainer."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import yaml
from torch.optim import Optimizer

from torchere.alias.names import INTERFACE_VERSION
from torchere.callbacks import Callback
from torchere.cli import ckpt_path, hyperparameters, optimizers, wrong_keys
from torchere.cli.class_paths import is_aliased
from torchere.cli.optimizers import LRSchedulerTypeUnion, ReduceLROnPlateau
from torchere.cli.parser import AUTOMATIC, LightningArgumentParser, OptimizerGroup, as_class
from torchere.cli.requirement import Namespace
from torchere.cli.save_config import SaveConfigCallback
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError, warn
from torchere.hooks import overrides
from torchere.hyperparameters import HyperparametersMixin
from torchere.internals.lightning_cli import UNCALLED_CLI_METHODS
from torchere.module import Module
from torchere.rank_zero import rank_zero_only
from torchere.seed import seed_everything
from torchere.trainer import Trainer
from torchere.version import __version__

ArgsType: TypeAlias = list[str] | dict[str, Any] | Namespace | None

_warn_on_rank_zero = rank_zero_only(warn)


class LightningCLI:
    """Makes flags and config keys of the arguments of a model, a datamodule and the Trainer. See docs/cli.md.

    A subclass may define ``before_fit``, ``fit`` and ``after_fit``, and the like for each subcommand.
    """

    config: Namespace
    """What was parsed. With subcommands, it is under the name of the chosen one."""
    config_init: Namespace
    """The same, with objects in place of their descriptions."""

    def __init__(
        self,
        model_class: Callable[..., Module] | None = None,
        datamodule_class: Callable[..., DataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = SaveConfigCallback,
        save_config_kwargs: dict[str, Any] | None = None,
        trainer_class: Callable[..., Trainer] = Trainer,
        trainer_defaults: dict[str, Any] | None = None,
        seed_everything_default: bool | int = True,
        parser_kwargs: dict[str, Any] | None = None,
        parser_class: type[LightningArgumentParser] = LightningArgumentParser,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
        args: ArgsType = None,
        run: bool = True,
        auto_configure_optimizers: bool = True,
        load_from_checkpoint_support: bool = True,
    ) -> None:
        self.model_class, self.subclass_mode_model = model_class, subclass_mode_model or model_class is None
        self.datamodule_class = datamodule_class
        self.subclass_mode_data = subclass_mode_data or datamodule_class is None
        self.save_config_callback, self.save_config_kwargs = save_config_callback, save_config_kwargs or {}
        self.trainer_class, self.trainer_defaults = trainer_class, trainer_defaults or {}
        self.parser_class, self.parser_kwargs = parser_class, parser_kwargs or {}
        self.seed_everything_default = seed_everything_default
        self.auto_configure_optimizers = auto_configure_optimizers
        self.load_from_checkpoint_support = load_from_checkpoint_support
        self._method_keys: dict[str, list[str]] = {}
        for name in (name for name in UNCALLED_CLI_METHODS if hasattr(self, name)):
            _warn_on_rank_zero(f"torchere never calls {type(self).__name__}.{name}. Override a public method instead.")

        of_subcommands = {name: kwargs for name, kwargs in self.parser_kwargs.items() if name in self.subcommands()}
        of_main = {name: value for name, value in self.parser_kwargs.items() if name not in of_subcommands}
        self.setup_parser(run, of_main, of_subcommands)
        self.parse_arguments(self.parser, args)
        self.subcommand: str | None = self.config["subcommand"] if run else None
        self._parse_ckpt_path()
        self._set_seed()
        self.before_instantiate_classes()
        self.instantiate_classes()
        self.after_instantiate_classes()
        if self.subcommand:
            self._run_subcommand(self.subcommand)

    # Building the parser

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """The Trainer's methods to offer, each with those of its arguments that get no flag."""
        evaluating = {name: {"model", "dataloaders", "datamodule"} for name in ("validate", "test", "predict")}
        return {"fit": {"model", "train_dataloaders", "val_dataloaders", "datamodule"}, **evaluating}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        """Makes the main parser, and that of each subcommand."""
        header = f"lightning.pytorch=={INTERFACE_VERSION}" if is_aliased() else f"torchere=={__version__}"
        kwargs.setdefault("dump_header", [header])
        parser = self.parser_class(**kwargs)
        parser.add_argument("-c", "--config", action="config", help="A YAML or JSON file. Later ones take precedence.")
        return parser

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        self.parser = self.init_parser(**main_kwargs)
        if not add_subcommands:
            self._add_arguments(self.parser)
            return
        trainer_class, choices = as_class(self.trainer_class), self.parser.add_subcommands()
        for name, skipped in self.subcommands().items():
            summary = (inspect.getdoc(getattr(trainer_class, name)) or "").partition("\n")[0]
            parser = self.init_parser(**{"description": summary} | subparser_kwargs.get(name, {}))
            self._add_arguments(parser)
            self._method_keys[name] = parser.add_method_arguments(trainer_class, name, skip={*skipped})
            self.parser.subcommand_parsers[name] = choices.add_subcommand(name, parser, help=summary.replace("%", "%%"))

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        self.add_default_arguments_to_parser(parser)
        self.add_core_arguments_to_parser(parser)
        self.add_arguments_to_parser(parser)
        if self.auto_configure_optimizers and not parser.optimizer_groups:
            parser.add_optimizer_args()
        if self.auto_configure_optimizers and not parser.lr_scheduler_groups:
            parser.add_lr_scheduler_args()
        self.link_optimizers_and_lr_schedulers(parser)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--seed_everything",
            type=bool | int,
            default=self.seed_everything_default,
            help="The seed, set before anything is built. true takes PL_GLOBAL_SEED or 0, and false sets none.",
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Adds ``trainer``, ``model`` and ``data``."""
        keys = parser.add_lightning_class_args(self.trainer_class, "trainer")
        for name in self.trainer_defaults.keys() - {"callbacks"}:
            try:
                parser.set_defaults({f"trainer.{name}": self.trainer_defaults[name]})
            except KeyError:
                raise ConfigurationError(
                    wrong_keys.no_such_option("trainer_defaults", f"trainer.{name}", keys)
                ) from None
        parser.add_lightning_class_args(self.model_class or Module, "model", self.subclass_mode_model)
        has_data = self.datamodule_class is not None
        parser.add_lightning_class_args(self.datamodule_class or DataModule, "data", self.subclass_mode_data, has_data)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Override it to add arguments, or to link them."""

    @staticmethod
    def link_optimizers_and_lr_schedulers(parser: LightningArgumentParser) -> None:
        for key, (classes, target) in (parser.optimizer_groups | parser.lr_scheduler_groups).items():
            if target != AUTOMATIC:
                parser.link_arguments(key, target, None if isinstance(classes, tuple) else optimizers.SpecOf(classes))

    # Parsing

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Sets ``config``, from ``args`` or else from the command line."""
        if args is not None and sys.argv[1:]:
            _warn_on_rank_zero(f"LightningCLI was given args, so it ignores the command line: {' '.join(sys.argv[1:])}")
        self.config = parser.parse_object(args) if isinstance(args, (dict, Namespace)) else parser.parse_args(args)

    def _parser(self, subcommand: str | None) -> LightningArgumentParser:
        parser: LightningArgumentParser = self.parser.subcommand_parsers[subcommand] if subcommand else self.parser
        return parser

    def _section(self, config: Namespace) -> Namespace:
        section: Namespace = config[self.subcommand] if self.subcommand else config
        return section

    def _get(self, config: Namespace, key: str, default: Any = None) -> Any:
        return self._section(config).get(key, default)

    def _as_plain_data(self) -> dict[str, Any]:
        parser, section = self._parser(self.subcommand), self._section(self.config)
        text = parser.dump(section, format="yaml", skip_unset=False, skip_link_targets=False, skip_validation=True)
        return yaml.safe_load(text) or {}

    def _parse_ckpt_path(self) -> None:
        path = self.subcommand and self._get(self.config, "ckpt_path")
        if not path or not (stored := ckpt_path.stored_arguments(path, self._get(self.config, "weights_only"))):
            return
        section = self._as_plain_data().get("model") or {}
        try:
            changes = ckpt_path.changes_to_model(stored, section, as_class(self.model_class or Module))
        except ConfigurationError as error:
            self.parser.error(f"--ckpt_path {path}: {error}")
        if changes:
            self.config = self.parser.parse_object({str(self.subcommand): {"model": changes}}, self.config)

    def _set_seed(self) -> None:
        """The config gets the seed that was used, so that it repeats the run."""
        if (seed := self._get(self.config, "seed_everything", False)) is not False:
            self._section(self.config)["seed_everything"] = seed_everything(
                None if seed is True else seed, workers=True
            )

    # Building the objects

    def before_instantiate_classes(self) -> None:
        """Override it to read or change ``config``."""

    def instantiate_classes(self) -> None:
        """Sets ``config_init``, ``model``, ``datamodule`` and ``trainer``."""
        calls = hyperparameters.ConstructorCalls()
        self.config_init = self.parser.instantiate(self.config, instantiators=[(calls, HyperparametersMixin, True)])
        self.model, self.datamodule = self._get(self.config_init, "model"), self._get(self.config_init, "data")
        for key, owner in (("model", self.model), ("data", self.datamodule)):
            if self.load_from_checkpoint_support and getattr(owner, "hparams", None):
                calls.record(owner, key, self._as_plain_data())
        calls.close()
        if self.auto_configure_optimizers:
            self._give_model_its_optimizer()
        self.trainer = self.instantiate_trainer()

    def after_instantiate_classes(self) -> None:
        """Override it to read or change what was built."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """A new Trainer from the config. ``kwargs`` replace some of its arguments."""
        section = self._get(self.config_init, "trainer") or Namespace()
        callbacks = [self._get(self.config_init, key) for key in self._parser(self.subcommand).callback_keys]
        arguments = dict(section.items(branches=True, nested=False)) | kwargs
        return self._instantiate_trainer(arguments, [callback for callback in callbacks if callback is not None])

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        if "callbacks" not in config:
            name = self.trainer_class.__qualname__
            _warn_on_rank_zero(f"{name} has no argument callbacks, so it gets none, and the config is not saved.")
            return self.trainer_class(**config)
        always = map(self._as_callback, _as_list(self.trainer_defaults.get("callbacks")))
        callbacks = [*_as_list(config["callbacks"]), *callbacks, *always]
        if self.save_config_callback and not config.get("fast_dev_run"):
            parser, section = self._parser(self.subcommand), self._section(self.config)
            callbacks.append(self.save_config_callback(parser, section, **self.save_config_kwargs))
        return self.trainer_class(**config | {"callbacks": callbacks})

    def _as_callback(self, given: Any) -> Any:
        """One of ``trainer_defaults`` may also be a ``lazy_instance``, or be written as in a config."""
        spec = given.lazy_get_init_data() if hasattr(given, "lazy_get_init_data") else given
        if not isinstance(spec, (str, dict, Namespace)):
            return given
        parser = LightningArgumentParser(exit_on_error=self.parser.exit_on_error)
        parser.add_lightning_class_args(Callback, "callbacks", subclass_mode=True)
        return parser.instantiate(parser.parse_object({"callbacks": spec}))["callbacks"]

    @staticmethod
    def configure_optimizers(
        lightning_module: Module, optimizer: Optimizer, lr_scheduler: LRSchedulerTypeUnion | None = None
    ) -> Any:
        """What the model's ``configure_optimizers`` returns if the config names an optimizer."""
        if isinstance(lr_scheduler, ReduceLROnPlateau):
            scheduling = {"scheduler": lr_scheduler, "monitor": lr_scheduler.monitor}
            return {"optimizer": optimizer, "lr_scheduler": scheduling}
        return optimizer if lr_scheduler is None else ([optimizer], [lr_scheduler])

    def _give_model_its_optimizer(self) -> None:
        parser = self._parser(self.subcommand)
        chosen, schedulers = self._automatic(parser.optimizer_groups), self._automatic(parser.lr_scheduler_groups)
        if not chosen:
            for key in schedulers:
                _warn_on_rank_zero(f"--{key} has no effect, since the config names no optimizer. Add --optimizer.")
            return
        if len(chosen) > 1 or len(schedulers) > 1:
            raise ConfigurationError(
                f"The model can be given one optimizer and one scheduler, and the config has {[*chosen, *schedulers]}. "
                "Pass link_to to add_optimizer_args and add_lr_scheduler_args, and write configure_optimizers."
            )
        if overrides(self.model, "configure_optimizers", Module):
            _warn_on_rank_zero(f"--{next(iter(chosen))} replaces {type(self.model).__name__}.configure_optimizers.")
        self.model.configure_optimizers = partial(
            optimizers.configure, self.configure_optimizers, self.model, *chosen.values(), *schedulers.values()
        )

    def _automatic(self, groups: dict[str, OptimizerGroup]) -> dict[str, Any]:
        """By key, what the config has chosen for each group that is linked to no argument."""
        specs = {}
        for key, (classes, target) in groups.items():
            value = self._get(self.config_init, key)
            if target == AUTOMATIC and not isinstance(classes, tuple):
                specs[key] = optimizers.SpecOf(classes)(value)
            elif target == AUTOMATIC and value:  # jsonargparse leaves dict_kwargs out of what it instantiates.
                specs[key] = value.as_dict() | {"dict_kwargs": self._get(self.config, key).get("dict_kwargs")}
        return specs

    # Running

    def _run_subcommand(self, subcommand: str) -> None:
        self._call_hook(f"before_{subcommand}")
        method = getattr(self, subcommand, None) or getattr(self.trainer, subcommand)
        method(**self._prepare_subcommand_kwargs(subcommand))
        self._call_hook(f"after_{subcommand}")

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        section = self.config_init[subcommand]
        data = {} if self.datamodule is None else {"datamodule": self.datamodule}
        return (
            {key: section[key] for key in self._method_keys[subcommand] if key in section}
            | data
            | {"model": self.model}
        )

    def _call_hook(self, name: str) -> None:
        if callable(hook := getattr(self, name, None)):
            hook()


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]
