"""The two searches in one process: what they find, and that they leave nothing else behind."""

import gc
import os
import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from tuned import Restless, Shuffled, Tunable, assert_same_state

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.loggers import CSVLogger
from torchere.tuner import BatchSizeFinder, LearningRateFinder, LearningRateSweep, Tuner

from reference import QUIET, Noisy, dataset, loader, network, trainer

# The same numbers as Lightning's


def sweep_under(framework, tuner, options, **settings):
    class Model(framework.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = network(0.2), 0.1

        def training_step(self, batch, batch_idx):
            return None if self.global_step == 12 else nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx): ...

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    framework.seed_everything(0, verbose=False)
    run = framework.Trainer(**QUIET, accelerator="cpu", **settings)
    sweep = tuner(run).lr_find(model := Model(), DataLoader(Noisy(), 4, shuffle=True), loader(), **options)
    return sweep.results, sweep.suggestion(), sweep.suggestion(3, 4), model.lr


@pytest.mark.lightning_trainer
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"min_lr": 1e-4, "max_lr": 1e3, "num_training": 40}, {"max_epochs": 100}),
        ({"mode": "linear", "num_training": 30}, {"max_epochs": 100, "accumulate_grad_batches": 2}),
        ({"min_lr": 1e-3, "num_training": 30}, {"max_epochs": 3, "gradient_clip_val": 0.1}),
    ],
)
def test_rates_losses_and_suggestion_are_lightnings(options, settings):
    lightning = pytest.importorskip("lightning.pytorch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = sweep_under(lightning, pytest.importorskip("lightning.pytorch.tuner").Tuner, options, **settings)
    ours = sweep_under(pl, Tuner, options, **settings, loss_weighting="equal")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert ours[1] == ours[3] != 0.1


def test_the_plot_marks_the_suggestion():
    pytest.importorskip("matplotlib").use("agg")
    sweep = LearningRateSweep("exponential", 1, 5, 5)
    sweep.results = {"lr": [1.0, 2.0, 3.0, 4.0, 5.0], "loss": [9.0, 9.0, 8.0, 5.0, 0.0]}
    assert (sweep.suggestion(), sweep.suggestion(0, 0)) == (None, 5.0)
    sweep.results = {"lr": [float(i + 1) for i in range(20)], "loss": [-float(i > 14) - (i > 13) for i in range(20)]}
    (axes,) = sweep.plot(suggest=True).axes
    assert axes.get_xscale() == "log"
    assert [len(line.get_xdata()) for line in axes.lines] == [20, 1]
    assert axes.lines[1].get_xdata()[0] == sweep.suggestion() == 15


# Batch sizes


@pytest.mark.parametrize(
    ("room", "options", "expected"),
    [
        (20, {}, 16),
        (20, {"init_val": 50}, 12),
        (21, {"mode": "binsearch", "margin": 0}, 21),
        (21, {"mode": "binsearch", "init_val": 50}, 19),
        (1, {"mode": "binsearch"}, 1),
        (999, {}, 64),
        (999, {"max_val": 12}, 12),
        (11, {"max_val": 12}, 8),
        (999, {"max_trials": 3}, 8),
        (999, {"max_trials": 0}, 2),
        *((20, {"method": method}, 16) for method in ("validate", "test", "predict")),
    ],
)
def test_the_largest_size_that_fits_is_found(room, options, expected):
    model = Tunable(room=room)
    assert Tuner(trainer()).scale_batch_size(model, **options) == model.batch_size == expected


def test_no_size_is_chosen_that_drop_last_leaves_no_batch_of():
    class Even(Tunable):
        def train_dataloader(self):
            return DataLoader(dataset(50), self.batch_size, drop_last=True)

    assert Tuner(trainer()).scale_batch_size(Even()) == 50


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_evaluation_goes_on_at_the_size_that_the_callback_found(method):
    class Counting(pl.Callback):
        def on_validation_batch_end(self, trainer, module, output, batch, index):
            sizes.append(len(batch[0]))

        on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    sizes = []
    getattr(trainer(callbacks=[BatchSizeFinder(), Counting()]), method)(Tunable(room=40))
    assert sizes == [32, 32]


@pytest.mark.cuda
@pytest.mark.simulator
def test_a_device_that_really_runs_out_is_left_empty():
    class Hungry(Tunable):
        def forward(self, batch):
            if len(batch[0]) > 8:
                torch.empty(2**35, dtype=torch.uint8, device=self.device)
            return super().forward(batch)

    gc.collect()  # What earlier tests have left must not count.
    model, before = Hungry(dropout=0.3), (torch.cuda.memory_allocated(), torch.cuda.get_rng_state())
    tuner = Tuner(trainer(accelerator="cuda", devices=1, precision="16-mixed", max_epochs=9))
    assert tuner.scale_batch_size(model) == 8
    assert len(tuner.lr_find(model, num_training=15).results["lr"]) == 15
    assert torch.cuda.memory_allocated() == before[0]
    assert torch.equal(torch.cuda.get_rng_state(), before[1])
    assert_same_state(model, Tunable())


# No trace


def fitted(before=None, callbacks=(), lr=0.01, batch_size=4, **settings):
    pl.seed_everything(1, verbose=False)
    model, data = Restless(lr=lr, room=20), Shuffled(batch_size)
    run = trainer(max_epochs=2, callbacks=list(callbacks), **settings)
    if before:
        before(Tuner(run), model, data)
    run.fit(model, datamodule=data)
    return model, data


def both_searches(tuner, model, data):
    tuner.scale_batch_size(model, datamodule=data)
    tuner.lr_find(model, datamodule=data, min_lr=1e-3, num_training=8, update_attr=False)


@pytest.mark.parametrize("settings", [{}, {"precision": "16-mixed"}, {"precision": "64-true"}])
def test_a_fit_after_tuning_is_the_fit_without(settings):
    tuned, data = fitted(both_searches, **settings)
    assert data.batch_size == 16
    assert_same_state(tuned, fitted(batch_size=16, **settings)[0])


def test_a_fit_with_the_callbacks_is_the_fit_with_their_values_though_a_scheduler_has_the_old_rate():
    finders = LearningRateFinder(1e-3, num_training_steps=14), BatchSizeFinder()
    tuned, data = fitted(callbacks=finders, precision="16-mixed")
    assert (tuned.lr, data.batch_size) == (finders[0].optimal_lr.suggestion(), 16)
    assert_same_state(tuned, fitted(lr=tuned.lr, batch_size=16, precision="16-mixed")[0])


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_a_search_that_fails_leaves_no_trace(search, error):
    def fail(tuner, model, data):
        def on_train_batch_end(*_):
            if model.global_step == 2:
                raise error

        model.on_train_batch_end = on_train_batch_end
        with pytest.raises(error):
            getattr(tuner, search)(model, datamodule=data)
        del model.on_train_batch_end

    assert_same_state(fitted(fail)[0], fitted()[0])


def test_lazy_layers_metrics_and_the_trainer_are_as_before():
    class Lazy(Tunable):
        def training_step(self, batch, batch_idx):
            assert self.trainer.estimated_stepping_batches <= 5
            self.logger.experiment.add_text("any", "thing")
            self.trainer.save_checkpoint(os.path.join(self.trainer.log_dir, "own.ckpt"))
            self.mean(loss := self.loss(batch))
            return loss

    class Freezing(pl.Callback):
        def setup(self, trainer, module, stage):
            self.has_frozen = True
            module.net[3].requires_grad_(False)

    model, freezing = Lazy(), Freezing()
    model.net[0], model.mean = nn.LazyLinear(8), torchmetrics.MeanMetric()
    run = pl.Trainer(accelerator="cpu", logger=CSVLogger("logs"), callbacks=[freezing], max_epochs=3)
    callbacks = list(run.callbacks)
    Tuner(run).lr_find(model, num_training=5, update_attr=False)
    assert type(model.net[0]) is nn.LazyLinear
    assert nn.parameter.is_lazy(model.net[0].weight)
    assert model.net[3].weight.requires_grad
    assert (model.mean.update_count, vars(freezing), os.listdir()) == (0, {}, [])
    assert (run.global_step, run.callbacks, run.callback_metrics, run.optimizers) == (0, callbacks, {}, [])
    assert model.trainer is run
    assert model(dataset()[:3]).shape == (3, 2)


# In later hooks


class LaterSize(BatchSizeFinder):
    def on_fit_start(self, trainer, pl_module): ...

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.scale_batch_size(trainer, pl_module)


class LaterRate(LearningRateFinder):
    def on_fit_start(self, trainer, pl_module): ...

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, pl_module)


def test_a_search_in_a_later_epoch_changes_nothing_but_its_value():
    watching = LaterRate(1e-3, num_training_steps=14, early_stop_threshold=None, update_attr=False)
    assert_same_state(fitted(callbacks=[watching])[0], fitted()[0])
    assert len(watching.optimal_lr.results["lr"]) == 14
    assert fitted(callbacks=[LaterSize()])[0].seen["sizes"] == [4] * 16 + [16] * 4


@pytest.mark.parametrize("finders", [(LearningRateFinder, BatchSizeFinder), (LaterRate, LaterSize)])
def test_a_resumed_run_takes_the_values_over(finders):
    def fit(path):
        torch.manual_seed(0)
        saving = ModelCheckpoint(f"from {bool(path)}", "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [finders[0](1e-3, num_training_steps=14), finders[1](), saving]
        run = trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
        run.fit(model := Tunable(batch_size=8, room=20, dropout=0.3), ckpt_path=path, weights_only=True)
        return model, run.global_step

    whole, steps = fit(None)
    for step in (2, 8, steps - 6, steps - 4, steps - 1):
        resumed, _ = fit(f"from False/step={step}.ckpt")
        assert (resumed.lr, resumed.batch_size) == (whole.lr, 16)
        assert_same_state(resumed, whole)


# Mistakes


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (lambda tuner: tuner.lr_find(Tunable(), attr_name="rate"), "no rate to tune.*attr_name="),
        (lambda tuner: tuner.lr_find(Tunable(), min_lr=0), "above 0"),
        (lambda tuner: tuner.lr_find(Tunable(), method="test"), "choose from 'fit'"),
        (lambda tuner: tuner.lr_find(Tunable(), dataloaders=loader()), "not dataloaders"),
        (lambda tuner: tuner.scale_batch_size(Tunable(), loader()), "passed to fit.*train_dataloader"),
        (lambda tuner: tuner.scale_batch_size(Tunable(), margin=1), "below 1"),
        (lambda _: Tuner(trainer(callbacks=BatchSizeFinder())).scale_batch_size(Tunable()), "search again"),
        (lambda _: Tuner(trainer(strategy="fsdp", devices=2)).scale_batch_size(Tunable()), "'fsdp'.*ddp"),
    ],
)
def test_mistakes_are_named(search, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        search(Tuner(trainer()))


def test_what_would_make_a_search_worthless_is_said():
    model, tuner = Tunable(room=0), Tuner(trainer())
    with pytest.raises(torch.OutOfMemoryError, match="one sample"):
        tuner.scale_batch_size(model)
    model.room, model.train_dataloader = 99, loader
    with pytest.warns(UserWarning, match="same batch size whatever batch_size is"):
        tuner.scale_batch_size(model, max_trials=1)
    with pytest.warns(UserWarning, match="train loader is an iterator"):
        tuner.lr_find(model, iter(loader()), num_training=2, update_attr=False)
    with pytest.warns(UserWarning, match="fast_dev_run"):
        assert Tuner(trainer(fast_dev_run=True)).lr_find(model) is None
