"""Ranks meet in a store that earlier starts of the job have used. Threads stand in for the ranks."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import pytest
import torch.distributed as dist

from torchere.errors import RankError
from torchere.plugins.environments.torchelastic import without_stale_keys

TIMEOUT = timedelta(seconds=20)


@pytest.fixture
def store():
    return dist.HashStore()


@pytest.fixture
def start(store):
    with ThreadPoolExecutor(8) as pool:
        yield lambda rank, world_size: pool.submit(without_stale_keys, store, rank, world_size, TIMEOUT)


def die_waiting(store, rank, world_size):
    with pytest.raises(dist.DistStoreError):
        without_stale_keys(store, rank, world_size, timedelta(milliseconds=10))


def assert_met(ranks):
    assert [rank.result().add("ranks_here", 1) for rank in ranks] == list(range(1, len(ranks) + 1))


def test_each_start_gets_an_empty_store_whatever_its_size(start):
    for world_size in (3, 2, 3, 3, 1, 2):
        assert_met([start(rank, world_size) for rank in range(world_size)])


@pytest.mark.parametrize("dead", [(0,), (1,), (0, 2), (1, 2)])
def test_ranks_that_died_while_they_waited_are_not_counted(store, start, dead):
    for rank in dead:
        die_waiting(store, rank, 3)
    early = [start(rank, 3) for rank in range(3) if rank not in dead]
    assert not wait(early, 0.1).done
    assert_met([*early, *(start(rank, 3) for rank in dead)])


def test_a_rank_that_restarts_alone_does_not_stand_for_a_slow_one(store, start):
    """Under static rendezvous, one agent restarts its worker while the others' go on waiting."""
    first = start(0, 3)
    assert not wait([first], 0.1).done
    die_waiting(store, 1, 3)
    second = start(1, 3)
    assert not wait([first, second], 0.1).done
    assert_met([first, second, start(2, 3)])


def test_a_worker_that_outlived_its_agent_is_no_part_of_a_smaller_job(start):
    orphan = start(2, 3)
    assert not wait([orphan], 0.1).done
    assert_met([start(rank, 2) for rank in range(2)])
    assert_met([start(0, 3), start(1, 3), orphan])


def test_of_two_processes_with_one_rank_the_later_stays(start):
    earlier = start(1, 2)
    assert not wait([earlier], 0.2).done
    later = start(1, 2)
    with pytest.raises(RankError, match=r"Another process has joined this job as rank 1 of 2.*--node-rank"):
        earlier.result()
    assert_met([start(0, 2), later])
