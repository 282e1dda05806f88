"""Checkpoints that are saved when training fails, and users' own kinds of Checkpoint."""

import os

import pytest
import torch
import yaml

import torchere as pl
from torchere.callbacks import Checkpoint, ModelCheckpoint, OnExceptionCheckpoint

from jobs import on_ranks
from reference import Net, assert_same_weights, loader, plain_loop, trainer

HOOKS = ["on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
HOOKS += ["on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end", "on_train_end"]


def failing_in(hook, from_step=8):
    def fail(self, trainer, *_):
        if trainer.global_step >= from_step:
            raise RuntimeError("Out of luck")

    return type("Failing", (pl.Callback,), {hook: fail})()


def fit(*callbacks, model=None, ckpt_path=None, batch_size=4, **arguments):
    model, fitting = model or Net(), trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=2, **arguments)
    fitting.fit(model, loader(batch_size), loader(), ckpt_path=ckpt_path)
    return model


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_resume_from_wherever_it_failed_repeats_and_skips_no_batch(hook, accumulate):
    def saving():
        return ModelCheckpoint("saved", every_n_epochs=9, save_on_exception=True)

    with pytest.raises(RuntimeError, match="Out of luck"):
        fit(saving(), failing_in(hook, 8 // accumulate), accumulate_grad_batches=accumulate)
    assert len(os.listdir("saved")) == 1
    resumed = fit(saving(), ckpt_path="last", accumulate_grad_batches=accumulate)
    assert_same_weights(resumed.net, plain_loop(loader(4 * accumulate), epochs=2), 1e-6)


def test_it_leaves_the_best_checkpoint_alone():
    saving = ModelCheckpoint("saved", "best", monitor="val_loss", save_on_exception=True, save_last=True)
    with pytest.raises(RuntimeError, match="Out of luck"):
        fit(saving, failing_in("on_train_batch_start"))
    steps = {name: torch.load(f"saved/{name}")["global_step"] for name in os.listdir("saved")}
    assert steps == {"best.ckpt": 6, "best-v1.ckpt": 8, "last.ckpt": 8}
    assert saving.best_model_path.endswith("best.ckpt")


def test_the_same_program_goes_on_after_a_failure_and_then_tidies_up():
    with pytest.raises(RuntimeError, match="Out of luck"):
        fit(OnExceptionCheckpoint("saved"), failing_in("on_train_batch_start"))
    assert os.listdir() == ["saved"] and os.listdir("saved") == ["on_exception.ckpt"]
    trainer(callbacks=OnExceptionCheckpoint("saved"), enable_checkpointing=True).test(Net(), loader())
    model = Net()
    model.net[0].weight.data.zero_()  # So that training from the start would end elsewhere.
    assert_same_weights(fit(OnExceptionCheckpoint("saved"), model=model).net, plain_loop(loader(), epochs=2))
    assert os.listdir("saved") == []


def test_a_resume_that_fails_does_not_overwrite_the_file():
    with pytest.raises(RuntimeError, match="Out of luck"):
        fit(OnExceptionCheckpoint("saved"), failing_in("on_train_batch_start"))
    other = Net()
    other.net[3] = torch.nn.Linear(8, 3)
    with pytest.raises(pl.CheckpointError):
        fit(OnExceptionCheckpoint("saved"), model=other)
    assert torch.load("saved/on_exception.ckpt")["global_step"] == 8


def test_a_failed_save_does_not_bury_the_cause(capsys):
    with pytest.raises(RuntimeError, match="Out of luck"):
        fit(OnExceptionCheckpoint("saved"), failing_in("on_train_batch_start"), failing_in("on_save_checkpoint"))
    assert "No checkpoint could be saved after the exception" in capsys.readouterr().err


@on_ranks(2)
def test_ranks_that_all_fail_save_together(world_size):
    ranks = {"strategy": "ddp", "devices": world_size, "batch_size": 2}
    with pytest.raises(RuntimeError, match="Out of luck"):
        fit(OnExceptionCheckpoint("saved"), failing_in("on_train_batch_start"), **ranks)
    resumed = fit(OnExceptionCheckpoint("saved"), **ranks)
    assert resumed.trainer.ckpt_path.endswith("on_exception.ckpt")
    assert_same_weights(resumed.net, plain_loop(loader(), epochs=2), 1e-6)


def test_a_checkpoint_class_of_ones_own_comes_last_and_replaces_the_default():
    class Own(Checkpoint):
        dirpath = "own"

        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(f"own/{trainer.current_epoch}.ckpt")

    model = fit(own := Own(), other := pl.Callback())
    assert model.trainer.callbacks == [other, own] and model.trainer.checkpoint_callback is own
    assert os.listdir() == ["own"]
    assert fit(Own(), ckpt_path="last").trainer.ckpt_path.endswith("own/1.ckpt")


def test_the_scores_as_yaml():
    fit(saving := ModelCheckpoint("saved", monitor="val_loss", save_top_k=2))
    saving.to_yaml()
    with open("saved/best_k_models.yaml") as file:
        assert yaml.safe_load(file) == {path: score.item() for path, score in saving.best_k_models.items()} != {}


def test_a_path_that_is_assigned_to_the_trainer_serves_its_next_call():
    trained = fit(saving := ModelCheckpoint("saved"))
    testing = trainer()
    testing.ckpt_path = saving.best_model_path
    testing.test(loaded := Net(), loader())
    testing.test(untouched := Net(), loader())
    assert_same_weights(loaded, trained)
    assert_same_weights(untouched, Net())


def test_a_resume_names_the_callbacks_whose_state_it_drops():
    fit(saving := ModelCheckpoint("saved"), pl.callbacks.EarlyStopping("val_loss"))
    with pytest.warns(UserWarning, match="callbacks that this Trainer lacks.*: EarlyStopping{'monitor': 'val_loss'"):
        fit(ckpt_path=saving.best_model_path)
