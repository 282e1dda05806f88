"""Checkpoints and loggers on S3, through the real s3fs. The server is a stand-in: see buckets.py."""

import csv
import io
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest
import torch
import yaml

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.loggers import CSVLogger, TensorBoardLogger
from torchere.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torchere.strategies import FSDPStrategy

import buckets
from jobs import on_ranks
from reference import Net, adam, assert_same_weights, loader, plain_loop, trainer
from test_damage import with_a_flipped_bit

pytestmark = [pytest.mark.heavy, pytest.mark.processes]


@pytest.fixture(scope="module")
def server():
    with buckets.serving() as bucket:
        yield bucket


@pytest.fixture
def bucket(server):
    server.reset()
    return server


class Scored(Net):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()

    def on_train_epoch_end(self):
        self.log("score", [3, 1, 2, 4][self.current_epoch])


def fit(bucket, epochs, saver=None, **arguments):
    saver = saver or ModelCheckpoint(bucket.url, "{step}", save_top_k=-1)
    run = trainer(max_epochs=epochs, callbacks=saver, enable_checkpointing=True, **arguments)
    run.fit(Scored(), loader(), ckpt_path="last")
    assert_same_weights(run.model.net, plain_loop(loader(), epochs))
    return run


def column(bucket, logger, name):
    text = bucket.outsider.cat_file(f"{logger.log_dir}/metrics.csv").decode()
    return [float(row[name]) for row in csv.DictReader(io.StringIO(text)) if row[name]]


def failing_the_first_of_each_kind(outcome=True):
    def fails(request):
        kind = request.method, request.path, *sorted(request.args), request.args.get("prefix"), str(request.range)
        is_new = kind not in seen
        seen.add(kind)
        return is_new and outcome

    seen = set()
    return fails


# Checkpoints


@pytest.mark.parametrize("storage", [TorchCheckpointIO, AsyncCheckpointIO])
def test_top_k_last_and_best(bucket, storage):
    for epochs in (2, 4):
        saver = ModelCheckpoint(f"{bucket.url}/a [1]", "{epoch}", "score", save_top_k=2, save_last=True)
        fit(bucket, epochs, saver, plugins=storage())
    assert bucket.names() == [f"a [1]/{name}.ckpt" for name in ("epoch=1", "epoch=2", "last")]
    assert_same_weights(Scored.load_from_checkpoint(saver.best_model_path).net, plain_loop(loader(), 2))


def test_what_another_process_writes_and_deletes_is_seen(bucket):
    fit(bucket, 1)
    fit(bucket, 2, ModelCheckpoint("local", "{step}"))
    bucket.outsider.put_file("local/step=12.ckpt", newer := f"{bucket.url}/step=12.ckpt")
    assert_same_weights(Scored.load_from_checkpoint(newer).net, plain_loop(loader(), 2))
    assert fit(bucket, 2).ckpt_path == newer
    bucket.outsider.rm_file(newer)
    assert fit(bucket, 1).ckpt_path == f"{bucket.url}/step=6.ckpt"


def test_of_checkpoints_from_one_second_the_furthest_is_last(bucket, monkeypatch):
    monkeypatch.setattr("moto.s3.models.utcnow", lambda: datetime(2025, 1, 1))
    fit(bucket, 4)
    assert len({bucket.outsider.modified(f"{bucket.url}/{name}") for name in bucket.names()}) == 1
    assert fit(bucket, 4).ckpt_path == f"{bucket.url}/step=24.ckpt"  # By name it is neither first nor last.


def test_last_goes_back_from_a_damaged_object(bucket):
    weight, path = fit(bucket, 2).model.net[0].weight, f"{bucket.url}/step=12.ckpt"
    bucket.outsider.pipe_file(path, with_a_flipped_bit(bucket.outsider.cat_file(path), weight))
    with pytest.warns(UserWarning, match=r"goes back to s3://.*step=6\.ckpt.*s3://.*step=12\.ckpt"):
        fit(bucket, 3)


@pytest.mark.parametrize("outcome", [True, "late"])
def test_passing_errors_are_retried(bucket, outcome):
    for epochs in (1, 2):
        bucket.fails = failing_the_first_of_each_kind(outcome)
        run = fit(bucket, epochs, ModelCheckpoint(filename="{step}"), logger=CSVLogger(bucket.url, ""))
        bucket.fails = lambda request: False
        assert run.logger.version == epochs - 1 and column(bucket, run.logger, "score") == [[3, 1][epochs - 1]]
    assert run.ckpt_path == f"{bucket.url}/version_0/checkpoints/step=6.ckpt"


@pytest.mark.parametrize("is_hit", [lambda r: True, lambda r: r.method == "HEAD", lambda r: r.range is not None])
def test_an_outage_is_taken_neither_for_damage_nor_for_an_empty_folder(bucket, is_hit):
    fit(bucket, 2)
    bucket.fails = is_hit
    with pytest.raises(OSError) as caught:
        fit(bucket, 3)
    assert not isinstance(caught.value, FileNotFoundError) and "was tried 5 times" in caught.value.__notes__[0]


@pytest.mark.parametrize("fault", ["outage", "no pickle"])
def test_a_failed_upload_leaves_the_old_object_and_no_parts(bucket, fault):
    (storage := TorchCheckpointIO()).save_checkpoint({"version": 1}, path := f"{bucket.url}/model.ckpt")
    bucket.fails = lambda request: fault == "outage" and request.method == "PUT"
    with pytest.raises(pl.CheckpointError, match=r"model\.ckpt.*earlier file there is unchanged"):
        storage.save_checkpoint({"version": 2 if fault == "outage" else threading.Lock()}, path)
    assert storage.load_checkpoint(path) == {"version": 1} and bucket.names() == ["model.ckpt"]
    assert not [each for each in bucket.outsider.list_multipart_uploads("bucket") if each["Key"] in path]


def test_a_checkpoint_of_several_parts_survives_the_loss_of_each(bucket):
    weights, path = torch.arange(15 * 2**20, dtype=torch.int32), f"{bucket.url}/large.ckpt"
    failed = []
    bucket.fails = lambda r: (part := r.args.get("partNumber")) and part not in failed and not failed.append(part)
    TorchCheckpointIO().save_checkpoint({"weights": weights, "more": torch.ones(2**20)}, path)
    assert failed == ["1", "2"] and TorchCheckpointIO().load_checkpoint(path)["weights"].equal(weights)


@on_ranks(2)
def test_shards_with_passing_errors_and_a_missing_one(world_size):
    def fit(epochs):
        saver = ModelCheckpoint(url, "{step}", "step", mode="max", save_top_k=2)
        arguments = {"strategy": FSDPStrategy(state_dict_type="sharded"), "devices": 2, "enable_checkpointing": True}
        run = trainer(max_epochs=epochs, callbacks=saver, **arguments)
        run.fit(model := Net(optimizer=adam), loader(3), ckpt_path="last")
        assert_same_weights(model.net, plain_loop(loader(6), epochs, optimizer=adam), 1e-5)
        return run

    buckets.require_s3()
    with ExitStack() as stack:
        bucket = stack.enter_context(buckets.serving()) if torch.distributed.get_rank() == 0 else None
        torch.distributed.broadcast_object_list(place := [bucket and (bucket.endpoint, bucket.url)])
        endpoint, url = place[0]
        stack.enter_context(buckets.reaching(endpoint))
        if bucket:
            first = failing_the_first_of_each_kind()
            bucket.fails = lambda request: request.path.endswith("__1_0.distcp") and first(request)
        run = fit(3)
        if bucket:
            assert {name.split(".")[0] for name in bucket.names()} == {"step=8", "step=12"}
            (lost,) = [name for name in bucket.names() if re.match(r"step=12.*__0_0\.distcp", name)]
            bucket.outsider.rm_file(f"{url}/{lost}")
            stack.enter_context(pytest.warns(UserWarning, match=r"step=12\.ckpt.*missing or damaged"))
        run.strategy.barrier()
        assert fit(4).ckpt_path == f"{url}/step=8.ckpt"
        run.strategy.barrier()


# Loggers


def test_jobs_that_start_at_one_moment_get_different_versions(bucket):
    def together(request):  # Each has found version_0 free, and now they claim it one right after the other.
        if request.method == "PUT" and "version_0/.claimed" in request.path:
            time_to_wait = 0.2 * meeting.wait(60)
            threading.Event().wait(time_to_wait)  # moto's conditional write is not atomic.

    meeting, loggers = threading.Barrier(3), [CSVLogger(bucket.url, "") for _ in range(3)]
    bucket.fails = together
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda logger: logger.log_hyperparams({"job": loggers.index(logger)}), loggers))
    assert len({logger.version for logger in loggers}) == 3
    for job, logger in enumerate(loggers):
        assert yaml.safe_load(bucket.outsider.cat_file(f"{logger.log_dir}/hparams.yaml")) == {"job": job}


def test_a_version_that_was_only_looked_at_is_not_shared(bucket):
    first, second = CSVLogger(bucket.url), CSVLogger(bucket.url)
    assert first.log_dir == second.log_dir
    bucket.outsider.pipe_file(f"{first.log_dir}/notes.txt", b"The program's own.")
    first.log_hyperparams({})
    with pytest.warns(UserWarning, match="Another job has taken .*version_0"):
        second.log_hyperparams({})
    assert (first.version, second.version) == (0, 1)


def test_the_table_is_written_whole_and_not_read_back(bucket):
    logger = CSVLogger(bucket.url, version=0, flush_logs_every_n_steps=2)
    for step in range(6):
        logger.log_metrics({"a": step} | ({"b": 9} if step == 3 else {}), step)
    assert not [request for request in bucket.requests if request.method == "GET" and ".csv" in request.path]
    for step, writer in enumerate((CSVLogger(bucket.url, version=0), logger), 6):  # As a spawned rank, and its parent.
        writer.log_metrics({"a": step}, step)
        writer.save()
    assert column(bucket, logger, "a") == list(range(8)) and column(bucket, logger, "b") == [9]


@pytest.mark.parametrize("outcome", [True, "late"])
def test_rows_outlast_an_outage_and_arrive_once(bucket, outcome):
    (logger := CSVLogger(bucket.url, version=0)).log_metrics({"a": 0})
    bucket.fails = lambda request: request.method == "POST" and "uploadId" in request.args and outcome
    with pytest.raises(OSError, match="stand-in is failing"):
        logger.save()
    bucket.fails = lambda request: False
    logger.log_metrics({"a": 1})
    logger.save()
    assert column(bucket, logger, "a") == [0, 1]


def scores_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator(folder).Reload().Scalars("score")]


def test_tensorboard_events_and_hyperparameters(bucket, tmp_path, monkeypatch):
    class Downloading(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 3:
                bucket.outsider.get(logger.log_dir, "during", recursive=True)

    pytest.importorskip("tensorboard")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    logger = TensorBoardLogger(bucket.url)
    fit(bucket, 4, [ModelCheckpoint(), Downloading()], logger=logger)
    bucket.outsider.get(logger.log_dir, "after", recursive=True)
    assert scores_in("during")[:2] == [3, 1] and scores_in("after") == [3, 1, 2, 4]
    assert yaml.safe_load(Path("after/hparams.yaml").read_text()) == {"width": 8}
    assert not list(tmp_path.glob("torchere-events-*"))
    assert not [request for request in bucket.requests if "x-amz-copy-source" in request.headers]


def test_events_that_cannot_be_uploaded_are_kept_and_the_checkpoints_written(bucket):
    pytest.importorskip("tensorboard")
    bucket.fails = lambda request: "tfevents" in request.path
    with pytest.warns(UserWarning, match="TensorBoardLogger could not") as caught:
        run = fit(bucket, 2, ModelCheckpoint(), logger=TensorBoardLogger(bucket.url))
    assert bucket.outsider.exists(run.checkpoint_callback.best_model_path)
    folder = re.search(r"are kept in (\S+)\)", str(caught[-1].message))[1]
    assert scores_in(folder) == [3, 1]
    shutil.rmtree(folder)
