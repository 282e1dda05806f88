"""The loggers' states, by their class's name and then in their order."""

from collections.abc import Sequence
from typing import Any

from torchere.loggers import Logger
from torchere.loggers.writing import state_of

States = dict[str, list[dict[str, Any]]]


def collect(loggers: Sequence[Logger]) -> States:
    states = {name: [state_of(logger) for logger in alike] for name, alike in _by_class(loggers).items()}
    return {name: of_class for name, of_class in states.items() if any(of_class)}


def load(loggers: Sequence[Logger], states: States) -> None:
    for name, alike in _by_class(loggers).items():
        for logger, state in zip(alike, states.get(name, ()), strict=False):
            if state:
                logger.load_state_dict(state)


def _by_class(loggers: Sequence[Logger]) -> dict[str, list[Logger]]:
    """Those of the real Lightning have no state."""
    found: dict[str, list[Logger]] = {}
    for logger in loggers:
        if isinstance(logger, Logger):
            found.setdefault(type(logger).__qualname__, []).append(logger)
    return found
