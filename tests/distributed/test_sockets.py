"""What a job of 16 real ranks holds open, beside what torch.distributed does."""

import quick_start  # noqa: F401

import json
import multiprocessing
import os
import resource
import socket
import stat
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from torchere.distributed import process_group
from torchere.plugins.environments import ProcessGroupEnvironment
from torchere.strategies.launchers import ending_together

from clusters import free_port
from jobs import PYTHON, run

pytestmark = [pytest.mark.processes, pytest.mark.skipif(sys.platform != "linux", reason="gloo connects all elsewhere")]

WORLD_SIZE = 16
TIMEOUT = timedelta(seconds=120)


def connections():
    found = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    found += bool(copy.getpeername())
    return found


def run_rank(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", TIMEOUT, WORLD_SIZE, rank)
    dist.barrier()
    of_torch = connections()
    resource.setrlimit(resource.RLIMIT_NOFILE, (40, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    process_group.join(ProcessGroupEnvironment(), "gloo", TIMEOUT)
    dist.barrier()
    joined = connections()
    with ending_together():
        assert process_group.meet("a sum", [rank]) == [sum(range(WORLD_SIZE))]
        assert process_group.gather_objects(rank, "gathering") == [*range(WORLD_SIZE)]
        assert process_group.gather_on_rank_zero(rank) == (None if rank else [*range(WORLD_SIZE)])
        assert [process_group.broadcast_object(rank, src) for src in (0, 5, 15)] == [0, 5, 15]
        used = connections()
    report = {"added": joined - of_torch, "later": used - joined, "variable": os.environ.get("TORCH_GLOO_LAZY_INIT")}
    Path(f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()


@pytest.mark.heavy
def test_only_rank_zero_connects_to_all_and_nothing_connects_later():
    """Rank 0 also needs more open files than it is allowed at first."""
    run(PYTHON, __file__)
    reports = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(WORLD_SIZE)]
    assert reports[0]["added"] == WORLD_SIZE - 1
    # Seven are 1, 2, 4 and 8 places away, three are neighbours in the tree, and one is rank 0.
    assert all(report["added"] <= 11 for report in reports[1:]), reports
    assert all(report["later"] == 0 and report["variable"] is None for report in reports), reports


if __name__ == "__main__":
    torch.set_num_threads(1)
    port = free_port()
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(n, port)) for n in range(WORLD_SIZE)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
