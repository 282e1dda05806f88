"""A checkpoint that one listener of a hook saves knows whose turn had not come."""

import random
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import torchere as pl
from torchere.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint

from reference import Net, Noisy, Thorough, loader, trainer
from test_resume_user_state import AnnealedInHooks, Collecting, Thawing, at, save

HOOKS = [
    *("on_train_epoch_start", "on_train_batch_end", "on_train_round_end"),
    *("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"),
]


class Nudging(pl.Callback):
    """Counts its calls in one hook. Each moves a weight by a random amount, and lowers the learning rate."""

    def __init__(self, hook, monitors_metrics=False):
        self.hook, self.calls, self.monitors_metrics = hook, 0, monitors_metrics
        setattr(self, hook, self.nudge)

    @property
    def state_key(self):
        return f"Nudging {self.hook} {self.monitors_metrics}"

    def nudge(self, trainer, module, *_):
        if not trainer.sanity_checking:
            self.calls += 1
            module.net[0].bias.data += 0.01 * trainer.strategy.broadcast(torch.randn(()))
            trainer.optimizers[0].param_groups[0]["lr"] *= 0.99

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def is_exact(model, callbacks, saver, position, batches=lambda: DataLoader(Noisy(12), 4, shuffle=True), **arguments):
    """Whether a run that resumes from what ``saver`` saves, at this position among the callbacks, ends alike."""

    def fit(seed, path, *more):
        pl.seed_everything(seed, verbose=False)
        own = [make() for make in callbacks]
        run = trainer(**{"max_epochs": 3} | arguments, callbacks=[*own[:position], *more, *own[position:]])
        run.fit(model(), batches(), loader(), ckpt_path=path)
        state = (run.model.state_dict(), [callback.state_dict() for callback in own], run.global_step)
        return pl.data.map_tensors(state, torch.Tensor.tolist)

    return fit(0, None, saver) == fit(1, "checkpoints/interrupted.ckpt")


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("call", [2, 3])
@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_round_end", "on_validation_end", "on_train_epoch_end"]
)
def test_each_listener_is_called_once(hook, call, position, capsys):
    callbacks = [partial(Nudging, hook), partial(Nudging, "on_train_epoch_end", True)]
    assert is_exact(Thorough, callbacks, at(hook, call, save), position)
    assert "checkpoint was saved before" not in capsys.readouterr().err


@pytest.mark.parametrize("model", [AnnealedInHooks, Collecting, Thawing])
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_the_modules_epoch_hook_comes_after_a_callback_that_saves(model, hook):
    assert is_exact(model, [], at(hook, 1 + (hook == "on_train_epoch_start"), save), 0)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_the_end_hooks_of_an_epoch_that_was_cut_short_are_all_called(position):
    callbacks = [partial(Nudging, "on_train_epoch_end"), partial(Nudging, "on_train_epoch_end", True)]
    (saver := at("on_train_epoch_end", 2, save)).monitors_metrics = position == 2
    assert is_exact(Collecting, callbacks, saver, min(position, 1), max_steps=5)


def test_a_layer_that_an_earlier_listener_has_unfrozen_stays_so():
    def thawing():
        return at("on_train_epoch_end", 1, lambda trainer: trainer.current_epoch or trainer.model.requires_grad_(True))

    def model():
        (frozen := Net()).net[0].requires_grad_(False)
        return frozen

    assert is_exact(model, [thawing], at("on_train_epoch_end", 1, save), 1)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_epoch_end"])
def test_a_listener_that_cannot_be_called_late_is_named(hook, capsys):
    assert not is_exact(Net, [partial(Nudging, hook)], at(hook, 2, save), 0)
    assert f"saved before Nudging.{hook} had been called" in capsys.readouterr().err
    assert is_exact(Net, [partial(Nudging, hook)], at(hook, 2, save), 1)
    assert "saved before" not in capsys.readouterr().err


def test_a_hook_that_may_need_what_validation_left_behind_is_named_and_not_called(capsys):
    class Model(Net):
        def on_validation_start(self):
            self.only_now = True

        def on_validation_end(self):
            del self.only_now

    assert is_exact(Model, [], at("on_validation_end", 2, save), 0)
    assert "saved before Model.on_validation_end" in capsys.readouterr().err


def test_the_first_update_reaches_the_average():
    assert is_exact(Net, [partial(EMAWeightAveraging, decay=0.9)], at("on_train_batch_end", 1, save), 0)


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end"])
@pytest.mark.parametrize("call", [2, 3])
def test_early_stopping_misses_no_check(hook, call):
    stopper = partial(EarlyStopping, "val_loss", 9, 2, check_on_train_epoch_end=hook == "on_train_epoch_end")
    assert is_exact(Net, [stopper], at(hook, call, save), 0, max_epochs=9)


@pytest.mark.parametrize("is_format_2", [False, True])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 6}, {"save_on_train_epoch_end": False}, {}])
def test_a_second_model_checkpoint_gets_its_turn(when, is_format_2, tmp_path):
    def fit(path=None):
        savers = [ModelCheckpoint(name, "{step}", monitor, save_top_k=-1, **when) for name, monitor in folders.items()]
        trainer(max_epochs=2, callbacks=savers, enable_checkpointing=True).fit(
            Net(), loader(), loader(), ckpt_path=path
        )
        return savers[1]

    folders = {"first": None, "second": "step"}
    key = fit().state_key
    (tmp_path / "second" / "step=12.ckpt").unlink()
    if is_format_2:  # It has no due hooks. Each ModelCheckpoint lists the latest events that it has acted on.
        checkpoint = torch.load("first/step=12.ckpt")
        del checkpoint["loops"]["due_hooks"]
        checkpoint["callbacks"][key]["seen"] |= {"validation": 12 if not when else 6, "epoch": 0}
        torch.save(checkpoint | {"torchere_format": 2}, "first/step=12.ckpt")
    assert len(fit("first/step=12.ckpt").best_k_models) == 2
    assert sorted(path.name for path in (tmp_path / "second").iterdir()) == ["step=12.ckpt", "step=6.ckpt"]


def check_random_case(seed, **arguments):
    """Returns None if the resume is exact, and else the case."""
    source = random.Random(seed)
    callbacks = [partial(Nudging, hook) for hook in HOOKS]
    callbacks += [partial(Nudging, "on_train_epoch_end", True), partial(EarlyStopping, "val_loss", 9, 4)]
    callbacks = source.sample(callbacks, source.randint(1, 4))
    arguments |= {
        "accumulate_grad_batches": source.choice([1, 1, 2]),
        "val_check_interval": source.choice([None, 2]),
        "max_steps": source.choice([-1, 9]),
        "reload_dataloaders_every_n_epochs": source.choice([0, 0, 1]),
    }
    model, hook, call = source.choice([Thorough, Collecting, Thawing]), source.choice(HOOKS), source.randint(1, 2)
    call += hook.startswith("on_train") and source.random() < 0.5
    saver, position = at(hook, call, save), source.randint(0, len(callbacks))
    saver.monitors_metrics = source.random() < 0.3
    own_order = source.random() < 0.5

    def batches():
        generator = torch.Generator().manual_seed(3) if own_order else None
        return DataLoader(Noisy(16), 4, shuffle=True, generator=generator)

    case = (model, callbacks, hook, call, position, saver.monitors_metrics, arguments)
    return None if is_exact(model, callbacks, saver, position, batches, **arguments) else case


@pytest.mark.parametrize("seed", range(60))
def test_any_callbacks_saving_in_any_hook_resume_exactly_or_say_why_not(seed, capsys):
    if case := check_random_case(seed):
        said = capsys.readouterr().err
        assert "was saved before Nudging" in said or "saved partway through an update" in said, case
