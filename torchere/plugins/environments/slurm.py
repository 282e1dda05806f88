"""Slurm's srun."""

import os
import re
import signal
import subprocess

from torchere import argument_checks as check
from torchere.launcher_variables import counts_several, number
from torchere.plugins.environments.base import ClusterEnvironment, port_of_job

_FIRST_RESERVED_STEP = 0xFFFFFFF0  # From here up, step ids mean batch scripts and interactive shells.


class SLURMEnvironment(ClusterEnvironment):
    """Takes Lightning's arguments at their defaults: a job is saved and requeued on SIGUSR1."""

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        if not check.flag(self, "auto_requeue", auto_requeue):
            fix = "leave it out. A job is requeued only on SIGUSR1, which Slurm sends only if sbatch has --signal."
            check.reject(self, "auto_requeue", auto_requeue, fix)
        if requeue_signal is not None and requeue_signal != signal.SIGUSR1:
            check.reject(self, "requeue_signal", requeue_signal, "leave it out, and give sbatch --signal=USR1@90.")

    @staticmethod
    def detect() -> bool:
        return _is_task_of_srun() and counts_several("SLURM_NTASKS")

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"])

    @property
    def main_port(self) -> int:
        return port_of_job(f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}")

    def world_size(self) -> int:
        return int(os.environ["SLURM_NTASKS"])

    def global_rank(self) -> int:
        return int(os.environ["SLURM_PROCID"])

    def local_rank(self) -> int:
        return int(os.environ["SLURM_LOCALID"])

    def node_rank(self) -> int:
        return int(os.environ["SLURM_NODEID"])

    def local_world_size(self) -> int:
        return self._tasks_per_node()[self.node_rank()]

    def num_nodes(self) -> int:
        return len(self._tasks_per_node())

    def _tasks_per_node(self) -> list[int]:
        """``2(x2),1`` means ``[2, 2, 1]``."""
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
        return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]


def _is_task_of_srun() -> bool:
    step, is_a_terminal = number("SLURM_STEP_ID"), "SLURM_PTY_PORT" in os.environ
    return step is not None and step < _FIRST_RESERVED_STEP and not is_a_terminal


def is_shell_of_allocation() -> bool:
    """A batch script or an interactive shell is a single process, though it has the variables of a first task."""
    return "SLURM_JOB_ID" in os.environ and not _is_task_of_srun()


def first_host(node_list: str) -> str:
    """``r[1-2]n[03-04],x`` begins with ``r1n03``."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def can_requeue() -> bool:
    """Whether this process is part of a Slurm job, however it was started within it."""
    return "SLURM_JOB_ID" in os.environ and hasattr(signal, "SIGUSR1")


def _this_job_alone() -> str:
    """Each task of an array has an id of its own, but for one, whose id is the array's and so means all tasks."""
    job, task = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{job}_{task}" if task and os.environ.get("SLURM_ARRAY_JOB_ID") == job else job


def requeue() -> str:
    """Put this job back in the queue, and say how that went."""
    job = _this_job_alone()
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"Could not requeue job {job}: {error}. Submit it again."
    return (
        f"Could not requeue job {job}: {done.stderr.strip()}. Submit it again."
        if done.returncode
        else f"Requeued job {job}."
    )
