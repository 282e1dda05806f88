"""What a subclass of a built-in callback or logger overrides is called, or is named in a warning."""

from pathlib import Path

import pytest
import torch
from scored import Scored, Tracker, files, fit
from torch import nn

import torchere as pl
from torchere.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary, TQDMProgressBar, WeightAveraging
from torchere.loggers import CSVLogger

from reference import Net, loader, trainer


def test_model_checkpoint():
    class Mine(ModelCheckpoint):
        CHECKPOINT_JOIN_CHAR, CHECKPOINT_EQUALS_CHAR, STARTING_VERSION = "_", "", 5

        def format_checkpoint_name(self, metrics, filename=None, ver=None):
            return super().format_checkpoint_name(metrics, filename, ver, prefix=f"s{metrics['score'].item():.0f}")

        def check_monitor_top_k(self, trainer, current=None):
            return current != 2 and super().check_monitor_top_k(trainer, current)

        def _save_checkpoint(self, trainer, filepath):
            calls.append(f"+{Path(filepath).stem}")
            super()._save_checkpoint(trainer, filepath)

        def _remove_checkpoint(self, trainer, filepath):
            calls.append(f"-{Path(filepath).stem}")

    calls = []
    Path("s1_epoch2_step6.ckpt").touch()
    fit(Scored([3, 2, 1]), Mine(".", monitor="score"))
    assert calls == ["+s3_epoch0_step2", "+s1_epoch2_step6_v5", "-s3_epoch0_step2"] and len(files()) == 3


def test_model_checkpoint_asks_for_the_values_and_ranks_through_lightnings_methods():
    class Mine(ModelCheckpoint):
        def _monitor_candidates(self, trainer):
            return super()._monitor_candidates(trainer) | {"fold": torch.tensor(7)}

        def _update_best_and_save(self, current, trainer, monitor_candidates):
            super()._update_best_and_save(current, trainer, monitor_candidates)
            bests.append((float(current), Path(self.best_model_path).stem))

    bests = []
    fit(Scored([3, 4, 1]), Mine(".", "{fold}-{epoch}", monitor="score"))
    assert bests == [(3, "fold=7-epoch=0"), (1, "fold=7-epoch=2")]


def test_early_stopping():
    class Late(EarlyStopping):
        def _run_early_stopping_check(self, trainer):
            if trainer.current_epoch >= 2:
                super()._run_early_stopping_check(trainer)

    class Own(EarlyStopping):
        def _evaluate_stopping_criteria(self, current):
            return bool(current == 4), "it is four"

    assert [fit(Scored(range(9)), cls("score", patience=1)).current_epoch for cls in (Late, Own)] == [4, 5]


@pytest.mark.parametrize(
    ("cls", "method"), [(ModelCheckpoint, "_save_topk_checkpoint"), (TQDMProgressBar, "init_train_tqdm")]
)
def test_a_method_that_only_lightning_calls_is_named(cls, method):
    callback = type("Mine", (cls,), {method: lambda *_: None})()
    with pytest.warns(UserWarning, match=f"Mine defines {method}, which Lightning's {cls.__name__} would call"):
        fit(Scored([1]), callback, enable_progress_bar=True)


@pytest.mark.parametrize(("cls", "arguments"), [(ModelCheckpoint, {"every_n_train_steps": 1}), (WeightAveraging, {})])
def test_holding_back_on_train_batch_end_is_named(cls, arguments):
    class Gated(cls):
        first = 0

        def on_train_batch_end(self, trainer, *others):
            if trainer.global_step >= self.first:
                super().on_train_batch_end(trainer, *others)

    fit(Scored([1, 1]), Gated(**arguments))
    Gated.first = 3
    with pytest.warns(UserWarning, match="did not call super.*on_train_round_end") as caught:
        fit(Scored([1, 1]), Gated(**arguments))
    assert len(caught) == 1


def test_a_logger_that_writes_only_in_save_and_starts_its_run_on_first_use():
    class Buffering(Tracker):
        @property
        def experiment(self):
            self.version = "started"

        def log_metrics(self, metrics, step=None):
            waiting.append(metrics.pop("score"))

        def save(self):
            written.extend(waiting)
            waiting.clear()

        def finalize(self, status):
            pass

    waiting, written = [], []
    run = fit(Scored([3, 2]), logger=[Buffering(version=None, save_dir="logs"), Buffering()])
    assert written == [3, 3, 2, 2] and (run.logger.version, run.log_dir) == ("started", "logs")


def test_a_csv_logger_with_properties_of_its_own():
    class Mine(CSVLogger):
        LOGGER_JOIN_CHAR = "/"
        save_dir, name, version = (property(lambda self, value=value: value) for value in ("a", "b", 4))

    for _ in range(2):  # The second finds the folder taken.
        fit(Scored([1]), ModelCheckpoint(), logger=Mine("unused", prefix="p"))
    assert "p/score" in Path("a/b/version_4/metrics.csv").read_text() and len(files("a/b/version_4")) == 2


def test_a_summary_of_ones_own(capsys):
    class Mine(ModelSummary):
        @staticmethod
        def summarize(summary_data, total_parameters, trainable_parameters, *others, **keywords):
            seen.extend([dict(summary_data)["Name"], total_parameters, trainable_parameters, keywords["total_flops"]])
            ModelSummary.summarize(summary_data, total_parameters, trainable_parameters, *others, **keywords)

    seen, model = [], Net()
    model.net[0].requires_grad_(False)
    model.example_input_array = [[torch.zeros(1, 4)]]
    trainer(callbacks=Mine()).fit(model, loader())
    assert seen == [["net"], 58, 18, 2 * (4 * 8 + 8 * 2)] and "Sequential" in capsys.readouterr().out


def test_the_summary_calls_a_layers_own_train():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = Net()
    model.net[3], model.example_input_array = Merging(8, 2), [[torch.zeros(1, 4)]]
    trainer(callbacks=ModelSummary()).fit(model, loader())
    assert not model.net[3].is_merged


def test_the_summary_leaves_lazy_layers_alone(capsys):
    def trained(**arguments):
        torch.manual_seed(0)
        model = Net()
        model.net[0], model.example_input_array = nn.LazyLinear(8), [[torch.zeros(1, 4)]]
        trainer(**arguments).fit(model, loader())
        return model.net[0].weight

    assert trained(enable_model_summary=True).equal(trained()) and "18+?" in capsys.readouterr().out


def test_a_bar_can_be_disabled_and_given_other_titles(capsys):
    class Mine(pl.callbacks.ProgressBar):
        validation_description = "Checking"

    run = trainer(callbacks=(bar := Mine()), enable_progress_bar=True)
    for switch, is_shown in ((bar.disable, False), (bar.enable, True)):
        switch()
        run.validate(Net(), loader(), verbose=False)
        assert ("Checking" in capsys.readouterr().out) == is_shown
