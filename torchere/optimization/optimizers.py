"""Reading what ``configure_optimizers`` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchere.errors import ConfigurationError, WrongDefinition, warn
from torchere.internals.optimizers import inner_schedulers, mark_as_watched_by_schedulers
from torchere.optimization.managed import unwrapped

_FORMS = (
    "Return an optimizer, a list of them, two lists (optimizers and schedulers), or "
    '{"optimizer": ..., "lr_scheduler": ...}.'
)


@dataclass
class SchedulerConfig:
    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True
    has_default_interval: bool = field(default=False, init=False, repr=False, compare=False)
    """Whether the user has left ``interval`` out, and so may not have thought of it."""


def parse(returned: Any, automatic: bool) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    optimizers, schedulers = _flatten(returned)
    _check_optimizers(optimizers, automatic, "configure_optimizers returned", _FORMS)
    configs = [_config(scheduler, automatic) for scheduler in schedulers]
    for config in without_optimizer(configs, optimizers):
        raise ConfigurationError(
            f"The {type(config.scheduler).__name__} drives an optimizer that configure_optimizers does not return."
        )
    for config in (config for config in configs if config.monitor and not automatic):
        name = type(config.scheduler).__name__
        warn(
            f'With manual optimisation the "monitor" of the {name} is not read. Pass the value to step.', RuntimeWarning
        )
    return optimizers, configs


def parse_assigned(optimizers: Any, schedulers: Any, automatic: bool) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """Read what users' code has left in ``trainer.optimizers`` and ``trainer.lr_scheduler_configs``."""
    plain = [unwrapped(optimizer) for optimizer in _as_list(optimizers)]
    _check_optimizers(plain, automatic, "trainer.optimizers holds", "Assign a list of optimizers.")
    return plain, [_config(scheduler, automatic) for scheduler in _as_list(schedulers)]


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _check_optimizers(optimizers: list[Any], automatic: bool, source: str, forms: str) -> None:
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            raise ConfigurationError(f"{source} a {type(optimizer).__name__} as an optimizer. {forms}")
    if automatic and len(optimizers) != 1:
        fix = "Set self.automatic_optimization = False, and step them in training_step." if optimizers else forms
        raise WrongDefinition(f"{source} {len(optimizers)} optimizers. {fix}")


def without_optimizer(configs: Sequence[SchedulerConfig], optimizers: Sequence[Optimizer]) -> list[SchedulerConfig]:
    """Those whose scheduler drives none of these optimizers."""
    known = {*map(id, optimizers)}
    scheduled = (config for config in configs if hasattr(config.scheduler, "optimizer"))
    return [config for config in scheduled if id(unwrapped(config.scheduler.optimizer)) not in known]


def _flatten(returned: Any) -> tuple[list[Any], list[Any]]:
    if returned is None:
        return [], []
    if isinstance(returned, Mapping):
        if "optimizer" not in returned or returned.keys() - {"optimizer", "lr_scheduler", "monitor"}:
            raise ConfigurationError(
                f'configure_optimizers returned a dict with the keys {list(returned)}. It takes "optimizer", '
                '"lr_scheduler" and "monitor"; settings such as "interval" go in a dict under "lr_scheduler".'
            )
        if (scheduler := returned.get("lr_scheduler")) is None:
            return [returned["optimizer"]], []
        settings = scheduler if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
        return [returned["optimizer"]], [{"monitor": returned.get("monitor"), **settings}]
    if not isinstance(returned, (list, tuple)):
        return [returned], []
    if len(returned) == 2 and isinstance(returned[0], (list, tuple)):
        optimizers, schedulers = returned
        return list(optimizers), _as_list(schedulers)
    parts = [_flatten(item) for item in returned]
    return [o for optimizers, _ in parts for o in optimizers], [s for _, schedulers in parts for s in schedulers]


def as_config(given: Any) -> SchedulerConfig:
    """From a scheduler, or from a dict with one."""
    if isinstance(given, SchedulerConfig):
        return given
    settings = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    known = [setting.name for setting in fields(SchedulerConfig) if setting.init]
    if "scheduler" not in settings or settings.keys() - set(known):
        raise ConfigurationError(
            f'A scheduler\'s dict has the keys {list(settings)}. It needs "scheduler", '
            f"and may have: {', '.join(known[1:])}."
        )
    config = SchedulerConfig(**settings)
    config.has_default_interval = "interval" not in settings
    return config


def _config(given: Any, automatic: bool) -> SchedulerConfig:
    config = as_config(given)
    config.reduce_on_plateau |= isinstance(config.scheduler, ReduceLROnPlateau)
    name = type(config.scheduler).__name__
    if config.interval not in ("step", "epoch") or config.frequency < 1:
        raise ConfigurationError(
            f'The {name} needs an "interval" of "step" or "epoch", and a "frequency" of 1 or more.'
        )
    if automatic and config.reduce_on_plateau and config.monitor is None:
        raise ConfigurationError(
            f'The {name} needs a value to watch. Return it as {{"scheduler": ..., "monitor": "val_loss"}}.'
        )
    return config


def bind(configs: list[SchedulerConfig], built: list[Optimizer], final: list[Optimizer]) -> None:
    """Point each scheduler at the optimizer that has taken the place of the one it was built on."""
    replacements = {id(old): new for old, new in zip(built, final, strict=True) if old is not new}
    for optimizer in final if configs else ():
        mark_as_watched_by_schedulers(optimizer)
    waiting = [config.scheduler for config in configs]
    while waiting:
        scheduler = waiting.pop()
        waiting.extend(inner_schedulers(scheduler))
        if id(getattr(scheduler, "optimizer", None)) in replacements:
            scheduler.optimizer = replacements[id(scheduler.optimizer)]
