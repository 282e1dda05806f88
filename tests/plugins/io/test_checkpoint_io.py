"""A checkpoint is written whole or not at all."""

import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.plugins import AsyncCheckpointIO, TorchCheckpointIO

from reference import Scalar, numbers, trainer

STORAGE = TorchCheckpointIO()


def test_20_kills_in_the_middle_of_a_save_lose_nothing():
    STORAGE.save_checkpoint({"weights": torch.zeros(2**22)}, "model.ckpt")
    pause, kills_in_mid_save = random.Random(0).random, 0
    for _ in range(400):
        before = set(Path().glob(".*.partial"))
        if not (child := os.fork()):
            try:
                for version in range(1, 1000):
                    STORAGE.save_checkpoint({"weights": torch.full((2**22,), float(version))}, "model.ckpt")
            finally:
                os._exit(1)
        time.sleep(0.02 + 0.05 * pause())
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        weights = STORAGE.load_checkpoint("model.ckpt")["weights"]
        assert len(weights) == 2**22 and weights.min() == weights.max()
        kills_in_mid_save += bool(set(Path().glob(".*.partial")) - before)
        if kills_in_mid_save == 20:
            break
    assert kills_in_mid_save == 20
    recent, *old = Path().glob(".*.partial")
    for path in old:
        os.utime(path, (0, time.time() - 2 * 3600))
    STORAGE.save_checkpoint({}, "model.ckpt")
    assert sorted(os.listdir()) == [recent.name, "model.ckpt"]  # The killed writers' remains do not pile up.


def test_a_disk_that_fills_up_is_named_and_the_old_file_stays():
    """A limit on the size of files makes writes fail as a full disk does."""
    STORAGE.save_checkpoint({"version": 1}, "model.ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(pl.CheckpointError, match=r"model\.ckpt: .*File too large.*earlier file there is unchanged"):
            STORAGE.save_checkpoint({"weights": torch.zeros(2**20)}, "model.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["model.ckpt"] and STORAGE.load_checkpoint("model.ckpt") == {"version": 1}


def test_the_temporary_file_is_beside_the_target_and_synced_and_the_umask_holds(monkeypatch):
    def fsync(descriptor, real=os.fsync):
        synced.append([path.suffix for path in Path("a folder").iterdir()])
        real(descriptor)

    synced, umask = [], os.umask(0o022)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    try:
        STORAGE.save_checkpoint({}, path := Path("a folder/a::b[1]*.ckpt"))
    finally:
        os.umask(umask)
    assert synced[0] == [".partial"] and path.stat().st_mode & 0o777 == 0o644
    assert list(path.parent.iterdir()) == [path]


def test_a_folder_in_the_way_is_named():
    Path("taken").mkdir()
    with pytest.raises(pl.CheckpointError, match="it is a folder; add a file name"):
        STORAGE.save_checkpoint({}, "taken")


def test_any_file_system_of_fsspec(tmp_path):
    for epochs in (2, 3):
        saver = ModelCheckpoint(f"memory://{tmp_path.name}")
        run = trainer(max_epochs=epochs, callbacks=saver, enable_checkpointing=True)
        run.fit(model := Scalar(), numbers([1]), ckpt_path="last")
    assert model.gradients == [1] and Scalar.load_from_checkpoint(saver.best_model_path).weight == -3
    assert not os.listdir()


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_loading_runs_no_code_unless_asked():
    torch.save({"state_dict": Scalar().state_dict(), "extra": Payload()}, "code.ckpt")
    with pytest.raises(pl.CheckpointError, match="If you trust the file, pass weights_only=False"):
        Scalar.load_from_checkpoint("code.ckpt")
    assert not Path("ran").exists()
    Scalar.load_from_checkpoint("code.ckpt", weights_only=False)
    assert Path("ran").exists()


def test_an_asynchronous_save_takes_its_snapshot_first():
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *arguments):
            assert may_write.wait(10)
            super().save_checkpoint(*arguments)

    may_write, storage, weights, history = threading.Event(), AsyncCheckpointIO(Slow()), torch.zeros(3), [1]
    storage.save_checkpoint({"weights": weights, "tied": weights, "history": history}, "model.ckpt")
    weights += 1
    history.append(2)
    assert not Path("model.ckpt").exists()
    may_write.set()
    saved = storage.load_checkpoint("model.ckpt")
    assert saved["weights"].tolist() == [0, 0, 0] and saved["history"] == [1]
    assert saved["tied"].data_ptr() == saved["weights"].data_ptr()
