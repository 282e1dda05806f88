"""Entry points, hooks, logging, limits and errors, in one process."""

import copy
import csv
import inspect
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torchere as pl
from torchere.callbacks import EarlyStopping, ProgressBar
from torchere.loggers import CSVLogger

from reference import Net, Scalar, Stream, dataset, loader, network, numbers, trainer


def test_the_order_of_hooks():
    calls = []

    def recorder(name, original):
        return lambda self, *args: calls.append(name) or original(self, *args)

    def recording(base, prefix, extra=()):
        names = [name for name in dir(base) if name.startswith("on_") or name in ("setup", "teardown", *extra)]
        return type("Recording", (base,), {name: recorder(prefix + name, getattr(base, name)) for name in names})

    extra = ("prepare_data", "configure_model", "configure_optimizers", "training_step")
    model, callback = recording(Net, "", extra)(), recording(pl.Callback, "callback ")()
    trainer(callbacks=callback, num_sanity_val_steps=0).fit(model, loader(samples=1), loader(samples=1))

    def both(*names):
        return [prefix + name for name in names for prefix in ("callback ", "")]

    transfer = ["on_before_batch_transfer", "on_after_batch_transfer"]
    assert calls == [
        *("prepare_data", *both("setup"), "configure_model", "configure_optimizers"),
        *both("on_fit_start", "on_train_start", "on_train_epoch_start"),
        *(*transfer, *both("on_train_batch_start"), "training_step"),
        *both("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
        *(*both("on_train_batch_end"), "callback on_train_round_end"),
        *(
            "on_validation_model_zero_grad",
            "on_validation_model_eval",
            *both("on_validation_start", "on_validation_epoch_start"),
            *transfer,
        ),
        *both("on_validation_batch_start", "on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
        "on_validation_model_train",
        *both("on_train_epoch_end", "on_train_end", "on_fit_end", "teardown"),
    ]


def test_a_datamodule_serves_all_four_entry_points():
    class Data(pl.DataModule):
        def setup(self, stage):
            stages.append(stage)

        def train_dataloader(self):
            return loader()

        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    stages, model, run = [], Net(), trainer()
    run.fit(model, Data())
    inputs, targets = dataset().tensors
    loss = pytest.approx((model.net(inputs) - targets).square().mean().item())
    assert run.validate() == [{"val_loss": loss}]
    assert run.test(model, datamodule=Data()) == [{"test_loss": loss}]
    torch.testing.assert_close(torch.cat(run.predict()), model.net(inputs))
    assert stages == ["fit", "validate", "test", "predict"]
    assert model.training and (run.current_epoch, run.global_step) == (1, 6)


def test_several_evaluation_loaders():
    class Model(pl.Module):
        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("mean", batch.mean())
            self.log("all", batch.mean(), add_dataloader_idx=False)

        def on_test_epoch_end(self):
            self.log("twice", 2 * self.trainer.callback_metrics["all"])

        def forward(self, batch):
            return batch.item()

    loaders = [numbers([1, 2, 6], 2), numbers([7])]
    assert trainer().test(Model(), loaders) == [
        {"mean/dataloader_idx_0": 3, "all": 4, "twice": 8},
        {"mean/dataloader_idx_1": 7, "all": 4, "twice": 8},
    ]
    assert trainer().predict(Model(), {"a": numbers([1, 2]), "b": numbers([3])}) == [[1, 2], [3]]


def test_logged_values_reach_callbacks_the_bar_and_the_file():
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            self.log("both", batch.mean(), on_epoch=True, prog_bar=True)
            self.log_dict({"=weight, é": self.weight, "index": batch_idx})
            self.log("least", batch.min(), on_step=False, on_epoch=True, reduce_fx=torch.min, logger=False)
            return super().training_step(batch, batch_idx)

    run = trainer(logger=CSVLogger("logs", flush_logs_every_n_steps=1), log_every_n_steps=2)
    run.fit(Model(), numbers([1, 3, 5, 7, 14], 2))
    assert run.progress_bar_metrics == {"both_step": 14, "both_epoch": 6}
    assert run.callback_metrics["both"] == 6 and run.callback_metrics["least"] == 1
    with Path("logs/lightning_logs/version_0/metrics.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["'=weight, é", "both_epoch", "both_step", "epoch", "index", "step"],
            ["-2.0", "", "6.0", "0", "1.0", "1"],
            ["", "6.0", "", "0", "", "2"],
        ]


def test_each_run_gets_its_own_folder():
    first, second = trainer(logger=True), trainer(logger=True)
    first.fit(Net(), loader())
    second.fit(Net(), loader())
    assert [Path(run.log_dir).name for run in (first, second)] == ["version_0", "version_1"]


class Timeline(Scalar):
    """Records the number of training batches before each validation run."""

    def __init__(self):
        super().__init__()
        self.batches, self.validations = 0, []

    def on_train_batch_start(self, batch, batch_idx):
        self.batches += 1

    def validation_step(self, batch):
        self.log("score", [5, 4, 4.5, 3.95, 1, 1][len(self.validations)])

    def on_validation_end(self):
        self.validations.append(self.batches)


@pytest.mark.parametrize(
    ("arguments", "batches", "validations"),
    [
        ({"max_epochs": 2}, 10, [5, 10]),
        ({"max_epochs": None, "max_steps": 7}, 7, [5]),
        ({"max_epochs": None, "max_steps": 5}, 5, [5]),
        ({"max_epochs": 0}, 0, []),
        ({"max_epochs": 2, "limit_train_batches": 2}, 4, [2, 4]),
        ({"limit_train_batches": 0.7}, 3, [3]),
        ({"limit_val_batches": 0}, 5, []),
        ({"max_epochs": 2, "val_check_interval": 2}, 10, [2, 4, 7, 9]),
        ({"val_check_interval": 1}, 5, [1, 2, 3, 4, 5]),
        ({"val_check_interval": 0.5}, 5, [2, 4]),
        ({"max_epochs": 3, "val_check_interval": 7, "check_val_every_n_epoch": None}, 15, [7, 14]),
        ({"max_epochs": 4, "check_val_every_n_epoch": 2}, 20, [10, 20]),
        ({"num_sanity_val_steps": 2}, 5, [0, 5]),
        ({"fast_dev_run": 2, "max_epochs": 9}, 2, [2]),
        ({"max_epochs": 9, "callbacks": EarlyStopping("score", 0.1, 2)}, 20, [5, 10, 15, 20]),
        ({"max_epochs": 9, "min_epochs": 4, "callbacks": EarlyStopping("score", 0.1, 1)}, 20, [5, 10, 15, 20]),
        ({"val_check_interval": 1, "callbacks": EarlyStopping("score", patience=1)}, 3, [1, 2, 3]),
    ],
)
def test_when_training_validates_and_stops(arguments, batches, validations):
    trainer(**{"num_sanity_val_steps": 0} | arguments).fit(model := Timeline(), numbers(range(5)), numbers([0]))
    assert (model.batches, model.validations) == (batches, validations)


def test_a_stream_is_validated_when_it_ends():
    batches = DataLoader(Stream(torch.ones(3)))
    trainer(max_epochs=2, num_sanity_val_steps=0).fit(model := Timeline(), batches, numbers([0]))
    assert model.validations == [3, 6]


def test_a_module_can_skip_the_rest_of_an_epoch():
    class Model(Scalar):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    trainer(max_epochs=2).fit(model := Model(), numbers(range(5)))
    assert model.gradients == [0, 1, 0, 1]


def test_loaders_are_reloaded_on_request():
    class Model(Scalar):
        def train_dataloader(self):
            return numbers([self.current_epoch])

    trainer(max_epochs=5, reload_dataloaders_every_n_epochs=2).fit(model := Model())
    assert model.gradients == [0, 0, 2, 2, 4]


def test_estimated_stepping_batches():
    class Model(Net):
        def setup(self, stage):
            self.estimate = self.trainer.estimated_stepping_batches

    run = trainer(max_epochs=3, accumulate_grad_batches=4)
    run.fit(model := Model(), loader())
    assert model.estimate == run.global_step == 6


@pytest.mark.parametrize(("limit", "batches"), [(1.0, 6), (0.5, 3), (4, 4)])
def test_the_number_of_batches_is_known_in_configure_optimizers(limit, batches):
    class Model(Net):
        def configure_optimizers(self):
            self.batches = self.trainer.num_training_batches
            return super().configure_optimizers()

    (run := trainer(limit_train_batches=limit)).fit(model := Model(), loader())
    assert model.batches == run.global_step == batches


def test_a_second_fit_goes_on_counting():
    run = trainer()
    run.fit(model := Scalar(), numbers([1, 2]))
    run.max_epochs = 2
    run.fit(model, numbers([3]))
    assert model.gradients == [1, 2, 3] and run.global_step == 3


def test_a_copy_of_the_module_leaves_the_trainer_behind():
    trainer().fit(model := Net(), loader())
    assert copy.deepcopy(model)._trainer is None and model.trainer is not None


def test_an_exception_reaches_callbacks_and_the_trainer_works_again():
    class Watcher(pl.Callback):
        def on_exception(self, trainer, pl_module, exception):
            self.seen = exception

    run = trainer(callbacks=(watcher := Watcher()), precision=16)
    with pytest.raises(RuntimeError, match="shapes") as raised:
        run.fit(Net(), [(torch.ones(1, 3), torch.ones(1, 2))])
    assert watcher.seen is raised.value and run.interrupted
    run.fit(Net(), loader())
    assert run.global_step == 6 and run.current_epoch == 1


def with_methods(base=Net, **methods):
    return type("Model", (base,), methods)()


@pytest.mark.parametrize(
    ("model", "loaders", "message"),
    [
        (network(), [loader()], "given a Sequential.*Subclass torchere.Module"),
        (with_methods(pl.Module), [loader()], r"needs training_step.*Define training_step\(self, batch, batch_idx\)"),
        (with_methods(pl.Module, training_step=len), [loader()], "needs configure_optimizers"),
        (Net(), [], "fit has no data.*train_dataloader"),
        (Net(), [loader(samples=0)], "train loader is empty. Check that its dataset has samples"),
        (Net(), [loader(), loader(samples=0)], "val loader is empty"),
        (Net(), [loader(32, drop_last=True)], "empty. With drop_last=True.*lower batch_size"),
        (Net(), [DataLoader(Stream([]))], "train loader is empty"),
        (Net(), [dataset()], "is a TensorDataset. Pass a DataLoader"),
        (Net(), [[loader(), DataLoader(Stream([]))]], "train loader is empty"),
        (Net(), [loader(), [loader(), loader()]], "several loaders.*dataloader_idx=0"),
        (with_methods(training_epoch_end=len), [loader()], "on_train_epoch_end"),
        (with_methods(configure_optimizers=lambda self: None), [loader()], "returned 0 optimizers"),
        (with_methods(training_step=lambda self, batch: 1.0), [loader()], "returned a float"),
        (with_methods(training_step=lambda self, batch: {"cost": 1}), [loader()], r"keys \['cost'\]"),
        (with_methods(training_step=lambda self, batch: self(batch)), [loader()], r"shape \(4, 2\)"),
        (with_methods(training_step=lambda self, batch: torch.ones(())), [loader()], "any trainable parameter"),
        (with_methods(training_step=lambda self, batch: self.log("x", batch[0])), [loader()], "single number"),
        (with_methods(on_fit_start=lambda self: self.log("x", 1)), [loader()], "no epoch is under way"),
        (Net().half(), [loader()], 'float32 weights.*precision="16-true"'),
    ],
)
def test_mistakes_are_named_before_any_update(model, loaders, message):
    run = trainer(precision=16)
    with pytest.raises(pl.ConfigurationError, match=message):
        run.fit(model, *loaders)
    assert run.global_step == 0


def test_a_missing_step_or_monitor_is_named():
    with pytest.raises(pl.ConfigurationError, match="test needs test_step"):
        trainer().test(Scalar(), numbers([1]))
    with pytest.raises(pl.ConfigurationError, match=r"EarlyStopping watches 'val_los'.*choose from: val_loss"):
        trainer(callbacks=EarlyStopping("val_los")).fit(Net(), loader(), loader())
    with pytest.warns(UserWarning, match="no validation_step"):
        trainer().fit(Scalar(), numbers([1]), numbers([1]))


def test_an_iterator_that_is_used_up_is_explained():
    with pytest.raises(pl.ConfigurationError, match="read only once"):
        trainer(max_epochs=2).fit(Net(), iter(list(loader())))


class Noisy(Net):
    def training_step(self, batch, batch_idx):
        self.log("[red]\x1b[2J", 0.25, prog_bar=True)
        return self.loss(batch)


def test_progress_in_a_file_is_plain_lines(capsys):
    trainer(callbacks=ProgressBar(log_interval=0), enable_progress_bar=True).fit(Noisy(), loader())
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Epoch 0/0  1/6") and "left" in lines[0] and "loss" in lines[0]
    assert lines[-1].startswith("Epoch 0/0  6/6") and lines[-1].endswith(r"[red]\x1b[2J 0.25")


def test_progress_in_a_terminal_is_a_bar(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    trainer(enable_progress_bar=True, enable_model_summary=True).fit(Noisy(), loader(), loader())
    shown = capsys.readouterr().out
    assert "━" in shown and "6/6" in shown and "Sequential" in shown and r"[red]\x1b[2J" in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")  # The cursor is back.


def test_seed_everything():
    import random

    import numpy as np

    def draws():
        return pl.seed_everything(7), torch.rand(1).item(), np.random.rand(), random.random()

    assert draws() == draws()
    with pytest.raises(pl.ConfigurationError, match="from 0 to 4294967295"):
        pl.seed_everything(-1)


@pytest.mark.parametrize("automatic", [True, False])
def test_at_most_ten_frames_lie_between_fit_and_the_step(automatic):
    class Model(Net):
        automatic_optimization = automatic

        def training_step(self, batch, batch_idx):
            names = [frame.function for frame in inspect.stack(0)]
            depths.append(names.index("fit"))
            return self.loss(batch)

    depths = []
    trainer().fit(Model(), loader())
    assert 0 < max(depths) <= 10
