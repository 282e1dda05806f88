"""Checking a set-up against each promise that its plugins make."""

from collections.abc import Iterator
from typing import Any

from torchere.errors import ConfigurationError
from torchere.testing.promises import PROMISES
from torchere.testing.runs import PluginSource, Runs

NOT_MADE = "not made"
"""The outcome of a promise that a plugin names in its ``promises_not_made``."""


class BrokenPromiseError(AssertionError):
    """``broken`` says, for each promise that was not kept, what happened."""

    def __init__(self, broken: dict[str, str]) -> None:
        # An exception in a run that several promises share is shown once.
        sharing = {what: [promise for promise in broken if broken[promise] == what] for what in broken.values()}
        super().__init__("\n".join(f"{', '.join(promises)}: {what}" for what, promises in sharing.items()))
        self.broken = broken


def check_plugin(
    plugin: PluginSource, tolerance: float | None = None, **trainer_arguments: Any
) -> dict[str, str | None]:
    """Raise ``BrokenPromiseError`` unless an accelerator, training type or precision keeps the promises that it makes.

    ``plugin`` is a registered name, a class, or a function that makes a new instance. ``tolerance`` is for plugins
    that give up accuracy on purpose. With several ranks, all call this, in a working folder that they share.

    Returns each promise with None, or with ``NOT_MADE`` if the plugin's ``promises_not_made`` names it.
    """
    outcomes = dict(check_promises(plugin, tolerance, **trainer_arguments))
    if broken := _broken(outcomes):
        raise BrokenPromiseError(broken)
    return outcomes


def check_promises(
    plugin: PluginSource | None = None, tolerance: float | None = None, **trainer_arguments: Any
) -> Iterator[tuple[str, str | None]]:
    """Yield each promise with how it was broken, None or ``NOT_MADE``. Without ``plugin``, check the arguments.

    On several ranks, an exception in a run ends the check with ``BrokenPromiseError``.
    """
    if not (plugin is None or isinstance(plugin, str) or callable(plugin)):
        raise ConfigurationError(f"Each check needs a new plugin. Pass {type(plugin).__name__} itself, or a function.")
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and tolerance >= 0):
        raise ConfigurationError(f"tolerance={tolerance!r}: give a number from 0 up, or None for the precision's own.")
    runs = Runs(plugin, tolerance, trainer_arguments)
    for owner, names in runs.declared.items():
        _check_names(owner, names)
    outcomes: dict[str, str | None] = {}
    try:
        for promise, check in PROMISES.items():
            try:
                what = check(runs) if runs.makes(promise) else NOT_MADE
            except Exception as error:
                what = f"it raised {type(error).__name__}: {error}"
                if runs.strategy.world_size > 1:  # The other ranks may be waiting for this one.
                    if isinstance(error, ConfigurationError):
                        raise
                    raise BrokenPromiseError(_broken(outcomes) | {promise: what}) from error
            outcomes[promise] = next(filter(None, runs.strategy.gather_objects(what)), None)
            yield promise, outcomes[promise]
    finally:
        runs.remove_files()


def _broken(outcomes: dict[str, str | None]) -> dict[str, str]:
    return {promise: what for promise, what in outcomes.items() if what and what != NOT_MADE}


def _check_names(plugin: str, names: list[Any]) -> None:
    allowed = [promise for promise in PROMISES if promise != "learning"]
    for name in names:
        if name not in allowed:
            reason = "which every plugin must make" if name == "learning" else "which is no promise"
            raise ConfigurationError(
                f"{plugin}.promises_not_made names {name!r}, {reason}. Choose from {', '.join(allowed)}."
            )
