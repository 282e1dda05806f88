"""Gloo connects two hosts whose own names resolve to loopback. Each host is a set of real namespaces.

Importing torch takes seconds, so one process on each host forks the ranks of one job after another.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from torchere.distributed import gloo_interface
from torchere.plugins.environments.torchelastic import without_stale_keys
from torchere.strategies import DDPStrategy, FSDPStrategy

from clusters import torchrun, two_hosts
from jobs import PYTHON, Job
from programs import command
from reference import Net, loader, trainer

pytestmark = [pytest.mark.processes, pytest.mark.heavy]

VARIABLE = "GLOO_SOCKET_IFNAME"
TIMEOUT = timedelta(seconds=30)
LINKED = [["192.0.2.1"], ["192.0.2.2"]]
LOOPBACK = [["127.0.0.1"], ["127.0.0.1"]]


class Listening(Net):
    def prepare_data(self):
        """Having this hook makes the group without a timeout."""

    def on_train_end(self):
        """Notes the addresses on which this rank listens. Those that are not gloo's are the store's."""
        rows = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout.splitlines()
        sockets = [row.split()[3].rpartition(":") for row in rows if f"pid={os.getpid()}," in row]
        addresses = {address for address, _, port in sockets if port != os.environ["MASTER_PORT"]}
        self.seen = {"addresses": sorted(addresses), "variable": os.environ.get(VARIABLE)}


def fit(strategy=None):
    trainer(strategy=strategy or DDPStrategy(timeout=TIMEOUT)).fit(model := Listening(), loader())
    return model.seen


def sharded(rank):
    """Makes all four groups: the default one, the host group, the patient one and the mesh's."""
    return fit(FSDPStrategy(timeout=TIMEOUT))


def one_host(rank):
    return fit()


def chosen_on_one_host(rank):
    os.environ.update({VARIABLE: "link1"} if rank == 1 else {})
    return fit()


def own_group(rank):
    """The program's group is a stand-in for NCCL: it connects the hosts, and tells torchere's groups nothing."""
    with patch.dict(os.environ, {VARIABLE: f"link{rank}"}):
        dist.init_process_group("gloo", f"tcp://node0:{os.environ['MASTER_PORT']}", TIMEOUT, 2, rank)
    del os.environ["MASTER_ADDR"]
    return fit()


def own_group_in_a_file(rank):
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", TIMEOUT, 2, rank)
    del os.environ["MASTER_ADDR"]
    return fit()


def own_group_after_a_restart(rank):
    """The store still holds what the ranks of an earlier start agreed on, which no longer is true."""
    store = dist.TCPStore("node0", int(os.environ["MASTER_PORT"]), 2, rank == 0, TIMEOUT)
    with patch.dict(os.environ, {VARIABLE: f"link{rank}"}):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
    shared = dist.distributed_c10d._get_default_store()
    for earlier in (shared, without_stale_keys(shared, rank, 2, TIMEOUT)):
        gloo_interface.choose(earlier, "localhost", 2, TIMEOUT)
    time.sleep(rank / 2)  # Rank 0 looks before rank 1 has written anew.
    return fit()


def chosen_wrongly(rank):
    os.environ.update({VARIABLE: "absent"} if rank == 1 else {})
    return fit(DDPStrategy(timeout=timedelta(seconds=3)))


JOBS = {  # With the host of each rank.
    sharded: (0, 0, 1),
    one_host: (0, 0),
    chosen_on_one_host: (0, 1),
    own_group: (0, 1),
    own_group_in_a_file: (0, 0),
    own_group_after_a_restart: (0, 1),
    chosen_wrongly: (0, 1),
}


def run_rank(job, rank, port):
    hosts = JOBS[job]
    variables = {"RANK": rank, "LOCAL_RANK": hosts[:rank].count(hosts[rank]), "WORLD_SIZE": len(hosts)}
    variables |= {"MASTER_ADDR": "node0", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        seen = job(rank)
    except Exception as error:
        traceback.print_exc()
        seen = {"error": str(error), "variable": os.environ.get(VARIABLE)}
    Path(f"{job.__name__}.{rank}.json").write_text(json.dumps(seen))


def run_host(host):
    torch.set_num_threads(1)
    trainer().fit(Net(), loader())  # The first run imports more of torch, which the ranks then need not.
    fork = multiprocessing.get_context("fork")
    for port, (job, hosts) in enumerate(JOBS.items(), 20000):
        ranks = [fork.Process(target=run_rank, args=(job, rank, port)) for rank, at in enumerate(hosts) if at == host]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """``results(job, key)`` is what each rank of that job reported under that key."""
    folder = tmp_path_factory.mktemp("two_hosts")
    with pytest.MonkeyPatch.context() as monkeypatch, two_hosts() as hosts:
        monkeypatch.chdir(folder)
        with Job(*hosts[0](PYTHON, __file__, 0)) as first, Job(*hosts[1](PYTHON, __file__, 1)) as second:
            assert (first.wait(), second.wait()) == (0, 0), first.output + second.output

    def read(job, key):
        reports = [json.loads((folder / f"{job.__name__}.{rank}.json").read_text()) for rank in range(len(JOBS[job]))]
        assert all(key in report for report in reports), f"{reports}\n{first.output}\n{second.output}"
        return [report[key] for report in reports]

    return read


def test_every_group_uses_the_interface_between_the_hosts(results):
    assert results(sharded, "addresses") == [LINKED[0], *LINKED]


def test_the_variable_is_left_unset(results):
    assert results(sharded, "variable") == [None] * 3


def test_a_job_on_one_host_stays_on_loopback(results):
    assert results(one_host, "addresses") == LOOPBACK


def test_a_rank_on_which_the_user_has_chosen_still_tells_rank_zero_its_address(results):
    assert results(chosen_on_one_host, "addresses") == LINKED
    assert results(chosen_on_one_host, "variable") == [None, "link1"]


def test_beside_a_group_that_the_program_made_its_store_tells_where_rank_zero_is(results):
    assert results(own_group, "addresses") == LINKED


def test_what_an_earlier_start_left_in_that_store_is_ignored(results):
    assert results(own_group_after_a_restart, "addresses") == LINKED


def test_without_a_main_address_gloo_chooses(results):
    assert results(own_group_in_a_file, "addresses") == [["127.0.1.1"]] * 2


def test_a_failure_to_connect_names_the_variable_and_the_choice(results):
    ours, users = results(chosen_wrongly, "error")
    assert f"{VARIABLE} is not set, so torchere chose 'link0'" in ours and f"{VARIABLE} is set to 'absent'" in users
    assert results(chosen_wrongly, "variable") == [None, "absent"]


def test_torchrun_restarts_a_job_on_two_hosts_of_which_only_one_counts_the_restart():
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=node0:20000", "--nnodes=2", "--max-restarts=1")
    agent = (*torchrun(*rendezvous), *command("die_once"))
    with two_hosts() as hosts, Job(*hosts[0](*agent)) as first, Job(*hosts[1](*agent)) as second:
        try:
            assert (first.wait(90), second.wait(30)) == (0, 0), first.output + second.output
        finally:  # An agent ends its workers, which are in sessions of their own, only if it is asked politely.
            for job in (first, second):
                job.process.terminate()
                job.wait(40)
    assert sorted(path.read_text() for path in Path().glob("restarts_*")) == ["0", "1"]


if __name__ == "__main__":
    run_host(int(sys.argv[1]))
