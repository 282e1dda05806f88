"""``hide_if_uncaught`` changes ``sys.excepthook`` only while an exception that it has marked is alive."""

import gc
import pickle
import subprocess
import sys

import pytest

from torchere import errors
from torchere.errors import hide_if_uncaught


@pytest.fixture
def printed(monkeypatch):
    """The messages of the exceptions that reach the program's own hook."""
    messages = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, frames: messages.append(str(error)))
    return messages


def marked(message):
    hide_if_uncaught(error := ValueError(message))
    return error


def end_on(error):
    sys.excepthook(type(error), error, error.__traceback__)


def test_only_the_marked_exception_is_hidden(printed):
    error = marked("shown already")
    end_on(error)
    end_on(ValueError("new"))
    assert printed == ["new"]


@pytest.mark.parametrize(("ending", "shown"), [("raise error", []), ("raise KeyError(2)", ["KeyError: 2"])])
def test_a_program_that_ends_on_it_fails_without_a_traceback(ending, shown):
    # The file alone is run, which saves importing torch.
    program = f"""
import runpy
hide_if_uncaught = runpy.run_path({errors.__file__!r})["hide_if_uncaught"]
def main():
    hide_if_uncaught(error := ValueError(1))
    {ending}
main()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1:]) == (1, shown)


def test_the_hook_goes_once_the_exception_has_been_caught(printed):
    before = sys.excepthook
    try:
        raise marked("caught")
    except ValueError:
        assert sys.excepthook is not before
    gc.collect()
    assert sys.excepthook is before


@pytest.mark.parametrize("freed_first", [0, 1])
def test_the_hook_stays_until_the_last_marked_exception_is_freed(printed, freed_first):
    before, alive = sys.excepthook, [marked("first"), marked("second")]
    del alive[freed_first]
    end_on(alive[0])
    alive.clear()
    assert printed == [] and sys.excepthook is before


def test_an_exception_may_be_marked_twice(printed):
    before, error = sys.excepthook, marked("by the rank, then by the Trainer")
    hide_if_uncaught(error)
    end_on(error)
    del error
    assert printed == [] and sys.excepthook is before


def test_a_hook_that_the_program_installs_later_is_kept(printed):
    error = marked("shown already")
    sys.excepthook = print
    del error
    assert sys.excepthook is print


def test_a_marked_exception_can_be_sent_to_another_process(printed):
    assert str(pickle.loads(pickle.dumps(marked("sent")))) == "sent"
