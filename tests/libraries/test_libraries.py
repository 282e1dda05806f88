"""Libraries that are built on Lightning give the same numbers under ``torchere run``. See ``make test-libraries``."""

import json
from pathlib import Path

import pytest

from jobs import PYTHON, run

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
OFFLINE = {"DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}


@pytest.mark.processes
@pytest.mark.libraries
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_library_gives_lightnings_numbers(program, tmp_path_factory):
    def result_of(*command):
        job = run(PYTHON, *command, program, cwd=tmp_path_factory.mktemp("run"), **OFFLINE)
        return json.loads(job.output.partition("RESULT ")[2].splitlines()[0])

    theirs, ours = result_of(), result_of("-m", "torchere", "run")
    assert "lightning" in theirs["trainer"] and ours["trainer"].startswith("torchere")
    assert theirs["numbers"] and ours["numbers"] == pytest.approx(theirs["numbers"], abs=1e-6)
