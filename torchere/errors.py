"""The errors that torchere raises, and the way it warns."""

import sys
import warnings
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent)


class ConfigurationError(ValueError):
    """The program asks for something that cannot work. The message names the cause and the fix."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, read or applied."""


class RankError(RuntimeError):
    """A rank failed, or the ranks of a job fell out of step."""


class LostContact(RankError):
    """Another rank has ended. If it failed, that failure is the cause to show."""


class Preempted(SystemExit):
    """The job was told to end, and has saved its work. The process exits as one ended by SIGTERM does."""

    EXIT_CODE = 143

    def __init__(self, code: int = EXIT_CODE) -> None:
        super().__init__(code)


def warn(message: str) -> None:
    """Warn, pointing at the line of the user's program that led here."""
    level = 1
    while sys._getframe(level - 1).f_code.co_filename.startswith(_PACKAGE):
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level)


def hide_if_uncaught(shown: BaseException) -> None:
    """The program may still catch this exception, but if it ends on it, no traceback is printed."""
    vars(shown)["_already_shown"] = True
    if not hasattr(sys.excepthook, "hides_repeats"):
        previous = sys.excepthook

        def hook(kind: Any, error: BaseException, frames: Any) -> None:
            if not hasattr(error, "_already_shown"):
                previous(kind, error, frames)

        vars(hook)["hides_repeats"] = True
        sys.excepthook = hook
