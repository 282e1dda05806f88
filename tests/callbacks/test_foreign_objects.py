"""Callbacks and loggers of the real Lightning's classes, without the alias."""

import csv
import os

import pytest

import torchere

from reference import Net, assert_same_weights, loader, plain_loop, trainer

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore")  # Lightning has much advice.


class Counting(lightning.Callback):
    batches = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += 1
        self.log("batches", float(self.batches))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_object_itself_is_used(package):
    theirs = pytest.importorskip(package)
    callback, logger = (
        theirs.callbacks.LambdaCallback(on_train_end=lambda t, m: ended.append(t)),
        theirs.loggers.CSVLogger("."),
    )
    ended, fitting = [], trainer(callbacks=callback, logger=logger)
    fitting.fit(model := Net(), loader())
    assert ended == [fitting] and fitting.callbacks[0] is callback and fitting.logger is logger
    assert_same_weights(model.net, plain_loop(loader()))


def test_a_callback_logs_and_resumes():
    first = trainer(callbacks=Counting(), max_steps=4)
    first.fit(Net(), loader())
    first.save_checkpoint("four.ckpt")
    second = trainer(callbacks=(counting := Counting()))
    second.fit(Net(), loader(), ckpt_path="four.ckpt")
    assert second.callback_metrics["batches"] == 6 and vars(counting) == {"batches": 6}


def test_hooks_that_it_does_not_override_are_not_called():
    fitting = trainer(callbacks=Counting())
    fitting.fit(Net(), loader())
    assert not fitting.run.hooks.before_backward and len(fitting.run.hooks.of[fitting.run.call.stage].batch_end) == 1


def outcome_with_lightnings_built_ins(framework, folder):
    class Model(framework.LightningModule):
        forward, loss, training_step, validation_step = Net.forward, Net.loss, Net.training_step, Net.validation_step
        configure_optimizers = Net.configure_optimizers

    model, plain = Model(), Net()
    model.net, model.make_optimizer = plain.net, plain.make_optimizer
    theirs = lightning.callbacks
    callbacks = [
        saving := theirs.ModelCheckpoint(monitor="val_loss", mode="max", save_top_k=2),
        theirs.EarlyStopping("val_loss", mode="max", patience=2),
        theirs.LearningRateMonitor("step"),
        bar := theirs.TQDMProgressBar(),
    ]
    logger = lightning.loggers.CSVLogger(folder)
    settings = {"accelerator": "cpu", "max_epochs": 9, "log_every_n_steps": 2, "enable_model_summary": False}
    fitting = framework.Trainer(callbacks=callbacks, logger=logger, **settings)
    fitting.fit(model, loader(), loader())
    assert fitting.checkpoint_callbacks == [saving] and fitting.progress_bar_callback is bar
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [{name: round(float(text), 5) for name, text in row.items() if text} for row in csv.DictReader(file)]
    return fitting.current_epoch, sorted(os.listdir(saving.dirpath)), bar.train_progress_bar.n, rows


@pytest.mark.lightning_trainer
def test_lightnings_own_callbacks_do_what_they_do_there():
    ours = outcome_with_lightnings_built_ins(torchere, "ours")
    assert ours == outcome_with_lightnings_built_ins(lightning, "theirs") and ours[0] < 9


def test_the_counters_of_the_fit_loop():
    class Reading(lightning.Callback):
        def note(self, trainer, *_):
            loop = trainer.fit_loop
            counters = loop.epoch_loop.batch_idx, loop.total_batch_idx, loop.epoch_loop._batches_that_stepped
            seen.append((*counters, loop._should_accumulate(), loop.epoch_progress.current.completed))

        on_train_batch_start = on_train_batch_end = note

    seen = []
    trainer(callbacks=Reading(), max_epochs=2, accumulate_grad_batches=2).fit(Net(), loader(8))
    of_batches = [(0, 0, 0, True, 0), (1, 1, 0, False, 0), (2, 2, 1, False, 0)]
    of_batches += [(0, 3, 2, True, 1), (1, 4, 2, False, 1), (2, 5, 3, False, 1)]
    assert seen[::2] == seen[1::2] == of_batches
