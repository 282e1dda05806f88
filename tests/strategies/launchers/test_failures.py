"""Whatever goes wrong on one rank, every process is gone within 10 s, and the cause is shown once."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from clusters import two_hosts
from jobs import Job, assert_all_end, run
from programs import command, pids
from reference import Net, assert_same_weights, loader, plain_loop, trainer

pytestmark = pytest.mark.processes

TRACEBACK = "Traceback (most recent call last)"


@pytest.mark.parametrize(
    ("strategy", "place", "culprit"),
    [
        ("ddp", "validation", 1),
        ("ddp", "prepare_data", 0),
        ("ddp", "training while the other sleeps", 1),
        ("ddp", "training while the other sleeps", 0),
        ("ddp", "a step, with a hook that saves", 1),
        ("ddp_fork", "a step, with a hook that saves", 0),
        ("ddp_fork", "validation", 1),
        ("ddp_fork", "prepare_data", 0),
    ],
)
def test_a_rank_raises(strategy, place, culprit):
    with Job(*command("fail", strategy=strategy, place=place, culprit=culprit, workers=1)) as job:
        job.wait_until(Path("failed_at").exists)
        began = time.monotonic()
        assert job.wait(10) == 1
        assert_all_end(pids().values(), within=10 - (time.monotonic() - began))
    assert job.output.count(f"ValueError: a bug in {place}") == 1, job.output
    assert job.output.count("in reach\n") == 1 and f"Rank {culprit} failed" in job.output
    assert "gloo" not in job.output.lower().replace("[gloo] rank", "")


@pytest.mark.parametrize(
    ("strategy", "victim"), [("ddp", "rank_1"), ("ddp", "parent"), ("ddp_fork", "rank_0"), ("ddp_fork", "parent")]
)
def test_a_process_is_killed(strategy, victim):
    with Job(*command("fail", strategy=strategy, workers=1)) as job:
        job.wait_until(lambda: len([*Path().glob("training_*")]) == 2)
        assert len([name for name in pids() if name.startswith("worker")]) == 2
        os.kill(job.process.pid if victim == "parent" else pids()[victim], signal.SIGKILL)
        assert_all_end(pids().values(), within=10)
        assert job.wait(1) != 0
    if victim != "parent":
        assert job.output.count(f"Rank {victim[-1]} was killed by SIGKILL") == 1, job.output


@pytest.mark.parametrize(
    ("strategy", "place", "remedy"),
    [("ddp", "gather", "Pass drop_last=True"), ("fsdp", "skip", 'a finite "loss" with "loss_weight": 0')],
)
def test_what_cannot_be_served_ends_the_job_with_the_remedy(strategy, place, remedy):
    """A collective on an uneven round, and a rank that skips a batch while the other waits for its shards."""
    with Job(*command("fail", strategy=strategy, place=place)) as job:
        assert job.wait(60) == 1
        assert_all_end(pids().values())
    assert job.output.count(TRACEBACK) == 1 and remedy in job.output


@pytest.mark.parametrize(
    ("strategy", "place", "cause"),
    [
        ("ddp", "save", "rank 0 is at 'averaging gradients'; rank 1 is at 'save_checkpoint'"),
        ("ddp_fork", "save", "rank 0 is at 'averaging gradients'; rank 1 is at 'save_checkpoint'"),
        ("fsdp", "drop a layer", "rank 0 is at 'gathering the shards of net.3'; rank 1 is at 'agreeing on a round'"),
    ],
)
def test_ranks_that_wait_for_different_things_are_told_where_each_is(strategy, place, cause):
    with Job(*command("fail", strategy=strategy, place=place)) as job:
        job.wait_until(Path("failed_at").exists)
        assert_all_end(pids().values(), within=10)
        assert job.wait(1) == 1
    assert job.output.count(cause) == 1, job.output


def test_a_rank_that_catches_its_failure_does_not_join_the_others_in_another_run():
    job = run(*command("sweep"), succeeds=False)
    assert not [*Path().glob("finished_*")] and job.output.count("ValueError: a bug in validation") == 1


@contextmanager
def two_nodes(program):
    """One process for each, so that no launcher ends one when the other fails."""
    meeting = {"MASTER_ADDR": "node0", "MASTER_PORT": "20000"}
    with (
        two_hosts() as hosts,
        Job(*hosts[0](*program), NODE_RANK="0", **meeting) as first,
        Job(*hosts[1](*program), NODE_RANK="1", **meeting) as second,
    ):
        yield first, second


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("strategy", "how", "then"),
    [
        ("ddp", "rank 1 is killed", None),
        ("ddp", "rank 0 raises", None),
        ("ddp", "well", "raise"),
        ("ddp_fork", "rank 1 is killed", None),
    ],
)
def test_after_a_failure_no_node_hangs_in_leaving_the_group(strategy, how, then):
    """``leave_slowly`` is a stand-in for NCCL, here and in the next two tests."""
    with two_nodes(command("leave_slowly", runs=[how], then=then, strategy=strategy, devices=1, num_nodes=2)) as nodes:
        nodes[0].wait_until(Path("failed_at").exists)
        assert_all_end(pids().values(), within=10)
        assert nodes[0].wait(10) == 1 and nodes[1].wait(10) != 0


def test_a_script_that_catches_the_failure_of_all_its_ranks_does_not_hang_in_leaving_the_group():
    with Job(*command("leave_slowly", runs=["well", "all raise"], devices=2)) as job:
        job.wait_until(Path("failed_at").exists)
        assert job.wait(15) == 1
        assert_all_end(pids().values())
    assert "in leave\n" in job.output


def test_after_a_run_that_succeeded_leaving_may_take_long():
    run(*command("leave_slowly", runs=["all raise", "well"], seconds=5, devices=2))
    assert len([*Path().glob("left_*")]) == 2


def test_rank_zero_alone_saves_once_the_others_have_left():
    run(*command("save_on_rank_zero"))
    trainer(max_epochs=2).fit(model := Net(), loader(6), ckpt_path="alone.ckpt")
    assert_same_weights(model.net, plain_loop(loader(6), epochs=2), 1e-5)


@pytest.mark.parametrize(("strategy", "devices"), [("single_device", 1), ("ddp", 2), ("ddp_fork", 2)])
def test_ctrl_c_leaves_cleanly(strategy, devices):
    with Job(*command("fail", strategy=strategy, devices=devices, workers=1)) as job:
        job.wait_until(lambda: len([*Path().glob("training_*")]) == devices)
        os.killpg(job.process.pid, signal.SIGINT)  # As a terminal does.
        assert job.wait(10) in (130, -signal.SIGINT)
        assert_all_end(pids().values())
    assert job.output.count("Interrupted") == 1 and TRACEBACK not in job.output, job.output
