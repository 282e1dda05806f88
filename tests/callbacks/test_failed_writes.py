"""After a write has failed, at once or in the background, a ModelCheckpoint names only files that exist."""

import os
import signal
from pathlib import Path

import pytest
import torch

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.plugins import AsyncCheckpointIO, TorchCheckpointIO

from jobs import on_ranks
from reference import Net, assert_same_weights, loader, plain_loop, trainer


class Improving(Net):
    def on_train_epoch_end(self):
        self.log("score", -self.current_epoch)


class FailingOnce(TorchCheckpointIO):
    def __init__(self, epoch, name=""):
        self.epoch, self.name = epoch, name

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["epoch"] == self.epoch and self.name in Path(path).name:
            self.epoch = None
            raise pl.CheckpointError("no space left")
        super().save_checkpoint(checkpoint, path)


def failing_fit(storage, *callbacks, **arguments):
    run = trainer(max_epochs=3, callbacks=list(callbacks), enable_checkpointing=True, plugins=storage, **arguments)
    with pytest.raises(pl.CheckpointError, match="no space left"):
        run.fit(Improving(), loader())
    return run


@pytest.mark.parametrize("wrap", [lambda storage: storage, AsyncCheckpointIO], ids=["at once", "in the background"])
@pytest.mark.parametrize("epoch", [0, 1, 2])
@pytest.mark.parametrize(
    "options",
    [{}, {"monitor": "score", "save_top_k": 2, "save_last": True}, {"monitor": "score", "filename": "best"}],
    ids=["latest", "top 2", "one name"],
)
def test_the_best_is_the_one_before(options, epoch, wrap):
    failing_fit(wrap(FailingOnce(epoch)), saver := ModelCheckpoint(".", **options))
    named = {saver.best_model_path, saver.last_model_path, *saver.best_k_models} - {""}
    assert named == {str(path) for path in Path.cwd().iterdir()}
    if epoch:
        assert_same_weights(Net.load_from_checkpoint(saver.best_model_path).net, plain_loop(loader(), epoch))
        assert saver.best_model_score == (1 - epoch if options else None)


@pytest.mark.parametrize("wrap", [lambda storage: storage, AsyncCheckpointIO], ids=["at once", "in the background"])
def test_a_failure_of_last_leaves_the_best(wrap):
    failing_fit(wrap(FailingOnce(0, "last")), saver := ModelCheckpoint(".", save_last=True))
    assert os.path.exists(saver.best_model_path) and not saver.last_model_path


def test_the_default_callback():
    run = failing_fit(AsyncCheckpointIO(FailingOnce(2)))
    assert torch.load(run.checkpoint_callback.best_model_path)["epoch"] == 1


def test_a_run_that_ends_on_another_error_meanwhile():
    class Breaking(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            assert trainer.current_epoch < 2

    failing_fit(AsyncCheckpointIO(FailingOnce(1)), saver := ModelCheckpoint("."), Breaking())
    assert torch.load(saver.best_model_path)["epoch"] == 0


def test_an_earlier_failure_does_not_cost_the_checkpoint_of_a_sigterm(capsys):
    class Signalled(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 7:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        trainer(max_epochs=2, enable_checkpointing=True, plugins=AsyncCheckpointIO(FailingOnce(0))).fit(
            Signalled(), loader()
        )
    assert torch.load("checkpoints/interrupted.ckpt")["global_step"] == 8
    assert "An earlier checkpoint was not written: no space left" in capsys.readouterr().err


@on_ranks(2, each=[1, 2])
def test_all_ranks_raise_and_name_the_same_files(world_size, epoch):
    savers = ModelCheckpoint(".", "first-{epoch}", "score"), ModelCheckpoint(".", "second-{epoch}")
    failing_fit(AsyncCheckpointIO(FailingOnce(epoch, "first")), *savers, strategy="ddp", devices=world_size)
    assert [torch.load(saver.best_model_path)["epoch"] for saver in savers] == [epoch - 1] * 2
