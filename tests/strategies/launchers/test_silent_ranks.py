"""A rank freezes, or the link between two hosts is cut: every other rank exits in time, and says who fell silent.

Each host is a set of real namespaces. Importing torch takes seconds, so one process on each forks the ranks of all
jobs. They mostly wait, so they run side by side, but for the job whose link is cut.
"""

import quick_start  # noqa: F401

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from torchere.plugins.environments import LocalEnvironment
from torchere.strategies import DDPStrategy

from clusters import two_hosts
from jobs import PYTHON, Job, assert_all_end
from reference import Net, loader, trainer

pytestmark = [pytest.mark.processes, pytest.mark.heavy]

TIMEOUT = 6
LIMIT = TIMEOUT + 10


@dataclass
class Plan:
    hosts: tuple = (0, 0, 1)
    """The host of each rank."""
    frozen: int | None = None
    asleep: int | None = None
    """This rank stays in a hook, where no collective can fail."""
    has_agent: bool = False
    """Another process serves the store. It is a stand-in for torchrun's agent."""
    launcher: str | None = None
    """The one process starts two ranks itself."""


JOBS = {
    "frozen_rank": Plan(frozen=2, asleep=1),
    "frozen_rank_zero": Plan(frozen=0, asleep=1),
    "frozen_rank_zero_under_an_agent": Plan(frozen=0, has_agent=True),
    "stuck_rank": Plan(hosts=(0, 1), asleep=1),
    "frozen_child": Plan(hosts=(0,), frozen=1, launcher="popen"),
    "frozen_forked_rank_zero": Plan(hosts=(1,), frozen=0, launcher="fork"),
    "cut_link": Plan(),
}


def tell(name, value=None):
    Path(f"{name}.partial").write_text(json.dumps(value))
    Path(f"{name}.partial").replace(f"{name}.json")


def told(name):
    return json.loads(Path(f"{name}.json").read_text())


def was_told(*names):
    return all(Path(f"{name}.json").exists() for name in names)


class Stalling(Net):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def on_train_batch_start(self, batch, batch_idx):
        plan, rank = JOBS[self.job], self.global_rank
        if self.global_step == 2:
            tell(f"{self.job}.{rank}.training", {"at": time.monotonic(), "pid": os.getpid()})
            if rank == plan.frozen:
                os.kill(os.getpid(), signal.SIGSTOP)
            if rank == plan.asleep:
                time.sleep(300)
        time.sleep(0.05)  # Leaves the CPU to the other jobs.


class SlowToStart(LocalEnvironment):
    def create_store(self, timeout):
        return super().create_store(timedelta(minutes=2))  # A script's other rank must first import torch.


def train(job):
    launcher = JOBS[job].launcher
    environment = SlowToStart() if launcher else None
    strategy = DDPStrategy(cluster_environment=environment, timeout=timedelta(seconds=TIMEOUT), launcher=launcher)
    trainer(strategy=strategy, devices=2 if launcher else "auto", max_epochs=-1).fit(Stalling(job), loader())


def become_rank(job, rank, port):
    plan = JOBS[job]
    output = os.open(f"{job}.{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.orig_argv = [PYTHON, __file__, "child", job]  # What the script launcher runs.
    if not plan.launcher:
        variables = {"RANK": rank, "LOCAL_RANK": plan.hosts[:rank].count(plan.hosts[rank])}
        variables |= {"WORLD_SIZE": len(plan.hosts), "MASTER_ADDR": "node0", "MASTER_PORT": port}
        variables["TORCHELASTIC_USE_AGENT_STORE"] = plan.has_agent
        os.environ.update({name: str(value) for name, value in variables.items()})
    train(job)
    sys.exit()


def run_host(host):
    """Forks with ``os.fork``, so that a rank ends as a program does, with its exit handlers."""
    torch.set_num_threads(1)
    trainer().fit(Net(), loader())  # The first run imports more of torch, which the ranks then need not.
    tell(f"host_{host}.ready")
    waiting, ranks = dict(zip(JOBS, count(20000))), {}
    while True:
        for job in [job for job in waiting if was_told(f"{job}.start")]:
            plan, port = JOBS[job], waiting.pop(job)
            if plan.has_agent and host == 0 and os.fork() == 0:
                _store = dist.TCPStore("node0", port, is_master=True)
                signal.pause()
            for rank in (rank for rank, at in enumerate(plan.hosts) if at == host):
                ranks[os.fork() or become_rank(job, rank, port)] = f"{job}.{rank}"
        for pid, name in list(ranks.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                tell(f"{name}.ended", {"at": time.monotonic(), "code": os.waitstatus_to_exitcode(status)})
                del ranks[pid]
        time.sleep(0.05)


def survivors(job):
    """The processes that must end: under a launcher of torchere's, the one that the user started."""
    plan = JOBS[job]
    return [0] if plan.launcher else [rank for rank in range(len(plan.hosts)) if rank != plan.frozen]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silent_ranks")
    with pytest.MonkeyPatch.context() as monkeypatch, two_hosts() as hosts:
        monkeypatch.chdir(folder)
        with Job(*hosts[0](PYTHON, __file__, "host", 0)) as first, Job(*hosts[1](PYTHON, __file__, "host", 1)):

            def start(job):
                tell(f"{job}.start")
                first.wait_until(lambda: was_told(f"{job}.0.training", f"{job}.1.training") or has_ended(job))

            def has_ended(job):
                return was_told(*(f"{job}.{rank}.ended" for rank in survivors(job)))

            def wait_for(*jobs):
                deadline = time.monotonic() + LIMIT + 1
                first.wait_until(lambda: all(map(has_ended, jobs)) or time.monotonic() > deadline)

            first.wait_until(lambda: was_told("host_0.ready", "host_1.ready"))
            stalling = sorted(set(JOBS) - {"cut_link"}, key=lambda job: (JOBS[job].launcher != "popen", job))
            for job in stalling:
                start(job)
            wait_for(*stalling)
            start("cut_link")
            hosts[0].configure("link set link0 down")
            tell("cut_link.cut", {"at": time.monotonic()})
            wait_for("cut_link")
            monkeypatch.undo()
            yield folder


@pytest.fixture
def outputs(folder, monkeypatch):
    """``outputs(job, event)`` checks that the processes failed in time after that event, and returns their logs."""
    monkeypatch.chdir(folder)

    def check(job, event):
        logs = {rank: Path(f"{job}.{rank}.log").read_text() for rank in survivors(job)}
        for rank, log in logs.items():
            assert was_told(f"{job}.{event}", f"{job}.{rank}.ended"), f"Rank {rank}:\n{log}"
            ended = told(f"{job}.{rank}.ended")
            assert ended["code"] == 1, log
            assert TIMEOUT / 2 < ended["at"] - told(f"{job}.{event}")["at"] < LIMIT, log
        return logs

    return check


@pytest.mark.parametrize("job", ["frozen_rank", "frozen_rank_zero", "frozen_rank_zero_under_an_agent"])
def test_every_other_rank_names_a_frozen_one(outputs, job):
    frozen = JOBS[job].frozen
    for log in outputs(job, f"{frozen}.training").values():
        assert log.count("fell silent") == log.count(f"Rank {frozen} fell silent") == 1, log
        assert "Traceback" not in log


def test_each_side_of_a_cut_link_names_a_rank_on_the_other(outputs):
    logs = outputs("cut_link", "cut")
    assert all("Rank 2 fell silent" in logs[rank] and "'node1'" in logs[rank] for rank in (0, 1)), logs
    assert "Rank 0 fell silent" in logs[2], logs[2]


def test_a_rank_that_is_alive_but_never_comes_is_named_too(outputs):
    for log in outputs("stuck_rank", "1.training").values():
        assert "Rank 1 did not come to 'averaging gradients'" in log and "fell silent" not in log, log


@pytest.mark.parametrize("job", ["frozen_child", "frozen_forked_rank_zero"])
def test_a_frozen_rank_that_torchere_started_is_killed(outputs, job):
    event = f"{JOBS[job].frozen}.training"
    assert f"Rank {JOBS[job].frozen} fell silent" in outputs(job, event)[0]
    assert_all_end([told(f"{job}.{event}")["pid"]])


if __name__ == "__main__":
    if sys.argv[1] == "host":
        run_host(int(sys.argv[2]))
    else:
        train(sys.argv[2])
