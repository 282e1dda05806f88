"""Reading a job's shape from its launcher's variables. Here they are set by hand; test_clusters.py has real ones."""

import os

import pytest
import torch

import torchere as pl
from torchere.plugins.environments import SLURMEnvironment, detect_environment

from reference import trainer

ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 3}
SRUN = ALLOCATION | {
    "SLURM_STEP_ID": 0,
    "SLURM_PROCID": 1,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 0,
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
    "SLURM_STEP_NODELIST": "n[1-2]",
}
TORCHRUN = {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
MPIRUN = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items()}


@pytest.fixture
def started_with(monkeypatch):
    def set_variables(variables):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "MASTER", "OMPI"))}
        monkeypatch.setattr(os, "environ", kept | {name: str(value) for name, value in variables.items()})

    return set_variables


@pytest.mark.parametrize(
    ("variables", "environment", "place"),
    [
        (ALLOCATION, "LocalEnvironment", (0, 0, 0, 1, 1)),
        (ALLOCATION | {"SLURM_PROCID": 0}, "LocalEnvironment", (0, 0, 0, 1, 1)),
        (SRUN | {"SLURM_PROCID": 0, "SLURM_STEP_ID": 4294967290}, "LocalEnvironment", (0, 0, 0, 1, 1)),
        (SRUN | {"SLURM_PROCID": 0, "SLURM_PTY_PORT": 1}, "LocalEnvironment", (0, 0, 0, 1, 1)),
        (SRUN, "SLURMEnvironment", (1, 1, 0, 3, 2)),
        (SRUN | {"SLURM_NTASKS": 7, "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}, "SLURMEnvironment", (1, 1, 0, 7, 4)),
        (SRUN | TORCHRUN, "TorchElasticEnvironment", (5, 1, 1, 8, 2)),
        (SRUN | MPIRUN, "MPIEnvironment", (3, 1, 1, 4, 2)),
    ],
)
def test_the_world_comes_from_the_launcher(started_with, variables, environment, place):
    started_with(variables)
    run = trainer()
    assert type(detect_environment()).__name__ == environment
    assert (run.global_rank, run.local_rank, run.node_rank, run.world_size, run.num_nodes) == place


def test_a_shell_in_an_allocation_starts_its_own_ranks(started_with):
    started_with(ALLOCATION)
    strategy = trainer(devices=2).strategy
    assert strategy.world_size == 2 and not strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        (SRUN, {"devices": 4}, "asks for 4 devices.*started 2 processes"),
        (SRUN, {"num_nodes": 3}, "num_nodes=3.*uses 2"),
        (TORCHRUN, {"devices": 1}, "asks for 1 devices.*started 4 processes"),
        ({}, {"num_nodes": 2}, "no launcher started this process.*MASTER_ADDR, MASTER_PORT, NODE_RANK"),
    ],
)
def test_a_contradiction_fails_before_rendezvous_with_both_numbers(started_with, variables, arguments, message):
    started_with(variables)
    with pytest.raises(pl.ConfigurationError, match=message):
        trainer(**arguments)


def test_each_task_may_see_one_gpu(started_with, monkeypatch):
    """The count of GPUs is a stand-in."""
    started_with(SRUN)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for devices in ("auto", 1, 2):
        run = trainer(accelerator="cuda", devices=devices)
        assert (run.local_rank, run.world_size, run.strategy.root_device) == (1, 3, torch.device("cuda:0"))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("alpha,beta", "alpha"), ("a-b-c[008-010]", "a-b-c008"), ("x,y[001,003]", "x"), ("r[1-2]n[03-04]", "r1n03")],
)
def test_rank_zero_is_on_the_first_node_unless_master_addr_says_otherwise(started_with, nodes, first):
    started_with(SRUN | {"SLURM_STEP_NODELIST": nodes})
    assert SLURMEnvironment().main_address == first
    started_with(SRUN | {"SLURM_STEP_NODELIST": nodes, "MASTER_ADDR": "127.0.0.1"})
    assert SLURMEnvironment().main_address == "127.0.0.1"


def test_jobs_and_steps_meet_on_ports_of_their_own(started_with):
    ports = []
    for changes in ({}, {"SLURM_PROCID": 2}, {"SLURM_JOB_ID": 8}, {"SLURM_STEP_ID": 1}):
        started_with(SRUN | changes)
        ports.append(SLURMEnvironment().main_port)
    assert ports[0] == ports[1] and len(set(ports)) == 3


def test_mpirun_over_several_nodes_asks_for_master_addr(started_with):
    started_with(MPIRUN)
    with pytest.raises(pl.ConfigurationError, match="-x MASTER_ADDR"):
        _ = detect_environment().main_address


def test_an_environment_can_be_passed_as_a_plugin():
    class Mine(pl.plugins.ClusterEnvironment):
        main_address, main_port = "127.0.0.1", 1

        def world_size(self):
            return 6

        def global_rank(self):
            return 4

        def local_rank(self):
            return 0

        def node_rank(self):
            return 4

    run = trainer(plugins=[Mine()])
    assert (run.strategy.strategy_name, run.global_rank, run.world_size) == ("ddp", 4, 6)
