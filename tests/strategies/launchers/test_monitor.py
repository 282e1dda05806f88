"""What the watch over a job asks of the store, and when it takes a rank for silent. One process plays all ranks."""

import threading
import time
from datetime import timedelta
from itertools import permutations
from unittest.mock import Mock

import pytest
import torch.distributed as dist

from torchere.distributed import collective_log, job_status
from torchere.distributed.heartbeat import Heartbeat, Pace
from torchere.distributed.job_status import Level
from torchere.strategies.launchers import monitor as monitor_module
from torchere.strategies.launchers.monitor import Monitor

HALF_AN_HOUR = timedelta(minutes=30)


@pytest.fixture(autouse=True)
def _empty_log():
    collective_log.restart()
    yield
    collective_log.restart()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("world_size", [2, 1024, 10_000])
def test_all_ranks_together_make_about_ten_thousand_requests_a_second_at_most(world_size):
    pace, store = Pace.of_job(world_size, HALF_AN_HOUR), Mock(wraps=dist.HashStore())
    heartbeat, polls = Heartbeat(0, 1, pace), round(100 / pace.poll)
    for poll in range(polls):
        job_status.read(store)
        assert heartbeat.exchange(store, poll * pace.poll).level == Level.OK
    assert world_size * len(store.method_calls) / 100 < 10_500


def test_silence_is_first_suspected_and_ends_the_job_only_after_the_timeout():
    pace, store = Pace.of_job(2, HALF_AN_HOUR), dist.HashStore()
    watching, watched = Heartbeat(0, 2, pace), Heartbeat(1, 2, pace)
    watched.exchange(store, 0)
    levels = [watching.exchange(store, now).level for now in (0, 29, 31, 1799, 1800)]
    assert levels == [Level.OK, Level.OK, Level.SILENT, Level.SILENT, Level.ALARM]
    assert watching.exchange(store, 1801).cause.startswith("Rank 1 fell silent: it is frozen")


def test_a_rank_may_be_silent_for_any_time_while_it_prepares_data():
    watching, store = Heartbeat(0, 2, Pace.of_job(2, HALF_AN_HOUR)), dist.HashStore()
    collective_log.be_patient()
    assert [watching.exchange(store, now).level for now in (0, 9000)] == [Level.OK] * 2
    collective_log.end_meeting()
    assert watching.exchange(store, 11_000).level == Level.ALARM


def test_a_rank_that_stands_still_shows_its_log_once(monkeypatch):
    monkeypatch.setattr(collective_log, "PATIENCE", 0)
    watchdog, store = collective_log.Watchdog(0, 2, late_after=100), Mock(wraps=dist.HashStore())
    watchdog.find_mismatch(store)
    store.reset_mock()
    assert not any(watchdog.find_mismatch(store) or watchdog.find_late_rank(store) for _ in range(5))
    assert not store.method_calls


def test_ranks_out_of_step_are_found_in_whatever_order_they_come_to_stand(monkeypatch):
    monkeypatch.setattr(collective_log, "PATIENCE", 0)
    for order in permutations(range(4)):
        store, found = dist.HashStore(), []
        for rank in order:
            collective_log.restart()
            collective_log.note("saving" if rank < 2 else "averaging")
            found.append(collective_log.Watchdog(rank, 4, late_after=100).find_mismatch(store))
        assert any(found), order


def test_a_suspicion_is_withdrawn_when_the_rank_is_heard_again():
    monitor = Monitor(0, 2, Pace(0.02, 0.02, suspect_after=0.6, give_up_after=1000), has_parent=False)
    monitor.start(dist.HashStore())
    try:
        wait_until(lambda: job_status.read(monitor.store).level == Level.SILENT)
        thawed = Heartbeat(1, 2, monitor.pace)
        thawed.exchange(monitor.store, 0)
        wait_until(lambda: job_status.read(monitor.store).level == Level.OK)
    finally:
        monitor.close()


def test_an_alarm_ends_a_rank_whose_main_thread_waits_for_a_key(monkeypatch, capsys):
    """That wait occupies the rank's one connection. Setting the key is a stand-in for ending the process."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    of_another_rank = store.clone()
    monkeypatch.setattr(monitor_module, "GRACE", 0.1)
    monkeypatch.setattr(monitor_module, "exit_now", lambda: of_another_rank.set("ended", ""))
    monitor = Monitor(1, 2, Pace.of_job(2, HALF_AN_HOUR), has_parent=False)
    monitor.start(store)
    run = dist.PrefixStore("torchere/run_1", of_another_rank)
    threading.Timer(0.3, job_status.raise_alarm, [run, "A cause."]).start()
    try:
        store.wait(["ended"], timedelta(seconds=30))
    finally:
        monitor.close()
    assert "A cause. Rank 1 is stopping." in capsys.readouterr().err
