"""Making the ranks that torchere starts part of the Hydra job that starts them."""

import os
import sys
from itertools import pairwise
from typing import Any

from torchere.configs import escaped, hydra_job
from torchere.internals.omegaconf import root_of


def job_of_sweep() -> int | None:
    """The present job's number, if this process runs the jobs of ``--multirun`` itself, and not in workers."""
    job = hydra_job()
    is_sweeping = job and job.mode.name == "MULTIRUN" and job.runtime.choices.get("hydra/launcher") == "basic"
    return int(job.job.num) if is_sweeping else None


def arguments_for(rank: int, only_this_job: bool) -> list[str]:
    """Python's own arguments, changed so that Hydra gives another rank this job's overrides and folder."""
    arguments, job, is_sweeping = sys.orig_argv[1:], hydra_job(), job_of_sweep() is not None
    if job is None or not (job.mode.name == "RUN" or is_sweeping):
        return arguments
    from omegaconf import OmegaConf

    overrides = _overrides_in(sys.argv)
    flags = [flag for flag in sys.argv[1:] if flag == "-m" or (len(flag) > 2 and "--multirun".startswith(flag))]
    # Hydra takes overrides only if they stand together, so all of them move to the end.
    arguments = _without(arguments, overrides + flags if only_this_job else overrides)
    settings = {"output_subdir": _own_subdir(job, rank)}
    settings |= {"sweep.dir": job.sweep.dir} if is_sweeping else {"run.dir": _run_dir(job)}
    if only_this_job:
        as_written: Any = OmegaConf.to_container(job.overrides)
        overrides = as_written["hydra"] + as_written["task"]
        settings |= {"mode": "RUN", "job.id": job.job.id, "job.num": job.job.num, "sweep.subdir": job.sweep.subdir}
        settings["run.dir"] = job.runtime.output_dir
    return [*arguments, *overrides, *(f"hydra.{key}={_written(value)}" for key, value in settings.items())]


def _overrides_in(argv: list[str]) -> list[str]:
    def is_override(before: str, word: str) -> bool:
        follows_its_option = before in ("-cp", "-cn", "-cd") or (before.startswith("--config-") and "=" not in before)
        return ("=" in word or word.startswith("~")) and not word.startswith("-") and not follows_its_option

    return [word for before, word in pairwise(argv) if is_override(before, word)]


def _without(arguments: list[str], unwanted: list[str]) -> list[str]:
    """Each is taken from the end, since Python has a ``-m`` of its own."""
    backwards = arguments[::-1]
    for word in unwanted:
        if word in backwards:  # The script may have added it to sys.argv.
            backwards.remove(word)
    return backwards[::-1]


def _own_subdir(job: Any, rank: int) -> str | None:
    """Only rank 0 writes the files in ``.hydra``. Hydra's callbacks need such a folder on every rank."""
    return os.path.join(job.output_subdir, f"rank_{rank}") if job.output_subdir and job.callbacks else None


def _run_dir(job: Any) -> str:
    """As this rank spells it, unless a resolver gives another name each time."""
    is_same = os.path.normpath(os.path.join(job.runtime.cwd, job.run.dir)) == job.runtime.output_dir
    return str(job.run.dir if is_same else job.runtime.output_dir)


def _written(value: Any) -> str:
    from hydra.core.override_parser.types import Quote, QuotedString

    return "null" if value is None else QuotedString(escaped(str(value)), Quote.single).with_quotes()


def enter(job: Any) -> None:
    """In a spawned rank, which never calls ``@hydra.main``, make ``HydraConfig`` and ``${hydra:...}`` work."""
    if job is not None:
        from hydra.core.hydra_config import HydraConfig
        from hydra.core.utils import setup_globals

        setup_globals()
        HydraConfig.instance().set_config(root_of(job))
