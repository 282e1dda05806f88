"""What a launcher does."""

import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from torchere.errors import ConfigurationError
from torchere.plugins.environments import LocalEnvironment

T = TypeVar("T")


class Launcher(ABC):
    """Starts this node's ranks, where no launcher such as torchrun has."""

    @abstractmethod
    def launch(
        self,
        environment: LocalEnvironment,
        work: Callable[[], T],
        report: Callable[[T], Any],
        receive: Callable[[Any], T],
    ) -> T:
        """See that each local rank runs ``work``, with ``environment.variables_for(rank)`` set.

        If this process is no rank itself, return ``receive(report(result))``, with ``report`` run on local rank 0.
        """


def is_interactive() -> bool:
    """Whether the program is typed into a notebook or a prompt, so that there is no script to run again."""
    return getattr(sys.modules["__main__"], "__file__", "<stdin>") == "<stdin>" or "ipykernel" in sys.modules


def refuse_windows() -> None:
    """Ranks watch their parent with ``os.kill(pid, 0)``, which on Windows would interrupt it."""
    if sys.platform == "win32":
        raise ConfigurationError(
            'torchere cannot start ranks on Windows. Use devices=1 with the default strategy, strategy="dp" for '
            "several GPUs in one process, or run the program in WSL."
        )


def describe_exit(rank: int, code: int) -> str:
    if code < 0:
        hint = " (often for want of memory)" if -code == signal.SIGKILL else ""
        return f"Rank {rank} was killed by {signal.Signals(-code).name}{hint}."
    return f"Rank {rank} exited with code {code}."
