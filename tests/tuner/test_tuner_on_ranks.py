"""The two searches under ddp."""

import pytest
import torch
import torch.distributed as dist
from tuned import Restless, Shuffled, Tunable, assert_same_state

import torchere as pl
from torchere.errors import RankError
from torchere.tuner import BatchSizeFinder, LearningRateFinder, Tuner

from jobs import PYTHON, on_ranks, run
from reference import trainer

SWEEP = {"min_lr": 1e-3, "max_lr": 1e3, "num_training": 30}


class FullOnRankOne(Tunable):
    def setup(self, stage):
        self.room = 10 if self.global_rank == 1 else 999


class Talkative(FullOnRankOne):
    """Its steps use every collective that torchere offers."""

    def setup(self, stage):
        super().setup(stage)
        self.mean = pytest.importorskip("torchmetrics").MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        assert self.all_gather(loss).shape == (2,)
        self.log("loss", loss, sync_dist=True)
        self.mean(loss)
        self.mean.compute()
        return loss


@on_ranks(2)
def test_the_sweep_is_that_of_one_process_at_the_whole_batch_size(world_size):
    alone = Tuner(trainer(max_epochs=99)).lr_find(Tunable(batch_size=8, samples=60), **SWEEP)
    together = trainer(strategy="ddp", devices=2, max_epochs=99)
    sweep = Tuner(together).lr_find(model := Tunable(samples=60), **SWEEP)
    assert len(sweep.results["lr"]) < 30
    torch.testing.assert_close(sweep.results, alone.results, rtol=1e-4, atol=0)
    assert together.strategy.gather_objects(model.lr) == [alone.suggestion()] * 2


@on_ranks(2, each=["tuner", "callback"])
def test_memory_that_runs_out_on_one_rank_sets_the_size_for_all(world_size, way):
    model, finder = Talkative(), BatchSizeFinder("binsearch", margin=0.2)
    together = trainer(strategy="ddp", devices=2, callbacks=[finder] if way == "callback" else [])
    if way == "tuner":
        Tuner(together).scale_batch_size(model, mode="binsearch", margin=0.2)
    together.fit(model)
    trainer(strategy="ddp", devices=2).fit(plain := Talkative(batch_size=8))
    assert model.batch_size == 8
    assert_same_state(model, plain)


@on_ranks(2, each=["tuner", "callback"])
def test_a_fit_after_a_sweep_is_the_fit_without(world_size, way):
    models = []
    for searches in (True, False):
        pl.seed_everything(1, verbose=False)
        model, data = Restless(lr=models[0].lr if models else 0.01), Shuffled()
        finders = [LearningRateFinder(1e-3, num_training_steps=14)] if searches and way == "callback" else []
        together = trainer(strategy="ddp", devices=2, max_epochs=2, callbacks=finders)
        if searches and way == "tuner":
            Tuner(together).lr_find(model, datamodule=data, min_lr=1e-3, num_training=14)
        together.fit(model, datamodule=data)
        models.append(model)
    assert models[0].lr != 0.01
    assert_same_state(*models)


@on_ranks(2)
def test_a_collective_that_a_full_rank_would_miss_is_refused(world_size):
    model = Tunable()
    model.on_train_batch_start = lambda *_: dist.all_reduce(torch.ones(1))
    with pytest.raises(RankError, match="each rank try a size alone"):
        Tuner(trainer(strategy="ddp", devices=2)).scale_batch_size(model)


def tune_and_fit(strategy):
    model, together = FullOnRankOne(), trainer(strategy=strategy, devices=2, max_epochs=4)
    before = torch.get_rng_state()
    assert Tuner(together).scale_batch_size(model) == model.batch_size == 8
    if strategy != "ddp_spawn":  # Each of its launches takes seconds.
        assert Tuner(together).lr_find(model, **SWEEP).suggestion() == model.lr
    assert torch.equal(before, torch.get_rng_state())
    assert_same_state(model, Tunable())
    if strategy != "ddp_spawn":
        together.fit(model)
        assert together.global_step == 16


@pytest.mark.processes
@pytest.mark.heavy
def test_the_tuner_may_be_what_starts_the_ranks():
    run(PYTHON, __file__)


if __name__ == "__main__":
    import os

    for launch in ("ddp",) if "LOCAL_RANK" in os.environ else ("ddp_fork", "ddp_spawn", "ddp"):
        tune_and_fit(launch)
