"""The Trainer's methods from any hook, a second Trainer inside a run, and one Trainer for several models."""

import copy
from contextlib import suppress
from functools import cache

import pytest
import torch

import torchere as pl
from torchere.hooks import DataHooks, ModuleHooks

from reference import Net, Thorough, assert_same_weights, loader, plain_loop, trainer

HOOKS = [name for base in (DataHooks, ModuleHooks) for name in vars(base) if callable(getattr(base, name))]
HOOKS += ["configure_optimizers", "training_step", "validation_step", "optimizer_step", "lr_scheduler_step"]
OF_FIT = [name for name in HOOKS if not any(word in name for word in ("test", "predict", "checkpoint", "model_train"))]


class WithData(Thorough):
    def train_dataloader(self):
        return loader(samples=12, shuffle=True)

    def val_dataloader(self):
        return loader(samples=4)


def fit_calling(hook, action):
    """Calls ``action(trainer, module)`` before the hook's own work. Returns all that the run has made."""

    def method(self, *args, **kwargs):
        if not calls.get("is_inside"):
            calls["is_inside"] = True
            with self.trainer.accelerator.isolated_random_state():
                action(self.trainer, self)
            calls["is_inside"] = False
        return getattr(WithData, hook)(self, *args, **kwargs)

    calls = {}
    pl.seed_everything(0, verbose=False)
    model, run = type("Model", (WithData,), {hook: method})(), trainer(max_epochs=2, accumulate_grad_batches=2)
    run.fit(model)
    run.save_checkpoint("end.ckpt")
    assert calls, f"{hook} was never called"
    return {"weights": model.state_dict(), "steps": run.global_step, "metrics": dict(run.callback_metrics)}


@cache
def undisturbed():
    return fit_calling("on_fit_start", lambda trainer, module: None)


def call_every_method(run, module):
    for method in ("fit", "validate", "test", "predict"):
        with pytest.raises(pl.ConfigurationError, match=f"{method} was called while this Trainer is running fit"):
            getattr(run, method)(module, loader())
    try:
        run.save_checkpoint("inner.ckpt")
        assert torch.load("inner.ckpt")["state_dict"].keys() == module.state_dict().keys()
    except pl.ConfigurationError as error:
        assert str(error).startswith("save_checkpoint was called before the model was set up")
    assert run.estimated_stepping_batches == 4 and run.weights_are_fit_to_save() and run.read_metric("none") is None
    run.validation_follows(), run.say(None), run.print(end="")
    with run.init_module():
        torch.zeros(1)


@pytest.mark.parametrize("hook", OF_FIT)
def test_every_method_works_or_is_refused_in_every_hook(hook):
    torch.testing.assert_close(fit_calling(hook, call_every_method), undisturbed(), rtol=0, atol=0)


@pytest.mark.parametrize("hook", OF_FIT)
def test_a_second_trainer_tests_the_running_module(hook):
    def evaluate(run, module):
        (result,) = trainer().test(module, loader(samples=4), verbose=False)
        assert result["test_loss"] > 0 and module.trainer is run

    torch.testing.assert_close(fit_calling(hook, evaluate), undisturbed(), rtol=0, atol=0)


def test_a_second_trainer_fits_a_probe_on_layers_that_are_accumulating():
    class Probe(Net):
        def __init__(self, encoder):
            super().__init__()
            self.encoder = encoder

        def forward(self, batch):
            return self.encoder(batch[0]) + self.net(batch[0])

        def configure_optimizers(self):
            return self.make_optimizer(self.net.parameters())

    def probe(run, module):
        trainer().fit(Probe(module.net), loader())

    torch.testing.assert_close(fit_calling("on_train_batch_end", probe), undisturbed(), rtol=0, atol=0)


def test_a_second_trainer_fits_a_copy_even_within_a_test():
    class Probing(Net):
        def on_test_end(self):
            trainer().fit(spare, loader())

    spare = copy.deepcopy(Net())
    trainer().test(Probing(), loader(), verbose=False)
    assert_same_weights(spare.net, plain_loop(loader()))


@pytest.mark.parametrize(
    ("call", "harm"),
    [
        (lambda run, module: trainer().fit(module, loader()), "train it a second time"),
        (lambda run, module: trainer().test(module, loader(), "other.ckpt"), "load other weights"),
        (lambda run, module: trainer(precision="bf16-true").test(module, loader()), "convert it to bf16-true"),
        (lambda run, module: trainer(strategy="ddp", devices=2).test(module, loader()), "start ranks"),
        (
            lambda run, module: trainer(strategy=run.strategy).test(Net(), loader()),
            "belongs to a Trainer that is running",
        ),
    ],
)
def test_a_second_trainer_that_would_do_harm_is_refused(call, harm):
    def refused(run, module):
        with pytest.raises(pl.ConfigurationError, match=harm):
            call(run, module)

    torch.testing.assert_close(fit_calling("on_train_epoch_end", refused), undisturbed(), rtol=0, atol=0)


def test_saving_within_saving_is_refused():
    class Model(Net):
        def on_save_checkpoint(self, checkpoint):
            self.trainer.save_checkpoint("again.ckpt")

    (run := trainer()).fit(Model(), loader())
    with pytest.raises(pl.ConfigurationError, match="from within save_checkpoint"):
        run.save_checkpoint("first.ckpt")


def test_a_refused_fit_leaves_a_stop_alone_and_no_hook_of_a_failure_starts_a_run():
    class Meddling(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True
            with suppress(pl.ConfigurationError):
                trainer.fit(module, loader())

        def on_fit_end(self, trainer, module):
            raise KeyError

        def on_exception(self, trainer, module, exception):
            with pytest.raises(pl.ConfigurationError, match="while this Trainer is running"):
                trainer.test(module, loader())

    with pytest.raises(KeyError):
        (run := trainer(max_epochs=3, callbacks=Meddling())).fit(model := Net(), loader())
    assert run.current_epoch == 1 and run.interrupted and run.test(model, loader(), verbose=False)


def test_each_model_that_one_trainer_fits_starts_from_zero():
    run = trainer(max_epochs=2)
    for _ in range(2):
        run.fit(model := Net(), loader())
        assert_same_weights(model.net, plain_loop(loader(), epochs=2))
    run.max_epochs = 3
    run.fit(model, loader())
    assert run.global_step == 18
    run.max_epochs = 4
    with pytest.warns(UserWarning, match="has fitted another model.*goes on from epoch 3"):
        run.fit(copy.deepcopy(model), loader())
    assert run.global_step == 24
