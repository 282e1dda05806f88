"""What all built-in loggers share."""

from numbers import Real
from typing import Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.loggers.base import Logger
from torchere.rank_zero import rank_zero_only


def _checked_prefix(owner: object, name: str, value: Any) -> str:
    """A number will do, such as that of a fold."""
    return str(check.instance(owner, name, value, (str, Real), "a string", optional=True) or "")


class BuiltInLogger(Logger):
    """Puts a prefix before the names of metrics, and may be called on any rank, though only rank 0 writes."""

    LOGGER_JOIN_CHAR = "-"
    prefix: str = checked(_checked_prefix)
    _writes: bool | None = None

    @property
    def writes(self) -> bool:
        """Whether this is the rank that writes."""
        return rank_zero_only.rank == 0 if self._writes is None else self._writes

    def prefixed(self, name: str) -> str:
        return f"{self.prefix}{self.LOGGER_JOIN_CHAR}{name}" if self.prefix else name
