"""A scheduler signals every process of a job, a fork server too. It is Python 3.14's way to start workers.

Run as a program, this file is that job.
"""

import quick_start  # noqa: F401

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import torchere as pl

from jobs import PYTHON, Job, assert_all_end
from programs import leave_pid, pids
from reference import Net, assert_same_weights, loader, plain_loop, trainer

pytestmark = pytest.mark.processes

SAMPLES = 64


class WaitsForSignal(pl.Callback):
    """At the start of an update that needs more batches than the worker has loaded ahead."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 0:
            leave_pid(f"rank_{trainer.global_rank}")
            while not Path("signalled").exists():
                time.sleep(0.02)
            time.sleep(1)  # A worker looks for its parent twice a second.


def note_worker(worker):
    leave_pid("worker")
    Path("server.pid").write_text(str(os.getppid()))


def start_method_is_forkserver():
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["quick_start", "programs"])
    torch.manual_seed(0)


def with_worker():
    start_method_is_forkserver()
    run = trainer(accumulate_grad_batches=8, callbacks=WaitsForSignal())
    run.fit(Net(), loader(4, SAMPLES, num_workers=1, worker_init_fn=note_worker))


def with_ranks():
    start_method_is_forkserver()
    strategy = pl.strategies.DDPStrategy(launcher="forkserver")
    trainer(strategy=strategy, devices=2, accumulate_grad_batches=4, callbacks=WaitsForSignal()).fit(
        Net(), loader(4, SAMPLES)
    )


@pytest.mark.parametrize(("program", "waiting"), [("with_worker", ["rank_0"]), ("with_ranks", ["rank_0", "rank_1"])])
def test_the_update_is_finished_and_saved(program, waiting):
    with Job(PYTHON, __file__, program) as job:
        job.wait_until(lambda: all(Path(f"{name}.pid").exists() for name in waiting))
        os.killpg(job.process.pid, signal.SIGTERM)
        Path("signalled").touch()
        assert job.wait() == 143 and "Traceback" not in job.output, job.output
        assert_all_end(pids().values())
    (saved,) = Path().rglob("interrupted.ckpt")
    expected = plain_loop([next(iter(loader(32, SAMPLES)))])
    (model := Net()).load_state_dict(torch.load(saved)["state_dict"])
    assert_same_weights(model.net, expected, 1e-5)


def test_the_worker_and_its_server_end_with_a_killed_rank():
    with Job(PYTHON, __file__, "with_worker") as job:
        job.wait_until(Path("rank_0.pid").exists)
        job.process.kill()
        assert pids().keys() == {"rank_0", "worker", "server"}
        assert_all_end(pids().values())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
