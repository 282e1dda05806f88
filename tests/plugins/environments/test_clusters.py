"""Jobs that torchrun, Slurm, MPI, Kubeflow and LSF start. ``programs.train`` checks each against a plain loop."""

import os
import shlex
import shutil
import signal
import socket
from pathlib import Path

import pytest

from torchere.testing.promises import PROMISES

from clusters import free_port, require, require_programs, torchrun
from jobs import PYTHON, Job, assert_all_end, run
from programs import command, pids, reports

pytestmark = [pytest.mark.processes, pytest.mark.heavy]

ONE_NODE = [[0, 0, 0, 2], [1, 1, 0, 2]]  # Global rank, local rank, node rank and world size.
TWO_NODES = [[0, 0, 0, 2], [1, 0, 1, 2]]


def assert_job(environment, places, prepared_by):
    found = [(report["environment"], report["place"], report["prepared_by"]) for report in reports()]
    assert found == [(environment, place, prepared_by) for place in places]


def test_two_torchrun_agents_are_two_nodes():
    port = free_port()
    agents = [(*torchrun("--nnodes=2", f"--node-rank={node}", port=port), *command("train")) for node in (0, 1)]
    with Job(*agents[0]) as first, Job(*agents[1]) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert_job("TorchElasticEnvironment", TWO_NODES, prepared_by=[0, 1])


def mpirun_of(flavour, package):
    """On Debian the plain name leads to either. Where there are no suffixes, the version tells which it is."""
    if shutil.which(f"mpirun.{flavour}"):
        return f"mpirun.{flavour}"
    require_programs(package, "mpirun")
    is_hydra = "HYDRA" in run("mpirun", "--version").output
    require(is_hydra == (flavour == "mpich"), f"needs the mpirun of Debian's {package}")
    return "mpirun"


def test_open_mpi():
    options = ("--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "127.0.0.0/8")
    run(mpirun_of("openmpi", "openmpi-bin"), *options, "-n", 2, *command("train"))
    assert_job("MPIEnvironment", ONE_NODE, prepared_by=[0])


def test_mpich_through_a_wrapper_script():
    """Without MASTER_PORT. Each rank has a parent of its own, the shell."""
    wrapper = ("sh", "-c", '"$@"; exit $?', "wrapper")
    options = ("-launcher", "fork", "-hosts", "127.0.0.1", "-iface", os.environ["GLOO_SOCKET_IFNAME"])
    run(mpirun_of("mpich", "mpich"), *options, "-n", 2, *wrapper, *command("train"))
    assert_job("MPIEnvironment", ONE_NODE, prepared_by=[0])


def run_two(variables_of, program):
    with Job(*program, **variables_of("0")) as first, Job(*program, **variables_of("1")) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output


def test_two_pods_of_a_pytorchjob():
    """Kubeflow is simulated: its variables are set by hand. A later Trainer must find the pods where they were."""
    later = "import programs as p; p.train(); assert (t := p.trainer()).node_rank == t.global_rank and not t.local_rank"
    job = {"WORLD_SIZE": "2", "PET_NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run_two(lambda rank: job | {"RANK": rank, "PET_NODE_RANK": rank}, (PYTHON, "-c", later))
    assert_job("KubeflowEnvironment", TWO_NODES, prepared_by=[0, 1])


def test_two_tasks_of_jsrun():
    """LSF is simulated: its variables and its rank file are made by hand."""
    Path("hosts").write_text(f"launch\n{socket.gethostname()}\n{socket.gethostname()}\n")
    job = {"LSB_JOBID": str(os.getpid()), "LSB_DJOB_RANKFILE": "hosts"}
    job |= {"JSM_NAMESPACE_SIZE": "2", "JSM_NAMESPACE_LOCAL_SIZE": "2"}
    run_two(lambda rank: job | {"JSM_NAMESPACE_RANK": rank, "JSM_NAMESPACE_LOCAL_RANK": rank}, command("train"))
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


def test_srun_on_nodes_of_two_tasks_and_one(slurm):
    run(*slurm("srun", "--nodes=2", "--ntasks=3", *command("train", per_node=False)))
    assert_job("SLURMEnvironment", [[0, 0, 0, 3], [1, 1, 0, 3], [2, 0, 1, 3]], prepared_by=[0])


def test_the_self_check_under_srun_and_torchrun(slurm):
    check = (PYTHON, "-m", "torchere", "check", "--accelerator", "cpu")
    launchers = {
        "SLURMEnvironment, 2 ranks on 2 nodes": slurm("srun", "--nodes=2", "--ntasks=2"),
        "TorchElasticEnvironment, 2 ranks on 1 node": torchrun("--nproc-per-node=2"),
    }
    for cluster, launcher in launchers.items():
        output = run(*launcher, *check).output
        assert output.count(f"Cluster: {cluster}") == 1 and output.count(" ok\n") == len(PROMISES), output


def test_srun_inside_salloc_is_adopted(slurm):
    run(*slurm("salloc", "--nodes=1", "--ntasks=2", "srun", *command("train", devices=2)))
    assert_job("SLURMEnvironment", ONE_NODE, prepared_by=[0])


def test_a_batch_script_without_srun_starts_its_own_ranks(slurm):
    script = shlex.join(command("train", devices=2))
    run(*slurm("sbatch", "--wait", "--nodes=1", "--ntasks=4", "--output=/dev/null", "--wrap", script))
    assert_job("LocalEnvironment", ONE_NODE, prepared_by=[0])


def test_torchruns_ranks_win_inside_a_slurm_step(slurm):
    agent = shlex.join((*torchrun("--nproc-per-node=2"), *command("train")))
    run(*slurm("srun", "--nodes=2", "--ntasks=2", "sh", "-c", f'[ "$SLURM_PROCID" = 0 ] || exec {agent}'))
    assert_job("TorchElasticEnvironment", ONE_NODE, prepared_by=[0])


def test_a_failure_on_one_slurm_node_ends_the_other(slurm):
    """srun itself would leave the other task running."""
    program = command("fail", devices=1, place="training while the other sleeps", culprit=1)
    with Job(*slurm("srun", "--nodes=2", "--ntasks=2", *program)) as job:
        job.wait_until(Path("failed_at").exists)
        assert_all_end(pids().values(), within=10)
        assert job.wait(10) != 0
    assert job.output.count("ValueError: a bug") == 1 and "Rank 1 failed" in job.output
