"""A failing logger costs neither a checkpoint nor the run, and its files stay readable."""

import csv
import os
import random
import resource
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import yaml

from torchere.loggers import CSVLogger, Logger, TensorBoardLogger

from reference import Net, assert_same_weights, loader, plain_loop, trainer

METHODS = ["log_metrics", "log_hyperparams", "log_graph", "save", "after_save_checkpoint", "state_dict", "finalize"]


class Logging(Net):
    def __init__(self, signalled_at=None):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_start(self, batch, batch_idx):
        self.log("number", self.global_step)
        if self.global_step == self.hparams.signalled_at:
            os.kill(os.getpid(), signal.SIGTERM)


def unreachable(*methods):
    def fail(self, *args, **kwargs):
        raise ConnectionError("the server does not answer")

    working = {"log_metrics": lambda *args, **kwargs: None, "finalize": lambda *args: None}
    return type("Tracker", (Logger,), working | dict.fromkeys(methods, fail))()


def rows(logger):
    with open(Path(logger.log_dir, "metrics.csv"), newline="") as file:
        return list(csv.DictReader(file))


@contextmanager
def files_limited_to(size):
    """Writes then fail as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("method", METHODS)
def test_the_run_its_checkpoints_and_other_loggers_go_on_after_one_warning(method):
    loggers = [unreachable(method), CSVLogger("logs")]
    run = trainer(max_epochs=2, logger=loggers, enable_checkpointing=True, log_every_n_steps=1)
    with pytest.warns(UserWarning, match="Tracker could not .*ConnectionError: the server does not answer") as caught:
        run.fit(Logging(), loader())
    assert len([warning for warning in caught if "could not" in str(warning.message)]) == 1
    assert_same_weights(Net.load_from_checkpoint(run.checkpoint_callback.best_model_path).net, plain_loop(loader(), 2))
    assert [float(row["number"]) for row in rows(loggers[1])] == list(range(12))


def test_after_sigterm_the_checkpoint_does_not_wait_for_the_logger():
    class Watching(CSVLogger):
        def save(self):
            found.append(Path(self.log_dir, "checkpoints/interrupted.ckpt").exists())
            raise TimeoutError

    found, logger = [], Watching("logs")
    model = Logging(signalled_at=2)
    model.on_train_start = found.clear
    with pytest.raises(SystemExit, match="143"), pytest.warns(UserWarning, match="Watching could not"):
        trainer(logger=logger).fit(model, loader())
    assert found and all(found)
    assert torch.load(Path(logger.log_dir, "checkpoints/interrupted.ckpt"))["global_step"] == 3


@pytest.mark.parametrize("later", ["a", "new column"])
def test_a_full_disk_tears_no_row_and_loses_none(later):
    logger, logged = CSVLogger("logs"), [("a" if step < 20 else later, step + 0.125) for step in range(40)]
    for step, (name, value) in enumerate(logged):
        logger.log_metrics({name: value}, step)
        if step == 19:
            logger.save()
    before = Path(logger.log_dir, "metrics.csv").read_bytes()
    with files_limited_to(len(before) + 59), pytest.raises(OSError, match="too large"):
        logger.save()
    assert [path.read_bytes() for path in Path(logger.log_dir).iterdir()] == [before]
    logger.save()
    assert [(name, float(row[name])) for (name, _), row in zip(logged, rows(logger), strict=True)] == logged


def test_a_table_that_cannot_be_written_is_not_tried_at_every_step():
    logger, failures = CSVLogger("logs", version=0, flush_logs_every_n_steps=10), []
    Path(logger.log_dir, "metrics.csv").mkdir(parents=True)
    for step in range(30):
        try:
            logger.log_metrics({"a": step}, step)
        except IsADirectoryError:
            failures.append(step)
    assert failures == [9, 19, 29]


def test_a_full_disk_keeps_the_earlier_hyperparameters():
    (logger := CSVLogger("logs")).log_hyperparams({"a": 1})
    with files_limited_to(20), pytest.raises(OSError, match="too large"):
        logger.log_hyperparams({"b": "long" * 20})
    assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == {"a": 1}


def test_a_row_that_a_crash_cut_short_is_dropped():
    (logger := CSVLogger("logs", version=0)).log_metrics({"a": 3}, 13)
    Path(logger.log_dir).mkdir(parents=True)
    Path(logger.log_dir, "metrics.csv").write_bytes(b"a,step\r\n1,11\r\n2,1")
    logger.save()
    assert rows(logger) == [{"a": "1", "step": "11"}, {"a": "3", "step": "13"}]


def test_a_killed_logger_leaves_readable_files():
    pause = random.Random(0).random
    for version in range(15):
        logger = CSVLogger("logs", version=version, flush_logs_every_n_steps=3)
        if not (child := os.fork()):
            try:
                for step in range(10**6):
                    logger.log_hyperparams({"text": "word " * 500, "end": step})
                    logger.log_metrics({f"column {step // 9}": step}, step)
            finally:
                os._exit(1)
        while not Path(logger.log_dir, "metrics.csv").exists():
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.005)
        time.sleep(0.05 * pause())
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert "end" in yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
        assert len(found := rows(logger)) >= 3
        assert all(row["step"] == row[f"column {step // 9}"] == str(step) for step, row in enumerate(found))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_writes_again_once_there_is_room():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    earlier = set(threading.enumerate())
    (logger := TensorBoardLogger("logs")).log_metrics({"a": 1}, 1)
    (writing,) = set(threading.enumerate()) - earlier
    logger.save()
    with files_limited_to(1), pytest.raises(OSError, match="too large"):
        while True:  # Its thread finds out in its own time.
            with suppress(OSError):
                logger.log_metrics({"lost": 0}, 2)
            logger.save()
    writing.join()  # Or pytest would report its error under the next test.
    logger.log_metrics({"a": 3}, 3)
    logger.finalize("success")
    assert [event.value for event in events.EventAccumulator(logger.log_dir).Reload().Scalars("a")] == [1, 3]


def test_a_killed_tensorboard_logger_leaves_what_it_had_saved():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("torch.utils.tensorboard")
    logger = TensorBoardLogger("logs", version=0)
    if not (child := os.fork()):
        try:
            for step in range(200):
                logger.log_metrics({"a": step}, step)
                if step == 99:
                    logger.save()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    values = [event.value for event in events.EventAccumulator(logger.log_dir).Reload().Scalars("a")]
    assert len(values) >= 100 and values == list(range(len(values)))
