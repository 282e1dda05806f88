"""Built-in callbacks on several ranks."""

from scored import At, Scored, Tracker, files, fit

from torchere.callbacks import EarlyStopping, ModelCheckpoint
from torchere.loggers import CSVLogger

from jobs import on_ranks
from test_early_stopping import CASES, RECOVERS

DDP = {"strategy": "ddp", "devices": 2}


@on_ranks(2)
def test_a_deferred_stop_comes_at_the_same_step_as_in_one_process(world_size):
    for scores, least, steps in CASES:
        assert fit(Scored(scores), EarlyStopping("score", patience=2), **least, **DDP).global_step == steps
    on_one_rank = At(3, lambda trainer: setattr(trainer, "should_stop", trainer.global_rank == 1))
    assert fit(Scored(RECOVERS), EarlyStopping("score", patience=2), on_one_rank, min_epochs=5, **DDP).global_step == 10


@on_ranks(2)
def test_the_folder_is_that_of_rank_zero(world_size):
    class KnownOnRankZero(Tracker):
        def open(self, ranks):
            self.version = "run-7" if ranks.is_global_zero else None

    fit(Scored([1]), saver := ModelCheckpoint(), logger=KnownOnRankZero(), **DDP)
    assert saver.dirpath.endswith("project/run-7/checkpoints")
    run = fit(Scored([1, 1]), ModelCheckpoint(), logger=KnownOnRankZero(), ckpt_path="last", **DDP)
    assert run.ckpt_path == saver.best_model_path
    fit(Scored([1]), saver := ModelCheckpoint("chosen" if run.is_global_zero else None), **DDP)
    assert saver.dirpath.endswith("chosen")


@on_ranks(2)
def test_folds(world_size):
    stopper, saver, logger = EarlyStopping("score", patience=1), ModelCheckpoint(monitor="score"), CSVLogger("logs", "")
    for scores in ([2, 1], [9, 8, 7]):
        fit(Scored(scores), stopper, saver, logger=logger, **DDP).strategy.barrier()
    assert files("logs") == ["version_0/checkpoints/epoch=1-step=4.ckpt", "version_1/checkpoints/epoch=2-step=6.ckpt"]
