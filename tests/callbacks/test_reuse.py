"""Callbacks, loggers and profilers that serve one model after another."""

import csv
import gc
import weakref
from pathlib import Path

import pytest
import torch
import yaml
from scored import At, Scored, Tracker, files, fit

import torchere as pl
from torchere.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer, WeightAveraging
from torchere.loggers import CSVLogger, TensorBoardLogger

from reference import numbers, trainer

GOOD, WORSE = [3, 2, 1], [9, 8, 7, 6]


def scores_in(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [float(row["score"]) for row in csv.DictReader(file) if row["score"]]


def another_model(first):
    return Scored(WORSE, rate=2.0)


def same_model_reset(first):
    first.scores, first.hparams.rate = WORSE, 2.0
    torch.nn.init.zeros_(first.weight)
    return first


class OwnSetup(ModelCheckpoint):
    def setup(self, trainer, pl_module, stage):
        pass


@pytest.mark.parametrize("saver_class", [ModelCheckpoint, OwnSetup])
@pytest.mark.parametrize("second", [another_model, same_model_reset])
def test_the_next_fold_starts_afresh(second, saver_class):
    stopper, saver = EarlyStopping("score", patience=2), saver_class(monitor="score", save_last=True)
    rates, logger = LearningRateMonitor(), CSVLogger("logs", "cv")
    fit(first := Scored(GOOD), stopper, saver, rates, logger=logger)
    logger.log_hyperparams({"only_first": 1})
    assert fit(second(first), stopper, saver, rates, logger=logger).current_epoch == 4
    assert (saver.best_model_score, stopper.best_score, len(rates.lrs["lr-SGD"])) == (6, 6, 4)
    assert files("logs/cv") == [
        *("version_0/checkpoints/epoch=2-step=6.ckpt", "version_0/checkpoints/last.ckpt"),
        *("version_1/checkpoints/epoch=3-step=8.ckpt", "version_1/checkpoints/last.ckpt"),
    ]
    assert [scores_in(f"logs/cv/version_{fold}") for fold in (0, 1)] == [GOOD, WORSE]
    assert yaml.safe_load(Path("logs/cv/version_1/hparams.yaml").read_text()) == {"rate": 2.0}


def test_one_trainer_for_all_folds():
    stopper, saver = EarlyStopping("score", patience=2), ModelCheckpoint(monitor="score")
    run = fit(Scored(GOOD), stopper, saver, logger=CSVLogger("logs", ""), max_epochs=4)
    run.fit(Scored(WORSE), numbers([1, 1]), numbers([0]))
    assert files("logs") == ["version_0/checkpoints/epoch=2-step=6.ckpt", "version_1/checkpoints/epoch=3-step=8.ckpt"]


def test_a_version_that_the_program_sets_between_folds_stays():
    fit(Scored(GOOD), logger=(logger := CSVLogger("logs", "")))
    logger._version = "second"
    fit(Scored(WORSE), logger=logger)
    assert scores_in("logs/second") == WORSE


def test_a_better_fold_deletes_no_file_of_the_earlier_one():
    saver = ModelCheckpoint("out", "best", monitor="score")
    for scores in (WORSE, GOOD):
        fit(Scored(scores), saver)
    assert files("out") == ["best-v1.ckpt", "best.ckpt"] and saver.best_model_path.endswith("best-v1.ckpt")


def test_folds_that_could_resume_but_have_nothing_to_resume_from():
    stopper, saver = EarlyStopping("score", patience=2), ModelCheckpoint(monitor="score")
    for fold, scores in enumerate((GOOD, WORSE)):
        fit(Scored(scores), stopper, saver, ckpt_path="last", default_root_dir=f"fold{fold}")
    assert files() == ["fold0/checkpoints/epoch=2-step=6.ckpt", "fold1/checkpoints/epoch=3-step=8.ckpt"]


def test_trials_that_start_from_one_file_get_a_version_each():
    fit(Scored([1])).save_checkpoint("base.ckpt")
    logger = CSVLogger("logs")
    for version in (0, 1):
        fit(Scored(GOOD), logger=logger, ckpt_path="base.ckpt")
        assert logger.version == version


def test_going_on_with_the_same_model_keeps_everything(capsys):
    saver, logger, model = ModelCheckpoint(monitor="score"), CSVLogger("logs"), Scored([3, 1, 2, 4, 5, 6])
    run = fit(model, saver, logger=logger, max_epochs=3)
    best = saver.best_model_path
    run.max_epochs = 4
    run.fit(model, numbers([1, 1]), numbers([0]))
    other = trainer(callbacks=saver, logger=logger, enable_checkpointing=True)
    other.validate(Scored([0]), numbers([0]), ckpt_path="best", verbose=False)
    assert other.ckpt_path == best
    run.validate(model, numbers([0]), ckpt_path="best", verbose=False)
    fit(model, saver, logger=logger, max_epochs=1)
    assert "ModelCheckpoint goes on from" in capsys.readouterr().err
    fit(Scored(model.scores), saver, logger=logger, ckpt_path="last")
    assert (saver.best_model_path, logger.version) == (best, 0) and "afresh" not in capsys.readouterr().err


def test_a_stopper_that_has_stopped_gives_the_next_stage_its_full_patience():
    stopper, model = EarlyStopping("score", patience=2), Scored([1, 2, 3, 4])
    assert fit(model, stopper).current_epoch == 3
    model.scores = WORSE
    assert fit(model, stopper).current_epoch == 4


def test_a_timer_forgets_the_time_of_a_resumed_run():
    timer = Timer({"hours": 1})
    timer.load_state_dict({"time_elapsed": {"train": 3600.0}})
    assert [fit(Scored(GOOD), timer).global_step for _ in range(2)] == [0, 6]


def test_an_average_is_not_saved_as_another_models_weights():
    fit(Scored(GOOD), average := WeightAveraging())
    (run := trainer(callbacks=average)).validate(Scored([0]), numbers([0]), verbose=False)
    run.save_checkpoint("other.ckpt")
    assert torch.load("other.ckpt")["state_dict"]["weight"] == 0


def test_tensorboard_gets_a_new_folder_also_for_evaluating_another_model():
    pytest.importorskip("tensorboard")
    logger = TensorBoardLogger("logs", "")
    for scores in (GOOD, WORSE):
        fit(Scored(scores), logger=logger)
    trainer(logger=logger).validate(Scored([0], rate=3.0), numbers([0]), verbose=False)
    assert [len(list(folder.glob("events.*"))) for folder in Path("logs").iterdir()] == [1, 1, 1]


@pytest.mark.parametrize("make", [Tracker, lambda: CSVLogger("logs", version="run-7")])
def test_a_logger_that_cannot_move_on_is_named(make):
    fit(Scored([1]), logger=(logger := make()))
    with pytest.warns(UserWarning, match=f"{type(logger).__name__} holds another model's logs under version 'run-7'"):
        fit(Scored([1]), logger=logger)
    setattr(logger, "version" if make is Tracker else "prefix", "next")
    fit(Scored([1]), logger=logger)


def test_a_second_trainer_in_a_hook_leaves_the_logger_where_it_is():
    logger = CSVLogger("logs")
    fit(Scored(GOOD), At(1, lambda _: fit(Scored([7]), logger=logger)), logger=logger)
    assert logger.version == 0 and scores_in(logger.log_dir) == [3, 7, 2, 1]


def test_a_profiler_counts_each_run_alone():
    class OwnSetup(pl.profilers.SimpleProfiler):
        def setup(self, stage, local_rank=None, log_dir=None):
            pass

    profiler = OwnSetup("out", "times")
    for _ in range(2):
        fit(Scored(GOOD), profiler=profiler)
    assert profiler.calls["training_step"] == 6 and Path("out/fit-times.txt").exists()


class Counting(pl.Callback):
    def __init__(self):
        self.every, self.steps = 10, 0

    def on_train_batch_end(self, *_):
        self.steps += 1

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state_dict):
        vars(self).update(state_dict)


def test_a_users_callback_that_carries_its_state_over_gets_one_warning():
    fit(Scored(GOOD), counting := Counting())
    with pytest.warns(UserWarning, match=r"Counting still holds .*: steps\. ") as caught:
        fit(Scored(GOOD), counting)
    assert len(caught) == 1


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "between_fits"])
def test_one_that_is_reset_gets_none(hook):
    def reset(self, *_):
        self.steps = 0

    counting = type("Resetting", (Counting,), {hook: reset})()
    for _ in range(3):
        fit(Scored([1]), counting)
        assert counting.steps == 2
        if hook == "between_fits":
            reset(counting)


def test_nothing_keeps_the_earlier_model_alive():
    saver, logger = ModelCheckpoint(), CSVLogger("logs")
    model = weakref.ref(fit(Scored([1]), saver, logger=logger).model)
    gc.collect()
    assert model() is None
