"""Two ranks at batch size 2 against one process at 4. With 10 samples, rank 1 has no batch in the last round."""

from pathlib import Path

import pytest
import torch
from staged import assert_resumes_exactly, assert_same_model, fit, staged

from torchere import callbacks
from torchere.callbacks.spike import TrainingSpikeException
from torchere.errors import ConfigurationError

from jobs import on_ranks
from reference import Scalar, numbers, trainer

CALLBACKS = {
    "finetuning": lambda: callbacks.BackboneFinetuning(1),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.02, 2, 2),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
}
REFUSED = {("swa", "fsdp"): "fsdp", ("pruning", "fsdp"): "fsdp", ("finetuning", "ddp_sharded"): "ddp_sharded"}
UNEVEN = {"devices": 2, "batch_size": 2, "samples": 10, "max_epochs": 3}


@on_ranks(2, each=["ddp", "ddp_zero1", "ddp_sharded", "fsdp"])
def test_one_answer_or_a_refusal(world_size, strategy):
    if strategy == "ddp_sharded":
        pytest.importorskip("fairscale")
    for name, make in CALLBACKS.items():
        if (name, strategy) in REFUSED:
            with pytest.raises(ConfigurationError, match=REFUSED[name, strategy]):
                fit(make(), strategy=strategy, **UNEVEN)
        else:
            alone = fit(make(), samples=10, max_epochs=3)
            assert_same_model(fit(make(), strategy=strategy, **UNEVEN).model, alone.model, 1e-6)


@on_ranks(2, each=["finetuning", "swa", "pruning"])
def test_ranks_resume_exactly(world_size, name):
    assert_resumes_exactly(lambda: [CALLBACKS[name]()], every=6, stops=[5], strategy="ddp", **UNEVEN)


@on_ranks(2, each=["random pruning", "batch norm"])
def test_ranks_end_alike(world_size, case):
    pruning = callbacks.ModelPruning("random_unstructured", resample_parameters=True)
    callback = CALLBACKS["swa"]() if case == "batch norm" else pruning
    run = fit(callback, staged(batch_norm=True), strategy="ddp", **UNEVEN)
    torch.testing.assert_close(*run.strategy.gather_objects(dict(run.model.state_dict())), rtol=0, atol=0)


@on_ranks(2)
def test_spikes_are_judged_on_the_loss_of_all_ranks(world_size):
    class Told(Scalar):
        def training_step(self, batch, batch_idx):
            return self.weight * 0 + batch.mean()

    def run(*losses):
        trainer(callbacks=(detection := callbacks.SpikeDetection()), strategy="ddp", devices=2).fit(
            Told(), numbers(losses)
        )
        return detection.last_val

    assert run(1, 1, 1, 4, 2) == 2  # Rank 1 alone would take 4 for a spike.
    with pytest.raises(TrainingSpikeException, match="batch 2"):
        run(1, 1, 1, 1, 9)
    assert Path("skip_batches.json").read_text() == "[1, 2]"


@on_ranks(2)
def test_only_rank_zero_measures(world_size):
    model, monitor = staged(), callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)
    model.flops_per_batch = None
    run = fit(monitor, model, strategy="ddp", log_every_n_steps=1, validates=True, **UNEVEN)
    logged = run.logged_metrics
    if run.is_global_zero:
        assert logged["train/samples"] == 18
        assert logged["train/samples_per_sec"] == 2 * logged["train/device/samples_per_sec"]
    else:
        assert not logged
