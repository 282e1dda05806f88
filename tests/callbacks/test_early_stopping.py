"""EarlyStopping together with ``min_epochs`` and ``min_steps``."""

import math

import pytest
from scored import At, Scored, fit

from torchere.callbacks import EarlyStopping, ModelCheckpoint

RECOVERS = [1.0, 1.1, 1.2, 0.9, 0.8, 0.7, 0.6, 0.5]
STALLS = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7]
CASES = [
    (RECOVERS, {"min_epochs": 5}, 16),
    (RECOVERS, {"min_steps": 9}, 16),
    (RECOVERS, {"min_epochs": 3}, 6),
    (RECOVERS, {"min_steps": 7}, 7),
    (STALLS, {"min_epochs": 5}, 10),
    (STALLS, {"min_steps": 9}, 9),
    ([1.0, 1.1, 1.2, 0.9, 1.0, 1.0, 0.1, 0.1], {"min_epochs": 5}, 12),
    ([1.0, math.nan, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4], {"min_epochs": 4}, 16),
]


@pytest.mark.parametrize(("scores", "least", "steps"), CASES)
def test_a_deferred_stop_is_called_off_by_a_recovery_also_across_a_resume(scores, least, steps):
    saver = ModelCheckpoint("out", "{epoch}", save_top_k=-1)
    run = fit(Scored(scores), stopper := EarlyStopping("score", patience=2), saver, **least)
    assert run.global_step == steps and run.should_stop == bool(stopper.stopped_epoch) == (steps < 16)
    resumed = fit(Scored(scores), EarlyStopping("score", patience=2), ckpt_path="out/epoch=2.ckpt", **least)
    assert resumed.global_step == steps


@pytest.mark.parametrize("epoch", [1, 3])
def test_a_recovery_does_not_cancel_the_users_own_stop(epoch):
    users = At(epoch, lambda trainer: setattr(trainer, "should_stop", True))
    assert fit(Scored(RECOVERS), EarlyStopping("score", patience=2), users, min_epochs=5).current_epoch == 5


def test_nor_that_of_another_early_stopping():
    stoppers = EarlyStopping("score", patience=2), EarlyStopping("epoch", patience=1)
    assert fit(Scored(RECOVERS), *stoppers, min_epochs=5).current_epoch == 5
