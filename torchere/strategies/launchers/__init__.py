"""Starting this node's ranks, and seeing that none outlives a failure."""

from typing import TYPE_CHECKING

from torchere.errors import ConfigurationError
from torchere.lazy import on_first_use
from torchere.strategies.launchers.base import Launcher, is_interactive
from torchere.strategies.launchers.failures import ending_together
from torchere.strategies.launchers.script import ScriptLauncher

if TYPE_CHECKING:
    from torchere.strategies.launchers.multiprocess import MultiprocessingLauncher
else:
    __getattr__, __dir__ = on_first_use(__name__, {"MultiprocessingLauncher": "multiprocess"})


def launcher_for(choice: Launcher | str) -> Launcher:
    if isinstance(choice, Launcher):
        return choice
    if choice == "popen":
        return ScriptLauncher()
    if choice in ("spawn", "fork", "forkserver"):
        from torchere.strategies.launchers.multiprocess import MultiprocessingLauncher

        return MultiprocessingLauncher(choice)
    raise ConfigurationError(f'Unknown launcher {choice!r}. Choose "popen", "spawn", "fork" or "forkserver".')


__all__ = [
    "Launcher",
    "MultiprocessingLauncher",
    "ScriptLauncher",
    "ending_together",
    "is_interactive",
    "launcher_for",
]
