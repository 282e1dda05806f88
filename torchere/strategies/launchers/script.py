"""Starting ranks by running the user's script again."""

import atexit
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from torchere.configs import hydra_job
from torchere.distributed import process_group
from torchere.errors import ConfigurationError, Preempted
from torchere.plugins.environments import LocalEnvironment
from torchere.strategies.launchers import hydra_jobs
from torchere.strategies.launchers.base import Launcher, describe_exit, is_interactive, refuse_windows
from torchere.strategies.launchers.exiting import GRACE, POLL, exit_now, started_ranks
from torchere.strategies.launchers.failures import follow_parent

T = TypeVar("T")

# Where the command line makes sense, even if the script changes folder later. Hydra may have done so already.
_STARTED_IN = hydra_job().runtime.cwd if hydra_job() else os.getcwd()

_of_sweep: list["_Supervisor"] = []
"""The supervisor of ranks that serve only one job of a Hydra sweep, until those have ended."""


class ScriptLauncher(Launcher):
    """This process becomes local rank 0, and repeats its own command line for each of the others."""

    def launch(
        self,
        environment: LocalEnvironment,
        work: Callable[[], T],
        report: Callable[[T], Any],
        receive: Callable[[Any], T],
    ) -> T:
        others = range(1, environment.local_world_size())
        if others:
            refuse_windows()
        if others and is_interactive():
            raise ConfigurationError(
                'strategy="ddp" starts its ranks by running your script again, but this is a notebook or a '
                'prompt. Use strategy="ddp_fork".'
            )
        environment.reserve_port()
        children = {}
        # Several nodes cannot safely start anew on their one fixed port, so there every rank runs the whole sweep.
        sweep_job = hydra_jobs.job_of_sweep() if environment.num_nodes() == 1 else None
        for variables in map(environment.variables_for, others):
            rank = int(variables["RANK"])
            command = [sys.executable, *hydra_jobs.arguments_for(rank, only_this_job=sweep_job is not None)]
            children[rank] = subprocess.Popen(
                command, cwd=_STARTED_IN, env=os.environ | variables, stdin=subprocess.DEVNULL
            )
        if not children:
            return work()
        supervisor = _Supervisor(children, sweep_job)
        supervisor.start()
        try:
            return work()
        finally:
            supervisor.has_run = True


def end_earlier_job() -> None:
    """In a Hydra sweep, leave the process group of an earlier job, so that this job starts ranks of its own."""
    if _of_sweep and _of_sweep[0].is_job_over():
        _of_sweep.pop().wait()


def _seconds_to_end() -> float:
    """After a failure the children end by themselves within seconds, but for a frozen one."""
    return 2 * GRACE if process_group.is_abandoned() else float("inf")


class _Supervisor:
    """Ends the whole job when one child fails, and makes this process's exit code speak for all."""

    def __init__(self, children: dict[int, subprocess.Popen[bytes]], sweep_job: int | None) -> None:
        self.has_run = False
        self._children = children
        self._sweep_job = sweep_job
        self._ending = threading.Lock()

    def start(self) -> None:
        atexit.register(self._at_exit)
        started_ranks.update(self._children.values())
        threading.Thread(target=self._watch, name="torchere-supervisor", daemon=True).start()
        if self._sweep_job is not None:
            _of_sweep.append(self)

    def is_job_over(self) -> bool:
        return self._sweep_job not in (None, hydra_jobs.job_of_sweep())

    def wait(self) -> None:
        """Let the children end. A sweep goes on after a failed job, and the failure sets the exit code at its end."""
        process_group.leave()
        deadline = time.monotonic() + _seconds_to_end()
        while self._any_running() and time.monotonic() < deadline:
            time.sleep(POLL / 4)
        self._kill_all(None)

    def _watch(self) -> None:
        while not (failure := self._failure()):
            if self.is_job_over() and not self._any_running():
                return
            time.sleep(POLL)
        time.sleep(GRACE)  # This rank usually notices by itself, and then leaves in good order.
        with self._ending:
            if self.is_job_over():
                self._kill_all(None)
            else:
                self._kill_all(failure)
                exit_now()

    def _at_exit(self) -> None:
        process_group.leave()  # Outside the lock, so that a child's failure still ends this process if it hangs here.
        with self._ending:
            # After an uncaught exception here, the others get just enough time to print theirs.
            deadline = time.monotonic() + (GRACE if hasattr(sys, "last_value") else _seconds_to_end())
            while self._any_running() and time.monotonic() < deadline:
                if self._failure():
                    deadline = min(deadline, time.monotonic() + GRACE)
                time.sleep(POLL / 4)
            if hasattr(sys, "last_value"):
                self._kill_all(None)
            elif (failure := self._failure()) or self._any_running():
                self._kill_all(failure)
                exit_now()

    def _any_running(self) -> bool:
        return any(child.poll() is None for child in self._children.values())

    def _failure(self) -> str | None:
        codes = {rank: code for rank, child in self._children.items() if (code := child.poll()) is not None}
        for rank in sorted(codes, key=codes.__getitem__):  # A killed rank is the cause, if there is one.
            if codes[rank] not in (0, Preempted.EXIT_CODE):
                return describe_exit(rank, codes[rank])
            if not (process_group.has_joined() and (self.has_run or dist.is_initialized())):  # Not an earlier group.
                return f"Rank {rank} ended without calling the Trainer. Every rank must run the same calls."
        return None

    def _kill_all(self, failure: str | None) -> None:
        for child in self._children.values():
            child.kill()
            child.wait()
        if failure:
            print(failure, file=sys.stderr)


follow_parent()  # On import, because the parent may die long before this rank's script reaches the Trainer.
