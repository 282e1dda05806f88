"""The private names of multiprocessing's fork server: ``_launch``, ``_fds``, ``_forkserver``, ``_preload_modules``."""

import multiprocessing
import signal
from multiprocessing import forkserver

import pytest

from torchere.data.forking import CheckedProcess
from torchere.internals import fork_server


def test_the_second_server_has_the_programs_preloaded_modules(monkeypatch):
    monkeypatch.setattr(forkserver._forkserver, "_preload_modules", ["decimal"])
    assert fork_server._server_of.__wrapped__(0)._preload_modules == ["decimal"]


def server_and_blocked_signals_of(make_process):
    """The child tells them through a pipe, whose descriptor must reach it."""
    ours, theirs = multiprocessing.Pipe()
    report = "import os, signal; pipe.send((os.getppid(), signal.pthread_sigmask(signal.SIG_BLOCK, [])))"
    with ours, theirs:
        (process := make_process(target=exec, args=(report, {"pipe": theirs}))).start()
        process.join(120)
        assert process.exitcode == 0
        return ours.recv()


@pytest.mark.processes
def test_the_programs_own_server_is_left_as_it_is():
    second_server, blocked = server_and_blocked_signals_of(lambda **options: CheckedProcess("forkserver", **options))
    own_server, blocked_in_own = server_and_blocked_signals_of(multiprocessing.get_context("forkserver").Process)
    assert own_server != second_server and signal.SIGTERM not in blocked | blocked_in_own
