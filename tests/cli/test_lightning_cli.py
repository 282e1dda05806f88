"""From a command line to a run."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from cli_helpers import DEFAULTS, assert_same_weights, command
from cli_program import Regressor, Samples
from jsonargparse import lazy_instance

import torchere as pl
from torchere.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torchere.cli import LightningCLI, ReduceLROnPlateau, SaveConfigCallback, instantiate_class

from jobs import PYTHON, run


def adding(add):
    class CLI(LightningCLI):
        def add_arguments_to_parser(self, parser):
            add(parser)

    return CLI


def test_fit_matches_a_hand_written_loop_and_the_hooks_come_in_order():
    calls = []
    names = ["before_instantiate_classes", "after_instantiate_classes", "before_fit", "after_fit"]
    hooked = type("CLI", (LightningCLI,), {name: lambda _, name=name: calls.append(name) for name in names})
    flags = "--seed_everything=3 --model.width=5 --data.batch_size=23 --trainer.max_epochs=3 --optimizer=SGD"
    more = "--optimizer.lr=0.1 --lr_scheduler=ExponentialLR --lr_scheduler.gamma=0.5"
    cli = command("fit", *flags.split(), *more.split(), cls=hooked)

    torch.manual_seed(3)
    model, batch = Regressor(5), Samples().data.tensors
    for epoch in range(3):
        optimizer = torch.optim.SGD(model.parameters(), 0.1 * 0.5**epoch)
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
    torch.testing.assert_close(cli.model.state_dict(), model.state_dict())
    assert calls == names


@pytest.mark.parametrize(("text", "value"), [("1", 1), ("1.0", 1.0)])
def test_one_batch_is_not_all_batches(text, value):
    class Own(pl.Trainer):
        def __init__(self, label: str = "", **kwargs):
            super().__init__(**kwargs)

    names = ["limit_train_batches", "limit_test_batches", "val_check_interval"]
    for cls in (pl.Trainer, Own):
        trainer = command(*(f"--trainer.{name}={text}" for name in names), trainer_class=cls).trainer
        assert [repr(getattr(trainer, name)) for name in names] == [repr(value)] * 3


def test_torcheres_own_arguments_and_plugins_have_flags():
    flags = ["--trainer.prefetch_batches=2", "--trainer.plugins+=AsyncCheckpointIO", "--trainer.max_time=00:01:00:00"]
    trainer = command(*flags, '--trainer.compile={"backend": "eager"}').trainer
    assert (trainer.prefetch_batches, trainer.loss_weighting) == (2, "samples")
    assert trainer.compile_options["backend"] == "eager"
    assert isinstance(trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO)


def test_flags_beat_files_which_beat_variables_which_beat_default_files(monkeypatch):
    names = ["max_epochs", "min_epochs", "max_steps", "min_steps"]
    Path("default.yaml").write_text(yaml.dump({"trainer": dict.fromkeys(names, 1)}))
    for name in names[1:]:
        monkeypatch.setenv(f"PL_VALIDATE__TRAINER__{name.upper()}", "2")
    Path("given.yaml").write_text(yaml.dump({"trainer": dict.fromkeys(names[2:], 3), "verbose": False}))
    options = {"default_env": True, "validate": {"default_config_files": ["default.yaml"]}}
    trainer = command("validate", "-c", "given.yaml", "--trainer.min_steps=4", parser_kwargs=options).trainer
    assert [getattr(trainer, name) for name in names] == [1, 2, 3, 4]


def test_callbacks_come_from_the_config_their_own_keys_and_the_defaults():
    always = [
        lazy_instance(EarlyStopping, monitor="a"),
        {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": {"monitor": "b"}},
        EarlyStopping("c"),
    ]
    cli = command(
        "--trainer.callbacks+=LearningRateMonitor",
        "--best.monitor=d",
        cls=adding(lambda parser: parser.add_lightning_class_args(ModelCheckpoint, "best")),
        trainer_defaults=DEFAULTS | {"callbacks": always, "enable_checkpointing": True},
    )
    for trainer in (cli.trainer, cli.instantiate_trainer()):
        kinds = [LearningRateMonitor, *[EarlyStopping] * 3, SaveConfigCallback, ModelCheckpoint]
        assert list(map(type, trainer.callbacks)) == kinds
        assert [each.monitor for each in trainer.callbacks if hasattr(each, "monitor")] == list("abcd")


def test_functions_stand_for_classes():
    def model(half: int = 1) -> Regressor:
        return Regressor(2 * half)

    def trainer(limit_train_batches: float, callbacks: list[pl.Callback] | None = None) -> pl.Trainer:
        return pl.Trainer(limit_train_batches=limit_train_batches, callbacks=callbacks, **DEFAULTS)

    flags = ["--model.half=3", "--trainer.limit_train_batches=0.5", "--optimizer=SGD"]
    cli = command("fit", *flags, model=model, trainer_class=trainer, trainer_defaults=None)
    assert (cli.model.hparams.width, cli.trainer.global_step) == (6, 3)
    with pytest.raises(pl.ConfigurationError, match="Annotate <lambda> with the class"):
        command(model=lambda: Regressor())


def test_args_may_be_a_dict_with_paths_in_it():
    config = {"model": {"width": 3}, "trainer": {"default_root_dir": Path("runs")}}
    assert command(args=config).trainer.default_root_dir == "runs"
    with pytest.warns(UserWarning, match="ignores the command line: --model.width=4"):
        assert command("--model.width=4", args=config).model.hparams.width == 3


def test_linked_arguments_reach_the_model_and_its_hyperparameters():
    def link(parser):
        parser.link_arguments("data.batch_size", "model.init_args.width")
        parser.link_arguments("data.features", "model.init_args.inputs", apply_on="instantiate")

    model = command("--model=Regressor", "--data.batch_size=7", "--data.columns=3", model=None, cls=adding(link)).model
    assert model.net[0].weight.shape == (7, 3)
    assert (model.hparams.width, model.hparams.inputs) == (7, 3)


def test_an_optimizer_may_be_linked_to_an_argument():
    class Model(Regressor):
        def __init__(self, first: dict, second: dict):
            super().__init__()
            self.built = [instantiate_class(self.parameters(), spec) for spec in (first, second)]

    def link(parser):
        parser.add_optimizer_args(torch.optim.SGD, "one", link_to="model.first")
        parser.add_optimizer_args(nested_key="two", link_to="model.second")

    model = command("--one.lr=0.5", "--two=Adam", "--two.lr=0.25", model=Model, cls=adding(link)).model
    assert [(type(each).__name__, each.defaults["lr"]) for each in model.built] == [("SGD", 0.5), ("Adam", 0.25)]


def test_the_plateau_scheduler_follows_its_metric():
    flags = "--lr_scheduler=ReduceLROnPlateau --lr_scheduler.monitor=val_loss --lr_scheduler.patience=0"
    more = "--lr_scheduler.mode=max --optimizer=SGD --optimizer.lr=0.01 --trainer.max_epochs=2"
    trainer = command("fit", *flags.split(), *more.split()).trainer
    assert type(trainer.lr_scheduler_configs[0].scheduler) is ReduceLROnPlateau
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.001)


def test_a_copy_of_the_model_optimizes_its_own_parameters():
    model = command("--optimizer=SGD").model
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.configure_optimizers().param_groups[0]["params"][0] is other.net[0].weight
        assert_same_weights(other, model)


def test_what_would_have_no_effect_is_reported():
    class Own(Regressor):
        def configure_optimizers(self): ...

    class Private(LightningCLI):
        def _add_instantiators(self): ...

    with pytest.warns(UserWarning, match="--optimizer replaces Own.configure_optimizers"):
        command("--optimizer=SGD", model=Own)
    with pytest.warns(UserWarning, match="--lr_scheduler has no effect"):
        command("--lr_scheduler=ConstantLR")
    with pytest.warns(UserWarning, match="never calls Private._add_instantiators"):
        command(cls=Private)
    two = adding(lambda parser: [parser.add_optimizer_args(torch.optim.SGD, key) for key in "ab"])
    with pytest.raises(pl.ConfigurationError, match=r"one optimizer .* \['a', 'b'\]"):
        command(cls=two)


@pytest.mark.processes
def test_without_jsonargparse_only_making_one_fails():
    program = """if True:
        import quick_start, sys
        sys.modules["jsonargparse"] = None  # As if it were not installed.
        from torchere.cli import *
        class Own(LightningCLI): ...
        print("Imported", main.__name__)
        Own()
    """
    output = run(PYTHON, "-c", program, succeeds=False).output
    assert "Imported main" in output and "ModuleNotFoundError: LightningCLI needs" in output
    assert "torchere[cli]" in output
