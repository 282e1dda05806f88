"""Real jobs that are told to end, or lose a rank, and still finish on the bits of an unbroken run."""

import functools
import os
import shlex
import signal
from pathlib import Path

import pytest
import torch

from clusters import torchrun
from jobs import Job, assert_all_end, run
from programs import command, pids

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def assert_unbroken_bits(tmp_path_factory):
    @functools.cache
    def unbroken(devices):
        folder = tmp_path_factory.mktemp("unbroken")
        run(*command("resumable", devices=devices, workers=1), cwd=folder)
        return torch.load(folder / "final.pt")

    def check(devices, *resumed_at):
        assert Path("began_0").read_text().split() == ["0", *map(str, resumed_at)]
        torch.testing.assert_close(torch.load("final.pt"), unbroken(devices), rtol=0, atol=0)

    return check


@pytest.mark.parametrize(
    ("strategy", "devices", "target"),
    [("single_device", 1, "all"), ("ddp", 2, "all"), ("ddp", 2, "rank_1"), ("ddp_fork", 2, "parent")],
)
def test_sigterm_saves_and_exits_with_143(strategy, devices, target, assert_unbroken_bits):
    program = command("resumable", how="wait", strategy=strategy, devices=devices, workers=1)
    with Job(*program) as job:
        job.wait_until(Path("interrupted").exists)
        send = os.killpg if target == "all" else os.kill
        send(pids().get(target, job.process.pid), signal.SIGTERM)
        Path("signalled").touch()
        assert job.wait(20) == 143, job.output
        assert_all_end(pids().values())
    assert job.output.count("Told to end") == 1 and "Traceback" not in job.output, job.output
    (saved,) = Path().rglob("interrupted.ckpt")
    step = torch.load(saved)["global_step"]
    assert step == 5 or target == "parent"  # Which needs a moment to pass the signal on.
    assert f"Resuming from {saved.absolute()}" in run(*program).output
    assert_unbroken_bits(devices, step)


def test_resuming_twice_in_fresh_processes(assert_unbroken_bits):
    for max_steps in (4, 6, -1):  # In the middle of an epoch, and on its last batch.
        run(*command("resumable", every=2, workers=1, max_steps=max_steps))
    assert_unbroken_bits(1, 4, 6)


@pytest.mark.heavy
def test_torchrun_restarts_after_a_killed_rank(assert_unbroken_bits):
    run(*torchrun("--nproc-per-node=2", "--max-restarts=1"), *command("resumable", how="die", every=2, workers=1))
    assert_unbroken_bits(2, 4)


@pytest.mark.heavy
def test_slurm_requeues_on_sigusr1(slurm, assert_unbroken_bits):
    script = "srun " + shlex.join(command("resumable", how="wait", workers=1))
    options = ("--wait", "--parsable", "--requeue", "--nodes=2", "--ntasks=2", "--output=log", "--open-mode=append")
    with Job(*slurm("sbatch", *options, "--wrap", script)) as job:
        job.wait_until(Path("interrupted").exists)
        number = slurm.ask("squeue", "--noheader", "--format=%i")
        slurm.ask("scancel", "--signal=USR1", number)
        Path("signalled").touch()
        assert job.wait() == 0, Path("log").read_text()
    assert "Restarts=1" in slurm.ask("scontrol", "show", "job", number), Path("log").read_text()
    (saved,) = Path().rglob("interrupted.ckpt")
    assert_unbroken_bits(2, torch.load(saved)["global_step"])
