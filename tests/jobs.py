"""Running real processes from a test, with a hard timeout, and leaving none behind."""

import quick_start  # noqa: F401

import atexit
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from gpu_probes import no_races
from simulated_gpu import RACE_PREFIX

TESTS = Path(__file__).parent
FOLDERS = sorted({str(path.parent) for path in TESTS.rglob("test_*.py") if not (path.parent / "__init__.py").exists()})
"""On the Python path, so that ranks, and other tests, can import a test file by its bare name."""
PYTHON = sys.executable


def environment(**more):
    paths = [str(TESTS.parent), *FOLDERS, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"} | more


class Job:
    """A command in a process group of its own. Its output goes to a file, so no pipe keeps anything waiting."""

    def __init__(self, *command, cwd=None, stdin=subprocess.DEVNULL, **variables):
        self._log = tempfile.TemporaryFile("a+", encoding="utf-8")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            env=environment(**variables),
            stdin=stdin,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._final_output = self.output
        self._log.close()

    @property
    def output(self):
        if self._log.closed:
            return self._final_output
        return os.pread(self._log.fileno(), 2**24, 0).decode()

    def wait(self, timeout=180):
        try:
            self.code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"Still running after {timeout} s:\n{self.output}")
        return self.code

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None or condition(), f"It ended too soon:\n{self.output}"
            assert time.monotonic() < deadline, f"Not there after {timeout} s:\n{self.output}"
            time.sleep(0.02)


def run(*command, timeout=180, succeeds=True, **options):
    with Job(*command, **options) as job:
        job.wait(timeout)
    assert succeeds is None or (job.code == 0) == succeeds, f"Exit code {job.code}:\n{job.output}"
    assert RACE_PREFIX not in job.output, job.output
    return job


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def assert_all_end(pids, within=10):
    deadline = time.monotonic() + within
    while alive := [pid for pid in pids if is_alive(pid)]:
        assert time.monotonic() < deadline, f"Still alive after {within} s: {alive}"
        time.sleep(0.1)


def on_ranks(*world_sizes, accelerator="cpu", each=None):
    """Makes a test of a function that every rank runs, in a folder that they share. It is given the world size.

    With ``each`` it makes a test for each of those values, which the function is given too. With ``accelerator="cuda"``
    every rank has a GPU of its own, and NCCL.

    Starting ranks takes seconds, so all such functions of a module share one launch for each world size.
    """

    def decorate(case):
        def test(world_size, value, tmp_path_factory):
            if accelerator == "cuda" and torch.cuda.device_count() < world_size:
                pytest.skip(f"needs {world_size} GPUs")
            launch = functools.partial(_launch, case.__module__, accelerator, tmp_path_factory.getbasetemp())
            for smaller in world_sizes[: world_sizes.index(world_size)]:  # A case may build on a smaller world's.
                _wait_for(launch(smaller)[1], lambda: False)
            folder, job = launch(world_size)
            for rank in range(world_size):
                report = folder / f"{_name(case, value)}.{rank}.json"
                _wait_for(job, report.exists)
                assert report.exists(), f"Rank {rank} did not get through this case:\n{job.output[-6000:]}"
                outcome = json.loads(report.read_text())
                if "skipped" in outcome:
                    pytest.skip(outcome["skipped"])
                assert "failed" not in outcome, f"On rank {rank}: {outcome['failed']}"

        test.__doc__, test.launches = case.__doc__, [(accelerator, size) for size in world_sizes]
        test.cases = {_name(case, value): (case, () if each is None else (value,)) for value in each or [None]}
        pairs = [(size, value) for size in world_sizes for value in each or [None]]
        ids = [f"{size}" if value is None else f"{size}-{value}" for size, value in pairs]
        return pytest.mark.processes(pytest.mark.parametrize(("world_size", "value"), pairs, ids=ids)(test))

    return decorate


def _name(case, value):
    return case.__name__ if value is None else f"{case.__name__}-{value}"


@functools.cache
def _launch(module, accelerator, root, world_size):
    """The job goes on in the background, so that each result can be shown as it comes."""
    folder = root / f"{module}_on_{world_size}_{accelerator}"
    folder.mkdir()
    job = Job(PYTHON, "-m", "jobs", module, accelerator, world_size, folder)
    atexit.register(job.__exit__)
    return folder, job


def _wait_for(job, condition, timeout=300):
    """Until the condition holds or the job has ended. A job that takes too long is ended."""
    deadline = time.monotonic() + timeout
    while not condition() and job.process.poll() is None:
        if time.monotonic() > deadline:
            os.killpg(job.process.pid, signal.SIGKILL)
            job.process.wait()
        time.sleep(0.02)


def _outcome_of(case, *arguments):
    try:
        with warnings.catch_warnings(), no_races():
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", "Training has spent|This DataLoader will create|'set_vital'")
            case(*arguments)
    except pytest.skip.Exception as reason:
        return {"skipped": str(reason)}
    except (Exception, pytest.fail.Exception):
        return {"failed": traceback.format_exc()}
    return {}


def _run_cases(module, accelerator, world_size, folder):
    from reference import Net, loader, trainer

    tests = [test for test in vars(module).values() if (accelerator, world_size) in getattr(test, "launches", ())]
    torch.set_num_threads(1)
    first = trainer(strategy="ddp", devices=world_size, accelerator=accelerator)
    first.fit(Net(), loader())  # This starts the other ranks, which run this program from its top.
    for name, (case, arguments) in (item for test in tests for item in test.cases.items()):
        (folder / name).mkdir(exist_ok=True)
        os.chdir(folder / name)
        print(f"--- {name} on rank {first.global_rank}")
        torch.manual_seed(0)
        report = folder / f"{name}.{first.global_rank}.partial"
        report.write_text(json.dumps(_outcome_of(case, world_size, *arguments)))
        report.replace(report.with_suffix(".json"))
        first.strategy.barrier()


if __name__ == "__main__":
    _run_cases(importlib.import_module(sys.argv[1]), sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
