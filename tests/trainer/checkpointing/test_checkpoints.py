"""Which checkpoints are kept, which one is found, and what happens when one cannot be used."""

import math
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.loggers import CSVLogger
from torchere.plugins import AsyncCheckpointIO, TorchCheckpointIO

from reference import Net, Scalar, assert_same_weights, loader, numbers, trainer


class Scored(Scalar):
    def __init__(self, scores=(3, 1, 2, 4), width=1):
        super().__init__()
        self.save_hyperparameters()

    def validation_step(self, batch, batch_idx):
        self.log("score", self.hparams.scores[self.current_epoch % 4])
        self.log("weight", self.weight)


def fit(model=None, ckpt_path=None, values=(1, 1), **arguments):
    run = trainer(**{"max_epochs": 4, "enable_checkpointing": True} | arguments)
    run.fit(model or Scored(), numbers(values), numbers([1]), ckpt_path=ckpt_path)
    return run


def files(folder="."):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.suffix == ".ckpt")


@pytest.mark.parametrize("storage", [TorchCheckpointIO, AsyncCheckpointIO])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, ["epoch=3-step=8"]),
        ({"save_top_k": 0, "save_last": True}, ["last"]),
        ({"save_top_k": -1, "every_n_epochs": 2}, ["epoch=1-step=4", "epoch=3-step=8"]),
        ({"save_top_k": -1, "every_n_train_steps": 3}, ["epoch=1-step=3", "epoch=2-step=6"]),
        ({"train_time_interval": timedelta(microseconds=1)}, ["epoch=3-step=8"]),
        ({"train_time_interval": timedelta(hours=1)}, []),
        ({"monitor": "score", "save_last": True}, ["epoch=1-step=4", "last"]),
        ({"monitor": "score", "mode": "max", "save_top_k": 2}, ["epoch=0-step=2", "epoch=3-step=8"]),
        ({"monitor": "score", "save_top_k": 2, "filename": "best"}, ["best-v1", "best"]),
        ({"monitor": "score", "filename": "{epoch:02d}_{score:.1f}"}, ["epoch=01_score=1.0"]),
        ({"monitor": "score", "filename": "a b/{score:.0f}", "auto_insert_metric_name": False}, ["a b/1"]),
    ],
)
def test_which_checkpoints_are_kept(options, kept, storage):
    fit(callbacks=ModelCheckpoint("kept", **options), plugins=storage())
    assert files("kept") == [f"{name}.ckpt" for name in kept]
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("ending", [{"max_epochs": 60}, {"max_epochs": -1, "max_steps": 120}])
def test_of_very_short_epochs_the_default_saves_one_a_second_and_the_last(ending, monkeypatch):
    class Model(Scored):
        def on_train_epoch_start(self):
            clock[0] = self.current_epoch / 16

        def on_save_checkpoint(self, checkpoint):
            saved.append(self.current_epoch)

    clock, saved = [0], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    fit(Model(), **ending)
    assert saved == [*range(20), 35, 51, 59] and files() == ["checkpoints/epoch=59-step=120.ckpt"]


@pytest.mark.parametrize("interval", [2, None])
def test_a_checkpoint_by_steps_is_ranked_by_the_validation_of_that_step(interval):
    saver = ModelCheckpoint(".", "{step}_{weight:.0f}", "weight", every_n_train_steps=2, save_top_k=-1)
    fit(values=[1] * (4 if interval else 2), max_steps=4, val_check_interval=interval, callbacks=saver)
    assert files() == ["step=2_weight=-2.ckpt", "step=4_weight=-4.ckpt"]


def test_a_run_resumed_into_another_dirpath_keeps_its_own_best():
    path = fit(callbacks=ModelCheckpoint("first", monitor="score"), max_epochs=2).checkpoint_callback.best_model_path
    fit(callbacks=ModelCheckpoint("second", monitor="score"), ckpt_path=path)
    assert files() == ["first/epoch=1-step=4.ckpt", "second/epoch=2-step=6.ckpt"]


def test_a_score_that_is_nan_is_never_the_best():
    best = fit(Scored([math.nan, 2, math.nan, 3]), callbacks=ModelCheckpoint(monitor="score")).checkpoint_callback
    assert best.best_model_score == 2 and files() == ["checkpoints/epoch=1-step=4.ckpt"]


@pytest.mark.parametrize("wrap", [lambda storage: storage, AsyncCheckpointIO])
def test_an_old_file_goes_only_once_the_new_one_is_safe(wrap):
    class FillingUp(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["epoch"] == 2:
                raise pl.CheckpointError("no space left")
            super().save_checkpoint(checkpoint, path)

    with pytest.raises(pl.CheckpointError, match="no space left"):
        fit(plugins=wrap(FillingUp()))
    assert files() == ["checkpoints/epoch=1-step=4.ckpt"]


def test_non_finite_weights_never_replace_a_good_checkpoint():
    class Diverging(Scored):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch * (math.inf if self.current_epoch == 2 else 1), batch_idx)

    with pytest.warns(UserWarning, match="earlier ones are kept: weight is no longer finite"):
        run = fit(Diverging(), callbacks=ModelCheckpoint(save_last=True))
        run.save_checkpoint("checkpoints/last.ckpt")
    assert files("checkpoints") == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert torch.load("checkpoints/last.ckpt")["state_dict"]["weight"] == -4


def test_a_buffer_that_was_always_infinite_is_no_obstacle():
    (model := Scored()).register_buffer("mask", torch.tensor(-math.inf))
    fit(model)
    assert files() == ["checkpoints/epoch=3-step=8.ckpt"]


def test_one_command_both_starts_and_resumes(capsys):
    assert fit(logger=True, max_epochs=1, ckpt_path="last").ckpt_path is None
    assert "so training starts afresh" in capsys.readouterr().err
    for version, epochs in enumerate((2, 4)):
        run = fit(logger=True, max_epochs=epochs, ckpt_path="last")
        found = Path(f"lightning_logs/version_{version}/checkpoints/epoch={version}-step={2 * version + 2}.ckpt")
        assert f"Resuming from {found.absolute()}" in capsys.readouterr().err
    assert run.model.weight == -8 and run.model.gradients == [1] * 4


def test_last_looks_only_where_this_run_would_save():
    fit(logger=CSVLogger(".", "other"))
    fit(callbacks=ModelCheckpoint("elsewhere"), max_epochs=1)
    assert fit(logger=CSVLogger(".", "mine"), ckpt_path="last").ckpt_path is None
    resumed = fit(logger=CSVLogger(".", "mine"), callbacks=ModelCheckpoint("elsewhere"), ckpt_path="last")
    assert resumed.ckpt_path.endswith("elsewhere/epoch=0-step=2.ckpt")


def test_last_refuses_another_trials_checkpoint():
    class Other(Scored):
        pass

    path = fit().checkpoint_callback.best_model_path
    with pytest.raises(pl.CheckpointError, match=r"width was 1 and is 2.*its own logger name or dirpath"):
        fit(Scored(width=2), ckpt_path="last")
    with pytest.raises(pl.CheckpointError, match=r"it holds a Scored, not a .*Other"):
        fit(Other(), ckpt_path="last")
    assert fit(Scored(width=2), ckpt_path=path, max_epochs=5).global_step == 10


def test_last_tells_trials_apart_by_what_is_no_plain_data_and_not_by_what_training_changed():
    class Annealed(Scored):
        def on_train_epoch_end(self):
            self.hparams.width /= 2

    fit(Annealed(), max_epochs=1)
    assert fit(Annealed(), "last", max_epochs=2).ckpt_path
    with pytest.warns(UserWarning, match="not plain data"):
        fit(Scored(width=torch.nn.ReLU), max_epochs=1)
        assert fit(Scored(width=torch.nn.ReLU), "last", max_epochs=2).ckpt_path
    with pytest.raises(pl.CheckpointError, match="width was 'ReLU' and is 'Tanh'"):
        fit(Scored(width=torch.nn.Tanh), "last")


@pytest.mark.parametrize("when", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 2}])
def test_a_callback_whose_turn_came_after_the_resumed_checkpoint_keeps_its_best(when):
    def best_epoch(*lengths):
        for max_epochs in lengths:
            latest = ModelCheckpoint(f"{lengths}", "latest", **when)
            best = ModelCheckpoint(f"{lengths}", "best", "score", save_weights_only=True, **when)
            fit(Scored((5, 4, 1, 3)), "last", callbacks=[latest, best], max_epochs=max_epochs)
        return torch.load(best.best_model_path)["epoch"], files(f"{lengths}")

    assert best_epoch(3, 4) == best_epoch(4) == (2, ["best.ckpt", "latest.ckpt"])


def test_a_callback_that_did_get_its_turn_saves_no_second_copy():
    for max_epochs, path in ((3, None), (4, "latest/latest.ckpt")):
        callbacks = [ModelCheckpoint("latest", "latest"), ModelCheckpoint("best", "{epoch}", "score", save_top_k=2)]
        fit(Scored((5, 2, 1, 3)), path, callbacks=callbacks, max_epochs=max_epochs)
    assert files("best") == ["epoch=1.ckpt", "epoch=2.ckpt"]


def test_resumed_runs_leave_no_files_behind_but_one_that_the_user_named():
    for max_epochs in (1, 2, 3):
        fit(ckpt_path="last", callbacks=ModelCheckpoint("saved"), max_epochs=max_epochs)
    assert files("saved") == ["epoch=2-step=6.ckpt"]
    fit(ckpt_path="saved/epoch=2-step=6.ckpt", callbacks=ModelCheckpoint("saved"))
    assert files("saved") == ["epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt"]


def test_weights_that_were_not_validated_take_no_earlier_score():
    fit(callbacks=ModelCheckpoint("saved", "{step}", "score", save_top_k=2), max_steps=5)
    assert files("saved") == ["step=2.ckpt", "step=4.ckpt"]


def test_a_run_that_is_stopped_between_validations_leaves_a_checkpoint():
    class Stopper(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop = trainer.global_step == 3

    fit(callbacks=Stopper(), check_val_every_n_epoch=3)
    assert files() == ["checkpoints/epoch=1-step=3.ckpt"]


def test_last_and_best_in_a_moved_folder_with_another_extension():
    def saver(folder):
        callback = ModelCheckpoint(folder, monitor="score")
        callback.FILE_EXTENSION = ".pt"
        return callback

    fit(callbacks=saver("old"))
    Path("old").rename("new")
    for wanted in ("last", "best"):
        (run := trainer(callbacks=saver("new"), enable_checkpointing=True)).validate(Scored(), numbers([1]), wanted)
        assert run.ckpt_path.endswith("new/epoch=1-step=4.pt")


def test_last_says_when_there_are_only_weights(capsys):
    for _ in range(2):
        fit(ckpt_path="last", callbacks=ModelCheckpoint("saved", save_weights_only=True))
    assert "hold only weights, so training starts afresh" in capsys.readouterr().err


def test_best_and_last_in_the_other_entry_points():
    def weight(run, ckpt_path, model=None):
        return run.validate(model, numbers([1]), ckpt_path, verbose=False)[0]["weight"]

    def fresh():
        return trainer(enable_checkpointing=True, callbacks=ModelCheckpoint(monitor="score", save_last=True))

    for wanted in ("last", "best"):
        with pytest.raises(pl.CheckpointError, match=f"no checkpoint in .*ckpt_path='{wanted}'"):
            weight(fresh(), wanted, Scored())
    run = fit(callbacks=ModelCheckpoint(monitor="score", save_last=True))
    assert [weight(run, wanted) for wanted in (None, "last", "best")] == [-4, -8, -4]
    assert [weight(fresh(), wanted, Scored()) for wanted in ("last", "best")] == [-8, -4]


def test_a_resumed_run_competes_with_the_earlier_best():
    fit(callbacks=ModelCheckpoint(monitor="score", save_last=True), logger=True, max_epochs=3)
    run = fit(callbacks=ModelCheckpoint(monitor="score", save_last=True), logger=True, ckpt_path="last")
    assert run.checkpoint_callback.best_model_path.endswith("version_0/checkpoints/epoch=1-step=4.ckpt")
    assert Path(run.checkpoint_callback.best_model_path).exists() and run.global_step == 8


def test_a_datamodule_and_a_callback_get_their_state_back():
    class Keeper:
        state = None

        def state_dict(self):
            return {"state": self.state}

        def load_state_dict(self, state_dict):
            self.state = state_dict["state"]

    class Data(Keeper, pl.DataModule):
        def train_dataloader(self):
            return numbers([1])

    class Note(Keeper, pl.Callback):
        pass

    data, note = Data(), Note()
    data.state, note.state = "of the data", "of the callback"
    trainer(callbacks=note, enable_checkpointing=True).fit(Scalar(), data)
    trainer(callbacks=(note := Note()), enable_checkpointing=True).fit(Scalar(), data := Data(), ckpt_path="last")
    assert (data.state, note.state) == ("of the data", "of the callback")


def test_checkpoints_that_cannot_be_used_are_explained_and_nothing_changes():
    (run := trainer()).fit(Net(), loader())
    run.save_checkpoint("good.ckpt")
    run.save_checkpoint("weights.ckpt", weights_only=True)
    good = torch.load("good.ckpt")
    Path("cut.ckpt").write_bytes(Path("good.ckpt").read_bytes()[:2000])
    Path("empty.ckpt").touch()
    torch.save(good | {"torchere_format": 99}, "newer.ckpt")
    torch.save(good | {"state_dict": good["state_dict"] | {"net.3.bias": torch.ones(9)}}, "other.ckpt")
    torch.save(good["state_dict"], "bare.ckpt")
    messages = {
        "cut": "cut short, damaged or no checkpoint",
        "empty": "cut short, damaged or no checkpoint",
        "newer": "is in format 99.*Upgrade torchere",
        "other": r"do not fit this Net.*net\.3\.bias",
        "bare": "load_state_dict",
        "weights": "only weights.*load_from_checkpoint",
    }
    for name, message in messages.items():
        with pytest.raises(pl.CheckpointError, match=f"{name}.ckpt.*{message}"):
            trainer().fit(model := Net(), loader(), ckpt_path=f"{name}.ckpt")
        assert_same_weights(model, Net())
    with pytest.raises(FileNotFoundError, match=r"no checkpoint file at missing\.ckpt"):
        trainer().fit(Net(), loader(), ckpt_path="missing.ckpt")


def test_lightnings_forms_of_map_location():
    (run := trainer()).fit(model := Net(), loader())
    run.save_checkpoint("saved.ckpt")
    assert_same_weights(Net.load_from_checkpoint("saved.ckpt", map_location=lambda storage, _: storage), model)
    elsewhere = Net.load_from_checkpoint("saved.ckpt", map_location=lambda *_: torch.UntypedStorage(device="meta"))
    assert elsewhere.device.type == "meta"
    assert type(pl.DataModule.load_from_checkpoint("saved.ckpt", map_location="cpu")) is pl.DataModule
