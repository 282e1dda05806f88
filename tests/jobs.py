"""Running real processes from a test, with a hard timeout, and leaving none behind."""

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

TESTS = Path(__file__).parent
PYTHON = sys.executable


def environment(**more):
    paths = [str(TESTS.parent), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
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
    return job


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def assert_all_end(pids, within=10):
    deadline = time.monotonic() + within
    while alive := [pid for pid in pids if is_alive(pid)]:
        assert time.monotonic() < deadline, f"Still alive after {within} s: {alive}"
        time.sleep(0.1)


def on_ranks(*world_sizes):
    """Makes a test of a function that every rank runs, in a folder that they share. It is given the world size.

    Starting ranks takes seconds, so all such functions of a module share one launch for each world size.
    """

    def decorate(case):
        @pytest.mark.parametrize("world_size", world_sizes)
        def test(world_size, tmp_path_factory):
            for size in world_sizes[: world_sizes.index(world_size) + 1]:  # A case may build on a smaller world's.
                folder, output = _launch(case.__module__, size, tmp_path_factory.getbasetemp())
            for rank in range(world_size):
                report = folder / f"{case.__name__}.{rank}.json"
                assert report.exists(), f"Rank {rank} did not get through this case:\n{output[-6000:]}"
                failure = json.loads(report.read_text())
                assert failure is None, f"On rank {rank}: {failure}"

        test.case, test.world_sizes, test.__doc__ = case, world_sizes, case.__doc__
        return pytest.mark.processes(test)

    return decorate


@functools.cache
def _launch(module, world_size, root):
    folder = root / f"{module}_on_{world_size}"
    folder.mkdir()
    with Job(PYTHON, "-m", "jobs", module, world_size, folder) as job, suppress(subprocess.TimeoutExpired):
        job.process.wait(300)
    return folder, job.output


def _run_cases(module, world_size, folder):
    import torch

    from reference import Net, loader, trainer

    cases = [test.case for test in vars(module).values() if world_size in getattr(test, "world_sizes", ())]
    torch.set_num_threads(1)
    # A rank of its own may have the GPU, and so NCCL.
    first = trainer(strategy="ddp", devices=world_size, accelerator="auto" if world_size == 1 else "cpu")
    first.fit(Net(), loader())  # This starts the other ranks, which run this program from its top.
    for case in cases:
        (folder / case.__name__).mkdir(exist_ok=True)
        os.chdir(folder / case.__name__)
        print(f"--- {case.__name__} on rank {first.global_rank}")
        torch.manual_seed(0)
        failure = None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                warnings.filterwarnings("ignore", "Training has spent|This DataLoader will create|'set_vital'")
                case(world_size)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        (folder / f"{case.__name__}.{first.global_rank}.json").write_text(json.dumps(failure))
        first.strategy.barrier()


if __name__ == "__main__":
    _run_cases(importlib.import_module(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
