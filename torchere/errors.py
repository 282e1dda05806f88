"""The errors that torchere raises, and the way it warns."""

import sys
import warnings
import weakref
from pathlib import Path
from types import TracebackType

_PACKAGE = str(Path(__file__).parent)


class ConfigurationError(ValueError):
    """The program asks for something that cannot work. The message names the cause and the fix."""


# Programs that were written for Lightning catch some of these mistakes by another of Python's classes.


class WrongType(ConfigurationError, TypeError):
    """An argument is no object of the kind that is needed."""


class WrongDefinition(ConfigurationError, RuntimeError):
    """The methods of a module or a callback do not fit the way in which they are to be called."""


class NoTrainer(ConfigurationError, RuntimeError):
    """The module was asked for its Trainer, before it was passed to one."""


class NotStarted(ConfigurationError, RuntimeError):
    """Something was asked for that exists only once the ranks are running."""


class NoModel(WrongType, AttributeError):
    """The Trainer was asked for something that needs a model, before it was given one."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, read or applied."""


class NoSuchCheckpoint(CheckpointError, ValueError):
    """``"best"`` or ``"last"`` names no file."""


class RankError(RuntimeError):
    """A rank failed, or the ranks of a job fell out of step."""


class LostContact(RankError):
    """Another rank has ended. If it failed, that failure is the cause to show."""


class Preempted(SystemExit):
    """The job was told to end, and has saved its work. The process exits as one ended by SIGTERM does."""

    EXIT_CODE = 143

    def __init__(self, code: int = EXIT_CODE) -> None:
        super().__init__(code)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the line of the user's program that led here."""
    level = 1
    while sys._getframe(level - 1).f_code.co_filename.startswith(_PACKAGE):
        level += 1
    warnings.warn(message, category, stacklevel=level)


def add_note(error: BaseException, note: str) -> None:
    """Explain another's exception, and keep its type. Python shows notes in tracebacks from 3.11 on."""
    vars(error).setdefault("__notes__", []).append(note)


def hide_if_uncaught(shown: BaseException) -> None:
    """The program may still catch this exception, but if it ends on it, no traceback is printed.

    Only ``sys.excepthook`` can do that: a ``SystemExit`` in the exception's place would be silent too, but would get
    past the program's ``except`` clause. The hook is removed once the program has caught the exception and let it go.
    """
    hook = sys.excepthook if isinstance(sys.excepthook, _HidingHook) else _HidingHook()
    hook.hide(shown)
    sys.excepthook = hook


class _Marker:
    """Kept on an exception, and freed with it. Python's own exceptions cannot be referred to weakly."""


class _HidingHook:
    """A ``sys.excepthook`` that passes over marked exceptions, and stays only while one of them is alive."""

    def __init__(self) -> None:
        self._previous = sys.excepthook
        self._marked = 0

    def __call__(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if not hasattr(error, "_already_shown"):
            self._previous(kind, error, frames)

    def hide(self, error: BaseException) -> None:
        self._marked += 1
        marker = vars(error)["_already_shown"] = _Marker()
        weakref.finalize(marker, self._forget_one)

    def _forget_one(self) -> None:
        self._marked -= 1
        if not self._marked and sys.excepthook is self:  # A hook that the program has installed since must stay.
            sys.excepthook = self._previous
