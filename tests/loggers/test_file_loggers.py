"""CSVLogger, TensorBoardLogger and their helpers, beyond what a plain fit shows."""

import copy
import csv
import pickle
from argparse import Namespace
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml

import torchere as pl
from torchere.loggers import CSVLogger, TensorBoardLogger
from torchere.loggers.dummy import DummyExperiment, DummyLogger
from torchere.loggers.values import flattened, merge_dicts

from reference import Net, loader, trainer


def rows(logger):
    return list(csv.DictReader(Path(logger.experiment.metrics_file_path).read_text().splitlines()))


def test_the_table_is_lightnings_and_is_written_at_the_same_steps():
    pytest.importorskip("lightning")
    tables = []
    for package in ("torchere", "lightning.pytorch"):
        logger = import_module(f"{package}.loggers").CSVLogger(package, prefix="a", flush_logs_every_n_steps=100)
        logger.log_metrics({"count": torch.tensor(3), "note": "größer, 1", "loss": torch.tensor(0.5)}, 49)
        assert not Path(logger.experiment.metrics_file_path).exists()
        logger.experiment.log_metrics({"by hand": 1}, 60)
        logger.log_metrics({"flag": True}, 99)
        tables.append((rows(logger), logger.experiment.metrics, logger.experiment.metrics_keys))
    assert tables[0] == tables[1] and len(tables[0][0]) == 3


def test_a_version_that_exists_keeps_its_rows():
    for value in (1, 2):
        logger = CSVLogger("logs", version=0)
        logger.log_metrics({"a": value})
        logger.finalize("success")
    assert [row["a"] for row in rows(logger)] == ["1", "2"]


def test_the_logger_and_its_experiment_share_their_hyperparameters():
    logger = CSVLogger("logs")
    logger.log_hyperparams(Namespace(a=1))
    logger.experiment.log_hparams({"b": Path("data")})
    logger.log_hyperparams()
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == {"a": 1, "b": "data"}


def test_other_ranks_write_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    logger = CSVLogger("logs")
    logger.log_metrics({"a": 1}), logger.experiment.log_hparams({"b": 1}), logger.experiment.save(), logger.save()
    assert not Path("logs").exists()


def test_tensorboard_takes_groups_of_values_and_variables_in_paths(monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("PLACE", "elsewhere")
    Path("elsewhere/trial/version_4").mkdir(parents=True)
    logger = TensorBoardLogger("$PLACE", "trial")
    logger.log_hyperparams({"width": 2}, metrics=torch.tensor([0.5]), step=7)
    logger.log_metrics({"loss": {"train": 1, "val": torch.tensor(2.0)}}, 3)
    with pytest.raises(pl.ConfigurationError, match=r"'image'.*not one number"):
        logger.log_metrics({"image": torch.ones(2)})
    logger.finalize("success")
    for folder, name, expected in [("", "hp_metric", (7, 0.5)), ("loss_val", "loss", (3, 2))]:
        (event,) = events.EventAccumulator(f"elsewhere/trial/version_5/{folder}").Reload().Scalars(name)
        assert (event.step, event.value) == expected
    assert logger.hparams == {"width": 2}


def test_a_graph_without_an_input_costs_a_warning_and_not_the_run():
    pytest.importorskip("tensorboard")
    with pytest.warns(UserWarning, match="example_input_array"):
        (run := trainer(logger=TensorBoardLogger("logs", log_graph=True))).fit(Net(), loader())
    assert run.global_step == 6


def test_nested_hyperparameters_get_paths():
    @dataclass
    class Sizes:
        width: int = 2

    params = {"a": Namespace(b=Sizes()), "layers": [{"kind": "conv"}, {"kind": "relu"}], 3: (1, 2), "none": []}
    expected = {"a/b/width": 2, "layers/0/kind": "conv", "layers/1/kind": "relu", "3": (1, 2), "none": []}
    assert dict(flattened(params)) == expected


def test_merge_dicts():
    dicts = [{"a": 1, "b": 1, "c": {"d": 2, "e": 2}, "f": None}, {"a": 3, "b": 5, "c": {"d": 4, "e": 4}, "g": 7}]
    assert merge_dicts(dicts, {"b": max, "c": {"d": sum}}) == {"a": 2, "b": 5, "c": {"d": 6, "e": 3}, "f": None, "g": 7}


def test_dummies_take_any_call():
    logger = pickle.loads(pickle.dumps(copy.deepcopy(DummyLogger())))
    trainer(logger=logger, enable_checkpointing=True).fit(Net(), loader(), loader())
    experiment = logger.experiment
    experiment["a"] = 1
    assert logger.log_image("a", []) is experiment.config.update({}) is experiment["a"].log(1) is None
    assert isinstance(experiment, DummyExperiment) and list(experiment) == []
