"""Jobs of MPICH, Kubeflow, LSF and a Slurm array. ``programs.train`` checks each against a plain loop."""

import os
import shlex
import shutil
import signal
import socket
from pathlib import Path

import pytest

from clusters import require, two_hosts
from jobs import PYTHON, Job, run
from programs import command, pids
from test_clusters import ONE_NODE, TWO_NODES, assert_job

pytestmark = [pytest.mark.processes, pytest.mark.heavy]


@pytest.fixture
def mpich():
    """Its launcher's own name. ``mpirun`` may be Open MPI's."""
    require(shutil.which("mpiexec.hydra"), "needs mpiexec.hydra (Debian: mpich)")
    return "mpiexec.hydra"


def test_mpich_through_a_wrapper_script(mpich):
    """Without MASTER_PORT. Each rank has a parent of its own, the shell."""
    wrapper = ("sh", "-c", '"$@"; exit $?', "wrapper")
    options = ("-launcher", "fork", "-hosts", "127.0.0.1", "-iface", os.environ["GLOO_SOCKET_IFNAME"])
    run(mpich, *options, "-n", 2, *wrapper, *command("train"))
    assert_job("MPIEnvironment", ONE_NODE, prepared_by=[0])


def test_mpich_on_two_hosts(mpich):
    """In place of rsh, a script enters the host's namespaces."""
    with two_hosts() as hosts:
        cases = [f'node{index}) exec {shlex.join(host())} sh -c "$*";;' for index, host in enumerate(hosts)]
        Path("rsh").write_text(f"#!/bin/sh\nhost=$1; shift\ncase $host in {' '.join(cases)} esac\n")
        Path("rsh").chmod(0o755)
        where = ("-launcher", "rsh", "-launcher-exec", Path("rsh").absolute(), "-hosts", "node0,node1", "-ppn", 1)
        meeting = ("-genv", "MASTER_ADDR", "node0", "-genv", "MASTER_PORT", 20000)
        run(*hosts[0](mpich, *where, *meeting, "-n", 2, *command("train")))
    assert_job("MPIEnvironment", TWO_NODES, prepared_by=[0, 1])


def run_two(program_of, variables_of):
    with Job(*program_of(0), **variables_of("0")) as first, Job(*program_of(1), **variables_of("1")) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output


def test_two_pods_of_a_pytorchjob():
    """Kubeflow is simulated: its variables are set by hand. A later Trainer must find the pods where they were."""
    later = "import programs as p; p.train(); assert (t := p.trainer()).node_rank == t.global_rank and not t.local_rank"
    job = {"WORLD_SIZE": "2", "PET_NNODES": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "23456"}
    with two_hosts() as pods:
        run_two(lambda rank: pods[rank](PYTHON, "-c", later), lambda rank: job | {"RANK": rank, "PET_NODE_RANK": rank})
    assert_job("KubeflowEnvironment", TWO_NODES, prepared_by=[0, 1])


def test_two_tasks_of_jsrun():
    """LSF is simulated: its variables and its rank file are made by hand."""
    Path("hosts").write_text(f"launch\n{socket.gethostname()}\n{socket.gethostname()}\n")
    job = {"LSB_JOBID": str(os.getpid()), "LSB_DJOB_RANKFILE": "hosts"}
    job |= {"JSM_NAMESPACE_SIZE": "2", "JSM_NAMESPACE_LOCAL_SIZE": "2"}
    ranks = ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK")
    run_two(lambda rank: command("train"), lambda rank: job | dict.fromkeys(ranks, rank))
    assert_job("LSFEnvironment", ONE_NODE, prepared_by=[0])


def test_the_task_with_the_arrays_own_id_requeues_itself_alone(slurm):
    program = shlex.join(command("resumable", how="wait"))
    script = f'[ "$SLURM_JOB_ID" = "$SLURM_ARRAY_JOB_ID" ] && exec {program}; exec sleep 300'
    options = ("--parsable", "--requeue", "--array=1-2", "--output=log", "--open-mode=append")
    array = run(*slurm("sbatch", *options, "--wrap", script)).output.strip()

    def restarts_of(task):
        return slurm.ask("squeue", "--noheader", f"--jobs={array}_{task}", "--Format=RestartCnt")

    with Job("sleep", "infinity") as patience:
        try:
            patience.wait_until(Path("interrupted").exists)
            os.kill(pids()["rank_0"], signal.SIGUSR1)
            Path("signalled").touch()
            patience.wait_until(lambda: restarts_of(2) == "1")
            assert restarts_of(1) == "0" and list(Path().rglob("interrupted.ckpt")), Path("log").read_text()
        finally:
            slurm.ask("scancel", array)
            patience.wait_until(slurm.is_idle)
