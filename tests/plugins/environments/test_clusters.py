"""Jobs that torchrun, Slurm and Open MPI start. ``programs.train`` checks each against a plain loop."""

import shlex
import shutil
from pathlib import Path

import pytest

from torchere.testing.promises import PROMISES

from clusters import require_programs, torchrun, two_hosts
from jobs import PYTHON, Job, assert_all_end, run
from programs import command, pids, reports

pytestmark = [pytest.mark.processes, pytest.mark.heavy]

ONE_NODE = [[0, 0, 0, 2], [1, 1, 0, 2]]  # Global rank, local rank, node rank and world size.
TWO_NODES = [[0, 0, 0, 2], [1, 0, 1, 2]]


def assert_job(environment, places, prepared_by):
    found = [(report["environment"], report["place"], report["prepared_by"]) for report in reports()]
    assert found == [(environment, place, prepared_by) for place in places]


def test_two_torchrun_agents_are_two_nodes():
    agents = [torchrun("--nnodes=2", f"--node-rank={node}", address="node0", port=20000) for node in (0, 1)]
    with (
        two_hosts() as hosts,
        Job(*hosts[0](*agents[0], *command("train"))) as first,
        Job(*hosts[1](*agents[1], *command("train"))) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert_job("TorchElasticEnvironment", TWO_NODES, prepared_by=[0, 1])


def test_mpirun():
    require_programs("openmpi-bin", "mpirun")
    options = ("--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "127.0.0.0/8")
    run(shutil.which("mpirun.openmpi") or "mpirun", *options, "-n", 2, *command("train"))
    assert_job("MPIEnvironment", ONE_NODE, prepared_by=[0])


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
