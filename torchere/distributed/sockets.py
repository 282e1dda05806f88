"""Keeping the number of a rank's sockets low, and within the limit on open files."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LAZY = "TORCH_GLOO_LAZY_INIT"
_FILES_PER_RANK = 4  # On rank 0: the store, a spare connection to it, gathering, and a default group on gloo.
_OTHER_FILES = 512


@contextmanager
def connecting_on_first_use() -> Iterator[None]:
    """Gloo groups made within connect two ranks only once they talk, instead of every rank to every other.

    Only gloo's plain TCP transport can do that, which is the default on Linux and exists nowhere else.
    """
    is_possible = sys.platform == "linux" and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"
    if _LAZY in os.environ or not is_possible:
        yield
        return
    os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY]


def allow_enough_open_files(world_size: int) -> None:
    """Raise the soft limit, often 1,024, to what a job of this size may need, as far as the hard limit allows."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and macOS a hidden one.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _FILES_PER_RANK * world_size + _OTHER_FILES
        if soft != resource.RLIM_INFINITY and soft < wanted:
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
