"""Smaller parts of Lightning's interface, which work without the alias."""

import pickle

import pytest
import torch
from torch.utils.data import RandomSampler, SequentialSampler

import torchere as pl
from torchere.callbacks import EarlyStopping, EarlyStoppingReason, ProgressBar, Timer

from reference import Adversaries, Net, Stream, assert_same_weights, dataset, loader, plain_loop, trainer


def test_a_data_module_from_datasets():
    data = pl.DataModule.from_datasets(dataset(), [dataset(), dataset(5)], predict_dataset=[1, 2], batch_size=4)
    assert type(data.train_dataloader().sampler) is RandomSampler
    assert [(len(each), type(each.sampler)) for each in data.val_dataloader()] == [
        (n, SequentialSampler) for n in (6, 2)
    ]
    assert data.test_dataloader() is None and next(iter(data.predict_dataloader())).tolist() == [1, 2]
    streamed = pickle.loads(pickle.dumps(pl.DataModule.from_datasets(Stream(dataset()), batch_size=4)))
    trainer().fit(model := Net(), streamed)
    assert_same_weights(model.net, plain_loop(loader()))


def test_a_callback_logs():
    class Logging(pl.Callback):
        def on_validation_epoch_end(self, trainer, module):
            self.log("one", 1.0)
            self.log_dict({"two": 2.0})

    assert trainer(callbacks=Logging()).validate(Net(), loader())[0].items() >= {"one": 1, "two": 2}.items()
    with pytest.raises(pl.ConfigurationError, match="while no Trainer runs"):
        Logging().log("one", 1.0)


def test_a_bar_of_ones_own_knows_the_totals():
    class Own(ProgressBar):
        def on_train_epoch_end(self, trainer, module):
            seen.append((self.total_train_batches, self.total_val_batches))

        def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
            if self.has_dataloader_changed(dataloader_idx):
                seen.append(self.total_val_batches_current_dataloader)

    class Twice(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx): ...

    seen = []
    fitting = trainer(callbacks=(bar := Own()), enable_progress_bar=True, max_epochs=2, check_val_every_n_epoch=2)
    fitting.fit(Twice(), loader(), [loader(8), loader(23)])
    assert seen == [2, 1, (6, 0), 3, 1, (6, 4)] and "trainer" not in bar.__getstate__()
    bar.total_train_batches = 7  # As a subclass of an earlier release may.
    assert bar.total_train_batches == 7


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"patience": 1, "mode": "max"}, EarlyStoppingReason.PATIENCE_EXHAUSTED),
        ({"stopping_threshold": 9.0}, EarlyStoppingReason.STOPPING_THRESHOLD),
        ({"divergence_threshold": 0.0}, EarlyStoppingReason.DIVERGENCE_THRESHOLD),
        ({"patience": 9}, EarlyStoppingReason.NOT_STOPPED),
    ],
)
def test_early_stopping_says_why(settings, reason):
    trainer(callbacks=(first := EarlyStopping("val_loss", **settings)), max_epochs=4).fit(Net(), loader(), loader())
    (second := EarlyStopping("val_loss", **settings)).load_state_dict(first.state_dict())
    assert second.stopping_reason is reason
    assert (second.stopping_reason_message is None) == (reason is EarlyStoppingReason.NOT_STOPPED)


def test_the_timer_counts_a_sanity_check_as_validation():
    trainer(callbacks=(timer := Timer()), max_steps=1).fit(Net(), loader(), loader())
    assert timer.time_elapsed("validate") > 0 == timer.time_elapsed("test")


def test_strict_loading_of_none_is_strict():
    fitting = trainer()
    fitting.fit(Net(), loader())
    fitting.save_checkpoint("saved.ckpt")
    larger = Net()
    larger.more, larger.strict_loading = torch.nn.Linear(1, 1), None
    with pytest.raises(pl.CheckpointError, match=r"more\.weight"):
        trainer().test(larger, loader(), ckpt_path="saved.ckpt")


def test_on_train_start_of_a_resumed_run_sees_the_epoch_that_comes():
    class Noting(Net):
        def on_train_start(self):
            self.first_epoch = self.current_epoch

    trainer(enable_checkpointing=True, max_epochs=2).fit(Noting(), loader())
    trainer(enable_checkpointing=True, max_epochs=3).fit(model := Noting(), loader(), ckpt_path="last")
    assert model.first_epoch == 2


def test_each_validation_loader_counts_its_own_steps_and_callbacks_get_only_means():
    class Stepwise(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("index", float(batch_idx), on_step=True, on_epoch=True)

    class Noting(pl.loggers.Logger):
        def log_metrics(self, values, at=None):  # Not Lightning's names.
            steps.extend((name[-1], at) for name in values if "_step" in name)

    steps = []
    fitting = trainer(logger=Noting(), max_epochs=2)
    fitting.fit(Stepwise(), loader(), [loader(12), loader(23)])
    assert steps == [("0", 0), ("0", 1), ("1", 0), ("0", 2), ("0", 3), ("1", 1)]
    assert not [name for name in fitting.callback_metrics if "_step" in name]


@pytest.mark.parametrize(("count", "fix"), [(1, "give it a default"), (2, "add the parameter dataloader_idx")])
def test_a_batch_hook_that_does_not_fit_the_number_of_loaders(count, fix):
    class Hooked(Net):
        def test_step(self, batch, batch_idx, dataloader_idx=0): ...

        def on_test_batch_start(self, batch, batch_idx, dataloader_idx): ...

        def on_test_batch_end(self, outputs, batch, batch_idx): ...

    with pytest.raises(pl.ConfigurationError, match=fix):
        trainer().test(Hooked(), [loader()] * count)


def test_toggle_model():
    class Toggling(Adversaries):
        def training_step(self, batch, batch_idx):
            with self.optimizers()[0].toggle_model():
                trainable.append(self.judge.weight.requires_grad)
            trainable.append(self.judge.weight.requires_grad)

    trainable = []
    trainer(limit_train_batches=1).fit(Toggling(), loader())
    assert trainable == [False, True]


def test_a_plateau_scheduler_that_never_finds_its_value_is_named():
    class Plateau(Net):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers())
            return [optimizer], [{"scheduler": scheduler, "monitor": "typo", "strict": False}]

    with pytest.warns(RuntimeWarning, match="does not step while 'typo' is not logged"):
        trainer().fit(Plateau(), loader())


def test_a_logger_gets_its_state_back_on_a_resume():
    class Hosted(pl.loggers.Logger):
        def __init__(self, run=None):
            self.run = run

        def log_metrics(self, metrics, step=None): ...

        def state_dict(self):
            return {"run": self.run}

        def load_state_dict(self, state):
            self.run = state["run"]

    first = trainer(logger=[Hosted("a"), Hosted("b")])
    first.fit(Net(), loader())
    first.save_checkpoint("saved.ckpt")
    trainer(logger=(loggers := [Hosted(), Hosted()])).fit(Net(), loader(), ckpt_path="saved.ckpt")
    assert [logger.run for logger in loggers] == ["a", "b"]


def test_names_in_capitals_and_entries_as_dicts():
    strategy = trainer(strategy="DDP_SPAWN_FIND_UNUSED_PARAMETERS_TRUE").strategy
    entry = pl.StrategyRegistry[strategy.strategy_name]
    assert entry["strategy"] is type(strategy) and entry["init_params"]["start_method"] == "spawn"
    assert strategy.ddp_kwargs["find_unused_parameters"] and "ddp" in list(pl.StrategyRegistry)


def test_the_limits_can_be_set_through_the_fit_loop():
    fitting = trainer()
    fitting.fit_loop.max_epochs = 2
    fitting.fit(model := Net(), loader())
    assert_same_weights(model.net, plain_loop(loader(), epochs=2))
    with pytest.raises(AttributeError, match="cannot be assigned"):
        fitting.fit_loop.epoch_progress.current.completed = 0
