"""A loader's workers start whatever locks other threads hold, and end only when their rank says so."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from torchere.data import DataFetcher, forking
from torchere.data.variants import with_worker_settings

from reference import Scalar, numbers, trainer

LOCK = threading.Lock()


class Locking(Dataset):
    """Reads under a lock of the whole process, as h5py does."""

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with LOCK:
            time.sleep(self.seconds)
        return torch.tensor(float(index))


def test_a_loading_thread_finishes_its_batch_before_anything_forks():
    seen = []
    for _ in DataFetcher(DataLoader(Locking(0.1)), prefetch_batches=2):
        time.sleep(0.02)  # The thread is now within the next batch.
        seen.append(len(list(DataLoader(Locking(), num_workers=1, timeout=10))))
    assert seen == [4] * 4


@contextmanager
def a_thread_that_holds_numpys_lock(forks):
    """It lets go once this process has forked so many times."""
    lock, is_held, fork = np.random.get_bit_generator().lock, threading.Event(), os.fork
    children, forked = [], threading.Semaphore(0)

    def hold():
        with lock:
            is_held.set()
            for _ in range(forks):
                forked.acquire(timeout=30)

    def counting_fork():
        if not children:
            thread.start()
            is_held.wait()
        if pid := fork():
            children.append(pid)
            forked.release()
        return pid

    thread = threading.Thread(target=hold)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", counting_fork)
        yield children
    thread.join()


def test_a_worker_that_inherits_a_held_lock_is_forked_again(forked_workers):
    with a_thread_that_holds_numpys_lock(forks=1) as children:
        trainer().fit(model := Scalar(), numbers(range(5), num_workers=2, timeout=20))
    assert model.gradients == [*range(5)] and len(children) >= 3 and not multiprocessing.active_children()
    with pytest.raises(ProcessLookupError):
        os.kill(children[0], 0)


def test_one_that_never_starts_is_an_error_with_the_remedy(forked_workers, monkeypatch):
    monkeypatch.setattr(forking, "_PATIENCE", (0.1, 0.1))
    with a_thread_that_holds_numpys_lock(forks=2), pytest.raises(RuntimeError, match=r'never started.*"spawn"'):
        trainer().fit(Scalar(), numbers(range(5), num_workers=1, timeout=20))


def exit_code_of_a_terminated_program(samples):
    with subprocess.Popen(["sleep", "10"]) as program:
        program.terminate()
    return program.returncode


def test_a_program_that_a_worker_starts_can_be_terminated():
    batches = DataLoader([0], num_workers=1, collate_fn=exit_code_of_a_terminated_program)
    assert list(with_worker_settings(batches, 0, None)) == [-signal.SIGTERM]


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.processes) for m in ("spawn", "forkserver"))]
)
def test_a_worker_outlasts_a_schedulers_signals_from_its_first_moment(method):
    source = numbers(range(6), num_workers=1, multiprocessing_context=method, persistent_workers=True)
    batches = iter(with_worker_settings(source, 0, None))
    (worker,) = multiprocessing.active_children()
    for expected in range(6):
        subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}"], check=True)
        assert next(batches).item() == expected
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0
