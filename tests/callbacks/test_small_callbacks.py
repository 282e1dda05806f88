"""The accumulation scheduler, the lambda callback, spike detection, and the callbacks that log about a run."""

import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from staged import assert_lightnings_weights, assert_resumes_exactly, fit, on_both, staged

import torchere as pl
from torchere.callbacks import DeviceStatsMonitor, GradientAccumulationScheduler, LambdaCallback, SpikeDetection
from torchere.callbacks.spike import TrainingSpikeException
from torchere.errors import ConfigurationError

from reference import Adversaries, Net, loader

# Accumulation


@pytest.mark.lightning_trainer
def test_accumulation_gives_lightnings_weights():
    _, ours = assert_lightnings_weights(lambda each: each.GradientAccumulationScheduler({1: 4, 3: 2}), samples=16)
    assert ours.global_step == 4 + 1 + 1 + 2


def test_accumulation_resumes_exactly():
    assert_resumes_exactly(lambda: [GradientAccumulationScheduler({1: 2})], stops=[4], every=2, max_epochs=3)


def test_accumulation_allows_a_second_fit():
    run = fit(GradientAccumulationScheduler({0: 3}), max_epochs=1)
    run.max_epochs = 2
    run.fit(run.model, loader(4, 12))
    assert run.global_step == 2


def test_accumulation_warns_of_a_schedule_that_is_too_long():
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with pytest.warns(UserWarning, match="will not reach its end"):
        fit(GradientAccumulationScheduler({1: 3}), Scheduled())


# Lambda


def test_functions_become_hooks():
    seen = []
    fit(
        LambdaCallback(
            lambda _, __, stage: seen.append(stage), on_train_end=lambda run, _: seen.append(run.global_step)
        )
    )
    assert seen == ["fit", 12]


# Spikes


def scripted(framework, losses):
    model = staged(framework)
    model.training_step = lambda batch, batch_idx: model.head.bias.sum() * 0 + losses[model.global_step]
    return model


@pytest.mark.lightning_trainer
@pytest.mark.parametrize(
    ("losses", "options", "expected"),
    [
        ([1, 1, 2.9, 1, 9, 1], {}, [3, 4]),
        ([1, 1, 1, 9, 1, 1], {"atol": 10}, []),
        ([9, 9, 1, 1, 3, 1], {"window": 2}, [3, 4]),
        ([1, 9, 1, 1, 1, 1], {"warmup": 2}, []),
        ([5, 9, 1, 9, 9, 9], {"mode": "max", "rtol": 0.5}, [1, 2]),
        ([1, 1, math.nan, 1, 1, 1], {}, [1, 2]),
        ([1, math.nan, 1, 9, 1, 1], {"finite_only": False}, [2, 3]),
    ],
)
def test_lightnings_spikes(losses, options, expected):
    def program(framework):
        detection = framework.callbacks.SpikeDetection(exclude_batches_path=framework.__name__, **options)
        try:
            fit(detection, scripted(framework, losses), framework, samples=24, max_epochs=1)
        except RuntimeError:
            return json.loads(Path(framework.__name__, "skip_batches.json").read_text())
        return []

    assert on_both(program) == (expected, expected)


def test_a_resumed_run_remembers_the_losses():
    losses = [1, 1, 9]
    fit(SpikeDetection(), scripted(pl, losses), max_steps=2).save_checkpoint("two.ckpt")
    with pytest.raises(TrainingSpikeException, match="batch 2") as caught:
        fit(SpikeDetection(), scripted(pl, losses), ckpt_path="two.ckpt")
    assert pickle.loads(pickle.dumps(caught.value)).batch_idx == 2 and Path("skip_batches.json").exists()


def test_another_model_is_not_compared_with_the_last():
    detection = SpikeDetection(warmup=0)
    for loss in (1, 9):
        fit(detection, scripted(pl, [loss] * 3), max_epochs=1)
    assert detection.last_val == 9


def test_nan_counts_during_the_warmup_and_no_loss_is_reported():
    with pytest.raises(TrainingSpikeException):
        fit(SpikeDetection(), scripted(pl, [math.nan]))
    with pytest.warns(UserWarning, match="checked nothing"):
        fit(SpikeDetection(), Adversaries())


# Logging


def logged_by(framework, callback, **arguments):
    class Recorder(framework.loggers.Logger):
        name = version = "recorder"

        def log_hyperparams(self, params): ...

        def log_metrics(self, metrics, step=None):
            rows.append((step, dict(metrics)))

    rows, model = [], staged(framework)
    model.flops_per_batch, model.test_step = 10, model.validation_step
    options = {"logger": Recorder(), "log_every_n_steps": 2, "max_epochs": 2, "samples": 20, "validates": True}
    run = fit(callback, model, framework, accumulate_grad_batches=2, **options | arguments)
    run.test(model, loader(), verbose=False)
    return rows


@pytest.mark.lightning_trainer
def test_lightnings_device_statistics():
    pytest.importorskip("psutil")
    rows = on_both(lambda framework: logged_by(framework, framework.callbacks.DeviceStatsMonitor()))
    theirs, ours = ([(step, sorted(values)) for step, values in each] for each in rows)
    assert ours == theirs and len(ours) > 10
    assert logged_by(pl, DeviceStatsMonitor(cpu_stats=False)) == []


def monitor(framework):
    return framework.callbacks.ThroughputMonitor(
        lambda batch: len(batch[0]), lambda batch: batch[0].numel(), window_size=2
    )


def without_times(rows):
    return [(step, {k: "time" in k or "sec" in k or v for k, v in values.items()}) for step, values in rows]


@pytest.mark.lightning_trainer
def test_lightnings_throughput():
    theirs, ours = on_both(lambda framework: without_times(logged_by(framework, monitor(framework))))
    assert ours == theirs and any("train/device/flops_per_sec" in values for _, values in ours)


def test_throughput_goes_on_counting_after_a_resume():
    saver = LambdaCallback(on_train_epoch_end=lambda run, _: run.save_checkpoint(f"{run.current_epoch}.ckpt"))
    unbroken = without_times(logged_by(pl, [monitor(pl), saver]))
    resumed = without_times(logged_by(pl, monitor(pl), ckpt_path="0.ckpt"))
    assert resumed == unbroken[2:]


@pytest.mark.lightning_trainer
def test_the_rate_monitor_keeps_lightnings_attributes():
    def program(framework):
        rates = framework.callbacks.LearningRateMonitor(log_momentum=True)
        logged_by(framework, [framework.callbacks.BackboneFinetuning(1), rates])
        return list(rates.lrs.items()), rates.last_momentum_values, rates.last_weight_decay_values

    theirs, ours = on_both(program)
    assert ours == theirs


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: GradientAccumulationScheduler({}), "give a dict"),
        (lambda: GradientAccumulationScheduler({0: 0}), "1 or more"),
        (lambda: fit(GradientAccumulationScheduler({0: 2}), accumulate_grad_batches=2), "would override"),
        (lambda: fit(GradientAccumulationScheduler({0: 2}), Adversaries()), "manual"),
        (lambda: LambdaCallback(on_train_strat=print), "Did you mean on_train_start"),
        (lambda: LambdaCallback(on_train_start=1), "give a function"),
        (lambda: SpikeDetection(mode="low"), "'min', 'max'"),
        (lambda: fit(DeviceStatsMonitor()), "no logger"),
        (lambda: pl.callbacks.ThroughputMonitor(len, window=3), "window_size"),
    ],
)
def test_what_is_refused(program, message):
    with pytest.raises(ConfigurationError, match=message):
        program()
