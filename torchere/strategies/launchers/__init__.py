"""Starting this node's ranks, and seeing that none outlives a failure."""

from torchere.errors import ConfigurationError
from torchere.strategies.launchers.base import Launcher, is_interactive
from torchere.strategies.launchers.failures import ending_together
from torchere.strategies.launchers.multiprocess import MultiprocessingLauncher
from torchere.strategies.launchers.script import ScriptLauncher


def launcher_for(choice: Launcher | str) -> Launcher:
    if isinstance(choice, Launcher):
        return choice
    if choice == "popen":
        return ScriptLauncher()
    if choice in ("spawn", "fork", "forkserver"):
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
