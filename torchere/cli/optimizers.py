"""Optimizers and schedulers that a config chooses."""

from collections.abc import Callable, Iterable, Mapping
from pkgutil import resolve_name
from typing import Any, Union

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from torchere.cli.class_paths import own_path
from torchere.cli.requirement import Namespace
from torchere.errors import ConfigurationError
from torchere.module import Module


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """torch's scheduler, with the name of the logged metric that it follows."""

    def __init__(self, optimizer: Optimizer, monitor: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, *args, **kwargs)
        self.monitor = monitor


# Naming the subclass too lets jsonargparse take the short name for it, although torch's class has the same.
LRSchedulerTypeTuple = (LRScheduler, ReduceLROnPlateau)
LRSchedulerTypeUnion = Union[LRScheduler, ReduceLROnPlateau]  # noqa: UP007
LRSchedulerType = type[LRScheduler] | type[ReduceLROnPlateau]
OptimizerCallable = Callable[[Iterable[Any]], Optimizer]
LRSchedulerCallable = Callable[[Optimizer], LRSchedulerTypeUnion]


def instantiate_class(args: Any, init: Mapping[str, Any] | Namespace) -> Any:
    """Build ``{"class_path": ..., "init_args": ...}``. ``args`` is its first argument, or a tuple of the first few."""
    spec = init.as_dict() if isinstance(init, Namespace) else init
    if not isinstance(spec, Mapping) or "class_path" not in spec:
        raise ConfigurationError(
            f"instantiate_class(init={init!r}): give a dict with class_path, and init_args if any."
        )
    positional = args if isinstance(args, tuple) else (args,)
    keywords = {**(spec.get("init_args") or {}), **(spec.get("dict_kwargs") or {})}
    return resolve_name(own_path(spec["class_path"]))(*positional, **keywords)


class SpecOf:
    """Makes what ``instantiate_class`` takes from the parsed arguments of one class."""

    def __init__(self, cls: type) -> None:
        self._path = f"{cls.__module__}.{cls.__qualname__}"
        self.__name__ = cls.__name__  # jsonargparse shows this of a link's function.

    def __call__(self, init_args: Namespace | None) -> dict[str, Any]:
        return {"class_path": self._path, "init_args": init_args.as_dict() if init_args else {}}


def configure(arrange: Callable[..., Any], module: Module, optimizer_spec: Any, scheduler_spec: Any = None) -> Any:
    """Stands in for ``module.configure_optimizers``. Only when that is called are the parameters the final ones."""
    optimizer = instantiate_class(module.parameters(), optimizer_spec)
    scheduler = instantiate_class(optimizer, scheduler_spec) if scheduler_spec else None
    return arrange(module, optimizer=optimizer, lr_scheduler=scheduler)
