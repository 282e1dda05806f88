"""The arguments of built-in callbacks, loggers, profilers and plugins are checked at construction."""

import inspect
import math
import pickle
import signal
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import torchere as pl
from torchere import callbacks, loggers, profilers
from torchere.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint, Timer, WeightAveraging
from torchere.loggers import CSVLogger, TensorBoardLogger
from torchere.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torchere.plugins.environments import SLURMEnvironment
from torchere.profilers import PyTorchProfiler

from reference import Scalar, numbers, trainer

REQUIRED = {"monitor": "loss", "save_dir": "logs", "dirpath": "saved"}
REQUIRED |= {"pruning_fn": "l1_unstructured", "swa_lrs": 0.1, "batch_size_fn": len}
CLASSES = {getattr(package, name) for package in (callbacks, loggers, profilers) for name in package.__all__}
CLASSES -= {pl.Callback, callbacks.EarlyStoppingReason, loggers.Logger}
CLASSES = sorted(CLASSES | {AsyncCheckpointIO, SLURMEnvironment}, key=str)


def build(cls, **arguments):
    if client := {TensorBoardLogger: "tensorboard", loggers.WandbLogger: "wandb", loggers.MLFlowLogger: "mlflow"}.get(
        cls
    ):
        pytest.importorskip(client)
    known = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in REQUIRED.items() if name in known} | arguments)


@pytest.mark.parametrize("cls", CLASSES)
def test_every_argument_is_checked(cls):
    for name, parameter in inspect.signature(cls).parameters.items():
        name = "misspelt" if parameter.kind is parameter.VAR_KEYWORD else name
        with pytest.raises(pl.ConfigurationError, match=rf"^{cls.__name__}\({name}=\['nonsense'\]\): \w+"):
            build(cls, **{name: ["nonsense"]})


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (ModelCheckpoint, {"every_n_train_steps": -1}),
        (ModelCheckpoint, {"every_n_epochs": 0.5}),
        (ModelCheckpoint, {"train_time_interval": 60}),
        (ModelCheckpoint, {"train_time_interval": timedelta(-1)}),
        (ModelCheckpoint, {"save_last": "no"}),
        (ModelCheckpoint, {"save_top_k": -2}),
        (ModelCheckpoint, {"save_top_k": 2, "monitor": None}),
        (ModelCheckpoint, {"filename": "{epoch"}),
        (ModelCheckpoint, {"filename": "{loss:2.f}"}),
        (ModelCheckpoint, {"filename": "best", "save_top_k": 2, "enable_version_counter": False}),
        (ModelCheckpoint, {"filename": "last", "save_last": True, "enable_version_counter": False}),
        (EarlyStopping, {"monitor": None}),
        (EarlyStopping, {"patience": -1}),
        (EarlyStopping, {"min_delta": "1e-3"}),
        (EarlyStopping, {"stopping_threshold": 2, "divergence_threshold": 1}),
        (EarlyStopping, {"stopping_threshold": 1, "divergence_threshold": 2, "mode": "max"}),
        (Timer, {"duration": {"hour": 1}}),
        (Timer, {"duration": 60}),
        (Timer, {"duration": timedelta(-1)}),
        (EMAWeightAveraging, {"decay": 1.5}),
        (WeightAveraging, {"device": "gpu"}),
        (WeightAveraging, {"avg_fn": min, "multi_avg_fn": min}),
        (CSVLogger, {"save_dir": None}),
        (CSVLogger, {"flush_logs_every_n_steps": "10"}),
        (TensorBoardLogger, {"flush_secs": "10"}),
        (PyTorchProfiler, {"sort_by_key": "slowest"}),
        (PyTorchProfiler, {"schedule": {"wait": 1}}),
        (AsyncCheckpointIO, {"checkpoint_io": TorchCheckpointIO}),
        (SLURMEnvironment, {"requeue_signal": signal.SIGHUP}),
    ],
)
def test_nonsense_is_refused_by_name(cls, arguments):
    with pytest.raises(pl.ConfigurationError, match=rf"^{cls.__name__}\({next(iter(arguments))}="):
        build(cls, **arguments)


def test_a_negative_min_delta_gets_a_warning():
    with pytest.warns(UserWarning, match="min_delta=-0.1.*positive"):
        EarlyStopping("loss", min_delta=-0.1)


def test_ordinary_variants_work():
    options = pytest.importorskip("omegaconf").OmegaConf.create({"hours": 1})
    saver = ModelCheckpoint(
        Path("out"), Path("{step:03d}"), every_n_train_steps=2e0, save_top_k=np.int64(-1), verbose=0
    )
    stopper = EarlyStopping("epoch", np.float32(0.1), math.inf, verbose=2)
    everything = [saver, stopper, Timer(options), ModelCheckpoint("links", save_last="link"), WeightAveraging("cpu")]
    logger = CSVLogger(Path("logs"), Path("a/b"), np.int64(3), prefix=None)
    profiler = PyTorchProfiler(sort_by_key="cuda_time_total", row_limit=-1, record_shapes=1, schedule=None)
    everything, logger, profiler = pickle.loads(pickle.dumps((everything, logger, profiler)))
    trainer(callbacks=everything, logger=logger, enable_checkpointing=True).fit(Scalar(), numbers([1] * 4))
    assert sorted(path.name for path in Path("out").iterdir()) == ["step=002.ckpt", "step=004.ckpt"]
    assert Path("links/last.ckpt").exists() and logger.log_dir == "logs/a/b/version_3"
    assert everything[2].duration == timedelta(hours=1) and profiler.row_limit == -1


def test_an_interval_of_no_time_saves_after_each_update():
    saver = ModelCheckpoint("out", train_time_interval=timedelta(0), save_top_k=-1)
    trainer(callbacks=saver, enable_checkpointing=True).fit(Scalar(), numbers([1] * 3))
    assert len(list(Path("out").iterdir())) == 3
