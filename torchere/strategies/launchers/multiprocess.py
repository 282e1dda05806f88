"""Starting ranks with multiprocessing, and bringing their result or their failure back."""

import os
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from torchere.configs import hydra_job
from torchere.data.forking import CheckedProcess
from torchere.devices import is_started
from torchere.distributed import process_group
from torchere.errors import ConfigurationError, Preempted, RankError
from torchere.matmul_precision import matmul_settings, set_matmul_settings
from torchere.plugins.environments import LocalEnvironment
from torchere.plugins.environments.slurm import can_requeue
from torchere.seed import host_random_state, set_host_random_state
from torchere.strategies.launchers import hydra_jobs
from torchere.strategies.launchers.base import Launcher, is_interactive, refuse_windows
from torchere.strategies.launchers.exiting import POLL, exit_now
from torchere.strategies.launchers.failures import follow_parent
from torchere.strategies.launchers.reports import first_failure, write_failure

T = TypeVar("T")


class MultiprocessingLauncher(Launcher):
    """Starts a new process for every local rank with one of multiprocessing's start methods, and waits."""

    def __init__(self, method: str = "spawn") -> None:
        self.method = method

    def launch(
        self,
        environment: LocalEnvironment,
        work: Callable[[], T],
        report: Callable[[T], Any],
        receive: Callable[[Any], T],
    ) -> T:
        self._check()
        with tempfile.TemporaryDirectory(prefix="torchere-") as name:
            folder = Path(name)
            environment.reserve_port()
            listener, environment.listener = environment.listener, None
            processes = {}
            try:
                job = self._pack((environment, work, report, _process_settings()), folder)
                for local_rank in range(environment.local_world_size()):
                    variables = environment.variables_for(local_rank)
                    process = CheckedProcess(self.method, target=_run_rank, args=(job, variables, listener, folder))
                    process.start()
                    processes[int(variables["RANK"])] = process
                with _passing_on_signals(processes.values()):
                    _wait(processes, folder)
            finally:
                for process in processes.values():
                    process.kill()
                    process.join()
                if listener:
                    listener.close()
            with (folder / "result").open("rb") as file:
                reported, random_state = pickle.load(file)
        set_host_random_state(random_state)  # As if this process had done the work: the next run draws anew.
        return receive(reported)

    def _check(self) -> None:
        refuse_windows()
        if self.method != "fork" and is_interactive():
            raise ConfigurationError(
                f"Ranks started with {self.method!r} cannot import what a notebook or a prompt defines. "
                'Use strategy="ddp_fork".'
            )
        if self.method == "fork" and is_started():
            raise ConfigurationError(
                "This process has used the GPU, so forked ranks could not. Restart it and keep everything on the CPU "
                'until the Trainer runs, or run a script with strategy="ddp".'
            )

    def _pack(self, job: tuple[Any, ...], folder: Path) -> Any:
        if self.method == "fork":
            return job
        # Plain pickle: multiprocessing's own would put all ranks' weights in the same shared memory.
        try:
            with (folder / "job").open("wb") as file:
                pickle.dump(job, file)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise ConfigurationError(
                f"Ranks started with {self.method!r} get a pickled copy of the model, data and callbacks, and "
                f'that failed: {error}. Define it at the top level of a module, or use strategy="ddp".'
            ) from error
        return folder / "job"


def _process_settings() -> dict[str, Any]:
    """What a script may have set before it called the Trainer, and a spawned process would not know."""
    return {
        "random": host_random_state(),
        "dtype": torch.get_default_dtype(),
        "matmul": matmul_settings(),
        "seed": torch.initial_seed(),
        "hydra": hydra_job(),
    }


def _run_rank(job: Any, variables: dict[str, str], listener: socket.socket | None, folder: Path) -> None:
    os.environ.update(variables)
    follow_parent()
    try:
        is_spawned = isinstance(job, Path)
        environment, work, report, settings = pickle.loads(job.read_bytes()) if is_spawned else job
        if is_spawned:
            torch.manual_seed(settings["seed"])  # For the devices, whose generators the parent has not made.
            hydra_jobs.enter(settings["hydra"])
        else:
            torch.set_num_threads(1)  # OpenMP's threads did not survive the fork, and waiting for them hangs.
        environment.listener = listener
        set_host_random_state(settings["random"])
        torch.set_default_dtype(settings["dtype"])
        set_matmul_settings(settings["matmul"])
        result = work()
        if environment.local_rank() == 0:
            with (folder / "result").open("wb") as file:
                pickle.dump((report(result), host_random_state()), file)
        process_group.leave()
    except Preempted:
        exit_now(Preempted.EXIT_CODE)
    except BaseException as error:
        write_failure(folder, int(variables["RANK"]), error)
        exit_now()


@contextmanager
def _passing_on_signals(processes: Collection[Any]) -> Iterator[None]:
    """A scheduler may signal only the parent, but it is the ranks that have work to save."""

    def pass_on(number: int, frame: Any) -> None:
        for process in processes:
            if process.exitcode is None:
                os.kill(process.pid, number)

    signals = [signal.SIGTERM, *([signal.SIGUSR1] if can_requeue() else [])]
    can_listen = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, pass_on) for number in signals if can_listen}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _wait(processes: dict[int, Any], folder: Path) -> None:
    """Wait until all have ended well, or raise what the first to fail raised."""
    running = dict(processes)
    while running:
        # With a timeout, because a killed rank's loader workers keep its sentinel open.
        wait([process.sentinel for process in running.values()], POLL)
        codes = {rank: process.exitcode for rank, process in running.items() if process.exitcode is not None}
        if set(codes.values()) - {0, Preempted.EXIT_CODE}:
            time.sleep(POLL)  # Let the cause report too, if this was only a consequence.
            raise first_failure(folder, {rank: process.exitcode for rank, process in processes.items()})
        running = {rank: process for rank, process in running.items() if rank not in codes}
    if any(process.exitcode for process in processes.values()):
        raise Preempted
    if not (folder / "result").exists():
        raise RankError("Rank 0 exited before the run was over.")
