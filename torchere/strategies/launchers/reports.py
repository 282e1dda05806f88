"""Carrying an exception from a rank to the parent that waits for it."""

import pickle
import time
import traceback
from contextlib import suppress
from pathlib import Path

from torchere.distributed.process_group import is_lost_contact
from torchere.errors import RankError
from torchere.strategies.launchers.base import describe_exit


def write_failure(folder: Path, rank: int, error: BaseException) -> None:
    frames = "".join(traceback.format_exception(error))
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    order = (is_lost_contact(error), time.monotonic())  # The cause comes before its consequences.
    partial = folder / f"{rank}.partial"
    partial.write_bytes(pickle.dumps((order, rank, frames, pickled)))
    partial.replace(folder / f"{rank}.failure")


def first_failure(folder: Path, exit_codes: dict[int, int | None]) -> BaseException:
    """What the parent should raise: the rank's own exception where it can be rebuilt, with its traceback as cause."""
    reports = sorted(pickle.loads(path.read_bytes()) for path in folder.glob("*.failure"))
    for rank, code in exit_codes.items():
        if code and not (folder / f"{rank}.failure").exists():
            return RankError(describe_exit(rank, code))
    _, rank, frames, pickled = reports[0]
    with suppress(Exception):
        error = pickle.loads(pickled)
        if isinstance(error, SystemExit) and not error.code:
            return error
        if isinstance(error, Exception):
            # Without the message at its end, which the rebuilt exception shows.
            where = frames.removesuffix("".join(traceback.format_exception_only(error))).rstrip()
            error.__cause__ = RankError(f"Rank {rank} failed here:\n{where}")
            return error
    return RankError(f"Rank {rank} failed:\n{frames}")
