"""Reading a job's shape from its launcher's variables. Here they are set by hand; test_clusters.py has real ones."""

import os
import socket
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torchere as pl
from torchere.plugins.environments import (
    KubeflowEnvironment,
    LocalEnvironment,
    LSFEnvironment,
    SLURMEnvironment,
    detect_environment,
    local,
    slurm,
)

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
HYDRA = {"PMI_RANK": 2, "PMI_SIZE": 4, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 2}
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
POD = MEETING | {"RANK": 2, "WORLD_SIZE": 3}
BSUB = {"LSB_JOBID": 9, "LSB_DJOB_RANKFILE": "rank file", "LSB_DJOB_NUMPROC": 5}
JSRUN = BSUB | {f"JSM_NAMESPACE_{k}": v for k, v in {"RANK": 2, "SIZE": 4, "LOCAL_RANK": 0, "LOCAL_SIZE": 2}.items()}
BATCH_SCRIPT = ALLOCATION | {"SLURM_PROCID": 0}
TERMINAL = SRUN | {"SLURM_PROCID": 0, "SLURM_PTY_PORT": 1}


@pytest.fixture
def started_with(monkeypatch):
    """This host is the second compute host of an LSF job's rank file."""
    Path("rank file").write_text("launch\nfirst\nfirst\nsecond\nsecond\n")
    monkeypatch.setattr(socket, "gethostname", lambda: "second.example")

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
        (SRUN | HYDRA, "MPIEnvironment", (2, 0, 1, 4, 2)),
        (SRUN | HYDRA | {"PMI_RANK": 0}, "MPIEnvironment", (0, 0, 0, 4, 2)),
        (SRUN | {"PMI_RANK": 1, "PMI_SIZE": 3}, "SLURMEnvironment", (1, 1, 0, 3, 2)),
        (SRUN | POD | {"RANK": 0}, "SLURMEnvironment", (1, 1, 0, 3, 2)),
        (POD, "KubeflowEnvironment", (2, 0, 2, 3, 3)),
        (POD | {"PET_NNODES": 3, "PET_NODE_RANK": 2, "LOCAL_RANK": 0}, "TorchElasticEnvironment", (2, 0, 0, 3, 3)),
        (POD | {"PET_NNODES": 3, "PET_NODE_RANK": 2}, "KubeflowEnvironment", (2, 0, 2, 3, 3)),
        (JSRUN, "LSFEnvironment", (2, 0, 1, 4, 2)),
        (JSRUN | MPIRUN, "LSFEnvironment", (2, 0, 1, 4, 2)),
        (BSUB | MPIRUN, "MPIEnvironment", (3, 1, 1, 4, 2)),
    ],
)
def test_the_world_comes_from_the_launcher(started_with, variables, environment, place):
    started_with(variables)
    run = trainer()
    assert type(detect_environment()).__name__ == environment
    assert (run.global_rank, run.local_rank, run.node_rank, run.world_size, run.num_nodes) == place
    assert pl.rank_zero_only.rank == run.global_rank


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT | MEETING | {"WORLD_SIZE": 8},
        BATCH_SCRIPT | MEETING | {"WORLD_SIZE": 8, "RANK": 0},
        BATCH_SCRIPT | {"WORLD_SIZE": 8, "NODE_RANK": 0},
        BATCH_SCRIPT | {"SLURM_ARRAY_JOB_ID": 7, "SLURM_ARRAY_TASK_ID": 3, "SLURM_ARRAY_TASK_COUNT": 4},
        TERMINAL | {"PMI_RANK": 0, "PMI_SIZE": 3},
        BSUB,
        POD | {"RANK": 0, "WORLD_SIZE": 1, "PET_NNODES": 1, "PET_NODE_RANK": 0},
        HYDRA | {"PMI_RANK": 0, "PMI_SIZE": 1, "MPI_LOCALNRANKS": 1},
        {"WORLD_SIZE": 1, "LOCAL_RANK": 3},
        {"WORLD_SIZE": 4, "LOCAL_RANK": -1},
        {"RANK": "", "WORLD_SIZE": "", "PMI_SIZE": "many"},
    ],
)
def test_a_single_process_may_inherit_a_jobs_variables(started_with, variables):
    started_with(variables)
    assert (trainer().world_size, trainer(devices=2).world_size, pl.rank_zero_only.rank) == (1, 2, 0)


UNRECOGNISED = [
    ({"RANK": 0, "WORLD_SIZE": 2}, "RANK=0, WORLD_SIZE=2.*set LOCAL_RANK, MASTER_ADDR, MASTER_PORT in each"),
    (BATCH_SCRIPT | POD, "RANK=2, WORLD_SIZE=3.*set LOCAL_RANK in each"),
    (MEETING | {"NODE_RANK": 0, "WORLD_SIZE": 2}, "NODE_RANK=0, WORLD_SIZE=2.*pass num_nodes"),
    ({"LOCAL_RANK": 1}, "LOCAL_RANK=1"),
    ({"PMI_RANK": 0, "PMI_SIZE": 2}, "PMI_RANK=0, PMI_SIZE=2"),
    ({"PMIX_RANK": 1}, "PMIX_RANK=1"),
    ({"FLUX_TASK_RANK": 0, "FLUX_JOB_SIZE": 2}, "FLUX_TASK_RANK=0, FLUX_JOB_SIZE=2"),
    (ALLOCATION | {"SLURM_PROCID": 2}, "SLURM_PROCID=2, SLURM_NTASKS=3"),
    (BSUB | {"LSF_PM_TASKID": 2}, "LSF_PM_TASKID=2"),
    ({"PET_NNODES": "1:3", "PET_RDZV_ENDPOINT": "worker-0:1"}, "PET_NNODES=1:3.*`torchrun train.py`"),
]


@pytest.mark.parametrize(("variables", "message"), UNRECOGNISED)
def test_an_unrecognised_launcher_is_refused_by_its_variables(started_with, variables, message):
    started_with(variables)
    for arguments in ({}, {"devices": 1}, {"devices": 2}, {"strategy": "ddp_spawn"}, {"strategy": "fsdp"}):
        with pytest.raises(pl.ConfigurationError, match=f"{message}.*TORCHERE_RUN_ALONE=1"):
            trainer(**arguments)


@pytest.mark.parametrize("variables", [{"PMI_RANK": 1, "PMI_SIZE": 2}, SRUN, TORCHRUN, POD])
def test_the_ways_to_run_alone(started_with, variables):
    started_with(variables)
    assert trainer(strategy="single_device").world_size == 1
    assert trainer(plugins=LocalEnvironment(), devices=2).world_size == 2
    assert pl.rank_zero_only.rank > 0
    started_with(variables | {"TORCHERE_RUN_ALONE": 1})
    assert (trainer().world_size, trainer(devices=2).global_rank, pl.rank_zero_only.rank) == (1, 0, 0)


def world_size_of_a_trainer(samples):
    return trainer().world_size


@pytest.mark.parametrize("variables", [{"PMI_RANK": 1, "PMI_SIZE": 2}, POD])
def test_a_loaders_worker_is_no_rank(started_with, variables):
    started_with(variables)
    batches = DataLoader([0], num_workers=1, collate_fn=world_size_of_a_trainer, multiprocessing_context="fork")
    assert list(batches) == [1]


def test_with_node_rank_each_pod_starts_its_own_ranks(started_with, monkeypatch):
    started_with(POD | {"NODE_RANK": 2})
    monkeypatch.setattr(local, "_has_been_a_node", False)
    run = trainer(devices=2, num_nodes=3)
    assert (run.global_rank, run.world_size) == (4, 6)
    run.strategy.cluster_environment.reserve_port()  # As a launch does. The parent may then go on by itself.
    assert trainer(devices=1).world_size == 1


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
        (POD, {"devices": 2}, "asks for 2 devices.*PyTorchJob.*torchrun"),
        (POD | {"WORLD_SIZE": 24, "PET_NNODES": 3}, {}, "WORLD_SIZE=24.*PET_NNODES=3.*torchrun"),
        (POD | {"RANK": 3}, {}, "RANK=3 is no rank of WORLD_SIZE=3"),
        ({}, {"plugins": KubeflowEnvironment()}, "needs the variable WORLD_SIZE.*Master replica"),
        (BSUB, {"plugins": LSFEnvironment()}, "needs the variable JSM_NAMESPACE_SIZE.*jsrun"),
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


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (MPIRUN, "-x MASTER_ADDR="),
        (HYDRA, "-genv MASTER_ADDR "),
        (HYDRA | {"MASTER_ADDR": "127.0.0.1"}, "-genv MASTER_PORT "),
        (JSRUN | {"JSM_NAMESPACE_RANK": 0}, "rank 0 on first.*started it on second.example. Set MASTER_ADDR"),
        (JSRUN | {"LSB_DJOB_RANKFILE": "missing"}, "LSB_DJOB_RANKFILE=missing cannot be read"),
        (JSRUN | {"LSB_DJOB_RANKFILE": os.devnull}, "lists no host"),
    ],
)
def test_ranks_that_cannot_know_where_to_meet_say_what_is_missing(started_with, variables, message):
    started_with(variables)
    environment = detect_environment()
    with pytest.raises(pl.ConfigurationError, match=message):
        _ = environment.main_address, environment.main_port


@pytest.mark.skipif(not hasattr(socket, "SO_PEERCRED"), reason="needs Linux")
def test_two_jobs_of_hydra_on_one_node_meet_on_different_ports(started_with):
    """Each pair of sockets stands in for a proxy's. The second is made by another process."""
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket(socket.AF_UNIX) as listener:
        listener.bind("proxy")
        if not (pid := os.fork()):
            listener.listen()
            os._exit(0)
        os.waitpid(pid, 0)
        with socket.socket(socket.AF_UNIX) as other:
            other.connect("proxy")
            ports = []
            for connection in (ours, theirs, other):
                started_with(HYDRA | {"MPI_LOCALNRANKS": 4, "PMI_FD": connection.fileno()})
                ports.append(detect_environment().main_port)
    assert ports[0] == ports[1] != ports[2]


def test_lsf_meets_on_the_first_compute_host_and_on_a_port_of_the_array_element(started_with):
    places = []
    for changes in ({}, {"JSM_NAMESPACE_RANK": 3}, {"LSB_JOBINDEX": 2}, MEETING):
        started_with(JSRUN | changes)
        places.append((LSFEnvironment().main_address, LSFEnvironment().main_port))
    assert [address for address, _ in places] == ["first"] * 3 + ["127.0.0.1"]
    assert places[0] == places[1] != places[2] and places[3][1] == 1


def test_a_host_that_lsf_does_not_list_is_named(started_with):
    started_with(JSRUN)
    Path("rank file").write_text("launch\nfirst\n")
    with pytest.raises(pl.ConfigurationError, match=r"second\.example, is not among the compute hosts"):
        LSFEnvironment().node_rank()


@pytest.mark.parametrize(("job", "requeued"), [(36, "36_3"), (37, "37")])
def test_a_task_of_an_array_requeues_itself_alone(started_with, job, requeued):
    """scontrol is a stand-in. Job 37 may be another task, or a job that a task submitted, with its variables."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > call\n')
    Path("scontrol").chmod(0o755)
    started_with({"SLURM_JOB_ID": job, "SLURM_ARRAY_JOB_ID": 36, "SLURM_ARRAY_TASK_ID": 3, "PATH": Path.cwd()})
    assert slurm.requeue() == f"Requeued job {requeued}."
    assert Path("call").read_text() == f"requeue {requeued}\n"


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
