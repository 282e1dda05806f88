"""Settings of built-in callbacks and loggers, and the optimizers that they watch, changed during a run."""

from functools import partial
from pathlib import Path

import pytest
import torch
from scored import At, Scored, Tracker, files, fit

import torchere as pl
from torchere.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer, WeightAveraging
from torchere.loggers import CSVLogger, TensorBoardLogger


def change(target, epoch, **settings):
    return At(epoch, lambda _: [setattr(target, name, value) for name, value in settings.items()])


@pytest.mark.parametrize(
    ("settings", "epochs"),
    [({}, 4), ({"patience": 5}, 6), ({"mode": "max"}, 8), ({"monitor": "gain"}, 8), ({"best_score": 9.0}, 6)],
)
def test_early_stopping(settings, epochs):
    stopper = EarlyStopping("score", patience=3)
    assert fit(Scored(range(8)), stopper, change(stopper, 2, **settings)).current_epoch == epochs


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, ["a/0", "a/1"]),
        ({"save_top_k": 1}, ["a/0"]),
        ({"save_top_k": 3}, ["a/0", "a/1", "a/2"]),
        ({"mode": "max"}, ["a/0", "a/1", "a/3", "a/4"]),
        ({"monitor": "gain", "dirpath": Path("b"), "filename": "x{epoch}"}, ["a/0", "a/1", "b/x3", "b/x4"]),
        ({"monitor": None, "save_top_k": 1}, ["a/0", "a/1", "a/4"]),
    ],
)
def test_model_checkpoint(settings, kept):
    saver = ModelCheckpoint("a", "{epoch}", "score", save_top_k=2, auto_insert_metric_name=False)
    fit(Scored(range(5)), saver, change(saver, 2, **settings))
    assert files() == [f"{name}.ckpt" for name in kept] and Path(saver.best_model_path).exists()


def test_a_switch_of_the_monitor_outlasts_a_resume():
    def run(epochs, ckpt_path=None):
        stopper, saver = EarlyStopping("gain", patience=3), ModelCheckpoint("out", monitor="gain", save_last=True)
        switches = [change(each, 1, monitor="score") for each in (stopper, saver)]
        done = fit(Scored(range(9)), stopper, saver, *switches, max_epochs=epochs, ckpt_path=ckpt_path)
        return done.current_epoch, saver.best_model_score

    assert [run(3), run(4, "last"), run(9, "last")] == [(3, 1), (4, 1), (5, 1)]


def test_nonsense_is_refused_at_once():
    for target, name in ((EarlyStopping("score"), "patience"), (ModelCheckpoint(), "mode"), (Timer(), "duration")):
        with pytest.raises(pl.ConfigurationError, match=f"{name}='3'"):
            setattr(target, name, "3")
    with pytest.raises(AttributeError, match="version"):
        CSVLogger("logs").version = 3


def test_callbacks_that_join_a_running_trainer():
    timer, average = Timer(), WeightAveraging()
    late = [ModelCheckpoint("out", "{step}", every_n_train_steps=3, save_top_k=-1), timer, average]
    run = fit(Scored(range(4)), At(2, lambda trainer: trainer.callbacks.extend(late)))
    assert files("out") == ["step=6.ckpt"] and timer.time_elapsed() > 0
    assert run.model.weight == -(5 + 6 + 7 + 8) / 4


def test_the_bar_shows_the_length_that_a_hook_gave_the_epoch(capsys):
    class Shorter(Scored):
        def on_train_epoch_start(self):
            self.trainer.limit_train_batches = 1

    fit(Shorter([1]), enable_progress_bar=True)
    assert "Epoch 0/0  1/1" in capsys.readouterr().out


def test_a_timer():
    timer = Timer()
    assert fit(Scored(range(5)), timer, change(timer, 2, duration="00:00:00:00")).global_step == 5


@pytest.mark.parametrize("cls", [CSVLogger, TensorBoardLogger])
def test_a_loggers_folder(cls):
    pytest.importorskip("tensorboard")
    logger = cls("a", "")
    fit(Scored(range(4)), change(logger, 2, save_dir=Path("b")), logger=logger)
    for folder in ("a/version_0", "b/version_0"):
        assert any(path.name.startswith(("metrics", "events")) for path in Path(folder).iterdir())


def test_the_learning_rate_monitor_follows_the_optimizers():
    class Scheduled(Scored):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def replace(trainer, rate):
        groups = [{"params": [model.weight], "name": "w"}, {"params": [], "name": "w", "lr": 2.0}]
        optimizer = torch.optim.SGD(groups, rate)
        trainer.optimizers = [optimizer]
        trainer.lr_scheduler_configs = []

    model, rates = Scheduled(range(4)), LearningRateMonitor("epoch")
    fit(model, At(2, partial(replace, rate=0.25)), rates, logger=Tracker())
    assert rates.lrs == {"lr-SGD": [1, 0.5], "lr-SGD/w-pg1": [0.25] * 2, "lr-SGD/w-pg2": [2] * 2}
