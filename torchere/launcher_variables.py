"""The environment variables through which launchers tell a process its rank."""

import os

PARENT_PID = "TORCHERE_PARENT_PID"
"""Set in the ranks that torchere starts."""

RUN_ALONE = "TORCHERE_RUN_ALONE"
"""Set to 1 by the user, for a process that is no rank of the job whose variables it has."""

# These run inside Slurm's steps, where SLURM_PROCID numbers their daemons and not their ranks.
_RANK_AND_SIZE_WITHIN_SLURM = (
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def number(name: str) -> int | None:
    """A variable as a rank or a count. None if it is unset or anything else, such as the customary ``-1``."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def counts_several(name: str) -> bool:
    return (number(name) or 0) > 1


def is_told_to_run_alone() -> bool:
    return os.environ.get(RUN_ALONE, "").lower() not in ("", "0", "false", "no")


def launchers_rank() -> int:
    """The global rank that the innermost launcher gave this process, in the order of ``detect_environment``."""
    if PARENT_PID in os.environ:
        return number("RANK") or 0
    if is_told_to_run_alone():
        return 0
    if None not in (rank := number("RANK"), number("LOCAL_RANK")):
        return rank or 0
    for rank_name, size_name in _RANK_AND_SIZE_WITHIN_SLURM:
        if counts_several(size_name):
            return number(rank_name) or 0
    return number("SLURM_PROCID") or rank or 0
