"""OmegaConf's containers as dicts and lists, and back. Neither it nor Hydra is imported before the program has."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchere.internals.omegaconf import root_of


def is_config(value: Any) -> bool:
    """Whether this is a ``DictConfig`` or a ``ListConfig``."""
    return "omegaconf" in sys.modules and sys.modules["omegaconf"].OmegaConf.is_config(value)


def entries(config: Any) -> tuple[dict[Any, Any], dict[Any, str]]:
    """The values that can be read, by key or index, and the text of the others: ``"???"`` or a broken interpolation."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    values, unset = {}, {}
    for key in _keys(config):
        try:
            values[key] = config[key]
        except OmegaConfBaseException:
            as_written: Any = OmegaConf.to_container(config)
            unset[key] = as_written[key]
    return values, unset


def _keys(config: Any) -> Iterable[Any]:
    return config.keys() if isinstance(config, Mapping) else range(len(config))


def to_builtin(value: Any, edit: Callable[[Any, Any, str], str] | None = None) -> Any:
    """The value with a dict or a list for each config in it, interpolations resolved. All else stays the same object.

    ``edit(config, key, text)`` may replace each string that was read from a config.
    """
    if "omegaconf" not in sys.modules:
        return value
    if is_config(value):
        values, items = entries(value)
        for key, item in values.items():
            items[key] = edit(value, key, item) if edit and isinstance(item, str) else to_builtin(item, edit)
        return {key: items[key] for key in value} if isinstance(value, Mapping) else [items[i] for i in _keys(value)]
    if type(value) is dict:
        items = {key: to_builtin(item, edit) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if type(value) in (list, tuple):
        parts = [to_builtin(item, edit) for item in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value


def to_source(value: Any) -> Any:
    """Dicts and lists from which ``from_source`` builds a config with the same values."""
    if type(value) is dict:
        return {key: to_source(item) for key, item in value.items()}
    return escaped(value) if isinstance(value, str) else to_builtin(value, lambda config, key, text: escaped(text))


def escaped(text: str) -> str:
    """So that OmegaConf does not take it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def from_source(source: Any, stand_in: Callable[[dict[Any, Any]], Any]) -> Any:
    """A config or, in a program that has not imported OmegaConf, lists and a ``stand_in`` for each dict."""
    if "omegaconf" in sys.modules:
        return sys.modules["omegaconf"].OmegaConf.create(source, flags={"allow_objects": True})
    if type(source) is str:
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", source)  # The reverse of escaped().
    if type(source) is dict:
        return stand_in({key: from_source(item, stand_in) for key, item in source.items()})
    return [from_source(item, stand_in) for item in source] if type(source) is list else source


def hydra_job() -> Any:
    """The ``hydra`` node of the job that ``@hydra.main`` is running, or None."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    job = module.HydraConfig.get()
    return job if "output_dir" in job.runtime else None  # A config that the program composed itself has none.


def without_start_time(value: Any) -> Any:
    """Like ``to_builtin``, but the same at each start: ``${now:...}`` and Hydra's folder stay unresolved."""

    def edit(config: Any, key: Any, text: str) -> str:
        from omegaconf import OmegaConf

        if not OmegaConf.is_interpolation(config, key):
            return text
        if job := hydra_job():
            text = text.replace(job.runtime.output_dir, "${hydra:runtime.output_dir}")
        times = OmegaConf.get_cache(root_of(config)).get("now", {}).values()
        for time in sorted(times, key=len, reverse=True):
            text = text.replace(time, "${now}")
        return text

    return to_builtin(value, edit)
