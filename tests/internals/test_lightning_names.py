"""The private names of Lightning's that torchere serves or warns of are really Lightning's."""

import pytest

import torchere as pl
from torchere.internals import lightning
from torchere.internals.lightning_overrides import UNCALLED_METHODS, UNCALLED_OUTSIDE_CALLBACKS


def classes_called(name, framework):
    """With those of Lightning's subclasses that the same entry stands for."""
    names = {"TQDMProgressBar": [name, "RichProgressBar"], "Strategy": [name, "DDPStrategy"]}.get(name, [name])
    places = [framework, framework.callbacks, framework.loggers, framework.plugins, framework.strategies]
    places.append(framework.accelerators)
    return [next(getattr(place, each) for place in places if each in place.__all__) for each in names]


@pytest.mark.parametrize("name", UNCALLED_METHODS | UNCALLED_OUTSIDE_CALLBACKS)
def test_lightning_has_each_method_and_torchere_none(name):
    theirs = pytest.importorskip("lightning.pytorch")
    for method in (UNCALLED_METHODS | UNCALLED_OUTSIDE_CALLBACKS)[name][0].split():
        assert any(hasattr(cls, method) for cls in classes_called(name, theirs)), method
        assert not any(hasattr(cls, method) for cls in classes_called(name, pl)), method


def test_the_private_methods_that_torchere_calls_under_lightnings_names():
    theirs = pytest.importorskip("lightning.pytorch")
    for framework in (pl, theirs):
        served = {"_save_checkpoint", "_remove_checkpoint", "_monitor_candidates", "_update_best_and_save"}
        assert served <= {*dir(framework.callbacks.ModelCheckpoint)}
        assert {"_run_early_stopping_check", "_evaluate_stopping_criteria"} <= {*dir(framework.callbacks.EarlyStopping)}
        assert "_get_next_version" in dir(framework.loggers.CSVLogger)
    assert hasattr(theirs.callbacks.ModelSummary, "_summary")
    assert hasattr(theirs.callbacks.Timer, "_check_time_remaining")
    assert hasattr(theirs.loggers.TensorBoardLogger, "_sanitize_params")


@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore::UserWarning")  # Lightning gives hints about the machine.
def test_the_inner_parts_of_lightnings_trainer():
    trainer = pytest.importorskip("lightning.pytorch").Trainer(accelerator="cpu", logger=False)
    assert getattr(trainer, lightning.ACCELERATOR_CONNECTOR) is trainer._accelerator_connector
    assert getattr(trainer, lightning.CHECKPOINT_CONNECTOR) is trainer._checkpoint_connector
    assert getattr(trainer, lightning.LOGGER_CONNECTOR) is trainer._logger_connector
