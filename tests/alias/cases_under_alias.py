"""Tests that need the alias, which cannot be taken back. test_alias.py runs them in a process of their own."""

import importlib.metadata
import importlib.util
import pickle
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import lightning
import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from lightning.pytorch.trainer.states import RunningStage
from lightning_fabric.plugins.io.torch_io import TorchCheckpointIO
from torch import nn

import torchere
from torchere.alias import names

from reference import Net, assert_same_weights, loader, plain_loop, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoints will pickle these modules")


def test_every_name_of_every_spelling_resolves():
    for root, table in names.ROOTS.items():
        for path in table:
            module = import_module(f"{root}.{path}".rstrip("."))
            assert all(getattr(module, name) is not None for name in dir(module))
    assert lightning.Trainer is pl.trainer.trainer.Trainer is pytorch_lightning.Trainer is torchere.Trainer
    assert pl.callbacks.early_stopping.EarlyStopping is torchere.callbacks.EarlyStopping


def test_what_torchere_lacks_is_never_taken_from_the_real_package():
    assert importlib.util.find_spec("lightning.pytorch.loops") is None
    with pytest.raises(ImportError):
        from lightning.pytorch.callbacks import Nothing  # noqa: F401
    assert import_module("lightning_utilities").__file__  # torchmetrics needs that package.


def test_a_missing_class_is_refused_only_when_it_is_used():
    class Own(pl.loggers.CometLogger):
        def __init__(self): ...

    assert not isinstance(EarlyStopping("loss"), Own)
    with pytest.raises(torchere.ConfigurationError, match=r"CometLogger.*subclass"):
        Own()


def test_version_checks():
    assert lightning.__version__ == pytorch_lightning.__version__ == "2.6.6"
    assert importlib.metadata.version("lightning-fabric") == "2.6.6"  # No such distribution is installed.


def test_calling_it_again_does_nothing(capsys):
    torchere.as_lightning()
    assert not capsys.readouterr().err and import_module("lightning") is lightning


def test_a_callback_is_pickled_under_lightnings_name():
    bars = [pl.callbacks.TQDMProgressBar(), pl.callbacks.RichProgressBar()]
    assert b"torchere" not in pickle.dumps([*bars, EarlyStopping("loss"), ModelCheckpoint()])
    pickled = pickle.dumps(EarlyStopping("loss", patience=7), protocol=2)
    assert b"lightning.pytorch.callbacks.early_stopping" in pickled and b"torchere" not in pickled
    assert pickle.loads(pickled).patience == 7


def test_a_method_with_the_name_of_a_removed_hook_is_the_modules_own():
    class Own(Net):
        def on_epoch_end(self):
            raise AssertionError

    trainer().fit(model := Own(), loader())
    assert_same_weights(model.net, plain_loop(loader()))
    Own.training_epoch_end = Own.on_epoch_end
    with pytest.raises(torchere.ConfigurationError, match="training_epoch_end would never be called"):
        trainer().fit(Own(), loader())


def test_private_overrides_outside_callbacks_are_reported():
    class OwnTrainer(pl.Trainer):
        def _run_stage(self): ...

    class OwnModule(Net):
        def _apply_batch_transfer_handler(self): ...

    with pytest.warns(UserWarning, match="OwnTrainer defines _run_stage"):
        OwnTrainer(accelerator="cpu", max_steps=1, barebones=True).fit(Net(), loader())
    with pytest.warns(UserWarning, match="OwnModule defines _apply_batch_transfer_handler"):
        trainer().fit(OwnModule(), loader())


def test_the_inner_parts_that_libraries_reach_into():
    seen = {}

    class Looking(Net):
        def configure_optimizers(self):
            self.trainer.fit_loop.setup_data()
            seen["loader"] = len(self.trainer.train_dataloader)
            seen["validates"] = self.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()
            return super().configure_optimizers()

        def on_train_epoch_end(self):
            run = self.trainer
            seen["stage"] = {RunningStage.TRAINING: "found"}[run.state.stage]
            seen["step"] = run._checkpoint_connector.dump_checkpoint(False)["global_step"]
            assert run.strategy.lightning_module is self and not run._accelerator_connector.is_distributed

    run = trainer()
    run.fit_loop.max_epochs = 2
    run.fit(Looking(), loader())
    assert seen == {"loader": 6, "validates": False, "stage": "found", "step": 12}
    with pytest.raises(AttributeError, match="cannot be assigned"):
        run.fit_loop.epoch_loop.global_step = 0


def test_the_choice_of_an_accelerator():
    connector = pl.trainer.connectors.accelerator_connector._AcceleratorConnector(accelerator="cpu", devices="auto")
    assert (connector._accelerator_flag, connector._devices_flag) == ("cpu", 1)


def test_a_progress_bar_of_ones_own_is_the_only_one(capsys):
    class Dots(ProgressBar):
        is_enabled = property(lambda self: True)

        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            self.print("." * self.total_train_batches)

    trainer(callbacks=Dots(), enable_progress_bar=True, quiet=False).fit(Net(), loader())
    assert capsys.readouterr().out == "......\n"
    built_in = trainer(enable_progress_bar=True).progress_bar_callback
    assert isinstance(built_in, ProgressBar) and not isinstance(built_in, Dots)


def test_a_storage_plugin_with_lightnings_signature():
    class Noting(TorchCheckpointIO):
        def load_checkpoint(self, path, map_location=lambda storage, _: storage, weights_only=None):
            self.was_given = weights_only
            return super().load_checkpoint(path, map_location, weights_only)

    (first := trainer()).fit(Net(), loader())
    first.save_checkpoint("saved.ckpt")
    plugin = Noting()
    trainer(plugins=plugin, max_epochs=2).fit(model := Net(), loader(), ckpt_path="saved.ckpt", weights_only=False)
    assert_same_weights(model.net, plain_loop(loader(), epochs=2))
    assert plugin.was_given is False


def test_the_model_summary_as_text():
    summary = pl.utilities.model_summary.ModelSummary(Net(), max_depth=-1)
    assert summary.param_nums == [58, 40, 0, 0, 18] and summary.total_parameters == 58
    assert str(summary).splitlines()[2].split() == ["net.0", "Linear", "40", "train"]


# Hyperparameters that are objects


class Tripwire:
    """Unpickling it leaves a file."""

    def __reduce__(self):
        return trip, ()


def trip():
    Path("tripped").touch()
    return Tripwire()


class WithObjects(Net):
    def __init__(self, head, optimizer_class, extras, folder=Path("data"), width=3):
        super().__init__(optimizer=lambda parameters: optimizer_class(parameters, 0.1))
        self.save_hyperparameters()


def objects():
    table = defaultdict(nn.ReLU, scale=np.ones(2))
    return {"head": nn.Linear(2, 2), "optimizer_class": torch.optim.SGD, "extras": [table, Tripwire()]}


@pytest.fixture
def saved():
    checkpoint = ModelCheckpoint("checkpoints")
    model = WithObjects(**objects(), folder=Path("elsewhere"), width=5)
    trainer(callbacks=checkpoint, enable_checkpointing=True).fit(model, loader())
    return model, checkpoint.best_model_path


def test_those_who_trust_the_file_get_the_objects(saved):
    model, path = saved
    stored = torch.load(path, weights_only=False)[pl.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY]
    assert stored["optimizer_class"] is torch.optim.SGD and stored["folder"] == Path("elsewhere")
    with open(path, "rb") as file:
        loaded = WithObjects.load_from_checkpoint(file, weights_only=False)
    assert_same_weights(loaded, model)
    assert_same_weights(loaded.hparams.head, model.hparams.head)


def test_the_file_opens_without_running_code(saved):
    model, path = saved
    with pytest.raises(torchere.CheckpointError, match=r"head, optimizer_class, extras.*weights_only=False"):
        WithObjects.load_from_checkpoint(path)
    loaded = WithObjects.load_from_checkpoint(path, **objects())
    assert (loaded.hparams.folder, loaded.hparams.width) == (Path("elsewhere"), 5)
    assert_same_weights(loaded, model)
    (run := trainer(max_epochs=2, callbacks=ModelCheckpoint("checkpoints"), enable_checkpointing=True)).fit(
        WithObjects(**dict(model.hparams)), loader(), ckpt_path="last"
    )
    assert run.ckpt_path == path and run.global_step == 12
    assert not Path("tripped").exists()


@pytest.mark.parametrize("other", [Tripwire(), Tripwire, [{"deep": defaultdict(list)}]])
def test_an_object_elsewhere_in_the_file_is_never_dropped(saved, other):
    torch.save(torch.load(saved[1], weights_only=False) | {"own": other}, "other.ckpt")
    with pytest.raises(torchere.CheckpointError, match="holds Python objects"):
        WithObjects.load_from_checkpoint("other.ckpt", **objects())


def test_what_cannot_be_pickled_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="not plain data: extras\\."):
        (run := trainer()).fit(WithObjects(**objects() | {"extras": lambda: 1}), loader())
    run.save_checkpoint("saved.ckpt")
    assert WithObjects.load_from_checkpoint("saved.ckpt", weights_only=False, extras=1).hparams.head.in_features == 2


def test_a_config_within_a_hyperparameter_comes_back_as_one():
    extras = {"config": pytest.importorskip("omegaconf").OmegaConf.create({"depth": 4})}
    (run := trainer()).fit(WithObjects(**objects() | {"extras": extras}), loader())
    run.save_checkpoint("saved.ckpt")
    assert WithObjects.load_from_checkpoint("saved.ckpt", weights_only=False).hparams.extras["config"].depth == 4


# What programs for Lightning rely on, where torchere's own behaviour differs


def test_the_state_holds_enums():
    class Asking(Net):
        def on_validation_start(self):
            seen.append((self.trainer.state.fn.value, self.trainer.state.stage.dataloader_prefix))

    seen = []
    trainer().validate(Asking(), loader())
    assert seen == [("validate", "val")]


def test_ctrl_c_is_caught_as_an_exit_too():
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(SystemExit) as caught:
        trainer(callbacks=pl.callbacks.LambdaCallback(on_train_start=interrupt)).fit(Net(), loader())
    assert caught.value.code == 1 and isinstance(caught.value, KeyboardInterrupt)


def test_defaults_from_the_environment(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "3")
    assert (trainer().max_steps, trainer(max_steps=4).max_steps) == (3, 4)


def test_a_fast_dev_run_has_a_logger_that_takes_anything():
    fitting = trainer(fast_dev_run=True, logger=True)
    fitting.fit(Net(), loader())
    fitting.logger.experiment.add_image("image", None)
    assert not list(Path().iterdir())


def test_a_fit_without_an_optimizer():
    with pytest.warns(UserWarning, match="updates no weight"):
        (fitting := trainer()).fit(model := Net(optimizer=lambda _: None), loader())
    assert fitting.global_step == 6
    assert_same_weights(model, Net())


def test_loading_the_best_checkpoint_unasked_is_a_warning():
    (fitting := trainer(enable_checkpointing=True)).fit(Net(), loader())
    fitting.test(dataloaders=loader(), ckpt_path="best")
    with pytest.warns(UserWarning, match="loads the best checkpoint"):
        fitting.test(dataloaders=loader())


def test_a_strategy_passes_on_its_precision_and_builds_optimizers_anew():
    def renew(trainer, module):
        trainer.strategy.setup_optimizers(trainer)

    strategy = pl.strategies.SingleDeviceStrategy(precision_plugin=pl.plugins.FSDPPrecision("64-true"))
    fitting = trainer(strategy=strategy, max_epochs=2, callbacks=pl.callbacks.LambdaCallback(on_train_epoch_end=renew))
    fitting.fit(model := Net(), loader())
    assert model.dtype is torch.float64 and strategy.precision_plugin is fitting.precision_plugin
    assert not fitting.optimizers[0].state


def test_a_public_method_of_lightnings_strategies_is_reported():
    class Own(pl.strategies.SingleDeviceStrategy):
        def setup_optimizers(self, trainer): ...

    with pytest.warns(UserWarning, match="Own defines setup_optimizers"):
        trainer(strategy=Own()).fit(Net(), loader())


def test_configure_model_draws_its_weights_in_the_precision():
    class Late(Net):
        def configure_model(self):
            self.drawn = torch.rand(1)

    trainer(precision="64-true").test(model := Late(), loader())
    assert model.drawn.dtype is torch.float64


class OwnTqdm(pl.callbacks.TQDMProgressBar):
    def init_validation_tqdm(self):
        bar = super().init_validation_tqdm()
        bar.unit = "probe"
        return bar


@pytest.mark.parametrize(
    ("bar", "shown"),
    [
        (OwnTqdm(), ["Epoch 1", "6/6", "probe/s", "v_num=0", "[red]x=0.5"]),
        (
            pl.callbacks.RichProgressBar(theme=pl.callbacks.RichProgressBarTheme(metrics_format=".1e")),
            ["Epoch 1/1", "6/6", "v_num: 0", "[red]x: 5.0e-01"],
        ),
    ],
)
def test_the_bars_on_tqdm_and_rich(bar, shown, capsys, monkeypatch):
    class Showing(Net):
        def on_train_epoch_end(self):
            self.log("[red]x", 0.5, prog_bar=True)
            self.print("said")

    monkeypatch.setenv("COLUMNS", "200")
    fitting = trainer(callbacks=bar, enable_progress_bar=True, max_epochs=2, logger=pl.loggers.CSVLogger("."))
    fitting.fit(Showing(), loader(), loader())
    fitting.predict(Showing(), loader())
    printed = capsys.readouterr().out
    assert [text for text in (*shown, "said", "Predicting") if text not in printed] == []
    assert type(pickle.loads(pickle.dumps(bar))) is type(bar)


def test_max_epochs_is_settled_by_fit():
    fitting = trainer(max_epochs=None, max_steps=1)
    assert fitting.max_epochs is None
    fitting.fit(Net(), loader())
    assert (fitting.max_epochs, fitting.global_step) == (-1, 1)
    (fitting := trainer(max_epochs=None, limit_train_batches=0)).fit(Net(), loader())
    assert fitting.max_epochs == 1000


def test_the_arguments_of_the_first_fsdp():
    precision = pl.plugins.FSDPPrecision("bf16-mixed").mixed_precision_config
    strategy = pl.strategies.FSDPStrategy(
        sharding_strategy="shard_grad_op",
        mixed_precision=precision,
        use_orig_params=True,
        activation_checkpointing=nn.Tanh,
    )
    assert strategy.shard_options["reshard_after_forward"] is False
    assert strategy.shard_options["mp_policy"].param_dtype is torch.bfloat16
    assert strategy.activation_checkpointing_policy is nn.Tanh
    with pytest.raises(torchere.ConfigurationError, match=r'NO_SHARD.*"ddp"'):
        pl.strategies.FSDPStrategy(sharding_strategy="NO_SHARD")


def test_each_part_of_a_combination_has_its_count():
    class Combining(Net):
        def test_step(self, batch, batch_idx): ...

    testing = trainer()
    testing.test(Combining(), pl.utilities.CombinedLoader([loader(4), loader(8)], "max_size"))
    assert testing.num_test_batches == [6, 3]


def test_a_module_among_the_hyperparameters_is_named():
    class Holding(Net):
        def __init__(self, part, width):
            super().__init__()
            self.save_hyperparameters()

    with pytest.warns(UserWarning, match=r"ignore=\['part'\]"):
        assert Holding(nn.Tanh(), 3).hparams.width == 3
