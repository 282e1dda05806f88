"""The built-in callbacks, loggers and profilers, beyond what test_lightning.py compares."""

import csv
import json
import signal
import time
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import torchere as pl
from torchere.callbacks import EMAWeightAveraging, ModelCheckpoint, ModelSummary, Timer
from torchere.loggers import CSVLogger, TensorBoardLogger

from reference import Net, Scalar, assert_same_weights, loader, numbers, trainer


def test_max_time_stops_training_and_counts_earlier_runs(monkeypatch):
    class Slow(Scalar):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            clock[0] += 60

    clock = [1.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for limit, steps in (("00:00:02:30", 3), ({"minutes": 5}, 5), ({"minutes": 5}, 5)):
        run = trainer(max_epochs=None, max_time=limit, enable_checkpointing=True)
        run.fit(Slow(), numbers([1, 1]), ckpt_path="last")
        assert run.global_step == steps
    trainer(max_epochs=None, callbacks=(timer := Timer({"seconds": 1}, "epoch"))).fit(Slow(), numbers([1, 1]))
    assert (timer.time_elapsed(), timer.time_remaining()) == (120, -119)
    with pytest.raises(pl.ConfigurationError, match='"DD:HH:MM:SS"'):
        trainer(max_time="2h")


@pytest.mark.parametrize("stop", ["max_steps", "a signal in validation"])
def test_an_average_of_the_weights_resumes_exactly(stop):
    class Signalled(Net):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            if self.global_step == 6 and batch_idx == 0:
                signal.raise_signal(signal.SIGTERM)

    def fit(model, ckpt_path=None, **arguments):
        run = trainer(max_epochs=2, callbacks=EMAWeightAveraging(decay=0.5), **arguments)
        run.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
        return run

    if stop == "max_steps":
        fit(Net(), max_steps=4).save_checkpoint("checkpoints/stopped.ckpt")
    else:
        with pytest.raises(SystemExit):
            fit(Signalled())
    (path,) = Path("checkpoints").iterdir()
    assert_same_weights(fit(Net(), path).model, fit(Net()).model)


def test_the_summary(capsys):
    model = Net()
    model.net[0].requires_grad_(False).eval()
    model.example_input_array = [[torch.zeros(5, 4)]]
    trainer(callbacks=ModelSummary(max_depth=2)).fit(model, loader())
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["module", "class", "parameters", "trainable", "mode", "output"]
    assert rows[2] == ["net.0", "Linear", "40", "0", "eval", "[5,", "8]"] and rows[-1] == ["total", "Net", "58", "18"]
    assert model.net.training and not model.net[0].training


def test_one_switch_silences_everything(capfd):
    run = pl.Trainer(max_epochs=1, quiet=True, profiler="simple", accelerator="cpu")
    run.fit(Net(), loader(), loader(), ckpt_path="last")
    run.test(dataloaders=loader())
    assert capfd.readouterr() == ("", "")


def test_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    class Model(pl.Module):
        def __init__(self, sizes, path):
            super().__init__()
            self.save_hyperparameters()
            self.layer, self.example_input_array = nn.Linear(1, 1), torch.zeros(1)

        def forward(self, inputs):
            return self.layer(inputs)

        def training_step(self, batch, batch_idx):
            self.log("value", batch)
            self.logger.experiment.add_text("note", "hello")
            return self(batch).sum()

        configure_optimizers = Scalar.configure_optimizers

    logger = TensorBoardLogger("logs", "trial", log_graph=True, prefix="a")
    run = trainer(logger=logger, log_every_n_steps=1, enable_checkpointing=True)
    run.fit(Model({"width": 1}, Path("data")), numbers([3, 5]))
    found = events.EventAccumulator("logs/trial/version_0").Reload()
    assert [(event.step, event.value) for event in found.Scalars("a-value")] == [(0, 3), (1, 5)]
    assert found.Tags()["graph"] and "note/text_summary" in found.Tags()["tensors"]
    assert b"sizes/width" in found.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == {"sizes": {"width": 1}, "path": "data"}
    assert Path("logs/trial/version_0/checkpoints/epoch=0-step=2.ckpt").exists()


def test_a_logger_of_ones_own_needs_one_method():
    class Mine(pl.loggers.Logger):
        def log_metrics(self, metrics, step=None):
            calls.append((step, metrics))

        def after_save_checkpoint(self, checkpoint_callback):
            calls.append(Path(checkpoint_callback.best_model_path).name)

    class Model(Scalar):
        def on_train_epoch_end(self):
            self.log("=a,b", 2)

    calls = []
    trainer(logger=[Mine(), CSVLogger(".")], callbacks=ModelCheckpoint(), enable_checkpointing=True).fit(
        Model(), numbers([1])
    )
    assert calls == ["epoch=0-step=1.ckpt", (0, {"epoch": 0, "=a,b": 2})]
    assert next(csv.reader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()))[0] == "'=a,b"


def test_the_simple_profiler_shows_where_the_time_goes(capsys):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            with self.trainer.profiler.profile("my part"):
                return self.loss(batch)

        def on_train_epoch_end(self):
            pass

    (run := trainer(profiler="simple", enable_checkpointing=True)).fit(Model(), loader(), loader(12))
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split() == ["action", "seconds", "share", "calls", "mean", "ms"]
    assert sum(float(row.split("%")[0].split()[-1]) for row in rows) == pytest.approx(100, abs=1)
    expected = {"training_step": 6, "my part": 6, "backward": 6, "optimizer step": 6, "validation_step": 4}
    expected |= {"wait for batch": 13, "save checkpoint": 1, "Model.on_train_epoch_end": 1}
    assert {name: run.profiler.calls[name] for name in expected} == expected
    trainer(profiler=pl.profilers.SimpleProfiler("out", "times")).test(Net(), loader(), verbose=False)
    assert "test_step" in Path("out/test-times.txt").read_text() and not capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("batch_size", "recorded"), [(2, 5), (8, 2)])
def test_the_pytorch_profiler_writes_a_trace(batch_size, recorded, capsys):
    trainer(profiler="pytorch").fit(Net(), loader(batch_size))
    events = json.loads(Path("fit.trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert names.count("training_step") == recorded and {"backward", "aten::linear"} <= set(names)
    assert "fit.trace.json" in capsys.readouterr().out


def test_what_is_not_supported_is_refused_by_name_with_what_to_use():
    class Old(pl.Callback):
        def on_epoch_end(self, trainer, module):
            pass

    class Iterating(Net):
        def training_step(self, dataloader_iter):
            pass

    attempts = {
        r'gpus=.*accelerator="cuda"': lambda: trainer(gpus=1),
        "model_registry.*dirpath": lambda: trainer(model_registry="models"),
        "barebones=True.*logger": lambda: trainer(barebones=True, logger=True),
        "enable_graph": lambda: Net().log("loss", 1.0, enable_graph=True),
        "Old.on_epoch_end would never.*on_train_epoch_end": lambda: trainer(callbacks=Old()).fit(Net(), loader()),
        "dataloader_iter.*Take a batch": lambda: trainer().fit(Iterating(), loader()),
    }
    for message, attempt in attempts.items():
        with pytest.raises(pl.ConfigurationError, match=message):
            attempt()
    with pytest.raises(TypeError, match=r"no argument 'max_epoch'\. Did you mean max_epochs"):
        trainer(max_epoch=1)
    with pytest.raises(ImportError, match=r"no CometLogger\..*pass Lightning's own"):
        from torchere.loggers import CometLogger  # noqa: F401


def test_barebones():
    run = pl.Trainer(barebones=True)
    assert (run.callbacks, run.loggers, run.num_sanity_val_steps) == ([], [], 0)
