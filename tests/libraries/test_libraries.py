"""Libraries that are built on Lightning give the same numbers under ``torchere run``. See ``make test-libraries``."""

import json
from pathlib import Path

import pytest

from jobs import PYTHON, run
from reference import Net, loader, trainer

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


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore")
def test_optunas_callback_prunes_without_the_alias():
    optuna, integration = pytest.importorskip("optuna"), pytest.importorskip("optuna_integration")

    def objective(trial):
        fitting = trainer(callbacks=integration.PyTorchLightningPruningCallback(trial, "val_loss"), max_epochs=5)
        fitting.fit(Net(), loader(), loader())

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0, n_warmup_steps=2))
    study.optimize(objective, n_trials=1)
    assert study.trials[0].state is optuna.trial.TrialState.PRUNED
    assert list(study.trials[0].intermediate_values) == [0, 1, 2]
