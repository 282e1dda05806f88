"""What a hook changes during a run takes effect, or is refused at once."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ExponentialLR

import torchere as pl
from torchere.utilities.types import LRSchedulerConfig

from reference import Adversaries, Net, adam, assert_same_weights, fp16, loader, network, plain_loop, sgd, trainer


class At(pl.Callback):
    """Calls ``action(trainer, module)`` in one hook, when so many steps are done."""

    def __init__(self, hook, step, action):
        def listen(trainer, module, *args, **kwargs):
            if trainer.global_step == step:
                action(trainer, module)

        setattr(self, hook, listen)


def switching_loop(at, epochs=2, decay=1.0):
    """By hand: SGD for ``at`` steps, then Adam, whose rate decays with each step."""
    net = network()
    optimizer = sgd(net.parameters())
    for step, (inputs, targets) in enumerate(list(loader()) * epochs):
        optimizer = adam(net.parameters()) if step == at else optimizer
        optimizer.zero_grad()
        mse_loss(net(inputs), targets).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= decay if step >= at else 1
    return net


WAYS_TO_REPLACE = {
    "assign": lambda trainer, new: setattr(trainer, "optimizers", [new]),
    "a tuple": lambda trainer, new: setattr(trainer, "optimizers", (new,)),
    "in place": lambda trainer, new: trainer.optimizers.__setitem__(0, new),
    "clear and append": lambda trainer, new: (trainer.optimizers.clear(), trainer.optimizers.append(new)),
    "through the strategy": lambda trainer, new: setattr(trainer.strategy, "optimizers", [new]),
}


def to_adam(trainer, module):
    trainer.optimizers = [adam(module.parameters())]


def to_decaying_adam(trainer, module):
    to_adam(trainer, module)
    trainer.lr_scheduler_configs = [LRSchedulerConfig(ExponentialLR(trainer.optimizers[0], 0.5), interval="step")]


@pytest.mark.parametrize("way", WAYS_TO_REPLACE)
@pytest.mark.parametrize(
    ("hook", "step"), [("on_train_start", 0), ("on_train_epoch_end", 6), ("on_train_batch_end", 4)]
)
def test_a_replaced_optimizer_makes_the_next_update(way, hook, step):
    swap = At(hook, step, lambda trainer, module: WAYS_TO_REPLACE[way](trainer, adam(module.parameters())))
    (run := trainer(max_epochs=2, callbacks=swap)).fit(model := Net(), loader())
    assert_same_weights(model.net, switching_loop(step))
    assert [type(each) for each in run.optimizers] == [torch.optim.Adam] and not hasattr(run.strategy, "optimizers")


@pytest.mark.parametrize("options", [{"precision": 16}, {"strategy": "dp", "devices": 2}], ids=["fp16", "dp"])
def test_an_optimizer_is_replaced_under_other_plugins(options):
    options = {"precision": fp16()} if "precision" in options else options
    trainer(max_epochs=2, callbacks=At("on_train_batch_start", 4, to_adam), **options).fit(model := Net(), loader())
    assert_same_weights(model.net, switching_loop(4), 3e-3)


def test_a_step_replaces_the_optimizer_of_its_own_update():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == 4:
                self.trainer.optimizers = [optimizer := adam(self.parameters())]
                self.trainer.lr_scheduler_configs.append(
                    {"scheduler": ExponentialLR(optimizer, 0.5), "interval": "step"}
                )
                assert self.lr_schedulers().gamma == 0.5
            return self.loss(batch)

    trainer(max_epochs=2).fit(model := Model(), loader())
    assert_same_weights(model.net, switching_loop(4, decay=0.5))


def test_a_replaced_scheduler_steps():
    trainer(max_epochs=2, callbacks=At("on_train_batch_start", 4, to_decaying_adam)).fit(model := Net(), loader())
    assert_same_weights(model.net, switching_loop(4, decay=0.5))


class Scheduled(Net):
    def configure_optimizers(self):
        return [optimizer := sgd(self.parameters())], [ExponentialLR(optimizer, 0.5)]


def test_a_schedulers_interval_is_changed_in_place():
    by_step = At("on_train_epoch_start", 6, lambda t, _: setattr(t.lr_scheduler_configs[0], "interval", "step"))
    (run := trainer(max_epochs=2, callbacks=by_step)).fit(Scheduled(), loader())
    assert run.lr_scheduler_configs[0].scheduler.last_epoch == 1 + 6


def test_a_scheduler_that_is_left_behind_gets_one_warning():
    with pytest.warns(UserWarning, match="ExponentialLR drives an optimizer that is no longer") as caught:
        trainer(max_epochs=3, callbacks=At("on_train_epoch_start", 6, to_adam)).fit(Scheduled(), loader())
    assert len(caught) == 1


def test_a_manual_step_is_given_the_new_optimizer():
    def stop_judge(trainer, module):
        trainer.optimizers[1] = torch.optim.SGD(module.judge.parameters(), 0.0)

    trainer(callbacks=At("on_train_start", 0, stop_judge)).fit(model := Adversaries(), loader())
    assert_same_weights(model.judge, Adversaries().judge)
    assert not model.maker[0].weight.equal(network()[0].weight)


@pytest.mark.parametrize("stop", [3, 6, 8, 12, 14])
@pytest.mark.parametrize("swap", [to_adam, to_decaying_adam])
def test_a_run_with_a_replaced_optimizer_resumes_or_says_how(swap, stop):
    def fit(*callbacks, path=None):
        callbacks = [At("on_train_epoch_start", 6, swap), *callbacks]
        trainer(max_epochs=3, callbacks=callbacks).fit(model := Net(), loader(), ckpt_path=path)
        return model

    expected = fit(At("on_train_round_end", stop, lambda trainer, _: trainer.save_checkpoint("a.ckpt")))
    again = []
    if swap is to_decaying_adam and stop > 6:
        with pytest.raises(pl.CheckpointError, match=r"the scheduler ExponentialLR.*in on_train_start"):
            fit(path="a.ckpt")
        again = [At("on_train_start", stop, swap)]
    assert_same_weights(fit(*again, path="a.ckpt"), expected)


def test_a_replaced_optimizer_survives_a_resume_that_trains_nothing():
    (run := trainer(max_epochs=2, callbacks=At("on_train_batch_start", 4, to_adam))).fit(Net(), loader())
    run.save_checkpoint("a.ckpt")
    (run := trainer(max_epochs=2, quiet=True)).fit(Net(), loader(), ckpt_path="a.ckpt")
    run.save_checkpoint("b.ckpt")
    trainer(max_epochs=3).fit(model := Net(), loader(), ckpt_path="b.ckpt")
    assert_same_weights(model.net, switching_loop(4, epochs=3))


def test_a_test_after_fit_can_reach_the_optimizer_to_switch_its_mode():
    (run := trainer()).fit(model := Net(), loader())
    model.on_test_start = lambda: reached.append(model.optimizers())
    reached = []
    run.test(model, loader(), verbose=False)
    assert reached == run.optimizers


# Callbacks and methods


class Recording(pl.Callback):
    def __init__(self):
        self.events = []

    def setup(self, trainer, module, stage):
        self.events.append("setup")

    def on_train_epoch_start(self, trainer, module):
        self.events.append("epoch")

    def on_before_backward(self, trainer, module, loss):
        self.events.append(trainer.global_step)


@pytest.mark.parametrize(
    ("hook", "step", "events"),
    [
        ("setup", 0, ["setup", "epoch", 0, 1, "epoch", 2, 3]),
        ("on_fit_start", 0, ["setup", "epoch", 0, 1, "epoch", 2, 3]),
        ("on_train_epoch_start", 2, ["setup", "epoch", 2, 3]),
        ("on_train_batch_end", 3, ["setup", 3]),
    ],
)
def test_an_added_callback_is_set_up_once_and_hears_all_that_follows(hook, step, events):
    late = Recording()
    add = At(hook, step, lambda trainer, _: trainer.callbacks.append(late))
    trainer(max_epochs=2, callbacks=add).fit(Net(), loader(samples=8))
    assert late.events == events


def test_a_removed_callback_hears_no_more_and_the_next_misses_nothing():
    first, second = Recording(), Recording()
    remove = At("on_train_epoch_start", 2, lambda t, _: setattr(t, "callbacks", [t.callbacks[0], second]))
    trainer(max_epochs=2, callbacks=[remove, first, second]).fit(Net(), loader(samples=8))
    assert first.events == ["setup", "epoch", 0, 1] and second.events == [*first.events, "epoch", 2, 3]


def test_a_copied_trainer_watches_its_own_callbacks():
    for run in (copy.deepcopy(trainer()), pickle.loads(pickle.dumps(trainer()))):
        late = Recording()
        run.callbacks.append(At("on_fit_start", 0, lambda trainer, _, late=late: trainer.callbacks.append(late)))
        run.fit(Net(), loader(samples=4))
        assert late.events == ["setup", "epoch", 0]


def test_an_added_logger_gets_what_follows():
    logger = pl.loggers.CSVLogger("logs")
    add = At("on_train_epoch_start", 6, lambda trainer, _: trainer.loggers.append(logger))
    trainer(max_epochs=2, callbacks=add).fit(Net(), loader(), loader())
    assert len(Path(logger.log_dir, "metrics.csv").read_text().splitlines()) == 2


def test_a_step_and_a_hook_are_assigned_to_the_module():
    ends = []

    def assign(trainer, module):
        module.training_step = lambda batch, batch_idx: None
        module.on_train_batch_end = lambda outputs, batch, batch_idx: ends.append(outputs)

    trainer(max_epochs=2, callbacks=At("on_train_epoch_start", 6, assign)).fit(model := Net(), loader())
    assert_same_weights(model.net, plain_loop(loader()))
    assert ends == [{}] * 6


# The Trainer's settings


def fit_assigning(name, value, step=2, hook="on_train_batch_end", model=None, **options):
    validations = []
    note = At("on_validation_start", None, None)
    note.on_validation_start = lambda trainer, _: validations.append(trainer.global_step)
    assign = At(hook, step, lambda trainer, _: setattr(trainer, name, value))
    run = trainer(**{"max_epochs": 2, "num_sanity_val_steps": 0} | options, callbacks=[assign, note])
    run.fit(model or Net(), loader(), loader())
    return run.global_step, validations


@pytest.mark.parametrize(
    ("name", "value", "steps", "validations"),
    [
        ("max_epochs", 3, 18, [6, 12, 18]),
        ("max_steps", 4, 4, []),
        ("val_check_interval", 2, 12, [2, 4, 6, 8, 10, 12]),
        ("check_val_every_n_epoch", 2, 12, [12]),
        ("limit_val_batches", 0, 12, []),
        ("limit_train_batches", 3, 9, [6, 9]),
        ("accumulate_grad_batches", 2, 7, [4, 7]),
    ],
)
def test_a_setting_takes_effect(name, value, steps, validations):
    assert fit_assigning(name, value) == (steps, validations)


def test_validation_is_switched_on_and_an_epoch_sets_its_own_length():
    assert fit_assigning("limit_val_batches", 1.0, 8, limit_val_batches=0) == (12, [12])
    assert fit_assigning("limit_train_batches", 2, 6, "on_train_epoch_start") == (8, [6, 8])


def test_loss_weighting_and_anomaly_detection_take_effect():
    trainer(max_epochs=2, accumulate_grad_batches=2, loss_weighting="equal").fit(expected := Net(), loader())
    fit_assigning("loss_weighting", "equal", 0, "on_train_start", model := Net(), accumulate_grad_batches=2)
    assert_same_weights(model, expected)
    model.on_train_end = lambda: setattr(model, "detected", torch.is_anomaly_enabled())
    fit_assigning("detect_anomaly", True, model=model)
    assert model.detected and not torch.is_anomaly_enabled()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("profiler", pl.profilers.SimpleProfiler()),
        ("accelerator", pl.accelerators.CPUAccelerator()),
        ("prefetch_batches", 2),
        ("use_distributed_sampler", False),
        ("fast_dev_run", True),
        ("max_time", "00:00:00:01"),
        ("enable_checkpointing", False),
        ("lr_schedulers", []),
        ("train_dataloader", loader()),
        ("precision", 16),
        ("accumulate_grad_batches", 0),
        ("gradient_clip_algorithm", "nrom"),
        ("limit_val_batches", -1),
        ("optimizers", []),
        ("callbacks", [print]),
    ],
)
def test_a_change_that_cannot_work_is_refused_by_name(name, value):
    with pytest.raises(pl.ConfigurationError, match=name):
        fit_assigning(name, value)


def test_the_kind_of_optimisation_is_fixed():
    flip = At("on_train_epoch_start", 6, lambda _, module: setattr(module, "automatic_optimization", False))
    with pytest.raises(pl.ConfigurationError, match="automatic_optimization was changed during fit"):
        trainer(max_epochs=2, callbacks=flip).fit(Net(), loader())


def test_the_manual_lists_every_attribute_and_argument():
    manual = (Path(pl.__file__).parents[1] / "docs" / "your_code.md").read_text()
    names = {name for name in vars(trainer()) if not name.startswith("_")}
    names |= inspect.signature(pl.Trainer).parameters.keys() - {"unknown", "model_registry"}
    assert {name for name in names if f"`{name}`" not in manual} == set()


# A module's own train()


class Merging(nn.Linear):
    """Like a LoRA layer, it folds an extra term into its weight for evaluation."""

    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -0.5 if mode else 0.5
            self.is_merged = not mode
        return super().train(mode)


def test_a_layers_own_train_undoes_what_its_eval_did():
    def fit(*validation):
        torch.manual_seed(0)
        (model := Net()).net[0] = Merging(4, 8)
        trainer(max_epochs=2).fit(model, loader(), *validation)
        return model

    assert_same_weights(fit(loader()), fit(), 1e-5)


@pytest.mark.parametrize("validation", [(), (loader(),)], ids=["alone", "with validation"])
def test_an_override_of_train_has_its_say_and_a_mode_set_by_hand_stays(validation):
    class Model(Net):
        def train(self, mode=True):
            super().train(mode)
            self.net[0].eval()
            return self

        def on_train_batch_start(self, batch, batch_idx):
            modes.add(tuple(layer.training for layer in self.net))

    modes, model = set(), Model()
    model.net[2].eval()
    trainer(max_epochs=2).fit(model, loader(), *validation)
    assert modes == {(False, True, False, True)}


# Evaluation first


def test_a_lazy_layer_that_validation_has_built_trains():
    (model := Net()).net[0] = nn.LazyLinear(8)
    trainer().validate(model, loader(), verbose=False)
    expected = copy.deepcopy(model)
    trainer().fit(model, loader())
    optimizer = sgd(expected.parameters())
    for batch in loader():
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
    assert_same_weights(model, expected)


def test_a_layer_that_validation_has_assigned_names_inference_mode():
    (model := Net()).on_validation_start = lambda: model.net.__setitem__(0, nn.Linear(4, 8))
    trainer().validate(model, loader(), verbose=False)
    with pytest.raises(RuntimeError) as raised:
        trainer().fit(model, loader())
    assert "inference_mode=False" in raised.value.__notes__[0]


def test_gradients_in_a_test_name_inference_mode():
    class Forces(Net):
        @torch.enable_grad()
        def test_step(self, batch, batch_idx):
            positions = batch[0].clone().requires_grad_()
            self.log("force", torch.autograd.grad(self.net(positions).sum(), positions)[0].norm())

    with pytest.raises(RuntimeError) as raised:
        trainer().test(Forces(), loader())
    assert "inference_mode=False" in raised.value.__notes__[0]
    assert trainer(inference_mode=False).test(Forces(), loader(), verbose=False)[0]["force"] > 0
