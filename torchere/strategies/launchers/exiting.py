"""Ending a rank from one of its threads."""

import os
import subprocess
import sys
from contextlib import suppress
from typing import NoReturn
from weakref import WeakSet

POLL = 0.2
GRACE = 2.0
"""Seconds that a rank gets to end by itself."""

started_ranks: WeakSet[subprocess.Popen[bytes]] = WeakSet()
"""The ranks that this rank has started. A frozen one would not notice that its parent is gone."""


def exit_now(code: int = 1) -> NoReturn:
    """End this process from any thread, even while its main thread is stuck in a collective."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    for process in list(started_ranks):
        process.kill()
    os._exit(code)
