"""The same programs on the real Lightning 2.6.6 and on torchere."""

import inspect
import logging
from pathlib import Path

import pytest
import torch

import torchere

from lightning_programs import PLAIN, PROGRAMS, averaged, regressor
from reference import assert_same_weights, fp16, loader

lightning = pytest.importorskip("lightning.pytorch")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = [pytest.mark.lightning_trainer, pytest.mark.filterwarnings("ignore")]  # Lightning has much advice.


def watcher(pl):
    """A callback that notes every hook of Lightning's, with the counters. ``also`` makes a module's class do so."""

    def noting(name, base):
        def hook(self, *args, **kwargs):
            trainer = self.trainer if isinstance(self, pl.LightningModule) else args[0]
            if watch.is_on:
                watch.calls.append((type(self).__name__, name, trainer.current_epoch, trainer.global_step))
            return getattr(base, name)(self, *args, **kwargs)

        return hook

    def watching(base, lightnings, more=()):
        names = [name for name in dir(lightnings) if name.startswith("on_") or name in ("setup", "teardown", *more)]
        names = [name for name in names if callable(getattr(lightnings, name)) and name != "on_load_checkpoint"]
        return type(base.__name__, (base,), {name: noting(name, base) for name in names})

    def also(cls):
        steps = [name for name in ("training_step", "test_step") if name in vars(cls)]
        watched = watching(cls, lightning.LightningModule, ("configure_optimizers", *steps))
        for name in ("on_validation_model_train", "on_test_model_train"):  # To override these changes what happens.
            delattr(watched, name)
        return watched

    watch = watching(pl.Callback, lightning.Callback)()
    watch.calls, watch.is_on, watch.also, watch.pause = [], True, also, lambda: setattr(watch, "is_on", False)
    return watch


def outcome(program, pl, monkeypatch, tmp_path):
    (tmp_path / pl.__name__).mkdir()
    monkeypatch.chdir(tmp_path / pl.__name__)
    pl.seed_everything(1)
    trainer, more = program(pl, watch := watcher(pl))
    counters = (trainer.current_epoch, trainer.global_step)
    return (
        watch.calls,
        trainer.lightning_module,
        {"counters": counters, "metrics": dict(trainer.callback_metrics), "more": more},
    )


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [approximately(item) for item in value]
    return pytest.approx(value, rel=1e-5, abs=1e-7) if isinstance(value, float) else value


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_equal_weights_metrics_files_and_hook_order(program, monkeypatch, tmp_path):
    their_calls, their_model, theirs = outcome(program, lightning, monkeypatch, tmp_path)
    calls, model, ours = outcome(program, torchere, monkeypatch, tmp_path)
    assert_same_weights(model, their_model, 1e-6 if program is averaged else 0)  # Which we blend in one operation.
    assert plain(ours) == approximately(plain(theirs))
    assert calls == their_calls


@pytest.mark.parametrize("saved", ["epoch=0", "step=3", "step=6", "step=9", "after validation", "after fit"])
def test_training_carries_on_from_a_checkpoint_of_lightnings(saved, capsys):
    def savers(pl):
        make = pl.callbacks.ModelCheckpoint
        return [
            make(".", "{epoch}", save_top_k=-1),
            make(".", "{step}", save_top_k=-1, every_n_train_steps=3),
            make(".", "after validation", monitor="val_loss", save_on_train_epoch_end=False, every_n_epochs=2),
            pl.callbacks.EarlyStopping("val_loss", patience=9),
        ]

    first = lightning.Trainer(**PLAIN, max_epochs=2, callbacks=savers(lightning), logger=False)
    first.fit(regressor(lightning)(), loader(), loader())
    first.save_checkpoint("after fit.ckpt")
    (unbroken := lightning.Trainer(**PLAIN, max_epochs=3, logger=False)).fit(regressor(lightning)(), loader(), loader())

    model = regressor(torchere).load_from_checkpoint(f"{saved}.ckpt")
    resumed = torchere.Trainer(**PLAIN, max_epochs=3, callbacks=savers(torchere), logger=False)
    resumed.fit(model, loader(), loader(), ckpt_path=f"{saved}.ckpt")
    assert_same_weights(model, unbroken.lightning_module)
    assert (resumed.current_epoch, resumed.global_step, resumed.progress.updates) == (3, 18, 18)
    assert resumed.optimizers[0].param_groups[0]["lr"] == unbroken.optimizers[0].param_groups[0]["lr"]
    assert "Lightning keeps no random state" in capsys.readouterr().err


def test_the_loss_scale_of_a_checkpoint_of_lightnings_is_kept():
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    plugin = lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    lightning.Trainer(**PLAIN, max_epochs=1, plugins=plugin, logger=False).fit(regressor(lightning)(), loader())
    resumed = torchere.Trainer(**PLAIN, max_epochs=2, precision=fp16(), logger=False)
    resumed.fit(regressor(torchere)(), loader(), ckpt_path=next(Path().rglob("*.ckpt")))
    assert resumed.scaler.get_scale() == 8


def test_lightning_reads_the_weights_of_our_checkpoints():
    (fitted := torchere.Trainer(**PLAIN, max_epochs=1, logger=False)).fit(model := regressor(torchere)("SGD"), loader())
    theirs = regressor(lightning).load_from_checkpoint(fitted.checkpoint_callback.best_model_path)
    assert_same_weights(theirs, model)
    assert theirs.hparams == {"optimizer": "SGD"}


def test_every_argument_and_hook_of_lightnings_is_known():
    pairs = [("Trainer", "__init__"), ("LightningModule", "log"), ("LightningModule", "load_from_checkpoint")]
    pairs += [("Trainer", name) for name in ("fit", "validate", "test", "predict", "save_checkpoint")]
    for owner, method in pairs:
        ours, theirs = (
            inspect.signature(getattr(getattr(pl, owner), method)).parameters for pl in (torchere, lightning)
        )
        assert set(theirs) - {"cls"} <= set(ours), (owner, method)
        positional = [
            name
            for name, parameter in theirs.items()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name != "cls"
        ]
        assert list(ours)[: len(positional)] == positional
    for owner in ("Callback", "LightningModule", "LightningDataModule"):
        hooks = {name for name in dir(getattr(lightning, owner)) if name.startswith(("on_", "configure_"))}
        assert hooks <= {*dir(getattr(torchere, owner)), *torchere.unsupported.HOOKS}
